"""Plots on the user's axes, with long names, and of single groups."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from numpy.testing import assert_allclose

import torchbayes as tb
from torchbayes import plots


@pytest.mark.parametrize(
    ("count", "draw"),
    [
        (1, lambda fit, axes: plots.halfeye(fit, ax=axes[0])),
        (1, lambda fit, axes: plots.rope(fit, ax=axes[0])),
        (1, lambda fit, axes: plots.effects(fit, "x:f", ax=axes[0])),
        (1, lambda fit, axes: plots.group_effects(fit, ax=axes[0])),
        (1, lambda fit, axes: plots.priors(fit, "b_x", ax=axes[0])),
        (3, lambda fit, axes: plots.pp_check(fit, group="period", draws=3, axes=axes)),
        (3, lambda fit, axes: plots.compare_fits(fit, fit, "b_x", axes=axes)),
        (2, lambda fit, axes: plots.trace(fit, "b_x", axes=axes)),
        (4, lambda fit, axes: plots.pairs(fit, ["b_x", "sigma"], axes=axes.reshape(2, 2))),
    ],
)
def test_a_plot_keeps_to_the_axes_that_it_is_given(fit, count, draw):
    figure, (other, *given) = plt.subplots(1, count + 1)
    assert draw(fit, np.array(given)) is figure
    assert all(axes.has_data() or not axes.axison for axes in given)
    assert not any([other.has_data(), figure.legends, figure.texts])
    assert (len(figure.axes), plt.get_fignums()) == (count + 1, [figure.number])


def test_axes_that_do_not_suit_are_refused_and_stay_open(fit):
    figure, ax = plt.subplots()
    for options, message in [({"ax": ax}, "3 panels, not 1"), ({"ax": figure}, "Matplotlib Axes")]:
        with pytest.raises(tb.InputError, match=message):
            plots.effects(fit, **options)
    assert plt.fignum_exists(figure.number)


def test_a_maximal_model_with_long_names_keeps_room_for_its_estimates(prior_of, data):
    names = {"x": "word_frequency_centred", "answer": "relative_clause_type", "g": "participant_identifier"}
    terms = "word_frequency_centred * relative_clause_type + period"
    formula = f"y ~ {terms} + ({terms} | participant_identifier) + ({terms} | f)"
    priors = {"Intercept": "normal(600, 20)", "sd": "gamma(9, 1)", "sigma": "gamma(99, 1)"}
    figure = plots.halfeye(prior_of(formula, "gaussian", data.rename(columns=names), **priors))
    figure.canvas.draw()
    assert [len(axes.get_yticks()) for axes in figure.axes] == [1, 4, 10, 1]
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
        assert all(box.count_overlaps(boxes) == 1 and box.x0 >= 0 for box in boxes)
        assert axes.get_position().width > 0.55


def test_points_take_the_colour_of_their_line(fit, data):
    (axes,) = plots.effects(fit, "x:f", points=True).axes
    labels = [text.get_text().replace("\\", "") for text in axes.get_legend().get_texts()]
    by_level = {label: to_rgb(line.get_color()) for label, line in zip(labels, axes.lines, strict=True)}
    assert_allclose(axes.collections[0].get_facecolors()[:, :3], data["f"].map(by_level).tolist())


def test_ordinal_panels_share_an_axis_and_a_legend(prior_of):
    figure = plots.effects(prior_of("rating ~ x * answer", "cumulative"), "x:answer")
    first, second = figure.axes
    assert first.get_shared_y_axes().joined(first, second)
    assert (len(figure.legends), first.get_legend(), second.get_legend()) == (1, None, None)


def test_an_offset_is_held_and_not_drawn(prior_of, drawn_text):
    figure = plots.effects(prior_of("count ~ x + offset(log(period))", "poisson"))
    assert [axes.get_xlabel() for axes in figure.axes] == ["x"]
    assert any("period = " in text for text in drawn_text(figure))


def test_single_groups_keep_what_is_constant_within_them(prior_of, data):
    rows = data.assign(g=np.arange(240) % 4).assign(arm=lambda rows: np.where(rows["g"] < 2, "a", "b"))
    prior = prior_of("y ~ x + arm + (x | g)", "gaussian", rows)

    def median(group, x):
        new = rows.iloc[[group] * len(x)].assign(x=x)
        return np.median(prior.fitted(new, summary=False), axis=0)

    thin = plots.effects(prior, "x:arm", groups=True).axes[0].collections[0].get_segments()
    chosen = plots.effects(prior, "x:g", at={"g": [1, 3]}).axes[0].lines
    held = plots.effects(prior, "x", at={"g": 2}).axes[0].lines
    curves = [*thin, *(line.get_xydata() for line in [*chosen, *held])]
    for group, curve in zip([0, 1, 2, 3, 1, 3, 2], curves, strict=True):
        assert_allclose(curve[:, 1], median(group, curve[:, 0]))
