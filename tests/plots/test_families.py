"""The analysis, the plots and the report, for responses that are not one plain number."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from tests.simulate import dataset, fit_at_truth
from torchbayes import plots


def heights(axes):
    return [bar.get_height() for bar in axes.patches]


def test_categories_in_no_order_have_bars_and_no_named_statistic():
    fit = fit_at_truth("categorical")
    assert_allclose(heights(plots.pp_check(fit).axes[0]), np.bincount(fit.observed.astype(int))[1:] / 120)
    with pytest.raises(tb.InputError, match="categorical response has no order"):
        plots.pp_check(fit, stat="mean")


@pytest.mark.parametrize(("scale", "categories"), [("response", "123"), ("parameter", "123"), ("linear", "23")])
def test_a_contrast_names_the_categories_that_its_scale_has(scale, categories):
    table = tb.contrast(fit_at_truth("categorical"), {"x": 1}, {"x": 0}, scale=scale)
    assert list(table.index.get_level_values("category")) == list(categories)


@pytest.mark.parametrize("family", ["multinomial", "dirichlet"])
def test_each_column_is_checked_in_a_panel_of_its_own(family):
    fit = fit_at_truth(family)
    figure = plots.pp_check(fit, stat="mean", seed=1)
    assert [axes.get_xlabel() for axes in figure.axes] == ["mean of y1", "mean of y2", "mean of y3"]
    assert_allclose([axes.lines[0].get_xdata()[0] for axes in figure.axes], fit.observed.mean(axis=0))
    for axes, expected in zip(figure.axes, fit.fitted()["mean"].mean(), strict=True):
        counts, edges, _ = axes.patches[0].get_data()
        assert np.average(edges[1:] + edges[:-1], weights=counts) / 2 == pytest.approx(expected, rel=0.1)
    assert len(plots.pp_check(fit, draws=3).axes) == 3
    assert_allclose(sum(line.get_ydata() for line in plots.effects(fit).axes[0].lines), 1, atol=0.02)


@pytest.mark.parametrize(("family", "points"), [("hurdle_gamma", [0]), ("zero_one_inflated_beta", [0, 1])])
def test_a_mass_at_a_point_is_a_bar_and_the_density_has_the_rest(family, points):
    fit = fit_at_truth(family)
    (axes,) = plots.pp_check(fit, draws=10, seed=1).axes
    shares = [(fit.observed == each).mean() for each in points]
    assert_allclose(heights(axes.child_axes[0]), shares)
    x, density = axes.lines[0].get_data()
    assert np.trapezoid(density, x) == pytest.approx(1 - sum(shares), abs=0.02)


def test_the_density_of_response_times_shows_the_choices():
    x, density = plots.pp_check(fit_at_truth("wiener"), draws=3).axes[0].lines[0].get_data()
    assert np.trapezoid(density[x > 0], x[x > 0]) == pytest.approx(
        dataset("wiener", group_sd=0)["choice"].mean(), abs=0.02
    )


def test_angles_near_pi_are_not_averaged_to_zero():
    data = dataset("von_mises").assign(y=np.resize([3.0, -3.0, 3.1], 120))
    priors = {"Intercept": "normal(3.1, 0.001)", "kappa": "constant(50)"}
    fit = tb.Regression("y ~ 1", data, "von_mises", "identity", priors).sample_prior(draws=400, seed=1)
    predicted = fit.predict(seed=1)
    assert_allclose(np.cos(predicted["mean"] - 3.1), 1, atol=0.001)
    assert_allclose(predicted["sd"], 50**-0.5, rtol=0.2)
    (axes,) = plots.pp_check(fit, stat="mean", seed=1).axes
    assert np.cos(axes.lines[0].get_xdata()[0]) < -0.99
    assert np.ptp(axes.get_xlim()) < 0.5
    density = plots.pp_check(fit, draws=3).axes[0].lines[0].get_ydata()
    assert density[0] > 0.5 * density[-1]  # The rows at 3.1 spill over to -π.
    for call in (lambda: tb.bayes_r2(fit), lambda: plots.pp_check(fit, stat="max")):
        with pytest.raises(tb.InputError, match="von_mises"):
            call()


def test_only_the_mean_is_divided_by_the_trials():
    fit = fit_at_truth("zero_inflated_binomial")
    assert_allclose(plots.effects(fit, "x", parameter="zi").axes[0].lines[0].get_ydata(), 0.2)


def test_a_bound_is_held_at_its_widest_and_a_set_of_thresholds_is_a_predictor(prior_of, data):
    rows = data.assign(least=np.where(data["y"] > 3, 3, -np.inf))
    truncated = prior_of("y | trunc(lb = least) ~ x", "gaussian", rows, Intercept="constant(0)", b="normal(0, 1e-9)")
    assert_allclose(plots.effects(truncated).axes[0].lines[0].get_ydata(), 0, atol=1e-6)
    figure = plots.effects(prior_of("rating | thres(gr = f) ~ x", "cumulative"))
    assert [axes.get_xlabel() for axes in figure.axes] == ["f", "x"]


def test_a_constant_keeps_its_value_and_is_plotted_only_when_named():
    fit = fit_at_truth("zero_inflated_binomial")
    assert fit.summary().loc["zi", ["mean", "sd"]].tolist() == tb.describe(fit).loc["zi", ["mean", "sd"]].tolist()
    assert fit.summary().loc["zi", ["mean", "sd"]].tolist() == [0.2, 0]
    labels = [label.get_text() for axes in plots.intervals(fit).axes for label in axes.get_yticklabels()]
    assert labels == ["b_Intercept", "b_x"]
    assert plots.halfeye(fit, "zi").axes[0].lines[-1].get_xdata() == 0.2


def test_the_report_of_a_multinomial_model_draws_every_plot(tmp_path):
    page = tb.report(fit_at_truth("multinomial"), tmp_path / "report.html").read_text()
    assert "Conditional effects" in page
    assert "Not drawn" not in page
