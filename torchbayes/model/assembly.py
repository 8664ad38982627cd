"""Puts a regression's parts together from its design, with brms's names, prior keys and default priors."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from torchbayes.errors import FormulaError, PriorError, listing, suggestion
from torchbayes.families import Auxiliary, Family
from torchbayes.families.family import observed
from torchbayes.formula.design import Design, GroupTerm, Predictor
from torchbayes.model.likelihood import Absent, Constant, DistributionalParameter, Likelihood, Modelled, Thresholds
from torchbayes.model.rough_fit import RoughFit
from torchbayes.model.sites import LinearPredictor, Sites
from torchbayes.model.widening import widened_location, widened_scale
from torchbayes.parameters import Correlation, Ordered, PriorBook, Scalar
from torchbayes.priors import Prior, flat, parse_prior
from torchbayes.terms import SPECIAL_TERMS, GroupBlock, GroupEffects, OrdinalPopulation, Population

_DEFAULT_LKJ = parse_prior("lkj(1)")


def build_sites(design: Design, family: Family, book: PriorBook) -> Sites:
    assembler = _Assembler(design, family, book)
    predictors = tuple(map(assembler.predictor, design.predictors))
    parameters = [assembler.parameter(each) for each in family.auxiliary]
    if isinstance(population := predictors[0].population, OrdinalPopulation):
        parameters.append(Thresholds("thresholds", population))
    sites = Sites(Likelihood(family, tuple(parameters)), predictors, tuple(assembler.groups), tuple(book.keys))
    _check_names_are_distinct(sites, book.class_keys)
    return sites


class _Assembler:
    def __init__(self, design: Design, family: Family, book: PriorBook) -> None:
        self.design, self.response, self.family, self.book = design, design.response, family, book
        self.rough = RoughFit(design, family)
        self.groups: list[GroupBlock] = []

    @cached_property
    def default_sd(self) -> Prior:
        return self.family.default_scale_prior(self.response)

    def parameter(self, definition: Auxiliary) -> DistributionalParameter:
        name, response = definition.name, self.response
        if any(predictor.parameter == name for predictor in self.design.predictors):
            return Modelled(name, self.family)
        if name == "sigma" and response.se is not None and not response.se_with_sigma:
            return Absent(name)
        default, bounds = (
            definition.default_prior(self.family, response),
            (definition.lower, definition.upper(response)),
        )
        widen = partial(widened_scale, estimates=self.rough.auxiliary(definition))
        return Constant(name, self.book.block(Scalar, name, default, widen=widen, bounds=bounds))

    def predictor(self, predictor: Predictor) -> LinearPredictor:
        suffix = "" if predictor.parameter == "mu" else f"_{predictor.parameter}"
        population = self.population(predictor, suffix)
        specials = [SPECIAL_TERMS[each.function](each, suffix, self.book) for each in predictor.specials]
        blocks = [self.group(term, number, predictor.parameter) for number, term in enumerate(predictor.groups)]
        self.groups += blocks
        effects = (GroupEffects(block, term.group) for block, term in zip(blocks, predictor.groups, strict=True))
        return LinearPredictor(predictor.parameter, population, (*specials, *effects))

    def population(self, predictor: Predictor, suffix: str) -> Population:
        is_ordinal = predictor.parameter == "mu" and self.family.response_kind == "ordinal"
        intercept = self.thresholds(predictor) if is_ordinal else self.intercept(predictor)
        slopes = tuple(
            self.book.block(Scalar, f"b{suffix}_{name}", flat(), classes=(f"b{suffix}",))
            for name in predictor.coefficients
        )
        if intercept is None:
            return Population(None, slopes, np.zeros(len(slopes)), ())
        centre = predictor.matrix.mean(axis=0)
        uncentred = tuple(f"b{suffix}_{name.removesuffix(suffix)}" for name in intercept.parameter_names)
        if isinstance(intercept, Ordered):
            first_guess = self.family.initial_thresholds(self.response)  # type: ignore[attr-defined]
            return OrdinalPopulation(intercept, slopes, centre, uncentred, first_guess)
        return Population(intercept, slopes, centre, uncentred)

    def intercept(self, predictor: Predictor) -> Scalar | None:
        if not predictor.has_intercept:
            return None
        if predictor.parameter == "mu":
            default = self.family.default_intercept_prior(self.response, offset=float(predictor.offset.mean()))
            widen = partial(widened_location, estimates=self.rough.intercept(), spread=lambda: self.rough.eta_spread)
            return self.book.block(Scalar, "Intercept", default, widen=widen)
        definition = self.family.definition(predictor.parameter)
        default = definition.default_intercept_prior(self.family, self.response)
        widen = partial(widened_location, estimates=self.rough.auxiliary_intercept(definition, predictor.groups))
        # On a logarithm, the tails of a t are weak in any unit, so no rough fit is needed.
        is_weak = default.kind == "student_t"
        return self.book.block(Scalar, f"Intercept_{definition.name}", default, widen=None if is_weak else widen)

    def thresholds(self, predictor: Predictor) -> Ordered:
        response = self.response
        counts = np.bincount(observed(response).astype(np.intp) - 1, response.weights, len(response.levels))
        return self.book.block(
            Ordered,
            "Intercept",
            self.family.default_intercept_prior(response, offset=float(predictor.offset.mean())),
            parameter_names=tuple(f"Intercept[{k}]" for k in range(1, len(response.levels))),
            classes=("Intercept",),
            is_named=False,
            anchor=int(np.abs(np.cumsum(counts[:-1]) - counts.sum() / 2).argmin()),
        )

    def group(self, term: GroupTerm, number: int, parameter: str) -> GroupBlock:
        is_mean = parameter == "mu"
        label = term.group if is_mean else f"{term.group}__{parameter}"
        coefficients = [name if is_mean else f"{parameter}_{name}" for name in term.coefficients]

        # As in brms, `sd` stops at the mean's formula and `cor` does not, and every sd has the same default.
        sd_classes = (f"sd_{label}", "sd") if is_mean else (f"sd_{label}",)
        cor_classes = (f"cor_{label}", f"cor_{term.group}", "cor")
        sds = tuple(
            self.book.block(
                Scalar,
                f"sd_{term.group}__{name}",
                self.default_sd,
                widen=partial(widened_scale, estimates=self.rough.group_sd(number, column)) if is_mean else None,
                classes=sd_classes,
                bounds=(0, math.inf),
            )
            for column, name in enumerate(coefficients)
        )
        correlations: list[Correlation | None] = []
        for end, size in zip(np.cumsum(term.blocks), term.blocks, strict=True):
            run = coefficients[end - size : end]
            pairs = tuple(f"cor_{term.group}__{run[j]}__{run[i]}" for i in range(size) for j in range(i))
            name = f"L_{label}" if len(term.blocks) == 1 else f"L_{term.group}__{run[0]}"
            correlations.append(
                self.book.block(Correlation, name, _DEFAULT_LKJ, classes=cor_classes, parameter_names=pairs)
                if pairs
                else None
            )
        return GroupBlock(label, len(term.levels), sds, tuple(correlations))


def _check_names_are_distinct(sites: Sites, class_keys: set[str]) -> None:
    names = [name for block in sites for name in block.parameter_names]
    names += [name for predictor in sites.predictors for name in predictor.population.uncentred_names]
    names += [group.effects_site for group in sites.groups]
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
        for population in (predictor.population for predictor in sites.predictors):
            if population.intercept and key in population.uncentred_names:
                raise PriorError(
                    f"{key!r} takes no prior of its own. As in brms, set {population.intercept.name!r}, the "
                    "intercept at the predictors' means, or write `0 + Intercept` in the formula to put a "
                    "prior on the intercept at zero."
                )
        raise PriorError(
            f"The prior key {key!r} matches no parameter of this model.{suggestion(key, sites.keys)} "
            f"Valid keys: {listing(sites.keys, limit=40)}."
        )
