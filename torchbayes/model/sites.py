"""The parameters of a regression: their brms names, the keys that set their priors, and those priors."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from torchbayes.errors import FormulaError, PriorError, listing, suggestion
from torchbayes.families import Auxiliary, Family
from torchbayes.formula.design import Design, GroupTerm, Predictor
from torchbayes.model.rough_fit import RoughFit
from torchbayes.model.widening import widened_location, widened_scale
from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior, flat, parse_prior

Role = Literal["intercept", "thresholds", "coefficient", "sd", "correlation", "auxiliary"]
Source = Literal["user", "default", "widened default"]
Widen = Callable[[Prior], Prior | None]  # From a default prior to a wider one, where the data need that.
RESPONSE_SITE = "y"


@dataclass(frozen=True, eq=False)
class Site:
    """One `pyro.sample` statement. It is a scalar, but for ordinal thresholds and correlation factors."""

    name: str
    role: Role
    parameter_names: tuple[str, ...]  # One for each unconstrained coordinate.
    prior: Prior
    source: Source
    bounds: tuple[float, float]  # The parameter's own. Its prior's may be narrower.

    @property
    def is_default(self) -> bool:
        return self.source != "user"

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


def build_sites(
    design: Design,
    family: Family,
    priors: Mapping[str, Prior],
    defaults: Mapping[str, Prior],
    sources: Mapping[str, Source],
) -> Sites:
    """`priors` are the user's, by key. `defaults`, by site name, stand in for the family's.

    `sources`, by site name, say where a saved fit's priors came from. No key reaches a site that had a default.
    """
    builder = _Builder(design, family, priors, defaults, sources)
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
        self,
        design: Design,
        family: Family,
        priors: Mapping[str, Prior],
        defaults: Mapping[str, Prior],
        sources: Mapping[str, Source],
    ) -> None:
        self.response, self.family, self.rough = design.response, family, RoughFit(design, family)
        self.priors, self.defaults, self.sources = priors, defaults, sources
        self.keys: dict[str, None] = {}
        self.class_keys: set[str] = set()

    @cached_property
    def default_sd(self) -> Prior:
        return self.family.default_scale_prior(self.response)

    def site(
        self,
        name: str,
        role: Role,
        default: Prior,
        *,
        widen: Widen | None = None,
        classes: tuple[str, ...] = (),
        parameter_names: tuple[str, ...] | None = None,
        bounds: tuple[float, float] = (-math.inf, math.inf),
    ) -> Site:
        names = parameter_names or (name,)
        keys = (*names, *classes) if len(names) == 1 and role != "thresholds" else classes
        self.keys.update(dict.fromkeys(reversed(keys)))
        self.class_keys.update(classes)
        key = next((key for key in keys if key in self.priors), None)
        prior, source = self.prior(name, key, default, widen)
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
        return Site(name, role, names, prior, source, bounds)

    def prior(self, name: str, key: str | None, default: Prior, widen: Widen | None) -> tuple[Prior, Source]:
        if key is not None and self.sources.get(name, "user") == "user":
            return self.priors[key], "user"
        if name in self.defaults:
            return self.defaults[name], self.sources.get(name, "default")
        if widen and (wider := widen(default)):
            return wider, "widened default"
        return default, "default"

    def auxiliary(self, parameter: Auxiliary) -> Site:
        default = parameter.default_prior(self.family, self.response)
        bounds = (parameter.lower, parameter.upper(self.response))
        widen = partial(widened_scale, estimates=self.rough.auxiliary(parameter))
        return self.site(parameter.name, "auxiliary", default, widen=widen, bounds=bounds)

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
            tuple(self.term(term, number, predictor.parameter) for number, term in enumerate(predictor.groups)),
        )

    def intercept(self, predictor: Predictor) -> Site:
        if predictor.parameter != "mu":
            parameter = next(each for each in self.family.auxiliary if each.name == predictor.parameter)
            default = parameter.default_intercept_prior(self.family, self.response)
            estimates = self.rough.auxiliary_intercept(parameter, predictor.groups)
            # On a logarithm, the tails of a t are weak in any unit, so no rough fit is needed.
            widen = None if default.kind == "student_t" else partial(widened_location, estimates=estimates)
            return self.site(f"Intercept_{parameter.name}", "intercept", default, widen=widen)
        default = self.family.default_intercept_prior(self.response, offset=float(predictor.offset.mean()))
        if self.family.response_kind != "ordinal":
            widen = partial(widened_location, estimates=self.rough.intercept(), spread=lambda: self.rough.eta_spread)
            return self.site("Intercept", "intercept", default, widen=widen)
        names = tuple(f"Intercept[{k}]" for k in range(1, len(self.response.levels)))
        return self.site("Intercept", "thresholds", default, classes=("Intercept",), parameter_names=names)

    def term(self, term: GroupTerm, number: int, parameter: str) -> TermSites:
        is_mean = parameter == "mu"
        label = term.group if is_mean else f"{term.group}__{parameter}"
        coefficients = [name if is_mean else f"{parameter}_{name}" for name in term.coefficients]

        # As in brms, `sd` stops at the mean's formula and `cor` does not, and every sd has the same default.
        sd_classes = (f"sd_{label}", "sd") if is_mean else (f"sd_{label}",)
        cor_classes = (f"cor_{label}", f"cor_{term.group}", "cor")
        sds = tuple(
            self.site(
                f"sd_{term.group}__{name}",
                "sd",
                self.default_sd,
                widen=partial(widened_scale, estimates=self.rough.group_sd(number, column)) if is_mean else None,
                classes=sd_classes,
                bounds=(0, math.inf),
            )
            for column, name in enumerate(coefficients)
        )
        correlations: list[Site | None] = []
        for end, size in zip(np.cumsum(term.blocks), term.blocks, strict=True):
            block = coefficients[end - size : end]
            pairs = tuple(f"cor_{term.group}__{block[j]}__{block[i]}" for i in range(size) for j in range(i))
            name = f"L_{label}" if len(term.blocks) == 1 else f"L_{term.group}__{block[0]}"
            correlations.append(
                self.site(name, "correlation", _DEFAULT_LKJ, classes=cor_classes, parameter_names=pairs)
                if pairs
                else None
            )
        return TermSites(label, sds, tuple(correlations))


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
