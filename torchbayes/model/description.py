"""A regression in words and equations."""

import math

import numpy as np
import pandas as pd

from torchbayes.families import Family, Ordinal
from torchbayes.model.likelihood import Known
from torchbayes.model.program import Program
from torchbayes.model.true_values import TrueValues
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

    def of(family: Family) -> str:
        links = "; ".join(f"{'link' if name == 'mu' else name}: {link}" for name, link in family.chosen_links.items())
        return f"{family.name} ({links})"

    if not program.is_joint:
        return of(program.family)
    pairs = zip(program.response_names, program.sites.likelihoods, strict=True)
    return ", ".join(f"{name}: {of(likelihood.family)}" for name, likelihood in pairs)


def heading(program: Program) -> dict[str, str]:
    """The family, formula and data, as labelled lines."""
    encoder = program.encoder
    rows = f"{program.design.num_rows:,} rows"
    if encoder.dropped_rows:
        rows += f" ({encoder.dropped_rows:,} more left out for missing {', '.join(encoder.dropped_columns)})"
    lines = {
        "Family": family_text(program),
        "Formula": "; ".join(encoder.formula.texts),
        "Data": rows,
    }
    for likelihood, response in zip(program.sites.likelihoods, program.design.responses, strict=True):
        if response.is_outside is not None:
            lines["Data"] += f"; {response.name} has {int((1 - response.is_outside).sum()):,}"
        if response.is_missing is not None:
            lines["Data"] += f"; {response.name} is missing in {int(response.is_missing.sum()):,}"
        if not response.levels:
            continue
        whose = f"{response.name}: " * program.is_joint
        if likelihood.family.response_kind == "binary":
            label, text = "Event", f"{response.name} = {response.levels[-1]}"
        elif likelihood.family.has_several_means:
            label, text = "Levels", whose + ", ".join([f"{response.levels[0]} (the reference)", *response.levels[1:]])
        else:
            label, text = "Order", whose + " < ".join(response.levels)
        lines[label] = f"{lines[label]}; {text}" if label in lines else text
    return lines


def _response_lines(program: Program) -> list[str]:
    design, family, likelihood = program.design, program.family, program.sites.likelihood
    response = design.response
    lines = [f"{response.name} ~ {family.equation or family.name}"]
    if response.se is not None:
        total = "sqrt(sigma² + se²)" if response.se_with_sigma else "se"
        lines[0] += f", with {total} in place of sigma"
    if response.lb is not None or response.ub is not None:
        lines[0] += ", truncated"
    if response.censoring is not None:
        lines[0] += f", censored in {np.count_nonzero(response.censoring):,} rows"
    if program.encoder.formula.response.weights is not None:
        lines[0] += ", with each row's log-likelihood times its weight"
    if likelihood.series:
        lines[0] += f", with residuals that follow {likelihood.series.formula.text}"
    links = {name: family.of_mean(k).link.name for k, name in enumerate(likelihood.means)}
    links |= {each.name: family.link_of(each.name).name for each in family.auxiliary}
    for rows, predictor in zip(design.predictors, program.sites.predictors, strict=True):
        if rows.is_latent or rows.owner != response.label:
            continue
        link = (
            "identity"
            if rows.is_nonlinear or (family.has_several_means and family.has_categories)
            else links[rows.parameter]
        )
        left = _LINKED.get(link, link + "({})").format(rows.parameter)
        if rows.role in family.share_names:
            reference = next(name for name in family.share_names if isinstance(likelihood.named[name], Known))
            left = f"log({rows.role} / {reference})"
        parts = [part for term in predictor.terms for part in term.equation(rows)]
        parts += ["offset"] * bool(rows.offset.any())
        if rows.is_mean and isinstance(family, Ordinal):
            left, parts = "mu", parts or ["0"]
            gap = "mu - Intercept[k]" if family.is_rising else "Intercept[k] - mu"
            gap = gap if isinstance(likelihood.named["disc"], Known) else f"disc * ({gap})"
            lines.append(f"{link}({family.statement.format(y=response.name)}) = {gap}")
        lines.append(f"{left} = " + f"\n{' ' * len(left)} + ".join(parts or ["0"]))
    return lines


def equations_text(program: Program) -> str:
    """Each likelihood, each linear predictor, and the distribution of each group's effects."""
    lines = [line for name in program.response_names for line in _response_lines(program.of_response(name))]
    if program.sites.rescor:
        lines.append("The residuals of a row have the correlations rescor")
    for latent in (each for term in program.sites.terms if isinstance(term, TrueValues) for each in term.latents):
        name, error = (
            latent.value.text,
            latent.noise and f"{latent.value.text} ~ Normal({latent.label}, {latent.noise.text})",
        )
        if latent.source is None:
            lines += [str(error), f"{latent.label} ~ Normal(meanme_{name}, sdme_{name})"]
        else:
            lines.append(f"{latent.label} is the true value of {name}, as that response's formula has it")
    for term, own in (pair for pair in program.groups if not pair[0].is_latent):
        spread = f"sd_{own.label}" + f", cor_{term.group if own.shared else own.label}" * any(
            (*own.correlations, own.shared)
        )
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
