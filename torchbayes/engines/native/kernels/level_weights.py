"""The weights k of a stage's levels, and their gradient. See `coordinates.level_weights`."""

from typing import Any, NamedTuple

from torchbayes.engines.native.kernels import matrices
from torchbayes.engines.native.kernels.matrices import DenseColumns, SparseColumns
from torchbayes.numerics import elementary
from torchbayes.numerics.lanes import WIDTH, strides
from torchbayes.numerics.native import Vector, compiled, emitted, load
from torchbayes.numerics.vectors import assign


class WeightsData(NamedTuple):
    shift: Vector
    dense: DenseColumns
    sparse: SparseColumns
    # Workspace.
    weights: Vector  # k
    gradients: Vector  # By log k.


@compiled
def find_weights(address: int, all_effects: Vector) -> None:
    own = load(WeightsData, address)
    assign(own.weights, 1.0, own.shift)
    matrices.subtract_dense_product(own.weights, own.dense, all_effects)
    matrices.subtract_sparse_product(own.weights, own.sparse, all_effects)
    _exponentiate(len(own.weights), own.weights)


@compiled
def return_weight_gradients(address: int, all_gradients: Vector) -> None:
    own = load(WeightsData, address)
    matrices.subtract_transposed_dense_product(all_gradients, own.dense, own.gradients)
    matrices.subtract_transposed_sparse_product(all_gradients, own.sparse, own.gradients)


@emitted
def _exponentiate(builder: Any, count: Any, entries: Any) -> None:
    with strides(builder, count, WIDTH) as (start, live):
        at = builder.gep(entries, [start])
        live.store(at, elementary.exp(live.load(at)))
