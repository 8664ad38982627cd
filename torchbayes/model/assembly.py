"""Puts a regression's parts together from its design, with brms's names, prior keys and default priors."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from torchbayes.errors import FormulaError, PriorError, listing, suggestion
from torchbayes.families import Auxiliary, Family, Mixture, Ordinal
from torchbayes.families.family import observed
from torchbayes.formula.design import CATEGORY_SPECIFIC, THRESHOLD_SETS, Design, Predictor, Special
from torchbayes.formula.latent import MEASUREMENTS
from torchbayes.model.group_blocks import GroupPart, build_groups, leading_dispersions, standard_block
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
from torchbayes.model.true_values import Imputed, NoiseFree
from torchbayes.model.widening import widened_location, widened_scale
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Correlation, Ordered, PriorBook, Scalar, Simplex, Thresholds
from torchbayes.priors import Prior, flat, parse_prior
from torchbayes.terms import (
    SPECIAL_TERMS,
    ByThreshold,
    CategorySpecific,
    ComponentPopulation,
    GroupBlock,
    GroupEffects,
    Nonlinear,
    OrdinalPopulation,
    Population,
    Shrunk,
    Term,
)
from torchbayes.terms.series import Series, build_series

_EVEN = parse_prior("dirichlet(1)")


def build_sites(
    whole: Design, designs: Sequence[Design], families: Sequence[Family], book: PriorBook, *, rescor: bool
) -> Sites:
    """`designs` are the responses' own, from whose rows the default priors and the centring come."""
    common: dict[str, Scalar] | None = {} if rescor else None
    assemblers = [_Assembler(design, family, book, common) for design, family in zip(designs, families, strict=True)]
    parts = [part for each in assemblers for part in each.group_parts()]
    leading = leading_dispersions(parts)
    groups = build_groups(parts, leading, book)
    predictors = {label: own for each in assemblers for label, own in each.predictors(groups).items()}
    likelihoods = tuple(each.likelihood(predictors) for each in assemblers)
    latents = [rows for rows in whole.predictors if rows.label not in predictors]
    groups |= {(rows.label, term.group): standard_block(term) for rows in latents for term in rows.groups}
    predictors |= _of_latents(latents, groups, likelihoods, book)
    correlation = _residual_correlation([each.label for each in likelihoods], book) if rescor else None
    sites = Sites(
        likelihoods,
        tuple(
            replace(predictors[rows.label], parameter=rows.parameter, leads=rows.label in leading)
            for rows in whole.predictors
        ),
        tuple(groups[rows.label, term.group] for rows in whole.predictors for term in rows.groups),
        tuple(book.keys),
        correlation,
    )
    _check_names_are_distinct(sites, book.class_keys)
    return sites


def in_family_order(predictors: Iterable[Predictor], family: Family) -> list[Predictor]:
    """One response's: the means, the family's parameters in its order, and then the non-linear ones, as in brms."""
    names = [each.name for each in family.auxiliary]
    return sorted(
        predictors,
        key=lambda rows: -1 if rows.is_mean else len(names) if rows.is_nonlinear else names.index(rows.role),
    )


def _of_latents(
    latents: Sequence[Predictor],
    groups: Mapping[tuple[str, str], GroupBlock],
    likelihoods: Sequence[Likelihood],
    book: PriorBook,
) -> Iterator[tuple[str, LinearPredictor]]:
    """The variables in `me()` that have a true value for the same units are correlated. The first holds their term."""
    sets: dict[object, list[Predictor]] = defaultdict(list)
    for rows in latents:
        latent = rows.special(MEASUREMENTS).details
        sets[latent.by if latent.source is None else latent.label].append(rows)
    for together in sets.values():
        own = tuple(rows.special(MEASUREMENTS).details for rows in together)
        source = next((each for each in likelihoods if each.label == own[0].source), None)
        term = Imputed(own, source) if source else NoiseFree.build(own, together, book)
        for rows in together:
            effects = [GroupEffects(groups[rows.label, each.group], each.group) for each in rows.groups]
            terms = (*effects, *[term] * (rows is together[0]))
            yield rows.label, LinearPredictor(rows.parameter, Population(None, (), np.zeros(0), ()), terms, rows.label)


def _residual_correlation(names: Sequence[str], book: PriorBook) -> Correlation:
    pairs = tuple(f"rescor__{names[j]}__{names[i]}" for i in range(len(names)) for j in range(i))
    return book.block(Correlation, "Lrescor", parse_prior("lkj(1)"), classes=("rescor",), parameter_names=pairs)


