"""Plots of comparisons, of the ELBO, of a grid and of refits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from torchbayes import plots
from torchbayes.analysis.refits import Calibration


@pytest.fixture(scope="module")
def correlated(data):
    rows = data.assign(z=data["x"] + 0.1 * np.random.default_rng(1).normal(size=len(data)))
    return tb.Regression("y ~ x + z", rows, priors={"b": "normal(0, 10)"})


def marked(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels() if label.get_fontweight() == "bold"]


def test_a_bad_guide_is_marked_where_it_is_wrong(correlated):
    with pytest.warns(tb.DiagnosticWarning):
        quick = correlated.fit_svi(guide="meanfield", seed=1, progress=False)
    figure = plots.compare_fits(quick, correlated.fit_nuts(seed=1, progress=False))
    assert figure.get_suptitle() == "SVI disagrees with NUTS on 2 parameters"
    assert marked(figure) == ["b_x", "b_z"]


def test_a_good_guide_agrees_and_shows_its_elbo(correlated):
    quick, full = correlated.fit_svi(seed=1, progress=False), correlated.fit_nuts(seed=1, progress=False)
    figure = plots.compare_fits(quick, full)
    assert (figure.get_suptitle(), marked(figure)) == ("SVI agrees with NUTS", [])
    shifts = figure.axes[1].collections[-1].get_offsets()[:, 0]
    assert_allclose(shifts, tb.compare_fits(quick, full).table["mean_shift"].drop("Intercept"))
    assert_allclose(plots.elbo(quick).axes[0].lines[0].get_ydata(), quick.elbo)


def test_a_group_effect_that_disagrees_gets_a_row(fit):
    effects = fit.posterior.effects[0].copy()
    effects[:, :, 0] += 5
    figure = plots.compare_fits(replace(fit, posterior=replace(fit.posterior, effects=(effects,))), fit)
    assert marked(figure) == [r"r_g[\$0\$,Intercept]"]
    assert "1 of 12 effects" in figure.get_suptitle()


def test_grid_contours_hold_their_share_and_marginals_are_densities(data):
    fit = tb.Regression("y ~ 1", data).fit_grid(seed=1)
    joint, *marginals = plots.grid(fit).axes
    probability = fit.grid["probability"]
    held = [probability[probability >= level].sum() for level in joint.collections[0].levels[:4]]
    assert_allclose(held, [0.99, 0.95, 0.8, 0.5], atol=0.005)
    for axes in marginals:
        x, density = axes.lines[0].get_data()
        assert np.trapezoid(density, x) == pytest.approx(1, abs=1e-3)


def test_prior_sensitivity_has_a_curve_for_each_prior(correlated, drawn_text):
    result = tb.prior_sensitivity(correlated, {"_$tight$": {"b": "normal(7, 0.001)"}}, seed=1, progress=False)
    figure = plots.prior_sensitivity(result, "b_x")
    _, (x, density) = (line.get_data() for line in figure.axes[0].lines)
    assert x[density.argmax()] == pytest.approx(7, abs=0.02)
    assert {"baseline", "_$tight$"} <= drawn_text(figure)


def test_calibration_puts_what_failed_first():
    ranks = pd.DataFrame({"right": np.arange(200) % 10, "high": np.arange(200) % 5})
    high, right = plots.calibration(Calibration(200, {}, {}, ranks, 9, 0.01)).axes
    assert (high.get_title(), right.get_title()) == ("high (not uniform)", "right")
    assert high.lines[0].get_ydata().max() == pytest.approx(0.5)
    assert_allclose(right.lines[0].get_ydata(), 0, atol=1e-12)
