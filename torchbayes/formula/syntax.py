"""R's expression syntax: text in, a tree out. Nothing here evaluates anything or knows of models."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torchbayes.errors import FormulaError

MAX_LENGTH = 50_000
MAX_DEPTH = 50

# R's order (see ?Syntax), loosest first.
_LEVELS = ("~", "| ||", "& &&", "!", "== != < > <= >=", "+ -", "* /", "%in% %% %/%", ":", "sign", "^")
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators.split()}
_PREFIXES = {"!": _PRECEDENCE.pop("!"), **dict.fromkeys("+-", _PRECEDENCE.pop("sign"))}

# Any visible character beyond ASCII may be part of a name: \w alone would leave out combining marks.
_TOKEN = re.compile(
    r"""
    (?P<number>   (?:[0-9]+\.?[0-9]*|\.[0-9]+) (?:[eE][-+]?[0-9]+)? L? )
  | (?P<package>  (?:base|stats|splines|MASS|mgcv|brms):: (?=contr\.|[\w.]+\s*\() )
  | (?P<name>     (?:[\w.]|[^\x00-\x7f\s])+ )
  | (?P<backtick> `(?:[^`\\]|\\.)+` )
  | (?P<string>   "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' )
  | (?P<symbol>   %in% | %/% | %% | \*\* | \|\| | && | [=!<>]= | [-+*/^:~|&!<>=(),] )
  | (?P<unknown>  \S )
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class Node:
    """Part of an expression. Nodes are equal when they differ only in spacing and quoting."""

    text: str = field(repr=False)  # As typed; a name on its own loses its backticks.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    @cached_property
    def _structure(self) -> str:
        # Unlike the fields themselves, this tells TRUE from 1, and is hashed only once.
        return repr(self)

    @property
    def source(self) -> str:
        """The text to type for this node, for use in advice."""
        return self.text

    @property
    def children(self) -> tuple["Node", ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Literal(Node):
    value: float | bool | str


@dataclass(frozen=True, eq=False)
class Name(Node):
    name: str

    @property
    def source(self) -> str:
        return self.name if self.name.replace(".", "_").isidentifier() else f"`{self.name}`"


@dataclass(frozen=True, eq=False)
class Unary(Node):
    operator: str  # "+", "-", "!", or "(" for parentheses.
    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)


@dataclass(frozen=True, eq=False)
class Chain(Node):
    """Operators of one precedence, applied from the left. It is flat, so that a long sum is not deep."""

    operands: tuple[Node, ...]
    operators: tuple[str, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands

    @property
    def steps(self) -> Iterator[tuple[str, Node]]:
        """Each operator with its right operand."""
        return zip(self.operators, self.operands[1:], strict=True)


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: str
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.arguments, *(value for _, value in self.keywords))


def parse(text: str) -> Node:
    """The tree of an R expression.

    >>> [node.text for node in parse("log(x) + 2 * `dose (mg)`").children]
    ['log(x)', '2 * `dose (mg)`']
    """
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The text has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Shorten it.")
    tree = _Parser(text).whole()
    # The parser bounds its own recursion, but operators also stack up on the left without any.
    layer, depth = [tree], 0
    while layer := [child for node in layer for child in node.children]:
        depth += 1
        _check_depth(depth)
    return tree


def without_parentheses(node: Node) -> Node:
    while isinstance(node, Unary) and node.operator == "(":
        node = node.operand
    return node


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormulaError(
            f"The expression is nested more than {MAX_DEPTH} deep. Compute part of it as a column first."
        )


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text):
        yield _Token(str(match.lastgroup), "^" if match[0] == "**" else match[0], *match.span())
    yield _Token("end", "", len(text), len(text))


def _unquote(text: str) -> str:
    return re.sub(r"""\\([\\`"'])""", r"\1", text[1:-1])


class _Parser:
    """Precedence climbing, with one token of look-ahead."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _tokens(text)
        self._next = next(self._tokens)
        self._end = 0  # Of the last token taken.
        self._depth = -1

    def whole(self) -> Node:
        tree = self._expression(0)
        if self._next.kind != "end":
            raise self._unexpected("an operator such as '+'")
        return tree

    def _expression(self, loosest: int) -> Node:
        self._depth += 1
        _check_depth(self._depth)
        start = self._next.start
        node = self._operand()
        while (level := _PRECEDENCE.get(self._next.text, -1)) >= loosest:
            operands, operators = [node], []
            while _PRECEDENCE.get(self._next.text) == level:
                operators.append(self._take().text)
                # Only powers group from the right.
                operands.append(self._expression(level if operators[-1] == "^" else level + 1))
            node = Chain(self._since(start), tuple(operands), tuple(operators))
        self._depth -= 1
        return node

    def _operand(self) -> Node:
        kind, text, start, _ = self._next
        if kind in ("unknown", "end") or (kind == "symbol" and text not in ("(", *_PREFIXES)):
            raise self._unexpected("a name or a number")
        self._take()
        if kind == "package":  # As in splines::ns(x), which is ns(x).
            kind, text, *_ = self._take()
        if text == "(":
            inner = self._expression(0)
            self._close()
            return Unary(self._since(start), "(", inner)
        if kind == "symbol":
            operand = self._expression(_PREFIXES[text])
            return Unary(self._since(start), text, operand)
        if kind == "number":
            return Literal(text, float(text.removesuffix("L")))
        if kind == "string":
            return Literal(text, _unquote(text))
        if text in ("TRUE", "FALSE"):
            return Literal(text, text == "TRUE")
        if kind == "name" and self._next.text == "(":
            return self._call(text, start)
        name = _unquote(text) if kind == "backtick" else text
        return Name(name, name)

    def _call(self, function: str, start: int) -> Call:
        arguments, keywords = [], []
        self._take()
        more = self._next.text != ")"
        while more:
            argument = self._expression(0)
            if isinstance(argument, Name) and self._accept("="):
                keywords.append((argument.name, self._expression(0)))
            else:
                arguments.append(argument)
            more = self._accept(",")
        self._close()
        return Call(self._since(start), function, tuple(arguments), tuple(keywords))

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens)
        self._end = token.end
        return token

    def _accept(self, symbol: str) -> bool:
        if found := self._next.text == symbol:
            self._take()
        return found

    def _close(self) -> None:
        if not self._accept(")"):
            raise self._unexpected("')'")

    def _since(self, start: int) -> str:
        # A term that was typed over several lines gets a name of one line.
        return " ".join(line.strip() for line in self._text[start : self._end].splitlines())

    def _unexpected(self, expected: str) -> FormulaError:
        kind, text, start, end = self._next
        excerpt = self._text[max(start - 60, 0) : min(end, start + 20) + 20]
        if kind == "end":
            return FormulaError(f"Cannot read {excerpt!r}: expected {expected}, but the text ends.")
        if text in ("`", "'", '"'):
            return FormulaError(f"Cannot read {excerpt!r}: close the quote at character {start + 1}.")
        return FormulaError(
            f"Cannot read {excerpt!r}: expected {expected} at character {start + 1}, not {text[:20]!r}. "
            "Put a name that has spaces or signs in backticks, as in `reaction time`."
        )
