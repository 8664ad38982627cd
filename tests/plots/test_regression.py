"""Group effects, conditional effects and priors."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb
from torchbayes import plots


def test_group_effects_are_added_and_transformed_draw_by_draw_and_sorted(fit, drawn_text):
    figure = plots.group_effects(fit, add_population=True, transform=np.exp, prob=0.8)
    draws = fit.draws()
    expected = np.exp(draws.filter(like="r_g").add(draws["b_Intercept"], axis=0)).quantile([0.1, 0.5, 0.9]).T
    expected = expected.sort_values(0.5, ascending=False)
    (axes,) = figure.axes
    assert_allclose(axes.lines[0].get_xdata(), expected[0.5])
    assert_allclose(np.array(axes.collections[0].get_segments())[..., 0], expected[[0.1, 0.9]])
    labels = [label.get_text().replace("\\", "") for label in axes.get_yticklabels()]
    assert [f"r_g[{label},Intercept]" for label in labels] == list(expected.index)
    assert {"$3$", "exp(b_Intercept + r_g[Intercept])"} <= drawn_text(figure)


def test_300_levels_are_all_drawn_and_their_labels_do_not_overlap(prior_of, data):
    many = pd.concat([data, data]).assign(g=np.arange(480) % 300)
    figure = plots.group_effects(prior_of("y ~ x + (1 | g)", "gaussian", many))
    figure.canvas.draw()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(figure.axes[0].lines[0].get_xdata()) == 300
    assert not any(first.overlaps(second) for first, second in pairwise(boxes))


def test_a_conditional_effect_is_the_linear_predictor_with_the_rest_held(fit, data):
    x, median = plots.effects(fit, "x", at={"period": 3}).axes[0].lines[0].get_data()
    b = {name: column.to_numpy()[:, None] for name, column in fit.draws().items()}
    assert_allclose(median, np.median(b["b_Intercept"] + b["b_factor(period)3"] + b["b_x"] * x, axis=0))
    assert (x.min(), x.max()) == (data["x"].min(), data["x"].max())


def test_an_interaction_has_a_line_for_each_level_and_its_label_stays_text(fit, data, drawn_text):
    figure = plots.effects(fit, "x:f")
    assert len(figure.axes[0].lines) == 4
    assert set(data["f"]) <= drawn_text(figure)


def test_numbers_that_the_formula_makes_a_factor_are_drawn_as_levels(fit):
    panels = {axes.get_xlabel(): axes for axes in plots.effects(fit).axes}
    assert list(panels) == ["x", "f", "period"]
    assert [label.get_text() for label in panels["period"].get_xticklabels()] == ["1", "2", "3"]


def test_binomial_effects_are_proportions_and_ordinal_ones_are_by_category(prior_of):
    binomial = prior_of("count | trials(n) ~ x", "binomial", b="normal(1, 1e-9)", Intercept="normal(0, 1e-9)")
    x, median = plots.effects(binomial, points=True).axes[0].lines[0].get_data()
    assert_allclose(median, special.expit(x - binomial.program.sites.predictors[0].population.centre), atol=1e-7)
    (axes,) = plots.effects(prior_of("rating ~ x", "cumulative", b="normal(2, 0.01)")).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["bad", "fair", "good"]
    assert (np.diff(axes.lines[0].get_ydata()) < 0).all()


def test_another_parameter_is_plotted_against_its_own_predictors(prior_of):
    prior = prior_of(["y ~ x", "sigma ~ f"], "gaussian", b_sigma="normal(0, 1)")
    (axes,) = plots.effects(prior, parameter="sigma").axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("f", "sigma")


@pytest.mark.parametrize(
    ("prior", "options", "density"),
    [
        ("normal(1, 2)", {}, stats.norm(1, 2).pdf),
        ("normal(1, 2)", {"bounds": (0, math.inf)}, stats.truncnorm(-0.5, math.inf, 1, 2).pdf),
        ("logistic(0, 1)", {"transform": special.expit}, np.ones_like),
        ("lkj(2)", {}, lambda r: 0.75 * (1 - r**2)),
    ],
)
def test_prior_curves_are_the_exact_densities(prior, options, density):
    x, heights = plots.priors(prior, **options).axes[0].lines[0].get_data()
    assert_allclose(heights, density(x), rtol=1e-3)


def test_a_threshold_has_the_prior_of_its_rank(prior_of):
    prior = prior_of("rating ~ x", "cumulative", Intercept="normal(0, 1)")
    x, heights = plots.priors(prior, "Intercept[2]").axes[0].lines[0].get_data()
    assert_allclose(heights, 2 * stats.norm.pdf(x) * stats.norm.cdf(x), rtol=1e-3)


def test_candidates_are_overlaid_and_a_flat_prior_is_named(data, drawn_text):
    figure = plots.priors({"slope": ["normal(0, 1)", "cauchy(0, 1)"], "sd": "exponential(1)"})
    assert [len(axes.lines) for axes in figure.axes] == [2, 1]
    assert "flat (improper, not drawn)" in drawn_text(plots.priors(tb.Regression("y ~ x", data)))


def test_heavy_tailed_priors_keep_a_linear_axis_on_their_body():
    (axes,) = plots.priors(["cauchy(0, 1)", "gamma(0.01, 0.01)"]).axes
    assert axes.get_xscale() == "linear"
    assert 5 < axes.get_xlim()[1] < 15


def test_a_fit_shows_each_posterior_with_its_prior(fit):
    (axes,) = plots.priors(fit, "b_x").axes
    x, heights = axes.collections[-1].get_paths()[0].vertices.T
    row = fit.summary().loc["b_x"]
    assert abs(x[heights.argmax()] - row["mean"]) < row["sd"]
    assert len(axes.lines) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: plots.group_effects(fit, "G"), "Did you mean 'g'"),
        (lambda fit: plots.effects(fit, "X"), "Did you mean 'x'"),
        (lambda fit: plots.effects(fit, "x:f:period"), "one or two"),
        (lambda fit: plots.effects(fit, "x", at={"z": 1}), "in `at`"),
        (lambda fit: plots.effects(fit, "x", at={"period": [1, 2]}), "several values"),
        (lambda fit: plots.priors(fit, bounds=(0, 1)), "candidate"),
        (lambda fit: plots.priors("normal(0, 1)", transform=np.abs), "rise or fall"),
        (lambda fit: plots.priors([]), "no prior"),
    ],
)
def test_bad_input_is_named(fit, call, message):
    with pytest.raises(tb.InputError, match=message):
        call(fit)


def test_typical_values_count_weights_as_repeats(prior_of, drawn_text):
    table = pd.DataFrame({"y": [1.0, 2, 4, 3], "x": [0, 1, 2, 99], "z": [1.0, 2, 11, 99], "n": [6, 3, 1, 0]})
    prior = prior_of("y | weights(n) ~ x * z", "gaussian", table)
    figure = plots.effects(prior, "x", points=True)
    assert any("z = 2.3." in text for text in drawn_text(figure))
    assert figure.axes[0].lines[0].get_xdata().max() == 2
    assert_allclose(figure.axes[0].collections[0].get_sizes(), 7 * table["n"][:3])
    sd = table["z"].repeat(table["n"]).std()
    legend = plots.effects(prior, "x:z").axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["1", "2.3", f"{2.3 + sd:.2f}"]
