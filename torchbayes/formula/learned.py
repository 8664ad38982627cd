"""What a formula learns from its training data, and the names that it is kept under.

The names are written into saved fits, so a change in their spelling is a change of the saved format.
"""

import json
from typing import Any, NamedTuple

from torchbayes.formula.factors import label_of
from torchbayes.formula.syntax import Call, Chain, Literal, Name, Node, Unary

# The values are numbers, text, None, arrays and factors, or tuples, lists and dicts of those.
State = dict[str, Any]


class Learned(NamedTuple):
    """Apart, since `mean(x)` counts the dropped rows in a term, and not in the response or an offset."""

    response: State  # With its additions, and the offsets.
    terms: State


def key_text(key: object) -> str:
    """A key of words, numbers and expressions as text that does not depend on how the formula was spaced.

    >>> from torchbayes.formula.syntax import parse
    >>> key_text(("poly", parse("log( dose+1 )"), 2.0))
    'poly(log(`dose` + 1), 2)'
    """
    match key:
        case (str(word), *parts):
            return f"{word}({', '.join(map(key_text, parts))})"
        case tuple():
            return f"({', '.join(map(key_text, key))})"
        case Node():
            return _spelling(key)
        case str() | int() | float() | None:
            return label_of(key)
    raise TypeError(f"A key is made of words, numbers and expressions, not of {key!r}.")


def _spelling(node: Node) -> str:
    match node:
        case Literal(value=str(text)):
            return json.dumps(text)
        case Literal():
            return label_of(node.value)
        case Name():
            return "`{}`".format(node.name.replace("\\", "\\\\").replace("`", "\\`"))
        case Unary():
            return node.operator + _spelling(node.operand) + ")" * (node.operator == "(")
        case Chain():
            return _spelling(node.operands[0]) + "".join(f" {sign} {_spelling(right)}" for sign, right in node.steps)
        case Call():
            keywords = (f"{name} = {_spelling(value)}" for name, value in node.keywords)
            return f"{node.function}({', '.join([*map(_spelling, node.arguments), *keywords])})"
    raise TypeError(f"There is no spelling for {node!r}.")
