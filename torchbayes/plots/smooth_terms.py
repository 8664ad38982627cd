"""Each smooth or Gaussian process alone, on the scale of the linear predictor."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.spatial import KDTree

from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.fitted_rows import is_continuous
from torchbayes.analysis.quantities import pick
from torchbayes.analysis.reference_grid import levels_of, typical_value
from torchbayes.analysis.smooths import Smooth, smooths_of
from torchbayes.errors import InputError, check_probability
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values
from torchbayes.plots.bands import MAX_LINES, Varied, draw_bands
from torchbayes.plots.canvas import GREY, INK, ManyAxes, legend, literal, panels, percent
from torchbayes.plots.selection import Names, first_few
from torchbayes.results import Fit
from torchbayes.results.pooled import check_can_predict
from torchbayes.results.summary import chunks, interval_bounds

_POINTS_ON_A_LINE, _POINTS_ON_A_SIDE = 200, 50
_MOST_DRAWS, _MOST_MARKS, _MOST_PANELS = 4000, 1000, 12
_TOO_FAR = 0.1  # From every row, as a share of a surface's sides.


def smooths(
    fit: Fit,
    terms: Names = None,
    *,
    prob: float = 0.95,
    ax: Axes | None = None,
    axes: ManyAxes = None,
    response: str | None = None,
) -> Figure:
    """What each `s()`, `t2()` and `gp()` adds to its linear predictor: a curve, or for two variables a surface.

    Each level of a factor `by` has a panel. A term with a numeric `by` is drawn for one unit of it.

    Args:
        terms: Names as in the parameters, such as "s(x)" or "sigma_s(x)", in which `*` stands for any text.
        response: Only the terms of this one of several.
    """
    check_fit("fit", fit)
    check_probability("prob", prob)
    fit = fit.of_response(response)
    check_can_predict(fit)
    if not (available := smooths_of(fit.program)):
        raise InputError("This model has no s(), t2() or gp() term. Use plots.effects for its predictors.")
    chosen, note = first_few(pick(available, terms, "term"), terms, _MOST_PANELS, "terms")
    draws = fit.posterior.values.reshape(fit.num_draws, -1)[:: math.ceil(fit.num_draws / _MOST_DRAWS)]
    values, notes = fit.program.site_values(draws), []
    with panels(len(chosen), ax, axes, columns=2, height=2.7) as (sheet, all_axes):
        for panel, (name, smooth) in zip(all_axes, chosen.items(), strict=True):
            notes += _draw(panel, name, smooth, values, prob)
        what = f"Medians and {percent(prob)} intervals, on the scale of the linear predictor."
        sheet.caption(what, *dict.fromkeys(notes), note)
        return sheet.figure


def _draw(axes: Axes, name: str, smooth: Smooth, values: Values, prob: float) -> list[str]:
    """Returns sentences for the caption."""
    encoder, (data, counts) = smooth.program.encoder, smooth.fitted_rows()
    if data.empty:
        raise InputError(f"Every row of {name} has a weight of 0, so it has no range to draw. Choose other terms.")
    numeric = [column for column in smooth.columns if is_continuous(encoder, column)]
    shown = list(dict.fromkeys(numeric + smooth.columns))[:2]
    held = {column: typical_value(encoder, column) for column in smooth.columns if column not in shown}
    is_surface = len(numeric) > 1
    size = _POINTS_ON_A_SIDE if is_surface else _POINTS_ON_A_LINE
    x, *others = (
        Varied(column, list(np.linspace(data[column].min(), data[column].max(), size)), True)
        if column in numeric
        else Varied(column, levels_of(data[column]))
        for column in shown
    )
    y = others[0] if others else Varied(None, [None])
    grid = pd.MultiIndex.from_product([each.values for each in (*others, x)], names=shown[::-1]).to_frame(index=False)
    rows = data.iloc[np.zeros(len(grid), np.intp)].reset_index(drop=True).assign(**held).assign(**grid)
    with np.errstate(invalid="ignore"):
        basis = smooth.basis(rows) / smooth.multiplier(rows)[:, None]
    # A smooth adds up to zero. A process does not, and its band would mostly show the doubt about the intercept.
    if is_centred := smooth.call.function == "gp" and (smooth.multiplier(data) == 1).all():
        parts = (counts[some] @ smooth.basis(data.iloc[some]) for some in chunks(len(data), basis.shape[1]))
        basis -= sum(parts) / counts.sum()
    bands = _bands(basis, smooth.weights(values), prob).reshape(3, len(y.values), len(x.values))
    if is_surface:
        _draw_surface(axes, name, x, y, bands, data[shown].to_numpy(float))
    else:
        _draw_curves(axes, name, x, y, bands, data[shown[0]])
    return [
        "A surface is hatched where its interval includes 0, and blank far from the data." * is_surface,
        "A process is shown less its mean over the rows." * bool(is_centred),
        f"In {name}, the other variables are at their means or first levels." * bool(held),
    ]


def _bands(basis: Floats, weights: Floats, prob: float) -> Floats:
    """(3, point): the lower bound, the median and the upper bound."""
    parts = []
    for some in chunks(len(basis), len(weights)):
        draws = basis[some] @ weights.T
        lower, upper = interval_bounds(draws, prob)
        parts.append([lower, np.median(draws, axis=-1), upper])
    return np.concatenate(parts, axis=1)


def _draw_curves(axes: Axes, name: str, x: Varied, hue: Varied, bands: Floats, observed: pd.Series) -> None:
    axes.axhline(0, color=GREY, linewidth=0.7, linestyle=":")
    key = draw_bands(axes, x, hue, bands)
    if hue.column and len(key) <= MAX_LINES:
        legend(axes, key, title=literal(hue.column, 16), fontsize=7)
    if x.is_continuous:
        rug = _some(np.unique(observed.to_numpy(float)))
        axes.vlines(rug, 0, 0.03, color=INK, linewidth=0.4, alpha=0.6, transform=axes.get_xaxis_transform())
    axes.set(xlabel=literal(x.column, 32), ylabel=literal(name, 32))


def _draw_surface(axes: Axes, name: str, x: Varied, y: Varied, bands: Floats, observed: Floats) -> None:
    observed, sides = np.unique(observed, axis=0), np.ptp(observed, axis=0)
    if not sides.all():
        raise InputError(f"In the rows of {name}, one variable is constant, so it has no surface. Use plots.effects.")
    distances = KDTree(observed / sides).query(np.stack(np.meshgrid(x.values, y.values), axis=-1) / sides)[0]
    lower, median, upper = (np.ma.masked_where(distances > _TOO_FAR, each) for each in bands)
    reach = float(np.abs(median).max()) or 1.0
    levels = MaxNLocator(12, symmetric=True).tick_values(-reach, reach)
    filled = axes.contourf(x.values, y.values, median, levels, cmap="RdBu_r")
    unsure = axes.contourf(x.values, y.values, lower * upper, [-np.inf, 0], colors="none", hatches=["///"])
    unsure.set(edgecolor=(0, 0, 0, 0.25), linewidth=0)
    axes.plot(*_some(observed).T, ".", color=INK, markersize=1.2, alpha=0.6)
    axes.figure.colorbar(filled, ax=axes, label=literal(name, 32))
    axes.set(xlabel=literal(x.column, 32), ylabel=literal(y.column, 32))


def _some(points: Floats) -> Floats:
    return points[:: math.ceil(len(points) / _MOST_MARKS)]
