"""The priors' log densities for compiled code."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from torchbayes.numerics.lanes import Lanes, Total
from torchbayes.numerics.native import compiled
from torchbayes.priors.kinds import KINDS


@compiled
def log_kernel_and_gradient(code: int, x: float, a: float, b: float, c: float) -> tuple[float, float]:
    """In compiled code only: `Prior.log_kernel(x)` and its derivative.

    `code` is `Prior.code`, and a, b and c are its arguments, padded with zeros.
    """
    return _evaluate(code, x, a, b, c)  # type: ignore[call-arg]


@intrinsic
def _evaluate(typing_context: Any, code: Any, x: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        point, *arguments = (Lanes.repeat(builder, value, 1) for value in values[1:])
        height, gradient = Total(point), Total(point)
        for index, kind in enumerate(KINDS.values()):
            if kind.formulas is not None:
                with builder.if_then(builder.icmp_signed("==", values[0], values[0].type(index))):
                    result = kind.formulas.log_kernel(point.as_input(0), *arguments[: len(kind.arguments)])
                    height.add(result)
                    gradient.add(result.derivative(0))
        return context.make_tuple(builder, signature.return_type, [height.read().lane(0), gradient.read().lane(0)])

    return types.UniTuple(types.float64, 2)(types.int64, *[types.float64] * 4), generate
