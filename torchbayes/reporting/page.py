"""What a report says, and in what order."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import jinja2

from torchbayes import plots
from torchbayes.analysis.checks import check_fit, model_difference
from torchbayes.analysis.comparison import compare_fits
from torchbayes.analysis.result import METHODS
from torchbayes.analysis.tables import table
from torchbayes.errors import InputError
from torchbayes.model.description import equations_text, prior_table
from torchbayes.plots.canvas import offscreen
from torchbayes.reporting.figures import embed, images_of
from torchbayes.results import Fit
from torchbayes.results.display import fit_heading
from torchbayes.results.notebook import labelled_html, summary_html, table_html

Fits = Fit | Sequence[Fit] | Mapping[str, Fit]
# From the least trusted to the most: of two fits, the later in this order is the reference.
_TRUST = ("svi", "grid", "nuts", "exact")
_CHECKS = {
    "nuts": "R-hat, the effective sample sizes, divergences, tree depth and E-BFMI show no problem.",
    "svi": "The ELBO settled, and the check of the guide's accuracy found no problem.",
    "exact": "The model has nothing to estimate.",
    "grid": "The check of the grid found no problem.",
    "prior": "These are exact draws from the prior, which need no check.",
}


def report(fits: Fits, path: str | os.PathLike[str], *, title: str = "Bayesian regression report") -> Path:
    """Write one HTML page, which needs no other file and no network, and return its path.

    It has each fit's model, priors, diagnostics, summary and plots. Fits of the same model are compared as by
    `compare_fits`, and fits of different models are set side by side.

    Args:
        fits: One fit, a sequence of fits, or a dict of fits by name.
    """
    named, path = _named(fits), Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write the report to {path}. Name a file in a folder that exists.")
    references = _references(named)
    with offscreen():
        comparisons = [_comparison(named, name, reference) for name, reference in references.items()]
        agreeing = {each["name"] for each in comparisons if each["agrees"]}
        sections = [_section(name, fit, references[name] if name in agreeing else None) for name, fit in named.items()]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title,
        version=version("torchbayes"),
        side_by_side=table(named).to_html() if len(named) - len(references) > 1 else None,
        comparisons=comparisons,
        sections=sections,
    )
    try:
        path.write_bytes(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write the report to {path}: {error.strerror}. Choose another path.") from error
    return path


def _named(fits: Any) -> dict[str, Fit]:
    given = list(fits.values()) if isinstance(fits, Mapping) else fits if isinstance(fits, list | tuple) else [fits]
    if not given:
        raise InputError("A report needs at least one fit. Pass a fit, a list of fits, or a dict of them by name.")
    for fit in given:
        check_fit("Each part of a report", fit)
    names = list(map(str, fits)) if isinstance(fits, Mapping) else [f"{METHODS[fit.method]} fit" for fit in given]
    counts = Counter(names)
    return {
        name if counts[name] == 1 else f"{name} {number}": fit
        for number, (name, fit) in enumerate(zip(names, given, strict=True), start=1)
    }


def _references(fits: dict[str, Fit]) -> dict[str, str]:
    """For each posterior that has one, the most trusted other fit of the same model."""
    posteriors = [name for name, fit in fits.items() if fit.method in _TRUST and fit.num_pooled == 1]
    posteriors.sort(key=lambda name: _TRUST.index(fits[name].method))
    return {name: other for name, other in combinations(posteriors, 2) if not model_difference(fits[name], fits[other])}


def _comparison(fits: dict[str, Fit], name: str, reference: str) -> dict[str, Any]:
    result = compare_fits(fits[name], fits[reference])
    numbers = result.table.drop(columns="agrees").map("{:z.2f}".format)
    shown = numbers.assign(agrees=result.table["agrees"].map({True: "yes", False: "no"}))
    caption = f"{name} over {reference}"
    return {
        "name": name,
        "reference": reference,
        "agrees": result.agrees,
        "verdict": result.verdict,
        "table": table_html({"Parameter": shown}),
        "image": embed(caption, partial(plots.compare_fits, fits[name], fits[reference])),
    }


def _section(name: str, fit: Fit, agrees_with: str | None) -> dict[str, Any]:
    return {
        "name": name,
        "agrees_with": agrees_with,
        "heading": labelled_html(fit_heading(fit) | {"Seed": str(fit.settings.get("seed", "not recorded"))}),
        "equations": equations_text(fit.program) if fit.is_regression else None,
        "priors": table_html({"Parameter": prior_table(fit.program)}) if fit.is_regression else None,
        "problems": fit.diagnostics.problems,
        "checks": _CHECKS[fit.method],
        "summary": summary_html(fit),
        "images": images_of(fit, brief=agrees_with is not None),
    }