class _Assembler:
    """One response's parts. Under `rescor`, the blocks that all responses have in `common` are kept there."""

    def __init__(self, whole: Design, family: Family, book: PriorBook, common: dict[str, Scalar] | None) -> None:
        label = whole.response.label
        own = tuple(rows for rows in whole.predictors if rows.owner == label and not rows.is_latent)
        design = self.design = replace(whole, predictors=own)
        self.response, self.family, self.book, self.common = design.response, family, book, common
        self.suffix = f"_{label}" * bool(label)
        self.rough = {name: RoughFit.of_mean(design, family, number) for number, name in enumerate(design.means)}
        self.first_rough = self.rough[design.means[0]]
        self.series: Series | None = None

    @cached_property
    def default_sd(self) -> Prior:
        return self.family.default_scale_prior(self.response)

    @property
    def has_one_sigma(self) -> bool:
        is_modelled = any(predictor.parameter == "sigma" for predictor in self.design.predictors)
        is_absent = self.response.se is not None and not self.response.se_with_sigma
        return any(each.name == "sigma" for each in self.family.auxiliary) and not (is_modelled or is_absent)

    def group_parts(self) -> Iterator[GroupPart]:
        dispersions = {each.name for each in self.family.auxiliary if each.precision_power}
        for rows in in_family_order(self.design.predictors, self.family):
            rough, is_dispersion = self.rough.get(rows.parameter), rows.role in dispersions and not rows.is_of_location
            for number in range(len(rows.groups)):
                yield GroupPart(rows, number, self.response, rough, self.default_sd, is_dispersion)

    def likelihood(self, predictors: Mapping[str, LinearPredictor]) -> Likelihood:
        family, parameters = self.family, [self.parameter(each) for each in self.family.auxiliary]
        if isinstance(family, Ordinal):
            terms = predictors[self.design.predictors[0].label].terms
            parameters.append(RowThresholds(family, tuple(each for each in terms if isinstance(each, ByThreshold))))
        if family.shares:
            name = family.shares[0]
            entries = tuple(
                each.replace(name, name + self.suffix) if "[" in each else each + self.suffix
                for each in family.share_names
            )
            classes = tuple(dict.fromkeys((name + self.suffix, name)))
            block = self.book.block(Simplex, name + self.suffix, _EVEN, parameter_names=entries, classes=classes)
            parameters.append(Shares(block))
        if numbers := family.learn(self.response):
            parameters.append(Learned(numbers))
        return Likelihood(family, self.design.means, tuple(parameters), self.response.label, self.series)

    def parameter(self, definition: Auxiliary) -> DistributionalParameter:
        name, response = definition.name, self.response
        if any(predictor.parameter == name for predictor in self.design.predictors):
            return Modelled(self.family, name)
        if name == "sigma" and not self.has_one_sigma:
            return Known(self.family, name, 0.0)
        if definition.fixed is not None and not self.book.is_constant(name + self.suffix):
            return Known(self.family, name, definition.fixed)
        default, bounds = definition.prior(self.family, response), definition.bounds(response)
        if name == "nu" and self.common is not None:
            if name not in self.common:
                self.common[name] = self.book.block(Scalar, name, default, bounds=bounds)
            return Constant(self.family, name, self.common[name])
        widen = partial(widened_scale, estimates=self.first_rough.auxiliary(definition))
        # `sigma` reaches that of every response and of every component.
        plain = name[:-1] if isinstance(self.family, Mixture) else name
        classes = tuple(
            dict.fromkeys(each for each in (plain + self.suffix, name, plain) if each != name + self.suffix)
        )
        block = self.book.block(Scalar, name + self.suffix, default, widen=widen, bounds=bounds, classes=classes)
        return Constant(self.family, name, block)

    def predictors(self, groups: Mapping[tuple[str, str], GroupBlock]) -> dict[str, LinearPredictor]:
        """By label."""
        pairs = [(rows, self.predictor(rows, groups)) for rows in self.design.predictors]
        fixed = frozenset(
            rows.role
            for rows, own in pairs
            if rows.is_nonlinear and not (rows.groups or any(block.size for term in own.terms for block in term.blocks))
        )

        def told(term: Term) -> Term:
            return replace(term, fixed=fixed) if isinstance(term, Nonlinear) else term

        return {rows.label: replace(own, others=tuple(map(told, own.others))) for rows, own in pairs}

    def predictor(self, predictor: Predictor, groups: Mapping[tuple[str, str], GroupBlock]) -> LinearPredictor:
        specials = [self.special(each, predictor) for each in predictor.specials if each.label != THRESHOLD_SETS]
        population = self.population(predictor)
        if prior := self.shrinkage(predictor):
            sigma = f"sigma{self.suffix}" if predictor.is_mean and self.has_one_sigma else None
            specials.append(
                shrunk := Shrunk.build(prior, predictor, _suffix(predictor), population.centre, sigma=sigma)
            )
            population = replace(population, shrunk=shrunk)
        if predictor.series:
            specials.append(series := build_series(predictor.series, self.response, self.suffix, self.book))
            self.series = series
        effects = (GroupEffects(groups[predictor.label, term.group], term.group) for term in predictor.groups)
        own = LinearPredictor(predictor.parameter, population, (*specials, *effects), predictor.label)
        if predictor.is_nonlinear:
            _check_priors_are_proper(own, predictor)
        return own

    def shrinkage(self, predictor: Predictor) -> Prior | None:
        return self.book.shrinkage(_classes("b", predictor)) if predictor.coefficients else None

    def special(self, special: Special, predictor: Predictor) -> Term:
        suffix, book = _suffix(predictor), self.book
        book.default_sd, book.endings = self.default_sd, _classes("", predictor)
        if special.label == CATEGORY_SPECIFIC:
            term: Term = CategorySpecific.build(special, len(self.response.levels) - 1, suffix, book)
        else:
            term = SPECIAL_TERMS[special.function](special, suffix, book)
        book.endings = ("",)
        return term

    def population(self, predictor: Predictor) -> Population:
        suffix, family = _suffix(predictor), self.family
        if predictor.is_mean and isinstance(family, Ordinal):
            return self.ordinal_population(predictor, family)
        if predictor.is_mean and isinstance(family, Mixture) and family.is_ordered:
            number, (block, guess) = self.design.means.index(predictor.parameter), self.ordered_intercepts
            centre, names = predictor.matrix.mean(axis=0), (f"b{suffix}_Intercept",)
            return ComponentPopulation(block, self.slopes(predictor), centre, names, number, guess)
        intercept, slopes = self.intercept(predictor), self.slopes(predictor)
        if intercept is None:
            return Population(None, slopes, np.zeros(len(predictor.coefficients)), ())
        return Population(intercept, slopes, predictor.matrix.mean(axis=0), (f"b{suffix}_Intercept",))

    @cached_property
    def ordered_intercepts(self) -> tuple[Ordered, Floats]:
        """With a first guess, which gives each component an equal share of the rows."""
        means = [rows for rows in self.design.predictors if rows.is_mean]
        first = self.family.of_mean(0)
        default = first.default_intercept_prior(self.response, offset=float(means[0].offset.mean()))
        block = self.book.block(
            Ordered,
            f"ordered_Intercept{self.suffix}",
            default,
            parameter_names=tuple(f"Intercept{_suffix(rows)}" for rows in means),
            classes=tuple(dict.fromkeys((f"Intercept{self.suffix}", "Intercept"))),
            by_entry=True,
        )
        plain, response = first.stand_in(self.response)
        etas, places = plain.working_response(response) - means[0].offset, np.arange(len(means))
        return block, np.quantile(etas, (places + 0.5) / len(means)) + 0.01 * (etas.std() or 1) * places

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
            family = self.family.of_mean(self.design.means.index(predictor.parameter))
            default = family.default_intercept_prior(self.response, offset=float(predictor.offset.mean()))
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
            stem = f"Intercept{self.suffix}"
            name, prefix = (f"{stem}_{level}", f"{level},") if levels else (stem, "")
            block = self.book.block(
                Ordered if family.has_ordered_thresholds else Thresholds,
                name,
                default,
                parameter_names=tuple(f"{stem}[{prefix}{k}]" for k in range(1, len(counts))),
                classes=tuple(dict.fromkeys((name, stem, "Intercept"))),
                by_entry=True,
                anchor=int(np.abs(np.cumsum(counts[:-1]) - counts.sum() / 2).argmin()),
            )
            blocks.append(block)
            guesses.append(family.initial_thresholds(counts.astype(float) + 0.5))
        # As in brms, the predictors are not centred where the thresholds come in sets.
        centre = predictor.matrix.mean(axis=0) * (not levels)
        entries = (name.removeprefix(stem) for block in blocks for name in block.parameter_names)
        uncentred = tuple(f"b{self.suffix}_Intercept{entry}" for entry in entries)
        return OrdinalPopulation(
            blocks[0], self.slopes(predictor), centre, uncentred, tuple(blocks[1:]), tuple(guesses)
        )


