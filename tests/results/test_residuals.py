import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from tests.simulate import dataset, fit_at_truth
from torchbayes.families import FAMILIES


def known(formula, data, family, intercept, **constants):
    priors = {"Intercept": f"normal({intercept}, 1e-6)"} | {
        name: f"constant({each})" for name, each in constants.items()
    }
    return tb.Regression(formula, data, family, priors=priors).sample_prior(draws=25, seed=1)


def p_of_normal(residuals):
    assert np.isfinite(residuals).all()
    return min(stats.kstest(residuals, "norm").pvalue, stats.kstest(residuals**2, stats.chi2(1).cdf).pvalue)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "cox"])
def test_quantile_residuals_are_normal_under_the_true_model(family):
    assert p_of_normal(fit_at_truth(family, 500).residuals("quantile", seed=1)) > 1e-4


def test_they_are_for_a_cox_model_whose_baseline_has_to_be_fitted():
    fit = tb.Regression("y ~ x", dataset("exponential", 300, group_sd=0), "cox").fit_nuts(seed=1, progress=False)
    assert p_of_normal(fit.residuals("quantile", seed=1)) > 1e-4


def test_they_are_not_for_a_poisson_fit_to_counts_with_extra_zeros():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.poisson(4, 500) * (rng.random(500) > 0.3)})
    fit = tb.Regression("y ~ 1", data, "poisson").fit_nuts(draws=300, seed=1, progress=False)
    assert p_of_normal(fit.residuals("quantile", seed=1)) < 1e-8


def test_a_gaussian_one_is_the_standard_score_however_far_out():
    data = pd.DataFrame({"y": [1.0, 3, -80, 90]}, list("abcd"))
    fit = known("y ~ 1", data, "gaussian", 1, sigma=2)
    pd.testing.assert_series_equal(fit.residuals("quantile"), (data["y"].rename("residual") - 1) / 2, atol=1e-4)
    assert_allclose(fit.residuals(), data["y"] - 1, atol=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_censored_and_truncated_rows_are_normal_too(family):
    rng = np.random.default_rng(0)
    y = rng.normal(5, 2, 3000) if family == "gaussian" else rng.poisson(5, 3000)
    y = y[(y >= 3) & (y <= 9)]
    codes = np.select([y <= 4, (y > 5) & (y <= 7), y > 8], [-1, 2, 1], 0) * (rng.random(len(y)) < 0.5)
    data = pd.DataFrame({"y": np.choose(codes + 1, [4, y, 8, 5]), "c": codes, "end": 7})
    truth = {"intercept": 5, "sigma": 2} if family == "gaussian" else {"intercept": np.log(5)}
    fit = known("y | cens(c, end) + trunc(3, 9) ~ 1", data, family, **truth)
    assert p_of_normal(fit.residuals("quantile", seed=1)) > 1e-4
    assert (fit.residuals().isna() == (codes != 0)).all()


def test_small_groups_do_not_shrink_them():
    rng = np.random.default_rng(0)
    group = np.arange(900) // 3
    data = pd.DataFrame({"g": group, "y": rng.normal(size=300)[group] + rng.normal(size=900)})
    fit = tb.Regression("y ~ (1 | g)", data).fit_nuts(seed=1, progress=False)
    assert fit.residuals("quantile").std() == pytest.approx(1, abs=0.05)
    assert (fit.residuals() / fit.predict(seed=1)["sd"]).std() < 0.85


def test_response_residuals_of_angles_columns_and_categories():
    angles = pd.DataFrame({"y": [3.0, -3.0]})
    fit = known("y ~ 1", angles, "von_mises", np.tan(1.5), kappa=4)
    assert_allclose(fit.residuals(), [0, 2 * np.pi - 6], atol=1e-5)
    counts = fit_at_truth("multinomial")
    assert_allclose(
        counts.residuals(), dataset("multinomial", group_sd=0)[["y1", "y2", "y3"]] - counts.fitted()["mean"]
    )
    with pytest.raises(tb.InputError, match="kind='quantile'"):
        fit_at_truth("cumulative").residuals()


@pytest.mark.arviz
@pytest.mark.parametrize("family", ["poisson", "dirichlet"])
def test_predictions_go_to_arviz_with_the_observations_dimensions(family):
    fit = fit_at_truth(family)
    found = fit.to_arviz(posterior_predictive=True, seed=1)
    ((name, predicted),) = found["prior_predictive"].data_vars.items()
    assert predicted.dims == ("chain", "draw", *found["observed_data"][name].dims)
    assert_allclose(predicted[0], fit.predict(summary=False, seed=1))
