"""A regression, fully specified: design, family and priors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbayes.errors import PriorError
from torchbayes.families import Family, LinkChoice
from torchbayes.formula import Encoder
from torchbayes.formula.design import Design, GroupTerm, qualified
from torchbayes.formula.dot import without_dots
from torchbayes.formula.joint import name_of_response
from torchbayes.formula.joint_encoder import JointEncoder
from torchbayes.formula.tables import as_table
from torchbayes.model.assembly import build_sites, check_keys
from torchbayes.model.draws import DeferredEffects, Draws
from torchbayes.model.equations import Equations
from torchbayes.model.identifiability import aliases_under_flat_priors, check_flat_priors_are_safe
from torchbayes.model.sites import Sites
from torchbayes.model.specification import Families, Specification
from torchbayes.model.suitability import check_design_suits_family
from torchbayes.model.true_values import Imputed
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.parameters import Block, PriorBook, Source, Values
from torchbayes.priors import Prior, parse_prior
from torchbayes.terms import GroupBlock, GroupEffects


@dataclass(frozen=True, eq=False)
class Program:
    encoder: Encoder
    design: Design
    sites: Sites
    user_priors: Mapping[str, Prior]
    specification: Specification
    whole: "Program | None" = None  # If this is one response's part of a model, that model.

    @property
    def family(self) -> Family:
        return self.sites.likelihood.family

    @property
    def is_joint(self) -> bool:
        """Whether it has several responses."""
        return len(self.sites.likelihoods) > 1

    @property
    def response_names(self) -> tuple[str, ...]:
        """As typed."""
        return tuple(response.name for response in self.design.responses)

    def of_response(self, name: str) -> "Program":
        """The part that predicts one response, on that response's rows. It is for reading a fit, not for making one."""
        label = name_of_response(self.encoder.formula.parts, name)
        if not self.is_joint:
            return self
        number = [each.label for each in self.sites.likelihoods].index(label)
        encoder, response = self.encoder.parts[number], self.design.responses[number]
        pairs = {
            rows.label: (own, rows) for own, rows in zip(self.sites.predictors, self.design.predictors, strict=True)
        }
        wanted = [(*pairs[rows.label], rows.parameter) for rows in encoder.design.predictors]
        predictors = (
            replace(rows, parameter=key, is_mean=rows.is_mean and rows.owner == label) for _, rows, key in wanted
        )
        design = Design((response,), tuple(predictors), self.design.row_labels)
        if response.is_outside is not None:
            design = design.take(np.flatnonzero(response.is_outside == 0))
            has_weights = encoder.design.response.weights is not None or np.any(design.response.weights != 1)
            weights = design.response.weights if has_weights else None
            design = design.with_response(replace(design.response, is_outside=None, weights=weights))
        terms = [term for own, _, _ in wanted for term in own.terms]
        groups = tuple(term.block for term in terms if isinstance(term, GroupEffects))
        borrowed = [group.shared for group in groups if group.shared and group.borrows]
        borrowed += [block for term in terms if isinstance(term, Imputed) for block in term.source.blocks]  # type: ignore[misc]
        sites = Sites(
            (self.sites.likelihoods[number],),
            tuple(replace(own, parameter=key) for own, _, key in wanted),
            groups,
            self.sites.keys,
            borrowed=tuple(borrowed),
        )
        return Program(encoder, design, sites, self.user_priors, self.specification, self)

    @property
    def parts(self) -> tuple["Program", ...]:
        """One for each response."""
        return tuple(map(self.of_response, self.response_names))

    def own_draws(self, draws: Draws) -> Draws:
        """From those of the `whole` model."""
        if self.whole is None:
            return draws
        places = {name: number for number, name in enumerate(draws.names)}
        values = draws.values[..., [places[name] for name in self.parameter_names]]
        numbers = [self.whole.sites.groups.index(group) for group in self.sites.groups]
        effects = DeferredEffects(lambda: tuple(draws.effects[number] for number in numbers), len(numbers))
        return Draws(self.parameter_names, values, effects)

    def checked(self, design: Design) -> Design:
        """With each response as its family needs it."""
        pairs = zip(self.sites.likelihoods, design.responses, strict=True)
        own = (likelihood.family.checked(design.with_response(response)).response for likelihood, response in pairs)
        return replace(design, responses=tuple(own))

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
            *of(sites.scales[len(sites.family_blocks) :]),
            *(name for term in sites.terms for name in term.derived_names),
            *of(sites.family_blocks),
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
        return assemble(self.specification, encoder, self.user_priors, defaults=priors, sources=sources)


def build_program(
    formula: str | Sequence[str],
    data: pd.DataFrame,
    *,
    family: Families,
    link: LinkChoice = None,
    priors: Mapping[str, object] | None,
    nl: bool = False,
    rescor: bool | None = None,
    inherited: bool = False,
    data2: Mapping[str, object] | None = None,
) -> Program:
    """Check and join the parts of a model."""
    table = as_table(data, "data")
    specification = Specification.read(without_dots(formula, table), family, link, nl=nl, rescor=rescor, columns=table)
    user_priors = parse_priors(priors)
    return assemble(specification, specification.encoder(table, data2=data2), user_priors, inherited=inherited)


def assemble(
    specification: Specification,
    encoder: Encoder,
    user_priors: Mapping[str, Prior],
    *,
    defaults: Mapping[str, Prior] | None = None,
    sources: Mapping[str, Source] | None = None,
    inherited: bool = False,
) -> Program:
    """`defaults` maps site names to the default priors that a saved fit was made with, and `sources` to where its
    priors came from. `inherited` priors come from another model, so those of parameters that have gone are dropped,
    and are no error.
    """
    families = []
    for part, family in zip(encoder.parts, specification.families, strict=True):
        part.design = family.checked(part.design)
        check_design_suits_family(part.design, family)
        families.append(family.for_response(part.design.response))
    design = encoder.rejoined() if isinstance(encoder, JointEncoder) else encoder.design
    constants = {
        qualified(name, part.name): Prior("constant", (value,))
        for part in specification.formula.parts
        for name, value in part.constants
    }
    if twice := [name for name in constants if name in user_priors and not inherited]:
        raise PriorError(f"The formula fixes {twice[0]!r}, so it takes no prior. Remove one of the two.")
    book = PriorBook({**user_priors, **constants}, defaults or {}, sources or {})
    sites = build_sites(design, [part.design for part in encoder.parts], families, book, rescor=specification.rescor)
    if inherited:
        user_priors = {key: prior for key, prior in user_priors.items() if key in sites.keys and key not in constants}
    check_keys({**user_priors, **constants}, sites)
    program = Program(encoder, design, sites, user_priors, specification)
    parts = program.parts
    if aliased := {
        key: each for part in parts for key, each in aliases_under_flat_priors(part.design, part.sites).items()
    }:
        reduced = encoder.also_knowing(aliased)
        return assemble(specification, reduced, user_priors, defaults=defaults, sources=sources, inherited=True)
    for own in parts:
        check_flat_priors_are_safe(own.design, own.sites)
    return program


def parse_priors(priors: Mapping[str, object] | None) -> dict[str, Prior]:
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
