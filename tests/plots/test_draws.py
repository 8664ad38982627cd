"""Plots of draws, and what all plots promise."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from torchbayes import plots
from torchbayes.plots.window import Window

OF_DRAWS = [plots.trace, plots.intervals, plots.halfeye, plots.areas, plots.ridges, plots.pairs]
AWKWARD = ["$x$", "_a", "<script>", "a_b & 5%", r"$\bad{$"]
NORMAL = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)


def row_names(figure):
    return [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]


@pytest.mark.parametrize("plot", OF_DRAWS)
def test_names_of_derived_quantities_stay_text_and_the_style_stays_ours(plot, drawn_text):
    before = dict(plt.rcParams)
    figure = plot(dict.fromkeys(AWKWARD, NORMAL[::20]))
    assert set(AWKWARD) <= drawn_text(figure)
    assert dict(plt.rcParams) == before
    assert plt.get_fignums() == [figure.number]


def test_what_a_backend_sets_up_with_its_first_figure_is_kept(monkeypatch):
    # A notebook's backend turns on interactive mode then, and shows no later figure without it.
    create = plt.figure

    def first_figure(**options):
        plt.ion()
        return create(**options)

    monkeypatch.setattr(plt, "figure", first_figure)
    with plt.ioff():
        plots.intervals(NORMAL)
        assert plt.isinteractive()


def test_a_refused_plot_leaves_no_figure_open(fit):
    with pytest.raises(tb.InputError, match="Unknown interval"):
        plots.intervals(fit, interval="hpd")
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: plots.trace(fit, "b_X"), "Did you mean 'b_x'"),
        (lambda fit: plots.halfeye(fit, []), "empty"),
        (lambda fit: plots.intervals(fit, prob=(0.5, 95)), "between 0 and 1"),
        (lambda fit: plots.ridges({"a": [1, np.nan]}), "missing or infinite"),
        (lambda fit: plots.pairs({"a": NORMAL, "b": NORMAL[:9]}), "same number"),
        (plots.elbo, "Use fit_svi"),
        (plots.grid, "Use fit_grid"),
        (plots.calibration, "torchbayes.calibrate"),
        (plots.prior_sensitivity, "torchbayes.prior_sensitivity"),
    ],
)
def test_bad_input_is_named(fit, call, message):
    with pytest.raises(tb.InputError, match=message):
        call(fit)


def test_nested_intervals_end_at_the_quantiles():
    (axes,) = plots.intervals(pd.Series(np.arange(101.0)), prob=(0.5, 0.9)).axes
    assert_allclose(np.concatenate([line.get_xdata() for line in axes.lines[-3:]]), [5, 95, 25, 75, 50])


def test_rows_share_an_axis_unless_one_would_be_a_dot():
    assert len(plots.halfeye({"a": NORMAL, "b": NORMAL + 3}).axes) == 1
    far = {"a": 1e8 + NORMAL, "b": 1e-4 * NORMAL}
    assert len(plots.halfeye(far).axes) == 2
    assert len(plots.halfeye(far, same_axis=True).axes) == 1


def test_patterns_reach_group_effects_and_the_default_leaves_them_out(fit):
    assert len(row_names(plots.intervals(fit, "r_g[*"))) == 12
    assert row_names(plots.intervals(fit, ["sigma", "b_x"])) == ["sigma", "b_x"]
    assert len(row_names(plots.intervals(fit))) == len(fit.summary().drop("Intercept"))


def test_a_derived_series_keeps_its_chains(fit):
    derived = np.exp(fit.draws()["b_x"])
    _, traces = plots.trace(derived).axes
    assert_allclose([line.get_ydata() for line in traces.lines], derived.unstack())


def test_divergences_are_marked_where_they_happened(fit):
    diverging = np.zeros((4, 1000), bool)
    diverging[2, 7] = diverging[3, 999] = True
    troubled = replace(fit, sample_stats={"diverging": diverging})
    scatter = plots.pairs(troubled, ["b_x", "sigma"]).axes[1]
    assert_allclose(scatter.collections[-1].get_offsets(), fit.draws().loc[[(2, 7), (3, 999)], ["b_x", "sigma"]])
    rug = plots.trace(troubled, "b_x").axes[1].collections[-1]
    assert [segment[0, 0] for segment in rug.get_segments()] == [7, 999]


def test_rope_shows_the_decisions_of_the_test(fit):
    figure = plots.rope({"large": NORMAL + 9, "small": NORMAL / 9, "unclear": NORMAL}, rope=1)
    assert row_names(figure) == ["large\nrejected", "small\naccepted", "unclear\nundecided"]
    assert len(row_names(plots.rope(fit, "b_x*"))) == 4


@pytest.mark.parametrize("distribution", [stats.norm(1e8, 2), stats.halfnorm(), stats.uniform(-1, 2)])
def test_densities_are_right_up_to_a_bound(distribution):
    draws = distribution.ppf(stats.norm.cdf(NORMAL))
    x, heights = Window.around([draws]).density(draws)
    assert_allclose(heights, distribution.pdf(x), atol=0.02 * heights.max())


def test_heavy_tails_bend_the_axis_and_keep_the_density_right():
    draws = np.exp(5 * NORMAL)
    window = Window.around([draws])
    x, heights = window.density(draws)
    assert window.scale == "log"
    inside = (x > window.low) & (x < window.high)
    assert_allclose(heights[inside], stats.norm.pdf(np.log(x[inside]), scale=5), atol=0.002)
    assert Window.around([stats.beta(1, 0.1).ppf(stats.norm.cdf(NORMAL))]).scale == "linear"
    assert Window.around([np.sinh(9 * NORMAL)]).scale == "asinh"
    assert Window.around([stats.t(3).ppf(stats.norm.cdf(NORMAL))]).scale == "linear"


def test_a_constant_has_a_plot(drawn_text):
    assert "k" in drawn_text(plots.halfeye({"k": np.zeros(10)}))
