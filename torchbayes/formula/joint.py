"""The formulas of a whole model, sorted by response."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from torchbayes.errors import FormulaError, check_choice, listing
from torchbayes.formula.additions import ResponseFormula
from torchbayes.formula.design import only_one
from torchbayes.formula.latent import Latent, distinct
from torchbayes.formula.matrix import repeated
from torchbayes.formula.reader import (
    CONSTANT,
    Formula,
    PredictorFormula,
    checked_texts,
    parameters_in,
    parse_formula,
    reads_any,
    sides_of,
)
from torchbayes.formula.syntax import Call, Chain, Name, Node, without_parentheses
from torchbayes.formula.terms import is_bar

MOST_RESPONSES = 50


@dataclass(frozen=True)
class JointFormula:
    texts: tuple[str, ...]
    parts: tuple[Formula, ...]

    @property
    def response(self) -> ResponseFormula:
        return only_one(self.parts, (part.name for part in self.parts)).response

    @property
    def predictors(self) -> tuple[PredictorFormula, ...]:
        return tuple(predictor for part in self.parts for predictor in part.own_predictors)

    @property
    def has_groups(self) -> bool:
        return any(part.has_groups for part in self.parts)


class _Response(NamedTuple):
    value: Node
    additions: str
    right: Node

    @property
    def text(self) -> str:
        return f"{self.value.source}{self.additions} ~ {self.right.source}"


def parse_model(
    formula: str | Sequence[str], *, nl: bool = False, is_response: Callable[[str], bool] = lambda name: False
) -> Formula | JointFormula:
    """`is_response` says whether a bare name on the left of a later formula is a response, or else a parameter.

    >>> [part.texts for part in parse_model(["mvbind(a, b) ~ x", "sigma_b ~ z"]).parts]
    [('a ~ x',), ('b ~ x', 'sigma ~ z')]
    """
    texts = checked_texts(formula)
    responses, others = _sorted(texts, nl, is_response)
    if len(responses) == 1:
        parts = [parse_formula(texts, nl=nl)]
    else:
        names = _names([each.value for each in responses])
        routed = _routed(others, responses, names, nl)
        parts = [
            _named(parse_formula([each.text, *routed[name]], nl=nl), name)
            for each, name in zip(responses, names, strict=True)
        ]
    if nl and not any(part.expression for part in parts):
        raise FormulaError(
            "With nl=True the response's formula must read a parameter that has a formula of its own, as in "
            "['y ~ a * exp(b * x)', 'a + b ~ 1']."
        )
    parts = _with_latents(parts)
    return parts[0] if len(parts) == 1 else JointFormula(texts, tuple(parts))


def name_of_response(parts: Sequence[Formula], wanted: object, option: str = "response") -> str:
    """From its name as typed, or as the parameters have it."""
    names = {part.response.value.text: part.name for part in parts} | {
        part.name: part.name for part in parts if part.name
    }
    check_choice(option, wanted, names)
    return names[str(wanted)]


def _sorted(
    texts: Sequence[str], nl: bool, is_response: Callable[[str], bool]
) -> tuple[list[_Response], list[tuple[str, str]]]:
    """The responses, and each other parameter with the rest of its text."""
    sides = [None if number and CONSTANT.fullmatch(text) else sides_of(text) for number, text in enumerate(texts)]
    responses: list[_Response] = []
    others = []
    for text, pair in zip(texts, sides, strict=True):
        if pair is None:
            name, _, value = text.partition("=")
            others.append((name.strip(), f" = {value}"))
            continue
        left, right = pair
        is_read = nl and any(reads_any(each.right, [left.text]) for each in responses)
        is_sum = isinstance(left, Chain) and set(left.operators) == {"+"}
        if responses and (is_sum or (isinstance(left, Name) and (is_read or not is_response(left.name)))):
            others += [(name, f" ~ {right.source}") for name in parameters_in(left)]
        else:
            responses += _bound_together(left, right)
    if len(responses) > MOST_RESPONSES:
        raise FormulaError(f"A model takes up to {MOST_RESPONSES} responses, and this has {len(responses):,}.")
    return responses, others


def _bound_together(left: Node, right: Node) -> Iterator[_Response]:
    has_additions = isinstance(left, Chain) and is_bar(left)
    value = without_parentheses(left.children[0] if has_additions else left)
    additions = "".join(f" {sign} {node.source}" for sign, node in left.steps) if has_additions else ""  # type: ignore[attr-defined]
    is_bound = isinstance(value, Call) and value.function == "mvbind"
    if is_bound and (len(value.children) < 2 or value.keywords):  # type: ignore[attr-defined]
        raise FormulaError(f"{value.text!r} needs two or more responses, without names, as in mvbind(y1, y2).")
    return (_Response(each, additions, right) for each in (value.children if is_bound else [value]))


def _names(values: Sequence[Node]) -> list[str]:
    """As in brms they keep only letters and digits, unless that would make two alike.

    >>> _names([Name(each, each) for each in ("body_mass", "a.1", "a_1")])
    ['bodymass', 'a.1', 'a_1']
    """
    if twice := repeated([value.text for value in values]):
        raise FormulaError(
            f"The response {twice[0]!r} has two formulas. Join them, or copy its column under a new name."
        )
    plain = [re.sub(r"[\W_]", "", value.text) for value in values]
    return [
        own if own and own != "mu" and plain.count(own) == 1 else f"{each.text}{'_' * (own == 'mu')}"
        for own, each in zip(plain, values, strict=True)
    ]


def _routed(
    others: Iterable[tuple[str, str]], responses: Sequence[_Response], names: Sequence[str], nl: bool
) -> dict[str, list[str]]:
    """`sigma_y ~ x` goes to y. A plain `sigma ~ x` goes to all that have no formula of their own for it."""
    own: dict[str, list[tuple[str, str]]] = {name: [] for name in names}
    endings = {
        f"_{text}": name for name, each in zip(names, responses, strict=True) for text in (each.value.text, name)
    }
    common = []
    for parameter, rest in others:
        readers = [
            name for name, each in zip(names, responses, strict=True) if nl and reads_any(each.right, [parameter])
        ]
        if not readers and (ending := max(filter(parameter.endswith, endings), key=len, default="")):
            own[endings[ending]].append((parameter.removesuffix(ending), rest))
        else:
            common.append((parameter, rest, readers or names))
    taken = {name: {parameter for parameter, _ in own[name]} for name in names}
    for parameter, rest, receivers in common:
        for name in (name for name in receivers if parameter not in taken[name]):
            own[name].append((parameter, rest))
    return {name: [Name(each, each).source + rest for each, rest in own[name]] for name in names}


def _named(formula: Formula, name: str) -> Formula:
    return replace(formula, name=name, predictors=tuple(replace(each, owner=name) for each in formula.predictors))


def _with_latents(parts: list[Formula]) -> list[Formula]:
    """A response that reads one such variable gets them all, and the formulas that model them."""
    latents = tuple(_resolved(each, parts) for each in distinct([each for part in parts for each in part.latents]))
    sources = {each.label: each.source for each in latents if each.source is not None}
    try:
        graph = {part.name: [sources[each.label] for each in part.latents if each.label in sources] for part in parts}
        TopologicalSorter(graph).prepare()
    except CycleError:
        raise FormulaError(
            f"The responses under {listing(list(sources))} would each be imputed from itself. Remove one of them."
        ) from None

    def completed(part: Formula) -> Formula:
        others = (other for other in parts if other is not part and other.name in sources.values())
        return replace(part, latents=latents, predictors=(*part.predictors, *(x for y in others for x in y.predictors)))

    return [completed(part) if part.latents else part for part in parts]


def _resolved(latent: Latent, parts: Sequence[Formula]) -> Latent:
    if latent.function != "mi":
        return latent
    for part in parts:
        if part.response.value == latent.value and "mi" in part.additions:
            return replace(latent, noise=part.response.se, source=part.name)
    raise FormulaError(
        f"{latent.label} needs a model of {latent.value.text!r}, to impute it from. Add a formula such as "
        f"'{latent.value.source} | mi() ~ 1' to the list."
    )
