"""A regression, fully specified: design, family and priors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbayes.errors import PriorError
from torchbayes.families import Family, FamilyChoice, LinkChoice, get_family
from torchbayes.formula import Encoder, parse_formula
from torchbayes.formula.design import Design, GroupTerm
from torchbayes.formula.dot import without_dots
from torchbayes.model.assembly import build_sites, check_keys
from torchbayes.model.draws import Draws
from torchbayes.model.equations import Equations
from torchbayes.model.identifiability import aliases_under_flat_priors, check_flat_priors_are_safe
from torchbayes.model.sites import Sites
from torchbayes.model.suitability import check_design_suits_family, check_formula_suits_family
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.parameters import Block, PriorBook, Source, Values
from torchbayes.priors import Prior, parse_prior
from torchbayes.terms import GroupBlock


@dataclass(frozen=True, eq=False)
class Program:
    encoder: Encoder
    design: Design
    sites: Sites
    user_priors: Mapping[str, Prior]

    @property
    def family(self) -> Family:
        return self.sites.likelihood.family

    @property
    def groups(self) -> tuple[tuple[GroupTerm, GroupBlock], ...]:
        """Each group block, after its rows."""
        terms = (term for predictor in self.design.predictors for term in predictor.groups)
        return tuple(zip(terms, self.sites.groups, strict=True))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        """Every parameter but the group effects: the `main_names`, and then the terms' details."""
        details = (name for block in self.sites if block.is_detail for name in block.parameter_names)
        return *self.main_names, *(name for term in self.sites.terms for name in term.detail_names), *details

    @cached_property
    def main_names(self) -> tuple[str, ...]:
        """Those that a summary shows, in brms's order."""
        sites, populations = self.sites, [predictor.population for predictor in self.sites.predictors]

        def of(blocks: Iterable[Block]) -> list[str]:
            return [name for block in blocks if not block.is_detail for name in block.parameter_names]

        names = [
            *(name for population in populations for name in population.uncentred_names),
            *(name for population in populations for name in population.coefficient_names),
            *(name for predictor in sites.predictors for name in predictor.coefficient_names),
            *of(sites.scales[len(sites.likelihood.blocks) :]),
            *(name for term in sites.terms for name in term.derived_names),
            *of(sites.likelihood.blocks),
            *of(block for population in populations for block in population.intercepts),
            *of(sites),
        ]
        return tuple(dict.fromkeys(names))

    @property
    def has_unknowns(self) -> bool:
        """False for a null model, such as `y ~ 0` under bernoulli, and where every parameter is a constant."""
        return any(block.size for block in self.sites) or bool(self.sites.groups)

    def constant_draws(self, chains: int, count: int) -> Draws:
        """Of a model that has no unknowns."""
        nothing = torch.zeros((chains, count, 0), dtype=torch.float64)
        values = {block.name: block.constrain(nothing)[0] for block in self.sites}
        return Draws(self.parameter_names, self.parameters(values) if values else nothing.numpy())

    def effect_names(self, term_number: int) -> list[str]:
        """`r_Subject[308,Days]` and so on: level by level within each coefficient, as in brms."""
        term, sites = self.groups[term_number]
        names = np.array(
            [[f"r_{sites.label}[{level},{name}]" for name in term.coefficients] for level in term.levels], object
        )
        if term.copy_of_level is not None:
            used = term.reported(np.arange(names.size).reshape(names.shape))
            names.flat[used] = [
                [f"r_{sites.label}[{level},{name}]" for name in term.reported_coefficients] for level in term.levels
            ]
        return names.T.ravel().tolist()

    def equations(self, design: Design | None = None, device: torch.device | str = "cpu") -> Equations:
        """The model's arithmetic on these rows; on the training rows by default."""
        return Equations(self.sites, self.design if design is None else design, device)

    def parameters(self, values: Values) -> Floats:
        """From the values of the blocks, as tensors with any leading shape, to (..., parameter)."""
        values = self.sites.with_constants(values)
        named = {name: value for term in self.sites.terms for name, value in term.derived(values).items()}
        for block in self.sites:
            named.update(zip(block.parameter_names, block.reported(values[block.name]).unbind(-1), strict=True))
        return torch.stack([named[name] for name in self.parameter_names], dim=-1).numpy(force=True)

    def site_values(self, parameters: Floats) -> dict[str, Tensor]:
        """The inverse of `parameters`."""
        places = {name: number for number, name in enumerate(self.parameter_names)}
        own = ((block, parameters[..., [places[name] for name in block.parameter_names]]) for block in self.sites)
        return {block.name: torch.tensor(block.from_reported(columns)) for block, columns in own}

    def draws_from_sites(self, chunks: Iterable[Values], count: int) -> Draws:
        """From `count` draws of the Pyro model's latent variables, as one chain."""
        parameters, groups, start = np.empty((1, count, len(self.parameter_names))), self.sites.groups, 0
        effects = tuple(np.empty((1, count, group.num_levels, len(group.sds))) for group in groups)
        for values in chunks:
            some = slice(start, start := start + len(next(iter(values.values()))))
            values = self.sites.with_constants(values)
            parameters[0, some] = self.parameters(values)
            for whole, group in zip(effects, groups, strict=True):
                whole[0, some] = group.effects(values, group.loadings(values)).numpy(force=True)
        return Draws(self.parameter_names, parameters, effects)

    def sites_of_draws(self, draws: Draws, chosen: slice) -> dict[str, Tensor]:
        """The inverse of `draws_from_sites`, for some draws of each chain."""
        values = self.site_values(draws.values[:, chosen])
        by_group = dict(zip(self.sites.groups, draws.effects, strict=True))
        for group in self.sites.groups_in_order:
            values[group.standard_site] = group.standardised(torch.tensor(by_group[group][:, chosen]), values)
        return values

    def on_rows(self, rows: Integers) -> "Program":
        """The same model of some of its rows, with its coding, centring and priors kept."""
        return replace(self, design=self.design.take(rows))

    def with_encoder(self, encoder: Encoder, defaults: Mapping[str, Prior] | None = None) -> "Program":
        """The same model in another coding of the same rows. Its priors are kept, but for these new `defaults`."""
        priors = {block.name: block.prior for block in self.sites} | dict(defaults or {})
        sources: dict[str, Source] = {block.name: block.source for block in self.sites}
        sources.update(dict.fromkeys(defaults or (), "default"))
        return build_program(
            encoder.formula.texts,
            encoder,
            family=self.family,
            priors=self.user_priors,
            defaults=priors,
            sources=sources,
        )

    def with_response(self, values: Floats) -> "Program":
        """The same model, priors included, of other values of the response."""
        response = replace(self.design.response, values=np.asarray(values, float), censoring=None, upper=None)
        return replace(self, design=replace(self.design, response=response))


