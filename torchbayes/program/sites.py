"""The parameters of a regression: their brms names, the keys that set their priors, and those priors."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from torchbayes.errors import FormulaError, PriorError, listing, suggestion
from torchbayes.families import Auxiliary, Family
from torchbayes.formula.design import Design, Floats, GroupTerm, Predictor
from torchbayes.priors import Prior, flat, parse_prior

Role = Literal["intercept", "thresholds", "coefficient", "sd", "correlation", "auxiliary"]
RESPONSE_SITE = "y"


@dataclass(frozen=True, eq=False)
class Site:
    """One `pyro.sample` statement. It is a scalar, but for ordinal thresholds and correlation factors."""

    name: str
    role: Role
    parameter_names: tuple[str, ...]  # One for each unconstrained coordinate.
    prior: Prior
    is_default: bool
    bounds: tuple[float, float]  # The parameter's own. Its prior's may be narrower.

    @property
    def size(self) -> int:
        return len(self.parameter_names)

    @property
    def dimension(self) -> int:
        """Of a correlation matrix with `size` pairs."""
        return math.isqrt(2 * self.size) + 1


@dataclass(frozen=True, eq=False)
class TermSites:
    """The parameters of one grouping factor in one linear predictor."""

    label: str  # "Subject", or "Subject__sigma". The effects are `r_<label>`, standardised `z_<label>`.
    sds: tuple[Site, ...]
    correlations: tuple[Site | None, ...]  # One for each block; None where the block has one coefficient.

    @property
    def standard_site(self) -> str:
        return f"z_{self.label}"


@dataclass(frozen=True, eq=False)
class PredictorSites:
    """The parameters of one linear predictor."""

    intercept: Site | None  # At `centre`. An ordinal model's thresholds take its place.
    uncentred_names: tuple[str, ...]  # The same at zero: `b_Intercept`.
    centre: Floats  # (coefficient,); zeros where there is no intercept.
    coefficients: tuple[Site, ...]
    terms: tuple[TermSites, ...]


@dataclass(frozen=True, eq=False)
class Sites:
    predictors: tuple[PredictorSites, ...]  # As in the design.
    auxiliary: tuple[Site, ...]  # The family's parameters that have no formula.
    keys: tuple[str, ...]  # Every key that can set a prior.

    @property
    def terms(self) -> tuple[TermSites, ...]:
        return tuple(term for predictor in self.predictors for term in predictor.terms)

    def __iter__(self) -> Iterator[Site]:
        """In the order of the unconstrained vector: the scales first, since the rest depend on them."""
        yield from self.auxiliary
        yield from (site for term in self.terms for site in term.sds)
        yield from (site for term in self.terms for site in term.correlations if site)
        for predictor in self.predictors:
            yield from filter(None, (predictor.intercept, *predictor.coefficients))


def build_sites(design: Design, family: Family, priors: Mapping[str, Prior], defaults: Mapping[str, Prior]) -> Sites:
    """`priors` are the user's, by key. `defaults`, by site name, stand in for the family's."""
    builder = _Builder(design, family, priors, defaults)
    modelled = {predictor.parameter for predictor in design.predictors}
    if design.response.se is not None and not design.response.se_with_sigma:
        modelled.add("sigma")
    sites = Sites(
        tuple(builder.predictor(predictor) for predictor in design.predictors),
        tuple(builder.auxiliary(parameter) for parameter in family.auxiliary if parameter.name not in modelled),
        tuple(builder.keys),
    )
    _check_names_are_distinct(sites, builder.class_keys)
    return sites


class _Builder:
    """Makes sites, and notes every key that could have set a prior."""

    def __init__(
        self, design: Design, family: Family, priors: Mapping[str, Prior], defaults: Mapping[str, Prior]
    ) -> None:
        self.response, self.family, self.priors, self.defaults = design.response, family, priors, defaults
        self.keys: dict[str, None] = {}
        self.class_keys: set[str] = set()

    def site(
        self,
        name: str,
        role: Role,
        default: Prior,
        *,
        classes: tuple[str, ...] = (),
        parameter_names: tuple[str, ...] | None = None,
        bounds: tuple[float, float] = (-math.inf, math.inf),
    ) -> Site:
        names = parameter_names or (name,)
        keys = (*names, *classes) if len(names) == 1 and role != "thresholds" else classes
        self.keys.update(dict.fromkeys(reversed(keys)))
        self.class_keys.update(classes)
        key = next((key for key in keys if key in self.priors), None)
        prior = self.defaults.get(name, default) if key is None else self.priors[key]
        if role == "correlation" and prior.kind != "lkj":
            raise PriorError(f"The prior for {key!r} must be an LKJ prior, such as 'lkj(2)', not {prior}.")
        if role != "correlation" and prior.kind == "lkj":
            raise PriorError(f"{prior} is a prior for correlations, and {key!r} is not one. Use the key 'cor'.")
        if role == "thresholds" and (math.isfinite(prior.lower) or math.isfinite(prior.upper)):
            raise PriorError(f"Thresholds need an unbounded prior, such as 'normal(0, 5)', not {prior}.")
        if role != "correlation":
            try:
                prior = prior.truncated(*bounds)
            except PriorError as error:
                raise PriorError(f"The prior for {key!r} does not suit {name}. {error}") from None
        return Site(name, role, names, prior, key is None, bounds)

    def auxiliary(self, parameter: Auxiliary) -> Site:
        default = parameter.default_prior(self.family, self.response)
        bounds = (parameter.lower, parameter.upper(self.response))
        return self.site(parameter.name, "auxiliary", default, bounds=bounds)

    def predictor(self, predictor: Predictor) -> PredictorSites:
        suffix = "" if predictor.parameter == "mu" else f"_{predictor.parameter}"
        intercept = self.intercept(predictor) if predictor.has_intercept else None
        return PredictorSites(
            intercept,
            tuple(f"b{suffix}_{name.removesuffix(suffix)}" for name in intercept.parameter_names) if intercept else (),
            predictor.matrix.mean(axis=0) if intercept else np.zeros(len(predictor.coefficients)),
            tuple(
                self.site(f"b{suffix}_{name}", "coefficient", flat(), classes=(f"b{suffix}",))
                for name in predictor.coefficients
            ),
            tuple(self.term(term, predictor.parameter) for term in predictor.groups),
        )

    def intercept(self, predictor: Predictor) -> Site:
        if predictor.parameter != "mu":
            parameter = next(each for each in self.family.auxiliary if each.name == predictor.parameter)
            default = parameter.default_intercept_prior(self.family, self.response)
            return self.site(f"Intercept_{parameter.name}", "intercept", default)
        default = self.family.default_intercept_prior(self.response, offset=float(predictor.offset.mean()))
        if self.family.response_kind != "ordinal":
            return self.site("Intercept", "intercept", default)
        names = tuple(f"Intercept[{k}]" for k in range(1, len(self.response.levels)))
        return self.site("Intercept", "thresholds", default, classes=("Intercept",), parameter_names=names)

    def term(self, term: GroupTerm, parameter: str) -> TermSites:
        is_mean = parameter == "mu"
        label = term.group if is_mean else f"{term.group}__{parameter}"
        coefficients = [name if is_mean else f"{parameter}_{name}" for name in term.coefficients]

        def classes(kind: str) -> tuple[str, ...]:
            return (f"{kind}_{label}", kind) if is_mean else (f"{kind}_{label}",)

        default = self.family.default_scale_prior(self.response) if is_mean else _DEFAULT_SCALE
        sds = tuple(
            self.site(f"sd_{term.group}__{name}", "sd", default, classes=classes("sd"), bounds=(0, math.inf))
            for name in coefficients
        )
        correlations: list[Site | None] = []
        for end, size in zip(np.cumsum(term.blocks), term.blocks, strict=True):
            block = coefficients[end - size : end]
            pairs = tuple(f"cor_{term.group}__{block[j]}__{block[i]}" for i in range(size) for j in range(i))
            name = f"L_{label}" if len(term.blocks) == 1 else f"L_{term.group}__{block[0]}"
            correlations.append(
                self.site(name, "correlation", _DEFAULT_LKJ, classes=classes("cor"), parameter_names=pairs)
                if pairs
                else None
            )
        return TermSites(label, sds, tuple(correlations))


_DEFAULT_SCALE = parse_prior("student_t(3, 0, 2.5)")
_DEFAULT_LKJ = parse_prior("lkj(1)")


def _check_names_are_distinct(sites: Sites, class_keys: set[str]) -> None:
    names = [name for site in sites for name in site.parameter_names]
    names += [name for predictor in sites.predictors for name in predictor.uncentred_names]
    names += [f"r_{term.label}" for term in sites.terms]
    if clashes := [name for name, count in Counter([*names, *class_keys]).items() if count > 1]:
        raise FormulaError(
            f"The name {listing(clashes)} would stand for two things in this model. "
            "Rename the column or level that it comes from."
        )


def check_keys(priors: Mapping[str, Prior], sites: Sites) -> None:
    """Refuse a prior that reaches no parameter."""
    for key in priors:
        if key in sites.keys:
            continue
        for predictor in sites.predictors:
            if predictor.intercept and key in predictor.uncentred_names:
                raise PriorError(
                    f"{key!r} takes no prior of its own. As in brms, set {predictor.intercept.name!r}, the "
                    "intercept at the predictors' means, or write `0 + Intercept` in the formula to put a "
                    "prior on the intercept at zero."
                )
        raise PriorError(
            f"The prior key {key!r} matches no parameter of this model.{suggestion(key, sites.keys)} "
            f"Valid keys: {listing(sites.keys, limit=40)}."
        )
