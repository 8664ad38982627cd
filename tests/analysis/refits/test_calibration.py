from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchbayes as tb
from torchbayes.analysis.refits import Calibration
from torchbayes.analysis.refits.uniformity import uniformity_p_value

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
QUICK = {"seed": 1, "progress": False, "chains": 1, "draws": 200, "max_rank": 39, "false_alarm_rate": 0.001}


def test_the_p_value_is_exact():
    every = np.array(list(product(range(3), repeat=5)))
    below = np.stack([(every <= rank).sum(axis=1) for rank in (0, 1)], axis=1)
    null = stats.binom(5, [1 / 3, 2 / 3])
    gamma = np.minimum(null.cdf(below), null.sf(below - 1)).min(axis=1).round(12)
    for number in range(0, len(every), 7):
        assert uniformity_p_value(every[number], 2) == pytest.approx((gamma <= gamma[number]).mean())


def test_uniform_ranks_have_the_stated_coverage():
    result = Calibration(100, {}, {}, pd.DataFrame({"a": range(100), "b": 0}), 99, 0.01)
    assert result.table.loc["a", ["coverage_50", "coverage_95"]].tolist() == pytest.approx([0.5, 0.95])
    assert result.table["passed"].tolist() == [True, False]
    assert "Failed: the ranks of 'b'" in repr(result)


def test_nuts_passes_on_a_mixed_model(data):
    priors = {"Intercept": "normal(0, 2)", "b": "normal(0, 1)", "sd": "normal(0, 1)", "sigma": "gamma(4, 4)"}
    result = tb.calibrate(tb.Regression("y ~ x + (1 | g)", data, priors=priors), simulations=80, **QUICK)
    assert (result.ranks.shape, result.failures, result.passed) == ((80, 6), {}, True)


def test_a_biased_fit_fails(conjugate, monkeypatch):
    honest = tb.Regression.fit_nuts

    def biased(self, *, seed, progress, chains, draws):
        fit = honest(self, seed=seed, progress=progress, chains=chains, draws=draws)
        slope = fit.posterior.values[..., fit.posterior.names.index("b_x")]
        slope += slope.std()
        return fit

    monkeypatch.setattr(tb.Regression, "fit_nuts", biased)
    result = tb.calibrate(conjugate, simulations=60, **QUICK)
    assert not result.passed
    assert result.table["passed"][["b_x", "Intercept"]].tolist() == [False, True]


def test_a_fit_that_ignores_the_data_fails_on_the_log_likelihood_alone(conjugate, monkeypatch):
    def prior(self, *, seed, progress, chains, draws):
        return self.sample_prior(draws=draws, seed=seed)

    monkeypatch.setattr(tb.Regression, "fit_nuts", prior)
    table = tb.calibrate(conjugate, simulations=40, **QUICK).table
    assert table.index[~table["passed"]].tolist() == ["log_likelihood"]


def test_a_simulation_that_overflows_is_a_failure(data):
    priors = {"Intercept": "normal(0, 1000)", "sigma": "gamma(4, 4)"}
    result = tb.calibrate(tb.LognormalRegression("x ~ 1", data, priors=priors), simulations=8, **QUICK)
    assert len(result.ranks) + len(result.failures) == 8
    assert {cause.split(":")[0] for cause in result.failures.values()} == {"DataError"}


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "flat for 'b_x'"),
        ("y | weights(s) ~ 1", {}, r"weights\(\) does not say how"),
        ("y ~ 1", {"draws": 10, "simulations": 2}, "Raise draws"),
        ("y ~ 1", {"false_alarm_rate": 5}, "between 0 and 1"),
    ],
)
def test_bad_input(data, formula, options, message):
    with pytest.raises(tb.InputError, match=message):
        tb.calibrate(tb.Regression(formula, data), **QUICK | options)
