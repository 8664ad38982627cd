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
_GRID = 2.0**40


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """At a base of zero, such as a dose of none, the plain gradient would be 0 × ∞."""
    is_zero = base == 0
    at_zero = torch.where(exponent < 0, math.inf, (exponent == 0).to(base.dtype))
    return torch.where(is_zero, at_zero, torch.where(is_zero, 1.0, base) ** exponent)


def _positive_power(base: Tensor, exponent: Tensor) -> Tensor:
    """For an exponent that is estimated, and so never whole. Logarithms are several times as quick as a power."""
    is_zero = base == 0
    at_zero = torch.where(exponent < 0, math.inf, torch.zeros_like(exponent))
    return torch.where(is_zero, at_zero, (torch.where(is_zero, 1.0, base).log() * exponent).exp())


def _fixed_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A linear predictor brings its number with rounding error, but a negative base needs it whole."""
    return _power(base, (exponent * _GRID).round() / _GRID)


def _test(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: compare(x, y).to(x.dtype)


# What may be applied to a parameter.
_ON_PARAMETERS: dict[str, Callable[..., Tensor]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "negative": operator.neg},
    **{"^": _power, "pow": _power},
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
    "ifelse": torch.where,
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
                        result = _Step(sign, (result, tree(operand)))
                    return result
                case Call() if node.function in _ON_PARAMETERS:
                    return _Step(node.function, tuple(map(tree, bind(node, FUNCTIONS[node.function]).values())))
            raise FormulaError(
                f"In a non-linear formula, {node.text!r} can be applied to data but not to a parameter. For parameters "
                f"there are + - * / ^ < >, and {listing(sorted(_ON_PARAMETERS.keys() & FUNCTIONS.keys()), 40)}."
            )

        root, read = tree(node), set(columns_in(node))
        return cls(node.source, tuple(name for name in parameters if name in read), tuple(data), root)

    def value(self, parameters: Mapping[str, Tensor], columns: Sequence[Tensor], fixed: Collection[str]) -> Tensor:
        """The `fixed` parameters are known numbers, so they can be whole exponents."""

        def of(tree: _Tree, known: Mapping[str, Tensor]) -> Tensor:
            if not isinstance(tree, _Step):
                return known[tree] if isinstance(tree, str) else columns[tree]
            function, arguments = tree
            if function == "ifelse":
                # A branch may be undefined in the rows that do not take it, so no gradient must come back from those.
                test = of(arguments[0], known) != 0
                yes, no = (
                    of(branch, {name: torch.where(is_taken, known[name], 1.0) for name in _parameters_in(branch)})
                    for branch, is_taken in zip(arguments[1:], (test, ~test), strict=True)
                )
                return _ON_PARAMETERS[function](test, yes, no)
            values = [of(each, known) for each in arguments]
            if function in ("^", "pow") and (read := _parameters_in(arguments[1])):
                return (_fixed_power if read.issubset(fixed) else _positive_power)(*values)
            return _ON_PARAMETERS[function](*values)

        return of(
            self.tree,
            {name: parameters[name].detach() if name in fixed else parameters[name] for name in self.parameters},
        )


def _parameters_in(tree: _Tree) -> set[str]:
    if isinstance(tree, _Step):
        return set().union(*map(_parameters_in, tree.arguments))
    return {tree} if isinstance(tree, str) else set()
