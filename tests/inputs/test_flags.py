"""No option reads a list or a piece of text as true."""

import pytest

import torchbayes as tb
from tests.simulate import dataset


@pytest.fixture(scope="module")
def fit():
    return tb.Regression("y ~ x + (1 | g)", dataset(), priors={"b": "normal(0, 1)"}).sample_prior(draws=20, seed=1)


@pytest.mark.parametrize("value", ["no", ["x"], 1])
@pytest.mark.parametrize(
    ("function", "arguments", "option"),
    [
        (tb.Fit.fitted, (), "summary"),
        (tb.Fit.predict, (), "summary"),
        (tb.Fit.to_arviz, (), "log_likelihood"),
        (tb.bayes_r2, (), "summary"),
        (tb.contrast, ({"x": 1}, {"x": 0}), "summary"),
        (tb.kfold, (), "progress"),
        (tb.calibrate, (), "progress"),
        (tb.prior_sensitivity, ({"b": "normal(0, 2)"},), "progress"),
        (tb.plots.effects, (), "points"),
        (tb.plots.group_effects, (), "add_population"),
        *((getattr(tb.plots, name), (), "same_axis") for name in ("intervals", "halfeye", "areas", "ridges", "rope")),
    ],
)
def test_a_flag_is_true_or_false(fit, function, arguments, option, value):
    with pytest.raises(tb.InputError, match=f"{option} must be True or False"):
        function(fit, *arguments, **{option: value})
