"""The plots of a report, as images that live in the page."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from torchbayes import plots
from torchbayes.fit import Fit
from torchbayes.fit.fit import SavedModel
from torchbayes.plots.conditional import plottable_predictors

_DPI, _CSS_PIXELS_PER_INCH = 144, 108
_MAX_PREDICTORS = 8


class Image(NamedTuple):
    caption: str
    url: str
    width: int  # In CSS pixels.


def embed(caption: str, figure: Figure) -> Image:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_DPI, facecolor="white", metadata={"Software": None})
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return Image(caption, url, round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH))


def images_of(fit: Fit, *, brief: bool) -> list[Image]:
    """Every plot that applies. With `brief`, only those that show how the fit's own method went."""
    figures = [*(() if brief else _of_the_model(fit)), *_of_the_method(fit)]
    return [embed(caption, figure) for caption, figure in figures]


def _of_the_model(fit: Fit) -> Iterator[tuple[str, Figure]]:
    yield "Parameters", plots.halfeye(fit)
    if fit.observed is not None and not isinstance(fit.source, SavedModel):
        yield "Predictive check", plots.pp_check(fit, seed=0)
    if not fit.is_regression:
        return
    if predictors := plottable_predictors(fit, "mu")[:_MAX_PREDICTORS]:
        yield "Conditional effects", plots.effects(fit, predictors)
    for sites in fit.program.sites.terms:
        yield f"Effects of {sites.label}", plots.group_effects(fit, sites.label)
    yield "Priors" if fit.method == "prior" else "Priors against the posterior", plots.priors(fit)


def _of_the_method(fit: Fit) -> Iterator[tuple[str, Figure]]:
    if fit.method == "nuts":
        yield "Chains", plots.trace(fit)
    if fit.diagnostics.divergences:
        yield "Where transitions diverged", plots.pairs(fit)
    if fit.elbo is not None:
        yield "The ELBO", plots.elbo(fit)
    if fit.grid is not None:
        yield "The grid", plots.grid(fit)
