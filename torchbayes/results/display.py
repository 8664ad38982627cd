"""A fit as text."""

import math

import pandas as pd

from torchbayes.model.description import heading
from torchbayes.results.record import FitRecord


def fit_text(fit: FitRecord) -> str:
    parts = ["\n".join(f"{label + ':':<9}{text}" for label, text in fit_heading(fit).items())]
    tables = {title: formatted(table) for title, table in sections(fit).items()}
    if not tables:
        return parts[0]
    lines = iter(pd.concat(tables.values()).rename_axis(None).to_string().splitlines())
    columns = next(lines)
    parts += ["\n".join([f"{title}:", columns, *(next(lines) for _ in table.index)]) for title, table in tables.items()]
    if fit.diagnostics.problems:
        parts.append("\n".join(["Problems:", *(f"- {problem}" for problem in fit.diagnostics.problems)]))
    return "\n\n".join(parts)


def fit_heading(fit: FitRecord) -> dict[str, str]:
    """The model and the method, as labelled lines."""
    chains, draws = fit.posterior.values.shape[:2]
    settings = fit.settings
    if fit.method == "nuts":
        method = f"NUTS, {chains} chain{'s' * (chains > 1)} of {draws:,} draws"
        method += f" after {settings['warmup']:,} of warm-up"
        if settings.get("thin", 1) != 1:
            method += f", keeping 1 in {settings['thin']}"
    elif fit.method == "svi":
        method = f"SVI, {settings['guide']} guide, {settings['steps']:,} steps, {draws:,} draws"
    elif fit.method == "exact":
        method = "none, since the model has nothing to estimate"
    else:
        method = f"{draws:,} draws from {'the prior' if fit.method == 'prior' else 'a grid'}"
    model = heading(fit.program) if fit.is_regression else {"Model": "a Pyro model"}
    if fit.num_pooled > 1:
        method += f", pooled from fits to {fit.num_pooled} data sets"
    modes = {"Modes": str(settings["modes"])} if "modes" in settings else {}
    return model | {"Method": f"{method} ({fit.seconds:.2f} s)"} | modes


def sections(fit: FitRecord) -> dict[str, pd.DataFrame]:
    """The summary under brms's headings. The centred intercept is left out, as there."""
    table = fit.summary().drop(columns="mcse")
    if fit.method != "nuts":
        table = table.drop(columns=["r_hat", "ess_bulk", "ess_tail"])
    if not fit.is_regression:
        return {"Parameters": table}
    program, names = fit.program, {}
    for term, sites in (pair for pair in program.groups if not pair[0].is_latent):
        title = f"Group-level effects of {sites.label} ({len(term.levels):,} levels)"
        names[title] = [name for site in sites.scales for name in site.parameter_names]
    names["Population-level effects"] = [name for each in program.sites.predictors for name in each.coefficient_names]
    for special in (term for predictor in program.sites.predictors for term in predictor.others):
        blocks = (block for block in special.blocks if block not in special.coefficients and not block.is_detail)
        own = [*special.derived_names, *(name for block in blocks for name in block.parameter_names)]
        names.setdefault(special.section, []).extend(own)
    names["Family parameters"] = [name for block in program.sites.family_blocks for name in block.parameter_names]
    return {title: table.loc[rows] for title, rows in names.items() if rows}


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """A summary as text, each row with the decimals that its sd calls for."""
    special = {"r_hat": "{:.2f}".format, "ess_bulk": "{:.0f}".format, "ess_tail": "{:.0f}".format}
    rows = [
        [special[name](value) if name in special else format_estimate(value, row["sd"]) for name, value in row.items()]
        for row in table.to_dict("records")
    ]
    return pd.DataFrame(rows, table.index, table.columns).rename(columns={"lower": "2.5%", "upper": "97.5%"})


def format_estimate(value: float, sd: float) -> str:
    """To the place of the sd's third significant digit, or of the value's where there is no sd.

    >>> format_estimate(0.000524, 0.0000616), format_estimate(251.256, 7.395)
    ('0.0005240', '251.26')
    """
    reference = sd if 0 < sd < math.inf else abs(value)
    if not (math.isfinite(value) and reference > 0):
        return f"{value:g}"
    place = math.floor(math.log10(reference)) - 2
    if -10 <= place <= 10:
        return f"{value:.{max(0, -place)}f}"
    return f"{value:.{min(16, max(2, math.floor(math.log10(abs(value) or reference)) - place))}e}"
