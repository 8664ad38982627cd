"""Terms that are sums of basis functions: smooths and Gaussian processes, as columns.

`read_basis` checks a call without data. What it returns names the call's `inputs`, and can `encode` a table.
"""

from collections.abc import Callable

from torchbayes.formula.bases.processes import ProcessCall, ProcessColumns, read_gp
from torchbayes.formula.bases.smooths import SmoothCall, SmoothColumns, read_s, read_t2
from torchbayes.formula.interpreter import bind
from torchbayes.formula.syntax import Call

__all__ = ["BASES", "ProcessCall", "ProcessColumns", "SmoothCall", "SmoothColumns", "read_basis"]

BASES: dict[str, Callable[..., SmoothCall | ProcessCall]] = {"s": read_s, "t2": read_t2, "gp": read_gp}


def read_basis(call: Call) -> SmoothCall | ProcessCall:
    """
    >>> from torchbayes.formula.syntax import parse
    >>> inputs = read_basis(parse("s(log(x), z, k = 20, by = f)")).inputs
    >>> inputs.label, [node.text for node in inputs.data_arguments]
    ('s(log(x),z)', ['log(x)', 'z', 'f'])
    """
    reader = BASES[call.function]
    options = {name: node for name, node in bind(call, reader).items() if name != "variables"}
    return reader(call, *call.arguments, **options)
