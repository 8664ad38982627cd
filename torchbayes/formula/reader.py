"""Reads the text of brms formulas into their parts, and checks all that can be checked without data."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchbayes.errors import FormulaError
from torchbayes.formula.additions import ResponseFormula, read_response
from torchbayes.formula.expression import Expression
from torchbayes.formula.functions import FUNCTIONS, columns_in
from torchbayes.formula.grouping import Grouping, label_of_id, read_grouping
from torchbayes.formula.interpreter import bind
from torchbayes.formula.latent import Latent, distinct, read_latent
from torchbayes.formula.matrix import repeated
from torchbayes.formula.series import SERIES, SeriesFormula, read_series
from torchbayes.formula.specials import data_arguments, is_special
from torchbayes.formula.syntax import MAX_LENGTH, Call, Chain, Name, Node, parse
from torchbayes.formula.terms import INTERCEPT, Expander, Term, Terms, is_bar, term_name

CONSTANT = re.compile(r"\s*(\w+)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Slopes:
    """The left side of one `(x | g)`."""

    terms: Terms
    correlated: bool


@dataclass(frozen=True)
class GroupFormula:
    """All the `(... | g)` of one grouping factor."""

    factors: Term
    slopes: tuple[Slopes, ...]
    options: Grouping

    @property
    def name(self) -> str:
        members = self.options.members
        return f"mm({','.join(each.text for each in members)})" if members else term_name(self.factors)


@dataclass(frozen=True)
class PredictorFormula:
    """The right side of one formula."""

    parameter: str
    population: Terms
    offsets: tuple[Node, ...]
    groups: tuple[GroupFormula, ...]
    specials: tuple[Call, ...]
    specific: Terms | None = None  # What is inside cs().
    noisy: Terms | None = None  # The terms that have me() or mi().
    series: SeriesFormula | None = None
    expression: Expression | None = None  # In place of all the terms, in a non-linear formula.
    is_nonlinear: bool = False  # Whether it is of a parameter of that.
    owner: str = ""  # See `Predictor`.

    @property
    def latents(self) -> list[Latent]:
        return [latent for node in (self.noisy.variables if self.noisy else ()) if (latent := read_latent(node))]

    @property
    def population_columns(self) -> list[str]:
        arguments = (argument for call in self.specials for argument in data_arguments(call))
        specific = self.specific.variables if self.specific else ()
        others = [node for node in (self.noisy.variables if self.noisy else ()) if not read_latent(node)]
        others += self.expression.data if self.expression else ()
        return _columns([*self.population.variables, *specific, *arguments, *others, *self.offsets])

    @property
    def slope_columns(self) -> list[str]:
        return _columns(x for group in self.groups for part in group.slopes for x in part.terms.variables)

    @property
    def group_columns(self) -> list[str]:
        return _columns(factor for group in self.groups for factor in (*group.factors, *group.options.variables))


@dataclass(frozen=True)
class Formula:
    """One response's formulas, read and checked. `parse_formula` makes one."""

    texts: tuple[str, ...]
    response: ResponseFormula = field(repr=False)
    predictors: tuple[PredictorFormula, ...] = field(repr=False)
    constants: tuple[tuple[str, float], ...] = field(default=(), repr=False)  # Such as "quantile = 0.25".
    # If it reads any, all the variables that the model has under me() and mi(). The `predictors` then end with those of
    # the responses that model them.
    latents: tuple[Latent, ...] = field(default=(), repr=False)
    name: str = field(default="", repr=False)  # Of the response, in a model of several.
    means: tuple[str, ...] = field(default=("mu",), repr=False)  # A mixture has one for each component.

    @property
    def parts(self) -> tuple["Formula", ...]:
        return (self,)

    @property
    def own_predictors(self) -> tuple[PredictorFormula, ...]:
        return tuple(predictor for predictor in self.predictors if predictor.owner == self.name)

    @property
    def series(self) -> SeriesFormula | None:
        return self.predictors[0].series

    @property
    def expression(self) -> Expression | None:
        return self.predictors[0].expression

    @property
    def parameters(self) -> tuple[str, ...]:
        """The family's parameters that have a formula, "mu" first."""
        return tuple(predictor.parameter for predictor in self.own_predictors if not predictor.is_nonlinear)

    @property
    def additions(self) -> frozenset[str]:
        """The names of those that follow the response, such as "trials"."""
        return self.response.additions

    @property
    def has_groups(self) -> bool:
        return any(predictor.groups for predictor in self.predictors)