def _suffix(predictor: Predictor) -> str:
    return "" if predictor.label == "mu" else f"_{predictor.label}"


def _classes(name: str, predictor: Predictor) -> tuple[str, ...]:
    """The plain name of a class reaches every category, component, response and non-linear parameter."""
    wider = [f"{name}_{predictor.owner}"] * bool(predictor.owner) + [name]
    return tuple(dict.fromkeys((name + _suffix(predictor), *wider * predictor.is_of_location)))


def _check_priors_are_proper(predictor: LinearPredictor, rows: Predictor) -> None:
    """A curve levels off in most directions, so a flat prior seldom leaves a posterior. Starts come from it too."""
    if flat := [block.name for block in predictor.coefficients if not block.is_proper]:
        raise PriorError(
            f"The non-linear parameter {rows.role!r} needs a proper prior, but that of {listing(flat)} is flat. "
            f"Set one around its plausible values, such as priors={{'b_{rows.label}': 'normal(1, 2)'}}."
        )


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
                centred = population.intercept_names[population.uncentred_names.index(key)]
                raise PriorError(
                    f"{key!r} takes no prior of its own. As in brms, set {centred!r}, the "
                    "intercept at the predictors' means, or write `0 + Intercept` in the formula to put a "
                    "prior on the intercept at zero."
                )
        raise PriorError(
            f"The prior key {key!r} matches no parameter of this model.{suggestion(key, sites.keys)} "
            f"Valid keys: {listing(sites.keys, limit=40)}."
        )
