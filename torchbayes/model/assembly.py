"""Puts a regression's parts together from its design, with brms's names, prior keys and default priors."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from torchbayes.errors import FormulaError, PriorError, listing, suggestion
from torchbayes.families import Auxiliary, Family, Ordinal
from torchbayes.families.family import observed
from torchbayes.formula.design import CATEGORY_SPECIFIC, THRESHOLD_SETS, Design, Predictor, Special
from torchbayes.model.group_blocks import build_groups
from torchbayes.model.likelihood import (
    Constant,
    DistributionalParameter,
    Known,
    Learned,
    Likelihood,
    Modelled,
    RowThresholds,
    Shares,
)
from torchbayes.model.rough_fit import RoughFit
from torchbayes.model.sites import LinearPredictor, Sites
from torchbayes.model.widening import widened_location, widened_scale
from torchbayes.parameters import Ordered, PriorBook, Scalar, Simplex, Thresholds
from torchbayes.priors import Prior, flat, parse_prior
from torchbayes.terms import (
    SPECIAL_TERMS,
    ByThreshold,
    CategorySpecific,
    GroupEffects,
    OrdinalPopulation,
    Population,
    Shrunk,
    Term,
)

_EVEN = parse_prior("dirichlet(1)")


def build_sites(design: Design, family: Family, book: PriorBook) -> Sites:
    assembler = _Assembler(design, family, book)
    predictors = tuple(map(assembler.predictor, design.predictors))
    parameters = [assembler.parameter(each) for each in family.auxiliary]
    if isinstance(family, Ordinal):
        parameters.append(
            RowThresholds(family, tuple(each for each in predictors[0].terms if isinstance(each, ByThreshold)))
        )
    if family.shares:
        name, size = family.shares
        entries = tuple(f"{name}[{number}]" for number in range(1, size + 1))
        parameters.append(Shares(book.block(Simplex, name, _EVEN, parameter_names=entries, classes=(name,))))
    if numbers := family.learn(design.response):
        parameters.append(Learned(numbers))
    likelihood = Likelihood(family, design.means, tuple(parameters))
    sites = Sites(likelihood, predictors, tuple(assembler.groups.values()), tuple(book.keys))
    _check_names_are_distinct(sites, book.class_keys)
    return sites


class _Assembler:
    def __init__(self, design: Design, family: Family, book: PriorBook) -> None:
        self.design, self.response, self.family, self.book = design, design.response, family, book
        self.rough = {name: RoughFit.of_mean(design, family, number) for number, name in enumerate(design.means)}
        self.first_rough = self.rough[design.means[0]]
        if any(predictor.groups or predictor.specials for predictor in design.predictors):
            book.default_sd = family.default_scale_prior(self.response)
        order = [*design.means, *(each.name for each in family.auxiliary)]
        self.groups = build_groups(design, order, self.rough, book)

    @property
    def has_one_sigma(self) -> bool:
        is_modelled = any(predictor.parameter == "sigma" for predictor in self.design.predictors)
        is_absent = self.response.se is not None and not self.response.se_with_sigma
        return any(each.name == "sigma" for each in self.family.auxiliary) and not (is_modelled or is_absent)

    def parameter(self, definition: Auxiliary) -> DistributionalParameter:
        name, response = definition.name, self.response
        if any(predictor.parameter == name for predictor in self.design.predictors):
            return Modelled(self.family, name)
        if name == "sigma" and not self.has_one_sigma:
            return Known(self.family, name, 0.0)
        if definition.fixed is not None and not self.book.is_constant(name):
            return Known(self.family, name, definition.fixed)
        default, bounds = definition.prior(self.family, response), definition.bounds(response)
        widen = partial(widened_scale, estimates=self.first_rough.auxiliary(definition))
        return Constant(self.family, name, self.book.block(Scalar, name, default, widen=widen, bounds=bounds))

    def predictor(self, predictor: Predictor) -> LinearPredictor:
        specials = [self.special(each, predictor) for each in predictor.specials if each.label != THRESHOLD_SETS]
        population = self.population(predictor)
        if prior := self.shrinkage(predictor):
            has_sigma = predictor.is_mean and self.has_one_sigma
            specials.append(
                shrunk := Shrunk.build(prior, predictor, _suffix(predictor), population.centre, has_sigma=has_sigma)
            )
            population = replace(population, shrunk=shrunk)
        effects = (GroupEffects(self.groups[predictor.parameter, term.group], term.group) for term in predictor.groups)
        return LinearPredictor(predictor.parameter, population, (*specials, *effects))

    def shrinkage(self, predictor: Predictor) -> Prior | None:
        return self.book.shrinkage(_classes("b", predictor)) if predictor.coefficients else None

    def special(self, special: Special, predictor: Predictor) -> Term:
        if special.label == CATEGORY_SPECIFIC:
            return CategorySpecific.build(special, len(self.response.levels) - 1, self.book)
        return SPECIAL_TERMS[special.function](special, _suffix(predictor), self.book)

    def population(self, predictor: Predictor) -> Population:
        suffix, family = _suffix(predictor), self.family
        if predictor.is_mean and isinstance(family, Ordinal):
            return self.ordinal_population(predictor, family)
        intercept, slopes = self.intercept(predictor), self.slopes(predictor)
        if intercept is None:
            return Population(None, slopes, np.zeros(len(predictor.coefficients)), ())
        return Population(intercept, slopes, predictor.matrix.mean(axis=0), (f"b{suffix}_Intercept",))

    def slopes(self, predictor: Predictor) -> tuple[Scalar, ...]:
        if self.shrinkage(predictor):
            return ()
        suffix, classes = _suffix(predictor), _classes("b", predictor)
        return tuple(
            self.book.block(Scalar, f"b{suffix}_{name}", flat(), classes=classes) for name in predictor.coefficients
        )

    def intercept(self, predictor: Predictor) -> Scalar | None:
        if not predictor.has_intercept:
            return None
        name = f"Intercept{_suffix(predictor)}"
        if predictor.is_mean:
            default = self.family.default_intercept_prior(self.response, offset=float(predictor.offset.mean()))
            rough = self.rough[predictor.parameter]
            widen = partial(widened_location, estimates=rough.intercept(), spread=lambda: rough.eta_spread)
            return self.book.block(Scalar, name, default, widen=widen, classes=_classes("Intercept", predictor)[1:])
        definition, link = self.family.definition(predictor.parameter), self.family.link_of(predictor.parameter)
        default = definition.intercept_prior(self.family, self.response, link)
        # On a logarithm, the tails of a t are weak in any unit, so no rough fit is needed.
        if link.name == "log" and default.kind == "student_t":
            return self.book.block(Scalar, name, default)
        estimates = self.first_rough.auxiliary_intercept(
            definition, link, predictor.groups, is_positive=not default.is_unbounded
        )
        widen = partial(widened_location if default.is_unbounded else widened_scale, estimates=estimates)
        return self.book.block(Scalar, name, default, widen=widen)

    def ordinal_population(self, predictor: Predictor, family: Ordinal) -> OrdinalPopulation:
        response, blocks, guesses = self.response, [], []
        default = family.default_intercept_prior(response, offset=float(predictor.offset.mean()))
        levels = next((each.names for each in predictor.specials if each.label == THRESHOLD_SETS), ())
        for number, level in enumerate(levels or [""]):
            own = response.take(np.flatnonzero(response.threshold_set == number)) if levels else response
            counts = np.bincount(observed(own).astype(np.intp) - 1, own.weights, int(own.known[0]))
            name, prefix = (f"Intercept_{level}", f"{level},") if levels else ("Intercept", "")
            block = self.book.block(
                Ordered if family.has_ordered_thresholds else Thresholds,
                name,
                default,
                parameter_names=tuple(f"Intercept[{prefix}{k}]" for k in range(1, len(counts))),
                classes=tuple(dict.fromkeys((name, "Intercept"))),
                by_entry=True,
                anchor=int(np.abs(np.cumsum(counts[:-1]) - counts.sum() / 2).argmin()),
            )
            blocks.append(block)
            guesses.append(family.initial_thresholds(counts.astype(float) + 0.5))
        # As in brms, the predictors are not centred where the thresholds come in sets.
        centre = predictor.matrix.mean(axis=0) * (not levels)
        uncentred = tuple(f"b_{name}" for block in blocks for name in block.parameter_names)
        return OrdinalPopulation(
            blocks[0], self.slopes(predictor), centre, uncentred, tuple(blocks[1:]), tuple(guesses)
        )


def _suffix(predictor: Predictor) -> str:
    return "" if predictor.parameter == "mu" else f"_{predictor.parameter}"


def _classes(name: str, predictor: Predictor) -> tuple[str, ...]:
    """The plain name of a class reaches the mean of every category."""
    return tuple(dict.fromkeys((name + _suffix(predictor), *[name] * predictor.is_mean)))


def _check_names_are_distinct(sites: Sites, class_keys: set[str]) -> None:
    names = [name for block in sites for name in block.parameter_names]
    names += [name for predictor in sites.predictors for name in predictor.population.uncentred_names]
    names += [name for term in sites.terms if isinstance(term, Shrunk) for name in term.names]
    names += [group.effects_site for group in sites.groups]
    if clashes := [name for name, count in Counter([*names, *class_keys]).items() if count > 1]:
        raise FormulaError(
            f"The name {listing(clashes)} would stand for two things in this model. "
            "Rename the column or level that it comes from, or keep one of the two terms."
        )


def check_keys(priors: Mapping[str, Prior], sites: Sites) -> None:
    """Refuse a prior that reaches no parameter."""
    for key in priors:
        if key in sites.keys:
            continue
        for population in (predictor.population for predictor in sites.predictors):
            if population.shrunk and key in population.shrunk.names:
                raise PriorError(
                    f"{key!r} shares the prior {population.shrunk.prior}, and takes no other. Remove one of them."
                )
            if population.intercept and key in population.uncentred_names:
                centred = key.removeprefix("b_") if key.endswith("]") else population.intercept.name
                raise PriorError(
                    f"{key!r} takes no prior of its own. As in brms, set {centred!r}, the "
                    "intercept at the predictors' means, or write `0 + Intercept` in the formula to put a "
                    "prior on the intercept at zero."
                )
        raise PriorError(
            f"The prior key {key!r} matches no parameter of this model.{suggestion(key, sites.keys)} "
            f"Valid keys: {listing(sites.keys, limit=40)}."
        )
