"""A regression in words and equations."""

import math

import numpy as np
import pandas as pd

from torchbayes.families import Ordinal
from torchbayes.model.likelihood import Known
from torchbayes.model.program import Program
from torchbayes.parameters import Source
from torchbayes.priors import Prior
from torchbayes.terms import Shrunk

_LINKED = {"identity": "{}", "logm1": "log({} - 1)"}


def prior_table(program: Program) -> pd.DataFrame:
    """Each sampled parameter's prior, and its source: the `user`, the `default` or a `widened default`."""
    priors = _priors_by_parameter(program)
    rows = [(_prior_text(prior, implied=bounds), source) for prior, source, bounds in priors.values()]
    return pd.DataFrame(rows, index=pd.Index(priors, name="parameter"), columns=["prior", "source"])


def family_text(program: Program) -> str:
    """With the links that were chosen."""
    family = program.family
    others = (f"; {name}: {link.name}" for name, link in family.other_links)
    return f"{family.name} (link: {family.link.name}{''.join(others)})"


def heading(program: Program) -> dict[str, str]:
    """The family, formula and data, as labelled lines."""
    encoder, response = program.encoder, program.design.response
    rows = f"{program.design.num_rows:,} rows"
    if encoder.dropped_rows:
        rows += f" ({encoder.dropped_rows:,} more left out for missing {', '.join(encoder.dropped_columns)})"
    lines = {
        "Family": family_text(program),
        "Formula": "; ".join(encoder.formula.texts),
        "Data": rows,
    }
    if response.levels and program.family.response_kind == "binary":
        lines["Event"] = f"{response.name} = {response.levels[-1]}"
    elif program.family.has_several_means:
        lines["Levels"] = ", ".join([f"{response.levels[0]} (the reference)", *response.levels[1:]])
    elif response.levels:
        lines["Order"] = " < ".join(response.levels)
    return lines


def equations_text(program: Program) -> str:
    """The likelihood, each linear predictor, and the distribution of each group's effects."""
    design, family = program.design, program.family
    lines = [f"{design.response.name} ~ {family.equation or family.name}"]
    if design.response.se is not None:
        total = "sqrt(sigma² + se²)" if design.response.se_with_sigma else "se"
        lines[0] += f", with {total} in place of sigma"
    if design.response.lb is not None or design.response.ub is not None:
        lines[0] += ", truncated"
    if design.response.censoring is not None:
        lines[0] += f", censored in {np.count_nonzero(design.response.censoring):,} rows"
    if design.response.weights is not None:
        lines[0] += ", with each row's log-likelihood times its weight"
    links = {"mu": family.link.name} | {each.name: family.link_of(each.name).name for each in family.auxiliary}
    for rows, predictor in zip(design.predictors, program.sites.predictors, strict=True):
        left = _LINKED.get(link := links.get(rows.parameter, "identity"), link + "({})").format(rows.parameter)
        parts = [part for term in predictor.terms for part in term.equation(rows)]
        parts += ["offset"] * bool(rows.offset.any())
        if rows.is_mean and isinstance(family, Ordinal):
            left, parts = "mu", parts or ["0"]
            gap = "mu - Intercept[k]" if family.is_rising else "Intercept[k] - mu"
            gap = gap if isinstance(program.sites.likelihood.named["disc"], Known) else f"disc * ({gap})"
            lines.append(f"{link}({family.statement.format(y=design.response.name)}) = {gap}")
        lines.append(f"{left} = " + f"\n{' ' * len(left)} + ".join(parts or ["0"]))
    for term, own in program.groups:
        spread = f"sd_{own.label}" + f", cor_{own.label}" * any((*own.correlations, own.shared))
        kind = f"StudentT({own.df.name}, " if own.df else "Normal("
        related = " that covary by a known matrix" * (term.covariance is not None)
        lines.append(f"r_{own.label}[level] ~ {kind}0, {spread}), for {len(term.levels):,} levels{related}")
    return "\n".join(lines)


def model_text(program: Program) -> str:
    found = _priors_by_parameter(program)
    texts = {name: _prior_text(prior) for name, (prior, _, _) in found.items()}
    notes = {name: f"({source})" * (source != "user") for name, (_, source, _) in found.items()}
    name_width, text_width = max(map(len, texts), default=0), max(map(len, texts.values()), default=0)
    priors = [f"{name:<{name_width}} ~ {text:<{text_width}}  {notes[name]}".rstrip() for name, text in texts.items()]
    top = [f"{label + ':':<9}{text}" for label, text in heading(program).items()]
    return "\n".join([*top, "", equations_text(program), "", *priors])


def _priors_by_parameter(program: Program) -> dict[str, tuple[Prior, Source, tuple[float, float]]]:
    """With their sources and implied bounds. In the order of the equations, so the intercepts come first."""
    intercepts = [block for predictor in program.sites.predictors for block in predictor.population.intercepts]
    found = {
        name: (prior, "user" if name in block.own_priors else block.source, block.bounds)
        for block in program.sites
        for name, prior in zip(block.parameter_names, block.priors, strict=True)
    }
    for term in (term for term in program.sites.terms if isinstance(term, Shrunk)):
        found |= dict.fromkeys(term.names, (term.prior, "user", (-math.inf, math.inf)))
    names = [*(name for block in intercepts for name in block.parameter_names), *program.main_names]
    return {name: found[name] for name in names if name in found}


def _prior_text(prior: Prior, implied: tuple[float, float] = (-math.inf, math.inf)) -> str:
    """With its bounds, where they are narrower than its kind's and the `implied` ones."""
    whole = Prior(prior.kind, prior.arguments)
    if prior.lower > max(whole.lower, implied[0]) or prior.upper < min(whole.upper, implied[1]):
        return f"{prior} on ({prior.lower:g}, {prior.upper:g})"
    return str(prior)
