"""The plots of a report, as images that live in the page."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from torchbayes import plots
from torchbayes.analysis.reference_grid import explanatory_columns
from torchbayes.analysis.smooths import smooths_of
from torchbayes.errors import InputError
from torchbayes.plots.selection import select
from torchbayes.results import Fit
from torchbayes.results.fit import SavedModel
from torchbayes.results.work import with_progress

_DPI, _CSS_PIXELS_PER_INCH = 144, 108
_MAX_PREDICTORS, _MAX_PARAMETERS = 8, 40
Plot = Callable[[], Figure]


class Image(NamedTuple):
    caption: str
    url: str = ""
    width: int = 0  # In CSS pixels.
    obstacle: str = ""  # Why there is no image.


def embed(caption: str, plot: Plot) -> Image:
    try:
        figure = plot()
    except InputError as error:  # Such as `log(a - b)`, which may be undefined with `b` held at its mean.
        return Image(caption, obstacle=str(error))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_DPI, facecolor="white", metadata={"Software": None})
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return Image(caption, url, round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH))


def images_of(fit: Fit, *, brief: bool) -> list[Image]:
    """Every plot that applies. With `brief`, only those that show how the fit's own method went."""
    wanted = list(chain(() if brief else _of_the_model(fit), _of_the_method(fit)))
    return [embed(*each) for each in with_progress(wanted, "Report", len(wanted))]


def _of_the_model(fit: Fit) -> Iterator[tuple[str, Plot]]:
    shown = select(fit, None) if fit.main_names else {}
    names = [name for name in shown if not (fit.is_regression and name.startswith("cor_"))]
    if len(names) <= _MAX_PARAMETERS:
        yield "Parameters", partial(plots.halfeye, fit)
    else:
        yield f"The first {_MAX_PARAMETERS} parameters", partial(plots.halfeye, fit, names[:_MAX_PARAMETERS])
    if not fit.is_regression:
        if fit.observed is not None and not isinstance(fit.source, SavedModel):
            yield "Predictive check", partial(plots.pp_check, fit, seed=0)
        return
    for part in fit.parts:
        whose = f": {part.program.design.response.name}" * fit.program.is_joint
        yield from ((caption + whose, plot) for caption, plot in _of_a_response(part))
    if smooths_of(fit.program):
        yield "Smooths", partial(plots.smooths, fit)
    for sites in (sites for term, sites in fit.program.groups if not term.is_latent):
        yield f"Effects of {sites.label}", partial(plots.group_effects, fit, sites.label)
    yield "Priors" if fit.method == "prior" else "Priors against the posterior", partial(plots.priors, fit)


def _of_a_response(fit: Fit) -> Iterator[tuple[str, Plot]]:
    family, response = fit.program.family, fit.program.design.response
    if fit.num_pooled == 1:
        yield "Predictive check", partial(plots.pp_check, fit, seed=0)
        if family.discrete and family.response_kind == "numeric" and not np.any(response.censoring):
            yield "Rootogram", partial(plots.pp_check, fit, kind="rootogram", seed=0)
        if fit.method != "prior":
            yield "Quantile residuals", partial(plots.residuals, fit, seed=0)
    if predictors := explanatory_columns(fit.program.encoder, "mu")[:_MAX_PREDICTORS]:
        yield "Conditional effects", partial(plots.effects, fit, predictors)


def _of_the_method(fit: Fit) -> Iterator[tuple[str, Plot]]:
    if fit.method == "nuts":
        yield "Chains", partial(plots.trace, fit)
    if fit.diagnostics.divergences:
        yield "Where transitions diverged", partial(plots.pairs, fit)
    if fit.elbo is not None:
        yield "The ELBO", partial(plots.elbo, fit)
    if fit.grid is not None:
        yield "The grid", partial(plots.grid, fit)
