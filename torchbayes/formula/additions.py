"""The syntax of a formula's left side: the response, and additions such as `trials()` and `cens()` after it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torchbayes.errors import FormulaError, listing, suggestion
from torchbayes.formula.functions import FALSE, columns_in, flag
from torchbayes.formula.interpreter import bind
from torchbayes.formula.syntax import Call, Chain, Node, without_parentheses
from torchbayes.formula.terms import is_bar


@dataclass(frozen=True)
class ResponseFormula:
    value: Node
    parts: tuple[tuple[str, Node], ...] = ()  # The columns in cbind(), with their names.
    additions: frozenset[str] = frozenset()
    trials: Node | None = None
    se: Node | None = None
    se_with_sigma: bool = False
    weights: Node | None = None
    cens: Node | None = None
    upper: Node | None = None
    lb: Node | None = None
    ub: Node | None = None
    dec: Node | None = None
    covariate: Node | None = None
    thres: Node | None = None
    thres_by: Node | None = None
    subset: Node | None = None

    @property
    def value_columns(self) -> list[str]:
        return _columns(*(part for _, part in self.parts)) if self.parts else _columns(self.value)

    @property
    def observed_columns(self) -> list[str]:
        """What only a likelihood reads, less the upper ends of intervals."""
        return self.value_columns * ("mi" not in self.additions) + _columns(
            self.weights, self.cens, self.dec, self.thres
        )

    @property
    def upper_columns(self) -> list[str]:
        return _columns(self.upper)

    @property
    def optional_columns(self) -> list[str]:
        """Under mi(): the response, and the sd of its error. They may have missing values."""
        return self.value_columns + _columns(self.se) if "mi" in self.additions else []

    @property
    def subset_columns(self) -> list[str]:
        return _columns(self.subset)

    @property
    def predictor_columns(self) -> list[str]:
        """What a prediction reads too."""
        return _columns(
            self.trials, None if "mi" in self.additions else self.se, self.lb, self.ub, self.covariate, self.thres_by
        )


def _columns(*nodes: Node | None) -> list[str]:
    return [name for node in nodes if node is not None for name in columns_in(node)]


def _with_se(response: ResponseFormula, x: Node, sigma: Node = FALSE) -> ResponseFormula:
    return replace(response, se=x, se_with_sigma=flag(sigma))


def _with_bounds(response: ResponseFormula, lb: Node | None = None, ub: Node | None = None) -> ResponseFormula:
    if lb is None and ub is None:
        raise FormulaError("trunc() needs a bound, as in trunc(lb = 0) or trunc(lb = 0, ub = 100).")
    return replace(response, lb=None if lb and lb.text == "-Inf" else lb, ub=None if ub and ub.text == "Inf" else ub)


def _with_covariate(response: ResponseFormula, x: Node) -> ResponseFormula:
    return replace(response, covariate=x)


# The arguments have brms's names.
_ADDITIONS: dict[str, Callable[..., ResponseFormula]] = {
    "trials": lambda response, x: replace(response, trials=x),
    "se": _with_se,
    "weights": lambda response, x: replace(response, weights=x),
    "cens": lambda response, x, y2=None: replace(response, cens=x, upper=y2),
    "trunc": _with_bounds,
    "dec": lambda response, x: replace(response, dec=x),
    "thres": lambda response, x=None, gr=None: replace(response, thres=x, thres_by=gr),
    "vreal": _with_covariate,
    "vint": _with_covariate,
    "subset": lambda response, x: replace(response, subset=x),
    "mi": lambda response, sdy=None: replace(response, se=sdy, se_with_sigma=True) if sdy else response,
}
_ONLY_IN_BRMS = frozenset({"bhaz", "cat", "index", "rate"})
_GIVE_KNOWN = frozenset({"trials", "se", "dec", "vreal", "vint"})


def read_response(node: Node) -> ResponseFormula:
    value, additions = node, []
    if isinstance(node, Chain) and is_bar(node):
        if node.operators != ("|",):
            raise FormulaError(f"In {node.text!r}, use one '|', as in y | trials(n) + weights(w).")
        value, rest = node.operands
        additions = list(rest.operands) if isinstance(rest, Chain) and set(rest.operators) == {"+"} else [rest]
    value = without_parentheses(value)
    response = ResponseFormula(value, _parts(value))
    for addition in additions:
        name = addition.function.removeprefix("resp_") if isinstance(addition, Call) else addition.text
        if name in _ONLY_IN_BRMS:
            raise FormulaError(f"brms has {name}() after the response, but it is not supported in torchbayes.")
        if not isinstance(addition, Call) or name not in _ADDITIONS:
            raise FormulaError(
                f"{addition.text!r} is not supported after the response.{suggestion(name, _ADDITIONS)} "
                f"Use {', '.join(f'{each}()' for each in _ADDITIONS)}, joined by '+'."
            )
        if name in response.additions:
            raise FormulaError(f"{name}() is given twice in {node.text!r}. Keep one.")
        response = replace(response, additions=response.additions | {name})
        response = _ADDITIONS[name](response, **bind(addition, _ADDITIONS[name]))
    if len(given := response.additions & _GIVE_KNOWN) > 1:
        raise FormulaError(f"A family takes only one of {listing(sorted(given))}. Keep the one that it needs.")
    if {"se", "mi"} <= response.additions:
        raise FormulaError("A response takes se() or mi(), not both. Give the sd of its error as mi(sd).")
    # Listing the columns checks every expression.
    _ = response.observed_columns, response.upper_columns, response.predictor_columns, response.optional_columns
    _ = response.subset_columns
    if not response.value_columns:
        raise FormulaError(f"The response {value.text!r} names no column. Put a name in backticks, not quotes.")
    return response


def _parts(value: Node) -> tuple[tuple[str, Node], ...]:
    if not (isinstance(value, Call) and value.function == "cbind"):
        return ()
    parts = (*((each.text, each) for each in value.arguments), *value.keywords)
    if len(dict(parts)) < max(len(parts), 2) or (value.arguments and value.keywords):
        raise FormulaError(f"{value.text!r} needs two or more different columns, with names for all or for none.")
    return parts
