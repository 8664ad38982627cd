"""R's algebra of terms (see ?formula): what `a * b - a:b + (c + d)^2` expands to."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from torchbayes.errors import FormulaError
from torchbayes.formula.syntax import Chain, Literal, Name, Node, Unary

MAX_TERMS = 5_000
_MAX_STEPS = 200 * MAX_TERMS  # Terms that cancel or repeat also take time.
MAX_EXPANDED_LENGTH = 1_000_000  # A long expression is repeated in every term that it enters.

Term = tuple[Node, ...]  # The variables that are multiplied, in the order of their first mention.
INTERCEPT = Name("Intercept", "Intercept")


@dataclass(frozen=True)
class Terms:
    has_intercept: bool
    terms: tuple[Term, ...]  # By degree, then as typed.
    removed: tuple[Node, ...] = ()  # Variables that were mentioned, but are in none of the terms.

    @property
    def variables(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(variable for term in self.terms for variable in term))


def is_bar(node: Node) -> bool:
    return isinstance(node, Chain) and node.operators[0] in ("|", "||")


def term_name(term: Term) -> str:
    return ":".join(variable.text for variable in term)


class Expander:
    """Expands sums of terms, within one budget for all of them. A call or `(x | g)` is one variable.

    >>> from torchbayes.formula.syntax import parse
    >>> [term_name(term) for term in Expander().expand(parse("a * b + c / d")).terms]
    ['a', 'b', 'c', 'a:b', 'c:d']
    """

    def __init__(self) -> None:
        self._steps = 0
        self._num_terms = 0
        self._length = 0
        # While expanding, a term is an integer with one bit for each of its variables.
        self._bits: dict[Node, int] = {}
        self._has_intercept = True

    def expand(self, node: Node) -> Terms:
        self._bits, self._has_intercept = {}, True
        masks = sorted(self._expand(node, 1), key=int.bit_count)
        self.reserve(len(masks))
        self._spend(sum(mask.bit_count() for mask in masks))
        variables = list(self._bits)
        terms = tuple(_variables_of(mask, variables) for mask in masks)
        self._length += sum(len(variable.text) for term in terms for variable in term)
        if self._length > MAX_EXPANDED_LENGTH:
            raise FormulaError(
                f"The formula expands past the limit of {MAX_EXPANDED_LENGTH:,} characters. "
                "Compute long expressions as columns first."
            )
        unused = (1 << len(variables)) - 1 - reduce(or_, masks, 0)
        return Terms(self._has_intercept, terms, _variables_of(unused, variables))

    def reserve(self, num_terms: int) -> None:
        """Count terms towards the limit."""
        self._num_terms += num_terms
        if self._num_terms > MAX_TERMS:
            raise _too_many()

    def _expand(self, node: Node, sign: int) -> list[int]:
        """`sign` is 1 where terms are added, and -1 where they are removed."""
        match node:
            case Literal(value=float(value)) if value in (0, 1):
                self._has_intercept = (value == 1) == (sign == 1)
                return []
            case Literal():
                raise FormulaError(
                    f"{node.text} is not a term. Add 0 or 1 for the intercept, put arithmetic inside I(), "
                    "and put a column's name in backticks, not quotes."
                )
            case Name(name="."):
                raise FormulaError("'.' needs the data, to stand for their other columns. Name the predictors.")
            case Unary(operator="(") if is_bar(node.operand):
                return self._variable(node.operand)
            case Unary(operator="(" | "+"):
                return self._expand(node.operand, sign)
            case Unary(operator="-"):
                self._remove({}, node.operand, sign)
                return []
            case Chain() if is_bar(node):
                raise FormulaError(f"In {node.text!r}, put each group term in parentheses: x + (1 | g).")
            case Chain() if node.operators[0] in ("+", "-"):
                return self._sum(node, sign)
            case Chain(operators=("^",)):
                return self._power(node.operands[0], node.operands[1], sign)
            case Chain() if {"*", "/", ":", "%in%"}.issuperset(node.operators):
                terms = self._factors(node.operands[0], sign)
                for operator, operand in node.steps:
                    terms = self._product(terms, operator, self._factors(operand, sign))
                return terms
            case Chain() | Unary():
                raise FormulaError(f"{node.text!r} is not a term. To compute it, write I({node.text}).")
        return self._variable(node)

    def _variable(self, node: Node) -> list[int]:
        return [self._bits.setdefault(node, 1 << len(self._bits))]

    def _sum(self, node: Chain, sign: int) -> list[int]:
        terms = dict.fromkeys(self._expand(node.operands[0], sign))
        for operator, operand in node.steps:
            if operator == "+":
                terms.update(dict.fromkeys(self._expand(operand, sign)))
            else:
                self._remove(terms, operand, sign)
            if len(terms) > MAX_TERMS:
                raise _too_many()
        return list(terms)

    def _remove(self, terms: dict[int, None], node: Node, sign: int) -> None:
        unwanted = self._expand(node, -sign)
        # R lets this pass, though it is either a misspelling or meant as arithmetic.
        if unwanted and terms.keys().isdisjoint(unwanted):
            raise FormulaError(
                f"'- {node.text}' removes nothing: there is no such term before it. Leave it out, or "
                "write a difference as I(a - b)."
            )
        for term in unwanted:
            terms.pop(term, None)

    def _factors(self, node: Node, sign: int) -> list[int]:
        if not (terms := self._expand(node, sign)):
            raise FormulaError(f"{node.text!r} has no terms to cross. Put arithmetic inside I(), as in I(2 * x).")
        return terms

    def _product(self, left: list[int], operator: str, right: list[int]) -> list[int]:
        outer = [reduce(or_, left, 0)] if operator == "/" else left
        inner = [reduce(or_, right, 0)] if operator == "%in%" else right
        self._spend(len(outer) * len(inner) + len(left) + len(right))
        kept = {"*": left + right, "/": left}.get(operator, [])
        return _distinct([*kept, *(a | b for a in outer for b in inner)])

    def _power(self, base: Node, exponent: Node, sign: int) -> list[int]:
        degree = exponent.value if isinstance(exponent, Literal) else None
        if not isinstance(degree, float) or not degree.is_integer() or degree < 1:
            raise FormulaError(
                f"Among terms, ^ takes a whole number, as in (a + b)^2. For a power, write "
                f"I({base.source}^{exponent.text})."
            )
        terms = factors = self._factors(base, sign)
        if len(factors) == 1:
            # R reads x^2 as x, which nobody who types it means.
            raise FormulaError(
                f"Among terms, ^ crosses a sum with itself, so {base.text}^{exponent.text} is only "
                f"{base.text}. For a power, write I({base.source}^{exponent.text})."
            )
        for _ in range(min(int(degree), len(factors)) - 1):
            terms = self._product(factors, ":", terms)
        return terms

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _too_many()


def _variables_of(mask: int, variables: list[Node]) -> Term:
    found = []
    while mask:
        found.append(variables[mask.bit_length() - 1])
        mask ^= 1 << (mask.bit_length() - 1)
    return tuple(reversed(found))


def _distinct(terms: Iterable[int]) -> list[int]:
    distinct = list(dict.fromkeys(terms))
    if len(distinct) > MAX_TERMS:
        raise _too_many()
    return distinct


def _too_many() -> FormulaError:
    return FormulaError(f"The formula expands past the limit of {MAX_TERMS:,} terms. Use fewer interactions.")