def parse_formula(formula: str | Sequence[str], *, nl: bool = False) -> Formula:
    """Read a formula, or a list of the response's formula and one for each other parameter.

    With `nl`, the response's formula is an expression of any parameters that have formulas.

    >>> formula = parse_formula(["y | weights(w) ~ x + (x | g)", "sigma ~ x"])
    >>> formula.parameters, set(formula.additions), formula.has_groups
    (('mu', 'sigma'), {'weights'}, True)
    """
    texts = checked_texts(formula)
    expander = Expander()
    fixed = {text: found for text in texts[1:] if (found := CONSTANT.fullmatch(text))}
    (left, right), *others = (sides_of(text) for text in texts if text not in fixed)
    own = [sides for sides in others if sides[0].text == "mu"][: right.text == "1"]  # ["y ~ 1", "mu ~ x"]
    right, others = (own[0][1], [sides for sides in others if sides is not own[0]]) if own else (right, others)
    response, formulas = read_response(left), {}
    for name, terms in ((name, terms) for left, terms in others for name in parameters_in(left)):
        if name in formulas or name == "mu":
            raise FormulaError(f"There are two formulas for {name!r}. Join them into one.")
        formulas[name] = terms
    expression = Expression.read(right, formulas) if nl and reads_any(right, formulas) else None
    try:
        predictors = {
            "mu": PredictorFormula("mu", Terms(False, ()), (), (), (), expression=expression)
            if expression
            else _predictor("mu", right, expander)
        }
    except FormulaError as error:
        if reads_any(right, formulas):
            raise FormulaError(f"{error} If this is a non-linear formula, pass nl=True.") from None
        raise
    for name, terms in formulas.items():
        predictor = _predictor(name, terms, expander)
        predictors[name] = _uncentred(predictor) if expression and name in expression.parameters else predictor
        if predictor.series:
            raise FormulaError(f"{predictor.series.text} belongs in the response's own linear formula, not {name}'s.")
    if (response.value,) in predictors["mu"].population.terms:
        raise FormulaError(f"The response {response.value.text!r} is also a predictor. Remove it from the right.")
    constants = tuple((found[1], float(found[2])) for found in fixed.values())
    if twice := repeated([*predictors, *(name for name, _ in constants)]):
        raise FormulaError(f"There are two formulas for {twice[0]!r}. Keep one.")
    latents = distinct([latent for predictor in predictors.values() for latent in predictor.latents])
    return Formula(texts, response, tuple(predictors.values()), constants, latents)


def checked_texts(formula: str | Sequence[str]) -> tuple[str, ...]:
    texts = (formula,) if isinstance(formula, str) else formula
    if not isinstance(texts, Sequence) or not texts or not all(isinstance(text, str) for text in texts):
        raise FormulaError("The formula must be a string such as 'y ~ x', or a list such as ['y ~ x', 'sigma ~ x'].")
    if (length := sum(map(len, texts))) > MAX_LENGTH:
        raise FormulaError(f"The formula has {length:,} characters; the limit is {MAX_LENGTH:,}. Shorten it.")
    return tuple(texts)


def parameters_in(left: Node) -> list[str]:
    """From `sigma` or `a + b`."""
    names = left.operands if isinstance(left, Chain) and set(left.operators) == {"+"} else (left,)
    if not all(isinstance(each, Name) for each in names):
        raise FormulaError(
            f"Each formula after the first is for a parameter, as in 'sigma ~ x', or for another response; "
            f"{left.text!r} is neither. Put the response's formula first."
        )
    return [each.text for each in names]


def reads_any(node: Node, names: Collection[str]) -> bool:
    return node.name in names if isinstance(node, Name) else any(reads_any(child, names) for child in node.children)


def _uncentred(predictor: PredictorFormula) -> PredictorFormula:
    """As in brms, the intercept of a non-linear parameter is a coefficient like any other."""
    terms = predictor.population
    if terms.has_intercept:
        terms = replace(terms, has_intercept=False, terms=((INTERCEPT,), *terms.terms))
    return replace(predictor, population=terms, is_nonlinear=True)


def _columns(nodes: Iterable[Node]) -> list[str]:
    return [name for node in dict.fromkeys(nodes) if node != INTERCEPT for name in columns_in(node)]


def sides_of(text: str) -> tuple[Node, ...]:
    tree = None if text.lstrip().startswith("~") else parse(text)
    if not isinstance(tree, Chain) or tree.operators != ("~",):
        raise FormulaError(f"{text[:200]!r} must have one '~', between a response and its terms: 'y ~ x'.")
    return tree.operands


