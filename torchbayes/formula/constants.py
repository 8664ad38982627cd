"""Settings that are written out in a formula: flags, lists of numbers, and contrast matrices."""

from collections.abc import Callable
from functools import reduce
from itertools import islice

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, FormulaError, listing, suggestion
from torchbayes.formula.contrasts import named_matrix
from torchbayes.formula.factors import NAMED_CONTRASTS, ContrastMatrix
from torchbayes.formula.interpreter import Interpreter, bind, members
from torchbayes.formula.syntax import Call, Chain, Literal, Name, Node, Unary, without_parentheses
from torchbayes.numerics.arrays import Floats

TRUE, FALSE = Literal("TRUE", True), Literal("FALSE", False)
FLAGS = {"TRUE": True, "T": True, "True": True, "FALSE": False, "F": False, "False": False}

MAX_WRITTEN_LEVELS = 100  # Rows of a matrix.

_SCALING: dict[str, np.ufunc] = {"*": np.multiply, "/": np.divide, "+": np.add, "-": np.subtract}


def flag(node: Node) -> bool:
    if node.text not in FLAGS:
        raise FormulaError(f"Expected TRUE or FALSE, not {node.text!r}.")
    return FLAGS[node.text]


def entries(node: Node) -> list[Node]:
    """The expressions in `c(...)`, the numbers in a range such as `1:5`, or an expression on its own."""
    if isinstance(node, Call) and node.function == "c" and node.children:
        found = list(islice((entry for child in node.children for entry in entries(child)), MAX_WRITTEN_LEVELS**2 + 1))
        if len(found) > MAX_WRITTEN_LEVELS**2:
            raise FormulaError(f"A list in a formula can have {MAX_WRITTEN_LEVELS**2:,} numbers at most.")
        return found
    return list(members(node)) if isinstance(node, Chain) and node.operators == (":",) else [node]


def numbers_in(node: Node) -> list[float]:
    """The entries as numbers. They can be arithmetic, such as 5/4, but cannot read the data."""
    scope = Interpreter(pd.DataFrame(), {"sqrt": lambda scope, x: np.sqrt(scope.floats(x))})
    try:
        return [scope.constant(entry) for entry in entries(node)]
    except DataError:
        raise FormulaError(f"Expected numbers, not {node.text!r}. Write them out in the formula.") from None


def written_contrasts(node: Node) -> str | ContrastMatrix:
    """The name of a kind of contrasts, or a matrix with a row for each level.

    >>> from torchbayes.formula.syntax import parse
    >>> written_contrasts(parse("contr.sdif")), written_contrasts(parse("-contr.sum(2) / 2")).values.tolist()
    ('sdif', [[-0.5], [0.5]])
    """
    if isinstance(node, Name) or (isinstance(node, Literal) and isinstance(node.value, str)):
        return _kind(node.text)
    return _matrix(node)


def _kind(text: str) -> str:
    kind = text.strip("\"'").lower().removeprefix("contr.")
    if kind not in NAMED_CONTRASTS:
        raise FormulaError(
            f"Unknown contrasts {text!r}.{suggestion(kind, NAMED_CONTRASTS)} Choose from {listing(NAMED_CONTRASTS)}, "
            "or write a matrix out, as in cbind(a = c(-1, 1, 0), b = c(-1, 0, 1)). "
            "Set a reference level with C(f, ref = 'a')."
        )
    return kind


def _unnamed(values: Floats) -> ContrastMatrix:
    return ContrastMatrix(("",) * values.shape[1], values)


def _matrix(node: Node) -> ContrastMatrix:
    with np.errstate(all="ignore"):
        matrix = _evaluated(without_parentheses(node))
    if not np.isfinite(matrix.values).all():
        raise FormulaError(f"The contrasts {node.text!r} must be finite numbers.")
    return matrix


def _evaluated(node: Node) -> ContrastMatrix:
    match node:
        case Call(function="cbind" | "rbind") if node.children:
            return _bound(node)
        case Call(function=name) if name.startswith("contr."):
            return _of_size(node, **bind(node, _of_size))
        case Call(function=name) if name in _MATRIX_FUNCTIONS:
            return _unnamed(_MATRIX_FUNCTIONS[name](node, **bind(node, _MATRIX_FUNCTIONS[name])))
        case Unary(operator="-"):
            return ContrastMatrix((inner := _matrix(node.operand)).names, -inner.values)
        case Chain() if set(node.operators) <= set(_SCALING):
            operands = [_matrix(operand) for operand in node.operands]
            largest = max(operands, key=lambda each: each.values.size)
            if any(each.values.size > 1 and each.values.shape != largest.values.shape for each in operands):
                raise FormulaError(f"The matrices in {node.text!r} differ in shape.")
            steps = zip(node.operators, operands[1:], strict=True)
            values = reduce(lambda left, step: _SCALING[step[0]](left, step[1].values), steps, operands[0].values)
            return ContrastMatrix(largest.names, values)
    return _unnamed(np.array(numbers_in(node))[:, None])


def _bound(call: Call) -> ContrastMatrix:
    """`cbind()` or `rbind()` of vectors, in the order in which they are written."""
    if call.arguments and call.keywords:  # A call does not keep the order between the two kinds.
        raise FormulaError(f"In {call.text!r}, name every vector or none.")
    named = call.keywords or [("", each) for each in call.arguments]
    vectors = [_matrix(node).values for _, node in named]
    if {vector.shape for vector in vectors} != {(len(vectors[0]), 1)}:
        raise FormulaError(f"{call.text!r} needs vectors of one length, such as c(-1, 1, 0).")
    values = np.hstack(vectors)
    return ContrastMatrix(tuple(name for name, _ in named), values) if call.function == "cbind" else _unnamed(values.T)


def _count(node: Node, least: int) -> int:
    number, *others = numbers_in(node)
    if others or number not in range(least, MAX_WRITTEN_LEVELS + 1):
        raise FormulaError(f"Expected a whole number from {least} to {MAX_WRITTEN_LEVELS}, not {node.text!r}.")
    return int(number)


def _of_size(call: Call, n: Node) -> ContrastMatrix:
    return named_matrix(_kind(call.function), [str(level + 1) for level in range(_count(n, 2))])


def _filled(call: Call, data: Node, nrow: Node | None = None, ncol: Node | None = None, byrow: Node = FALSE) -> Floats:
    values = _matrix(data).values.ravel("F")
    shape = (_count(nrow, 1) if nrow else -1, _count(ncol, 1) if ncol else -1 if nrow else 1)
    is_by_row = flag(byrow)
    try:
        return values.reshape(shape, order="C" if is_by_row else "F")
    except ValueError:
        raise FormulaError(f"The {len(values)} numbers in {call.text!r} do not fill its rows and columns.") from None


_MATRIX_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "matrix": _filled,
    "t": lambda call, x: _matrix(x).values.T,
    # From hypotheses in rows to the coding that estimates them (Schad et al. 2020, J. Memory and Language 110).
    "ginv": lambda call, x: np.linalg.pinv(_matrix(x).values),
}
