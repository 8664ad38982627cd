"""A regression in words and equations."""

import math

import numpy as np
import pandas as pd

from torchbayes.model.program import Program
from torchbayes.parameters import Block
from torchbayes.priors import Prior
from torchbayes.terms import OrdinalPopulation


def prior_table(program: Program) -> pd.DataFrame:
    """Each sampled parameter's prior, and its source: the `user`, the `default` or a `widened default`."""
    sites = _sites_by_parameter(program)
    rows = [(_prior_text(site.prior, implied=site.bounds), site.source) for site in sites.values()]
    return pd.DataFrame(rows, index=pd.Index(sites, name="parameter"), columns=["prior", "source"])


def heading(program: Program) -> dict[str, str]:
    """The family, formula and data, as labelled lines."""
    encoder, response = program.encoder, program.design.response
    rows = f"{program.design.num_rows:,} rows"
    if encoder.dropped_rows:
        rows += f" ({encoder.dropped_rows:,} more left out for missing {', '.join(encoder.dropped_columns)})"
    lines = {
        "Family": f"{program.family.name} (link: {program.family.link.name})",
        "Formula": "; ".join(encoder.formula.texts),
        "Data": rows,
    }
    if response.levels and program.family.response_kind == "binary":
        lines["Event"] = f"{response.name} = {response.levels[-1]}"
    elif response.levels:
        lines["Order"] = " < ".join(response.levels)
    return lines


def equations_text(program: Program) -> str:
    """The likelihood, each linear predictor, and the distribution of each group's effects."""
    design, family = program.design, program.family
    lines = [f"{design.response.name} ~ {family.equation}"]
    if design.response.se is not None:
        total = "sqrt(sigma² + se²)" if design.response.se_with_sigma else "se"
        lines[0] += f", with {total} in place of sigma"
    if design.response.censoring is not None:
        lines[0] += f", censored in {np.count_nonzero(design.response.censoring):,} rows"
    if design.response.weights is not None:
        lines[0] += ", with each row's log-likelihood times its weight"
    links = {"mu": "mu" if family.link.name == "identity" else f"{family.link.name}(mu)"}
    links |= {each.name: each.link_text for each in family.auxiliary}
    for rows, predictor in zip(design.predictors, program.sites.predictors, strict=True):
        left, parts = links[predictor.parameter], [part for term in predictor.terms for part in term.equation(rows)]
        parts += ["offset"] * bool(rows.offset.any())
        if isinstance(predictor.population, OrdinalPopulation):
            left, parts = "mu", parts or ["0"]
            lines.append(f"{family.link.name}(P({design.response.name} <= k)) = Intercept[k] - mu")
        lines.append(f"{left} = " + f"\n{' ' * len(left)} + ".join(parts))
    for term, own in program.groups:
        spread = f"sd_{own.label}" + f", cor_{own.label}" * any(own.correlations)
        lines.append(f"r_{own.label}[level] ~ Normal(0, {spread}), for {len(term.levels):,} levels")
    return "\n".join(lines)


def model_text(program: Program) -> str:
    sites = _sites_by_parameter(program)
    texts = {name: _prior_text(site.prior) for name, site in sites.items()}
    name_width, text_width = max(map(len, texts)), max(map(len, texts.values()))
    priors = [
        f"{name:<{name_width}} ~ {text:<{text_width}}  {f'({sites[name].source})' * sites[name].is_default}".rstrip()
        for name, text in texts.items()
    ]
    top = [f"{label + ':':<9}{text}" for label, text in heading(program).items()]
    return "\n".join([*top, "", equations_text(program), "", *priors])


def _sites_by_parameter(program: Program) -> dict[str, Block]:
    """In the order of the equations, so the intercepts come first."""
    sites = {name: site for site in program.sites for name in site.parameter_names}
    names = [name for name in program.parameter_names if name in sites]
    intercepts = [predictor.population.intercept for predictor in program.sites.predictors]
    names.sort(key=lambda name: sites[name] not in intercepts)
    return {name: sites[name] for name in names}


def _prior_text(prior: Prior, implied: tuple[float, float] = (-math.inf, math.inf)) -> str:
    """With its bounds, where they are narrower than its kind's and the `implied` ones."""
    whole = Prior(prior.kind, prior.arguments)
    if prior.lower > max(whole.lower, implied[0]) or prior.upper < min(whole.upper, implied[1]):
        return f"{prior} on ({prior.lower:g}, {prior.upper:g})"
    return str(prior)
