"""A regression, fully specified: design, family and priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbayes.errors import DataError, FormulaError, PriorError, listing, suggestion
from torchbayes.families import FAMILIES, Family, get_family
from torchbayes.formula import Encoder, Formula, parse_formula
from torchbayes.formula.design import Design, GroupTerm
from torchbayes.model.equations import Equations
from torchbayes.model.identifiability import check_flat_priors_are_safe
from torchbayes.model.sites import Sites, Source, TermSites, build_sites, check_keys
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.priors import Prior, parse_prior


@dataclass(frozen=True, eq=False)
class Program:
    encoder: Encoder
    family: Family
    design: Design
    sites: Sites
    user_priors: Mapping[str, Prior]

    @property
    def terms(self) -> tuple[tuple[GroupTerm, TermSites], ...]:
        """The group terms of every linear predictor."""
        terms = (term for predictor in self.design.predictors for term in predictor.groups)
        return tuple(zip(terms, self.sites.terms, strict=True))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        """Every parameter but the group effects, in brms's order."""
        predictors, terms = self.sites.predictors, self.sites.terms
        sites = [
            *(site for predictor in predictors for site in predictor.coefficients),
            *(site for term in terms for site in term.sds),
            *(site for term in terms for site in term.correlations),
            *self.sites.auxiliary,
            *(predictor.intercept for predictor in predictors),
        ]
        uncentred = (name for predictor in predictors for name in predictor.uncentred_names)
        return (*uncentred, *(name for site in sites if site for name in site.parameter_names))

    def effect_names(self, term_number: int) -> list[str]:
        """`r_Subject[308,Days]` and so on: level by level within each coefficient, as in brms."""
        term, sites = self.terms[term_number]
        return [f"r_{sites.label}[{level},{name}]" for name in term.coefficients for level in term.levels]

    def equations(self, design: Design | None = None, device: torch.device | str = "cpu") -> Equations:
        """The model's arithmetic on these rows; on the training rows by default."""
        return Equations(self.family, self.sites, self.design if design is None else design, device)

    def parameters(self, values: Mapping[str, Tensor]) -> Floats:
        """From the values of the sites, with any leading shape, to (..., parameter)."""
        named = Equations.derived(self.sites, values)
        for site in self.sites:
            if site.role == "thresholds":
                named.update(zip(site.parameter_names, values[site.name].unbind(-1), strict=True))
            elif site.role != "correlation":
                named[site.name] = values[site.name]
        return torch.stack([named[name] for name in self.parameter_names], dim=-1).numpy(force=True)

    def site_values(self, parameters: Floats) -> dict[str, Tensor]:
        """The inverse of `parameters`."""
        columns = dict(zip(self.parameter_names, torch.tensor(parameters).unbind(-1), strict=True))
        values = {}
        for site in self.sites:
            value = torch.stack([columns[name] for name in site.parameter_names], dim=-1)
            if site.role == "correlation":
                values[site.name] = correlation_factor(value, site.dimension)
            else:
                values[site.name] = value if site.role == "thresholds" else value[..., 0]
        return values

    def on_rows(self, rows: Integers) -> "Program":
        """The same model of some of its rows, with its coding, centring and priors kept."""
        return replace(self, design=self.design.take(rows))

    def with_response(self, values: Floats) -> "Program":
        """The same model, priors included, of other values of the response."""
        response = replace(self.design.response, values=np.asarray(values, float), censoring=None, upper=None)
        return replace(self, design=replace(self.design, response=response))


def correlation_factor(pairs: Tensor, dimension: int) -> Tensor:
    """The Cholesky factor of a correlation matrix, from its entries below the diagonal."""
    rows, columns = torch.tril_indices(dimension, dimension, offset=-1)
    matrix = torch.eye(dimension, dtype=pairs.dtype).repeat(*pairs.shape[:-1], 1, 1)
    matrix[..., rows, columns] = matrix[..., columns, rows] = pairs
    # A correlation can round to 1, which would leave the matrix singular.
    return torch.linalg.cholesky(matrix + 1e-14 * torch.eye(dimension, dtype=pairs.dtype))


def build_program(
    formula: str | Sequence[str],
    data: pd.DataFrame | Encoder,
    *,
    family: str,
    link: str | None,
    priors: Mapping[str, object] | None,
    defaults: Mapping[str, str] | None = None,
    sources: Mapping[str, Source] | None = None,
    inherited: bool = False,
) -> Program:
    """Check and join the parts of a model.

    `data` may be an encoder of this formula. `defaults` maps site names to the default priors that a saved
    fit was made with, and `sources` to where its priors came from. `inherited` priors come from another model,
    so those of parameters that have gone are dropped, and are no error.
    """
    chosen = get_family(family, link)
    parsed = parse_formula(formula)
    _check_formula_suits_family(parsed, chosen)
    user_priors = _parse_priors(priors)
    encoder = data if isinstance(data, Encoder) else Encoder(parsed, data, response_kind=chosen.response_kind)
    design = encoder.design
    chosen.check_response(design.response, design.row_labels)
    _check_design_suits_family(design, chosen)
    sites = build_sites(design, chosen, user_priors, _parse_priors(defaults), sources or {})
    if inherited:
        user_priors = {key: prior for key, prior in user_priors.items() if key in sites.keys}
    check_keys(user_priors, sites)
    if not list(sites):
        raise FormulaError("The model has no parameters. Add an intercept or a predictor.")
    check_flat_priors_are_safe(design, chosen, sites)
    return Program(encoder, chosen, design, sites, user_priors)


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


def _check_formula_suits_family(formula: Formula, family: Family) -> None:
    for addition in sorted(formula.additions - family.additions):
        suited = [name for name in FAMILIES if addition in get_family(name).additions]
        raise FormulaError(
            f"The {family.name} family does not take {addition}(). Remove it, or use {listing(suited, 12)}."
        )
    for addition in sorted(family.required_additions - formula.additions):
        raise FormulaError(f"The {family.name} family needs {addition}(): write `y | {addition}(n) ~ ...`.")
    names = [parameter.name for parameter in family.auxiliary]
    for parameter in formula.parameters[1:]:
        if parameter not in names:
            valid = f"A further formula can be given for {listing(names)}." if names else "Remove its formula."
            raise FormulaError(
                f"The {family.name} family has no parameter {parameter!r}.{suggestion(parameter, names)} {valid}"
            )


def _check_design_suits_family(design: Design, family: Family) -> None:
    response = design.response
    if family.response_kind == "ordinal" and not design.predictors[0].has_intercept:
        raise FormulaError("An ordinal model's thresholds are its intercepts. Remove `0 +` or `- 1`.")
    has_formula = any(predictor.parameter == "sigma" for predictor in design.predictors)
    if has_formula and response.se is not None and not response.se_with_sigma:
        raise FormulaError("Under se() there is no sigma to model. Write `se(column, sigma = TRUE)` to add one.")
    for name, counts in {"weights": response.weights, "trials": response.trials}.items():
        if counts is not None and not counts.any():
            raise DataError(f"{name}() is zero in every row, so the data say nothing. Check its column.")
