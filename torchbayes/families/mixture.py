"""Finite mixtures: p(y) = Σ theta_k p_k(y), with each component from any family of one number."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from torchbayes.errors import InputError, check_choice
from torchbayes.families.family import Family, Mask
from torchbayes.families.links import LINKS, Link
from torchbayes.families.parameter import Auxiliary
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.formula.syntax import Name
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, log
from torchbayes.numerics.special import log_sum_exp
from torchbayes.numerics.tails import Tails

MOST_COMPONENTS = 9  # So that a name's last digit says which one it belongs to.
WEIGHTS = "theta"


@dataclass(frozen=True)
class Mixture(Family):
    """Component k has the mean `mu<k>`, the weight `theta<k>`, and its family's other parameters with k after them."""

    components: tuple[Family, ...] = field(kw_only=True)
    # Whether the means' intercepts must rise, which tells the components apart. By default, if they are of one family.
    is_ordered: bool = field(default=None, kw_only=True)  # type: ignore[assignment]
    # If so the weights are a softmax of linear predictors, one of which is zero. Otherwise they are a simplex.
    has_modelled_weights: bool = field(default=False, kw_only=True)

    links = ("identity",)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "components", tuple(self.components))
        _check_can_be_mixed(self.components)
        if self.is_ordered is None:
            object.__setattr__(self, "is_ordered", self._is_of_one_family)

    @property
    def name(self) -> str:  # type: ignore[override]
        order = f', order = "{"mu" if self.is_ordered else "none"}"' * (self.is_ordered != self._is_of_one_family)
        return f"mixture({', '.join(Name(each.name, each.name).source for each in self.components)}{order})"

    @property
    def auxiliary(self) -> tuple[Auxiliary, ...]:  # type: ignore[override]
        return _parameters(self.components, self.has_modelled_weights)

    @property
    def shares(self) -> tuple[str, int] | None:  # type: ignore[override]
        return None if self.has_modelled_weights else (WEIGHTS, len(self.components))

    @property
    def share_names(self) -> tuple[str, ...]:
        return self.numbered(WEIGHTS)

    @property
    def response_kind(self) -> Any:  # type: ignore[override]
        return self.components[0].response_kind

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return self.components[0].discrete

    @property
    def support(self) -> tuple[float, float]:  # type: ignore[override]
        return max(each.support[0] for each in self.components), min(each.support[1] for each in self.components)

    @property
    def required_additions(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset().union(*(each.required_additions for each in self.components))

    @property
    def allowed_additions(self) -> frozenset[str]:
        """Truncating each component and truncating their sum are different models, and se() has no one sigma."""
        common = frozenset.intersection(*(each.allowed_additions for each in self.components))
        return (common | self.required_additions) - {"trunc", "se"}

    @property
    def has_tails(self) -> bool:
        return all(each.has_tails for each in self.components)

    @property
    def has_several_means(self) -> bool:
        return True

    @property
    def equation(self) -> str:  # type: ignore[override]
        return " + ".join(
            f"{WEIGHTS}{k} * {each.name}({', '.join(f'{name}{k}' for name in _names(each))})"
            for k, each in enumerate(self.components, start=1)
        )

    @property
    def chosen_links(self) -> dict[str, str]:
        numbered = enumerate(self.components, start=1)
        return {f"{name}{k}": link for k, each in numbered for name, link in each.chosen_links.items()}

    def numbered(self, name: str) -> tuple[str, ...]:
        return tuple(f"{name}{k}" for k in range(1, len(self.components) + 1))

    def with_link(self, parameter: str, link: str) -> Self:
        """A name without a number stands for that parameter of every component that has it."""
        names = [{*_names(each), *(f"{name}{k}" for name in _names(each))} for k, each in enumerate(self.components, 1)]
        check_choice("parameter of the mixture that has a link", parameter, set().union(*names))
        components = (
            each.with_link(parameter if parameter in _names(each) else parameter[:-1], link)
            if parameter in own
            else each
            for each, own in zip(self.components, names, strict=True)
        )
        return replace(self, components=tuple(components))

    def with_default_links(self) -> Self:
        return replace(self, components=tuple(each.with_default_links() for each in self.components))

    def link_of(self, name: str) -> Link:
        return LINKS["identity"] if name[:-1] == WEIGHTS else self.components[int(name[-1]) - 1].link_of(name[:-1])

    def of_mean(self, number: int) -> Family:
        return self.components[number]

    def for_formulas(self, parameters: tuple[str, ...]) -> Self:
        return replace(self, has_modelled_weights=bool(set(parameters) & set(self.numbered(WEIGHTS))))

    def for_response(self, response: Response) -> Self:
        return replace(self, components=tuple(each.for_response(response) for each in self.components))

    def split(self, row: Row) -> Iterator[tuple[Family, Row, Value]]:
        """Each component, with its row and the logarithm of its weight."""
        given, end = row.auxiliary[-len(self.components) :], 0
        total = log_sum_exp(given) if self.has_modelled_weights else None
        for family, eta, weight in zip(self.components, row.eta, given, strict=True):
            own = Row(eta, row.auxiliary[end : (end := end + len(family.auxiliary))], row.known)
            yield family, own, log(weight) if total is None else weight - total

    def log_density(self, y: Value, row: Row) -> Value:
        return log_sum_exp([log_weight + each.log_density(y, own) for each, own, log_weight in self.split(row)])

    def log_tails(self, y: Value, row: Row) -> Tails:
        parts = [[log_weight + tail for tail in each.log_tails(y, own)] for each, own, log_weight in self.split(row)]
        return Tails(*map(log_sum_exp, zip(*parts, strict=True)))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        parts, draws = list(self.split(row)), np.full(row.eta[0].shape, np.nan)
        below = np.cumsum([np.exp(log_weight) for _, _, log_weight in parts[:-1]], axis=0)
        chosen = (rng.random(draws.shape) > below).sum(axis=0)
        for number, (family, own, _) in enumerate(parts):
            mu, (low, high) = family.link.mean(own.eta), family.mu_range
            places = (chosen == number) & (low <= mu) & (mu <= high)
            draws[places] = family.draw(rng, own.map(lambda value: value[places]))  # noqa: B023
        return draws

    def mean(self, row: Row) -> Value:
        return sum(exp(log_weight) * each.mean(own) for each, own, log_weight in self.split(row))

    def variance(self, row: Row) -> Value:
        mean = self.mean(row)
        return sum(
            exp(log_weight) * (each.variance(own) + (each.mean(own) - mean) ** 2)
            for each, own, log_weight in self.split(row)
        )

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        for each in self.components:
            yield from each.violations(y, response)

    def stand_in(self, response: Response, number: int = 0) -> tuple[Family, Response]:
        return self.components[number].stand_in(response)

    def start(self, name: str, response: Response) -> float:
        return 0.0 if name[:-1] == WEIGHTS else self.components[int(name[-1]) - 1].start(name[:-1], response)

    def rough_mu(self, response: Response) -> Floats:
        return self.components[0].rough_mu(response)

    def default_scale_prior(self, response: Response) -> Any:
        return self.components[0].default_scale_prior(response)

    def rope_scale(self, response: Response) -> float:
        if len({(each.link, each.on_log_scale) for each in self.components}) > 1:
            raise InputError("The components of this mixture are on different scales, so give a range for the ROPE.")
        return self.components[0].rope_scale(response)

    @property
    def _is_of_one_family(self) -> bool:
        return len({type(each) for each in self.components}) == 1


def _names(family: Family) -> list[str]:
    return ["mu", *(each.name for each in family.auxiliary)]


@cache
def _parameters(components: tuple[Family, ...], has_modelled_weights: bool) -> tuple[Auxiliary, ...]:
    own = [_of_component(each, family, k) for k, family in enumerate(components, start=1) for each in family.auxiliary]
    weights = (
        Auxiliary(f"{WEIGHTS}{k}", "logistic(0, 1)", lower=-np.inf, fixed=0.0) for k in range(1, len(components) + 1)
    )
    return *own, *(weights if has_modelled_weights else ())


def _of_component(parameter: Auxiliary, family: Family, number: int) -> Auxiliary:
    """What the whole response says of a parameter, and what holds for its likelihood alone, does not carry over."""
    link = family.link_of(parameter.name)
    return replace(
        parameter,
        name=f"{parameter.name}{number}",
        default_prior=lambda _, response: parameter.prior(family, response),
        default_intercept_prior=lambda _, response: parameter.intercept_prior(family, response, link),
        estimate=None,
        is_shift=False,
        is_separate=False,
        precision_power=0,
    )


def _check_can_be_mixed(components: tuple[Family, ...]) -> None:
    if not 2 <= len(components) <= MOST_COMPONENTS:
        raise InputError(
            f"A mixture has 2 to {MOST_COMPONENTS} components, as in 'mixture(gaussian, gaussian)', "
            f"not {len(components)}."
        )
    for each in components:
        if each.has_categories or each.shares or isinstance(each, Mixture) or "dec" in each.allowed_additions:
            raise InputError(
                f"A mixture cannot have the family {each.name}. Its components must be counts or continuous, with a "
                "response of one number."
            )
    if len({(each.discrete, each.response_kind, each.has_points) for each in components}) > 1:
        raise InputError(
            "The components of a mixture must all be counts, all be continuous, or all have the same point masses: "
            "a probability cannot be weighed against a density."
        )
