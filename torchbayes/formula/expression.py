"""The right side of a non-linear formula, as a tree over its parameters and some columns of data.

It calls the functions of any formula's allow-list. A part that reads no parameter is data, and is computed once.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbayes.errors import FormulaError, listing
from torchbayes.formula.functions import FUNCTIONS, columns_in
from torchbayes.formula.interpreter import bind
from torchbayes.formula.syntax import Call, Chain, Name, Node, Unary

NONLINEAR = "nonlinear"  # The label of the `Special` columns that hold its data.


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """At a base of zero, such as a dose of none, the plain gradient would be 0 × ∞."""
    is_zero = base == 0
    at_zero = torch.where(exponent < 0, math.inf, (exponent == 0).to(base.dtype))
    return torch.where(is_zero, at_zero, torch.where(is_zero, 1.0, base) ** exponent)


def _positive_power(base: Tensor, exponent: Tensor) -> Tensor:
    """For an exponent that is a parameter, and so never whole. Logarithms are several times as quick as a power."""
    is_zero = base == 0
    at_zero = torch.where(exponent < 0, math.inf, torch.zeros_like(exponent))
    return torch.where(is_zero, at_zero, (torch.where(is_zero, 1.0, base).log() * exponent).exp())


def _test(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: compare(x, y).to(x.dtype)


# What may be applied to a parameter.
_ON_PARAMETERS: dict[str, Callable[..., Tensor]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "negative": operator.neg},
    **{"^": _power, "pow": _power, "^ parameter": _positive_power},
    **{"<": _test(operator.lt), "<=": _test(operator.le), ">": _test(operator.gt), ">=": _test(operator.ge)},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log2", "log10", "log1p", "abs", "sin", "cos", "tan")},
    **{name: getattr(torch, name) for name in ("asin", "acos", "atan", "tanh", "asinh", "atanh")},
    **dict.fromkeys(("plogis", "inv_logit"), torch.sigmoid),
    **dict.fromkeys(("qlogis", "logit"), lambda p: p.log() - (-p).log1p()),
    **dict.fromkeys(("pnorm", "Phi"), lambda x: 0.5 * torch.erfc(-math.sqrt(0.5) * x)),
    **dict.fromkeys(("pmin", "fmin"), torch.minimum),
    **dict.fromkeys(("pmax", "fmax"), torch.maximum),
    "I": lambda x: x,
    "sqrt": lambda x: torch.where(x == 0, 0.0, torch.where(x == 0, 1.0, x).sqrt()),
    "log": lambda x, base=None: x.log() if base is None else x.log() / base.log(),
    "step": lambda x: (x >= 0).to(x.dtype),
    "ifelse": lambda test, yes, no: torch.where(test != 0, yes, no),
}


class _Step(NamedTuple):
    function: str
    arguments: tuple["_Tree", ...]


_Tree = _Step | str | int  # A parameter by its name, or data by the number of their column.


@dataclass(frozen=True)
class Expression:
    text: str
    parameters: tuple[str, ...]
    data: tuple[Node, ...]
    tree: _Tree

    @classmethod
    def read(cls, node: Node, parameters: Collection[str]) -> "Expression":
        """`parameters` are the names that have formulas. Those that the expression reads are its own."""
        data: dict[Node, int] = {}

        def tree(node: Node) -> _Tree:
            if not any(name in parameters for name in columns_in(node)):
                return data.setdefault(node, len(data))
            match node:
                case Name():
                    return node.name
                case Unary(operator="(" | "+"):
                    return tree(node.operand)
                case Unary(operator="-"):
                    return _Step("negative", (tree(node.operand),))
                case Chain() if all(each in _ON_PARAMETERS for each in node.operators):
                    result = tree(node.operands[0])
                    for sign, operand in node.steps:
                        result = _step(sign, result, tree(operand))
                    return result
                case Call() if node.function in _ON_PARAMETERS:
                    return _step(node.function, *map(tree, bind(node, FUNCTIONS[node.function]).values()))
            raise FormulaError(
                f"In a non-linear formula, {node.text!r} can be applied to data but not to a parameter. For parameters "
                f"there are + - * / ^ < >, and {listing(sorted(_ON_PARAMETERS.keys() & FUNCTIONS.keys()), 40)}."
            )

        root, read = tree(node), set(columns_in(node))
        return cls(node.source, tuple(name for name in parameters if name in read), tuple(data), root)

    def value(self, parameters: Mapping[str, Tensor], columns: Sequence[Tensor]) -> Tensor:
        def of(tree: _Tree) -> Tensor:
            if isinstance(tree, _Step):
                return _ON_PARAMETERS[tree.function](*map(of, tree.arguments))
            return parameters[tree] if isinstance(tree, str) else columns[tree]

        return of(self.tree)


def _step(function: str, *arguments: _Tree) -> _Step:
    is_of_parameter = function in ("^", "pow") and not isinstance(arguments[1], int)
    return _Step("^ parameter" if is_of_parameter else function, arguments)
