"""Quantile residuals, which are standard normal under the true model whatever its family."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special, stats

from torchbayes.analysis.checks import check_fit
from torchbayes.coordinates.merging import row_weights
from torchbayes.formula.factors import factorize
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.plots.canvas import (
    BLUE,
    GREY,
    INK,
    PALE_GREY,
    ManyAxes,
    literal,
    name_columns,
    panels,
)
from torchbayes.plots.replicates import own_column, repeats
from torchbayes.results import Fit
from torchbayes.results.group_choice import grouping_factors
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.residuals import quantile_residuals

_MAX_POINTS, _MAX_BINS, _ROWS_IN_A_BIN, _FEW_DRAWS = 3000, 12, 40, 100
_QUARTILES = [0.25, 0.5, 0.75]


def residuals(
    fit: Fit, against: Any = None, *, seed: int | None = None, axes: ManyAxes = None, response: str | None = None
) -> Figure:
    """Quantile residuals against normal quantiles, and against the expected response or another variable.

    A row of weight w counts as w rows.

    Args:
        against: A column's name, or a value for each row. A Series is matched by its index.
        response: One of several.
    """
    check_fit("fit", fit)
    check_has_rows(fit, "plots.residuals")
    fit = fit.of_response(response)
    weights, has_series = row_weights(fit.program.design.response), bool(fit.program.sites.likelihood.series)
    x = _expected(fit) if against is None else own_column("against", against, fit)
    rows = np.flatnonzero(weights) if has_series else repeats(weights)[0]
    values = quantile_residuals(fit, rows, seed_sequence(seed))
    with panels(2, None, axes, height=2.8) as (sheet, (left, right)):
        _draw_quantiles(left, np.sort(values))
        _draw_against(right, x.iloc[rows], values)
        key = {
            "where 95% of normal samples lie, point by point": Patch(color=PALE_GREY),
            "quartiles": Line2D([], [], color=INK, marker="o", markersize=3),
            "normal quartiles": Line2D([], [], color=GREY, linestyle=":"),
        }
        sheet.legend(key)
        some = f"Of {len(rows):,} rows, some are drawn." * (len(rows) > _MAX_POINTS)
        how = "given the earlier ones of its series" if has_series else "by the fit without it"
        sheet.caption(f"Each row is judged {how}." * (fit.method != "prior"), some)
        return sheet.figure


def _expected(fit: Fit) -> pd.Series:
    """For a typical group. A group's own effects follow its rows, which would give the residuals a trend."""
    response = fit.program.design.response
    # So do the true values that the fit drew for me() and mi(). New rows get theirs from the measurements alone.
    rows = encoder.data if (encoder := fit.program.encoder).formula.latents else None
    means = fit.fitted(rows, groups=False, draws=min(fit.num_draws, _FEW_DRAWS), seed=0)["mean"]
    if means.ndim == 1:
        return means.rename(
            f"expected {response.name}" + ", for a typical group" * bool(grouping_factors(fit.program.design))
        )
    last = response.levels[-1]
    return means[last].rename(f"expected {last}" if fit.program.family.has_columns else f"P({response.name} = {last})")


def _draw_quantiles(axes: Axes, ordered: Floats) -> None:
    count = len(ordered)
    # Even on the normal scale, so that the tails keep all their points.
    ranks = (
        np.arange(count)
        if count <= _MAX_POINTS
        else np.unique((special.ndtr(np.linspace(-5, 5, _MAX_POINTS)) * count).astype(int))
    )
    normal = special.ndtri((ranks + 0.5) / count)
    band = (special.ndtri(stats.beta.ppf(tail, ranks + 1, count - ranks)) for tail in (0.025, 0.975))
    axes.fill_between(normal, *band, color=PALE_GREY, linewidth=0)
    axes.plot(normal, ordered[ranks], "o", color=BLUE, markersize=2.5, markeredgewidth=0)
    axes.set(xlabel="normal quantile", ylabel="quantile residual")


def _draw_against(axes: Axes, x: pd.Series, values: Floats) -> None:
    is_number = x.dtype.kind in "iuf"
    if is_number:
        places = shown = x.to_numpy(float)
        count = int(np.clip(len(values) // _ROWS_IN_A_BIN, 1, _MAX_BINS))
        is_few = x.nunique() <= _MAX_BINS
        bins = places if is_few else np.searchsorted(np.quantile(places, np.arange(1, count) / count), places)
    else:
        factor = factorize(x)
        places = bins = factor.codes.astype(float)
        shown = places + np.random.default_rng(0).uniform(-0.2, 0.2, len(places))
        name_columns(axes, factor.levels)
    some = slice(None, None, -(-len(values) // _MAX_POINTS))
    axes.plot(shown[some], values[some], "o", color=BLUE, alpha=0.35, markersize=2.5, markeredgewidth=0)
    table = pd.DataFrame({"x": places, "residual": values}).groupby(bins)
    for share in _QUARTILES:
        axes.axhline(special.ndtri(share), color=GREY, linestyle=":", linewidth=0.9)
        quartile = table["residual"].quantile(share)
        axes.plot(table["x"].median(), quartile, "o-" if is_number else "o", color=INK, markersize=3, linewidth=1)
    axes.set(xlabel=literal("" if x.name is None else x.name, 44), ylabel="quantile residual")
