"""car(): from an adjacency matrix to the basis in which the areas' effects are independent. See `terms.areas`."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from torchbayes.errors import DataError, FormulaError, check_choice, listing
from torchbayes.formula.design import Special
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.matrices import matrix_of_levels
from torchbayes.formula.syntax import Literal, Node
from torchbayes.numerics.arrays import Floats

MAX_AREAS = 1_000
# As in brms, icar and bym2 let the sum of the effects have this sd for each area.
_SOFTNESS = 0.001


class AreaBasis(NamedTuple):
    kind: str
    areas: tuple[str, ...]
    vectors: Floats  # (area, basis vector)
    spectrum: Floats  # For escar, the eigenvalues of the scaled W. Otherwise the variances under (D - W)⁺.


def read_car(scope: object, M: Node, gr: Node | None = None, type: Node | None = None) -> tuple[Node, Node, str]:
    if gr is None:
        raise FormulaError(f"car() needs the column that names each row's area, as in car({M.text}, gr = area).")
    kind = "escar" if type is None else type.value if isinstance(type, Literal) else type.text
    check_choice("type of car()", kind, ("escar", "esicar", "icar", "bym2"))
    return M, gr, str(kind)


def encode_car(matrix: Node, gr: Node, kind: str, scope: Interpreter) -> Special:
    factor = scope.aligned(gr, scope.factor(gr))

    def decomposed() -> tuple[Floats, Floats]:
        if not 2 <= len(factor.levels) <= MAX_AREAS:
            raise DataError(f"car() takes 2 to {MAX_AREAS:,} areas, and {gr.text!r} has {len(factor.levels):,}.")
        return _basis(matrix_of_levels(matrix, factor.levels, gr.text, scope), kind, factor.levels, matrix.text)

    basis = AreaBasis(kind, factor.levels, *scope.learn(("areas", matrix, gr, kind), decomposed))
    return Special("car", f"car({gr.text})", basis.vectors[factor.codes], details=basis)


def _basis(adjacency: Floats, kind: str, areas: tuple[str, ...], name: str) -> tuple[Floats, Floats]:
    if not np.isin(adjacency, (0, 1)).all() or adjacency.diagonal().any():
        raise DataError(
            f"The matrix {name!r} must be 1 for neighbours and 0 elsewhere, on its diagonal too. Recode it."
        )
    degrees = adjacency.sum(axis=1)
    if alone := [area for area, degree in zip(areas, degrees, strict=True) if not degree]:
        raise DataError(f"In {name!r}, {listing(alone)} has no neighbour among the data's areas. Link it, or drop it.")
    if kind == "escar":
        values, vectors = np.linalg.eigh(adjacency / np.sqrt(np.outer(degrees, degrees)))
        return vectors / np.sqrt(degrees)[:, None], values.clip(-1, 1)
    if (count := connected_components(adjacency, directed=False)[0]) > 1:
        raise DataError(f"The areas of {name!r} fall into {count} separate sets. Link them, or use type = 'escar'.")
    values, vectors = np.linalg.eigh(np.diag(degrees) - adjacency)
    variances = 1 / values[1:]  # The first vector is constant.
    if kind == "esicar":
        return vectors[:, 1:], variances
    scale = np.exp(np.log(vectors[:, 1:] ** 2 @ variances).mean()) if kind == "bym2" else 1.0
    return vectors, np.append(_SOFTNESS**2 * len(areas), variances) / scale
