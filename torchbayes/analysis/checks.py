"""Whether fits suit an analysis, and whether two of them share their data or their model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchbayes.errors import InputError, listing
from torchbayes.formula.design import Response
from torchbayes.formula.expression import NONLINEAR
from torchbayes.formula.latent import MEASUREMENTS
from torchbayes.model import Program, PyroProgram
from torchbayes.model.description import family_text
from torchbayes.results import Fit
from torchbayes.terms import GaussianProcess, ScaledTerm, Shrunk


def check_fit(role: str, fit: object) -> None:
    if not isinstance(fit, Fit):
        raise InputError(f"{role} must be a fit, not a {type(fit).__name__}. Pass the result of fit_nuts or fit_svi.")


def check_posterior(purpose: str, fit: Fit) -> None:
    check_fit(f"The argument of {purpose}", fit)
    if fit.method == "prior":
        raise InputError(f"{purpose} needs a posterior, and these are prior draws. Use fit_nuts or fit_svi.")


def check_named(purpose: str, fits: object) -> None:
    if not isinstance(fits, Mapping) or not fits:
        raise InputError(f"{purpose} needs a dict of fits by name, such as {{'full': fit1, 'null': fit0}}.")


def model_difference(first: Fit, second: Fit) -> str | None:
    """How the two fits' models differ, in words. Spelling and the order of terms do not count."""
    if first.is_regression != second.is_regression:
        return "one is a regression and the other a Pyro model"
    if first.is_regression and (difference := form_difference(first.program, second.program)):
        return difference
    if unshared := sorted(set(first.main_names) ^ set(second.main_names)):
        return f"only one of them has {listing(unshared)}"
    pairs = zip(first.parts, second.parts, strict=True)
    if first.num_pooled != second.num_pooled or not all(is_same(one.observed, other.observed) for one, other in pairs):
        return "they were fitted to different data"
    if isinstance(first.source, PyroProgram) and isinstance(second.source, PyroProgram):
        return _density_difference(first.source, second.source, first)
    if not first.is_regression:
        return None
    if changed := _changed(_columns(first.program), _columns(second.program)):
        return f"their data differ in {listing(changed)}"
    if changed := _changed(_priors(first.program), _priors(second.program)):
        return f"their priors differ for {listing(changed)}"
    return None


def form_difference(first: Program, second: Program) -> str | None:
    """The same, of what does not depend on the data or the priors."""
    if family_text(first) != family_text(second):
        return f"their families are {family_text(first)} and {family_text(second)}"
    if unshared := sorted(set(first.main_names) ^ set(second.main_names)):
        return f"only one of them has {listing(unshared)}"
    if changed := _changed(_forms(first), _forms(second)):
        return f"they differ in the {changed[0]}"
    return None


def is_same(first: Any, second: Any) -> bool:
    """Arrays of floats may differ by the rounding of another machine's arithmetic."""
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return type(first) is type(second) and first == second
    if first.shape != second.shape:
        return False
    spread = np.std(first) if np.isfinite(first).all() else 0
    return np.allclose(first, second, rtol=1e-14, atol=1e-9 * spread, equal_nan=True)


def response_columns(response: Response) -> dict[str, object]:
    """What, beside its values, says what was observed."""
    return {name: getattr(response, name) for name in ("trials", "weights", "censoring", "upper", "decision")}


def _forms(program: Program) -> dict[str, object]:
    """What the names of the parameters do not tell."""
    forms: dict[str, object] = {}
    for name, part in zip(program.response_names, program.encoder.formula.parts, strict=True):
        series, curve = part.series, part.expression
        forms[f"series of {name}"] = series and (series.kind, series.p, series.q, series.is_covariance)
        forms[f"non-linear formula of {name}"] = curve and (curve.tree, [node.text for node in curve.data])
    return forms


def _columns(program: Program) -> dict[str, object]:
    columns: dict[str, object] = {
        name + f" of {response.name}" * program.is_joint: each
        for response in program.design.responses
        for name, each in response.columns.items()
        if name != "values"
    }
    for predictor, sites in zip(program.design.predictors, program.sites.predictors, strict=True):
        for special in (each for each in predictor.specials if each.label in (NONLINEAR, MEASUREMENTS)):
            columns |= {f"{special.label} {k} of {predictor.label}": each for k, each in enumerate(special.matrix.T, 1)}
        columns[f"offset of {predictor.parameter}"] = predictor.offset
        columns.update(zip(sites.population.coefficient_names, predictor.matrix.T, strict=True))
        for term in sites.others:
            if isinstance(term, GaussianProcess):
                columns[f"kernel of {term.sd.name}"] = term.basis.kernel
            if isinstance(term, GaussianProcess) and term.basis.stands_for_exact:
                # Each fit chooses its own basis, for one and the same process.
                columns[term.standard.name] = term.basis.domain.probes
            elif term.coefficients:
                columns.update(zip(term.coefficient_names, term.column_of_each(predictor).T, strict=True))
            elif isinstance(term, ScaledTerm) and term.label:
                columns[term.standard.name] = term.columns(predictor)
    for rows, own in program.groups:
        columns |= {f"levels of {own.label}": rows.levels, f"cov of {own.label}": rows.covariance}
        columns[f"r_{own.label}"] = np.stack([index for index, _ in rows.members])
        matrices = np.stack([matrix for _, matrix in rows.members])
        columns.update(zip((site.name for site in own.sds), matrices.T, strict=True))
    return columns


def _priors(program: Program) -> dict[str, object]:
    blocks = (block for block in program.sites if not block.is_detail)
    priors = {name: prior for block in blocks for name, prior in zip(block.parameter_names, block.priors, strict=True)}
    shrunk = (term for term in program.sites.terms if isinstance(term, Shrunk))
    return {**priors, **{name: term.prior for term in shrunk for name in term.names}}


def _changed(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [name for name in {**first, **second} if not is_same(first.get(name), second.get(name))]


def _density_difference(first: PyroProgram, second: PyroProgram, fit: Fit) -> str | None:
    """Code cannot be compared, but its joint density at a few draws can."""
    if first.parameter_names != second.parameter_names:
        return "they draw their variables in different orders"
    draws = fit.posterior.values[0, :8]
    densities = [each.map(each.log_joint, each.site_values(draws)) for each in (first, second)]
    if np.allclose(densities[0], densities[1], rtol=1e-6, equal_nan=True):
        return None
    return "their joint densities differ, so their priors, likelihoods or data do"