def build_program(
    formula: str | Sequence[str],
    data: pd.DataFrame | Encoder,
    *,
    family: FamilyChoice,
    link: LinkChoice = None,
    priors: Mapping[str, object] | None,
    defaults: Mapping[str, object] | None = None,
    sources: Mapping[str, Source] | None = None,
    inherited: bool = False,
    data2: Mapping[str, object] | None = None,
) -> Program:
    """Check and join the parts of a model.

    `data` may be an encoder of this formula. `defaults` maps site names to the default priors that a saved
    fit was made with, and `sources` to where its priors came from. `inherited` priors come from another model,
    so those of parameters that have gone are dropped, and are no error.
    """
    chosen = get_family(family, link)
    parsed = parse_formula(without_dots(formula, data))
    check_formula_suits_family(parsed, chosen)
    user_priors = _parse_priors(priors)
    encoder = (
        data if isinstance(data, Encoder) else Encoder(parsed, data, response_kind=chosen.response_kind, data2=data2)
    )
    design = encoder.design = chosen.checked(encoder.design)
    check_design_suits_family(design, chosen)
    chosen = chosen.for_response(design.response)
    constants = {name: Prior("constant", (value,)) for name, value in parsed.constants}
    if twice := [name for name in constants if name in user_priors and not inherited]:
        raise PriorError(f"The formula fixes {twice[0]!r}, so it takes no prior. Remove one of the two.")
    sites = build_sites(design, chosen, PriorBook(user_priors | constants, _parse_priors(defaults), sources or {}))
    if inherited:
        user_priors = {key: prior for key, prior in user_priors.items() if key in sites.keys and key not in constants}
    check_keys(user_priors | constants, sites)
    if aliased := aliases_under_flat_priors(design, sites):
        reduced = encoder.also_knowing(aliased)
        return build_program(
            formula, reduced, family=chosen, priors=user_priors, defaults=defaults, sources=sources, inherited=True
        )
    check_flat_priors_are_safe(design, sites)
    return Program(encoder, design, sites, user_priors)


def _parse_priors(priors: Mapping[str, object] | None) -> dict[str, Prior]:
    if priors is None:
        return {}
    if not isinstance(priors, Mapping):
        raise PriorError(f"priors must be a dict such as {{'b': 'normal(0, 1)'}}, not {priors!r}.")
    parsed = {}
    for key, value in priors.items():
        try:
            parsed[key] = parse_prior(value)
        except PriorError as error:
            raise PriorError(f"In the prior for {key!r}: {error}") from None
    return parsed
