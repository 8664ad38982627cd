import numpy as np
import pytest
from scipy import stats

import torchbayes as tb

QUIET = {"seed": 1, "progress": False}


def test_the_moves_match_the_conjugate_posteriors(conjugate, data):
    # The model sets the slope's prior by name, and the alternative's class must still replace it.
    model = conjugate.update(priors={"Intercept": "normal(5, 0.1)", "b_x": "normal(0, 1)"})
    result = tb.prior_sensitivity(model, {"tight": {"b": "normal(-1, 0.1)"}}, **QUIET)
    x = data["x"] - data["x"].mean()
    sds = (x @ x + np.array([1, 100])) ** -0.5
    means = (x @ data["y"] + np.array([0, -100])) * sds**2
    slope = result.table.xs("b_x", level="parameter")
    assert slope.index.tolist() == ["baseline", "tight"]
    # Four Monte Carlo errors of 2,000 effective draws.
    assert (abs(slope["mean"] - means) < 4 * sds / np.sqrt(2000)).all()
    assert slope.loc["tight", "sd_ratio"] == pytest.approx(sds[1] / sds[0], rel=4 / np.sqrt(2000))
    assert slope.loc["tight", "mean_shift"] == pytest.approx(np.diff(means)[0] / sds[0], rel=4 / np.sqrt(2000))
    untouched = result.table.loc["tight", "Intercept"]
    assert abs(untouched["mean_shift"]) < 4 * untouched["shift_mcse"]
    assert result.draws["tight"]["b_x"].mean() == pytest.approx(slope.loc["tight", "mean"])
    assert "The largest shift is" in repr(result)


@pytest.mark.parametrize("priors", [{"b": "normal(0, 5)"}, [{"b": "normal(0, 5)"}]])
def test_unnamed_alternatives_are_named_by_their_priors(conjugate, priors):
    assert list(tb.prior_sensitivity(conjugate, priors, **QUIET).draws) == ["baseline", "b ~ normal(0, 5)"]


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({}, "one or more alternatives"),
        ("normal(0, 1)", "one or more alternatives"),
        ({"a": {"b": "flat"}, "b": "flat"}, "each a dict"),
        ({"baseline": {"b": "flat"}}, "name of its own"),
        ({"wide": {"b_X": "flat"}}, "alternative 'wide'.*Did you mean 'b_x'"),
    ],
)
def test_bad_alternatives(conjugate, priors, message):
    with pytest.raises(tb.InputError, match=message):
        tb.prior_sensitivity(conjugate, priors, **QUIET)


def test_bayes_factors_under_each_prior_are_the_exact_ones(known_noise):
    model, data = known_noise.model, known_noise.data
    null = model.update(formula="y | se(s) ~ 0 + Intercept + z")
    result = tb.prior_sensitivity(model, {"wide": {"b": "normal(0, 10)"}}, null=null, seed=1, progress=False)

    def log_marginal(names, sd):
        columns = data.assign(one=1.0)[["one", *names]].to_numpy()
        return stats.multivariate_normal(cov=np.eye(30) + sd**2 * columns @ columns.T).logpdf(data["y"])

    for (_, row), sd in zip(result.bayes_factors.iterrows(), (1, 10), strict=True):
        assert row["log_bf10"] == pytest.approx(log_marginal("xz", sd) - log_marginal("z", sd), abs=5 * row["error"])
    assert "against the null model" in repr(result)