def _offset(call: Call) -> Node:
    argument = bind(call, FUNCTIONS["I"])["x"]
    columns_in(argument)
    return argument


def _predictor(parameter: str, node: Node, expander: Expander) -> PredictorFormula:
    everything = expander.expand(node)
    population, offsets, specials = [], [], []
    specific: list[Term] = []
    noisy, series = [], []
    groups: dict[object, GroupFormula] = {}
    for term in everything.terms:
        match term:
            case (Chain() as bar,) if is_bar(bar):
                for group in _groups(bar, expander):
                    key = frozenset(group.factors), group.options.members
                    earlier = groups.get(key, replace(group, slopes=()))
                    if earlier.options != group.options:
                        raise FormulaError(
                            f"Group {group.name!r} is in two terms with different options. Copy its column under "
                            "another name, and use that in one of them."
                        )
                    groups[key] = replace(earlier, slopes=earlier.slopes + group.slopes)
            case (Call(function="offset") as call,):
                offsets.append(_offset(call))
            case (Call(function="cs" | "cse") as call,):
                specific += _checked(expander.expand(bind(call, FUNCTIONS["I"])["x"])).terms
            case (Call() as call,) if is_special(call):
                _columns(data_arguments(call))
                specials.append(call)
            case (Call() as call,) if call.function in SERIES:
                series.append(read_series(call))
            case _ if any(map(read_latent, term)):
                _columns(node for node in term if not read_latent(node))
                noisy.append(term)
            case _:
                population.append(term)
    if len(series) > 1:
        raise FormulaError(
            f"A response can have one of {series[0].text} and {series[1].text}. For both parts, use arma()."
        )
    return PredictorFormula(
        parameter,
        _checked(replace(everything, terms=tuple(population))),
        tuple(offsets),
        tuple(sorted(groups.values(), key=lambda group: (group.name.casefold(), group.name))),
        tuple(specials),
        Terms(True, tuple(sorted(dict.fromkeys(specific), key=len))) if specific else None,
        Terms(True, tuple(noisy)) if noisy else None,
        series[0] if series else None,
    )


def _groups(bar: Chain, expander: Expander) -> list[GroupFormula]:
    if len(bar.operands) > 2 and bar.operators != ("|", "|"):
        raise FormulaError(f"({bar.text}) has too many bars. Write (x | g), (x || g) or (x | p | g).")
    shared_as = label_of_id(bar.operands[1]) if len(bar.operands) == 3 else None
    slopes = _checked(expander.expand(bar.operands[0]))
    if not slopes.has_intercept and not slopes.terms:
        raise FormulaError(f"({bar.text}) has no coefficients. For an intercept in each group, write (1 | g).")
    groups = []
    for written in _factor_terms(bar.operands[-1], bar, expander):
        factor, options, may_correlate = read_grouping(written[0]) if len(written) == 1 else (None, Grouping(), True)
        _columns(options.variables)
        options, may_correlate = (
            replace(options, shared_as=shared_as or options.shared_as),
            may_correlate and "||" not in bar.operators,
        )
        if options.shared_as and (options.by or options.is_student or not may_correlate):
            raise FormulaError(
                f"In ({bar.text}), effects that are correlated across formulas cannot have by, dist or cor = FALSE. "
                "Remove one or the other."
            )
        terms = (
            [()]
            if options.members
            else [written]
            if factor in (None, *written)
            else _factor_terms(factor, bar, expander)
        )
        for term in terms:
            _checked(Terms(True, (term,)))
            groups.append(GroupFormula(term, (Slopes(slopes, may_correlate),), options))
    expander.reserve(len(slopes.terms) * (len(groups) - 1))
    return groups


def _factor_terms(node: Any, bar: Chain, expander: Expander) -> Sequence[Term]:
    factors = expander.expand(node)
    if not factors.has_intercept or not factors.terms:
        raise FormulaError(f"({bar.text}) needs a grouping column after the bar, as in (1 | g).")
    _columns(factors.removed)
    return factors.terms


def _checked(terms: Terms) -> Terms:
    for variable in terms.variables + terms.removed:
        if is_bar(variable):
            raise FormulaError(
                f"({variable.text}) cannot be removed, or be part of another term. Add it with '+', "
                "and write nested groups as (1 | a/b)."
            )
        columns_in(variable)
    if terms.has_intercept and INTERCEPT in terms.variables:
        raise FormulaError("'Intercept' names the uncentred intercept. Write '0 + Intercept', or rename the column.")
    return terms
