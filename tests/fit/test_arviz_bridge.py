import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import torchbayes as tb
from torchbayes.fit import Diagnostics
from torchbayes.fit.arviz_bridge import smooth_weights
from torchbayes.fit.fit import SavedModel
from torchbayes.program import Draws

pytestmark = [pytest.mark.arviz, pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing")]


def pareto_log_ratios(k, count):
    """Even quantiles of ratios whose tail has exactly this shape."""
    return -k * np.log((np.arange(count) + 0.5) / count)


def test_the_shape_of_a_pareto_tail_is_recovered():
    ratios = np.stack([pareto_log_ratios(k, 4000) for k in (0.2, 0.5, 1.0)])
    before = ratios.copy()
    weights, k = smooth_weights(ratios)
    assert_allclose(k, [0.2, 0.5, 1.0], atol=0.04)
    assert_allclose(special.logsumexp(weights, axis=1), 0, atol=1e-12)
    assert_allclose(weights, special.log_softmax(ratios, axis=1), atol=0.15)
    assert_array_equal(ratios, before)


@pytest.mark.parametrize(("count", "expected"), [(103, (0.4562744, -2.8865931)), (4000, (0.3533017, -4.8506789))])
def test_every_version_gives_the_same_figures(count, expected):
    """Pinned, so that a run under each version of ArviZ holds it to the other. The rounding makes ties."""
    weights, k = smooth_weights(np.random.RandomState(1).normal(size=(1, count)).round(2))
    assert_allclose([k[0], weights.max()], expected, atol=1e-6)


def test_ratios_with_no_tail_to_fit():
    ratios = np.zeros((4, 1000))
    ratios[1:, 0] = 1e4, np.inf, np.nan
    weights, k = smooth_weights(ratios)
    assert_allclose(weights[0], -np.log(1000))
    assert k[0] < 0
    assert (k[1:] > 0.7).all()
    assert smooth_weights(np.arange(10.0)[None])[1] == np.inf


@pytest.fixture(scope="module")
def model():
    data = tb.datasets.simulated_reading().head(96).rename(columns={"subject": "chain", "c_cond": "km/h"})
    data = data.assign(draw=np.log(data["rt"]), **{"a/b": np.arange(96) % 4}).set_axis([7] * 96)
    priors = {"b": "normal(0, 1)", "sd": "normal(0, 0.2)"}
    return tb.LinearRegression("draw ~ `km/h` + (`km/h` | chain) + (1 | `a/b`)", data, priors=priors)


@pytest.fixture(scope="module")
def fit(model):
    return model.fit_nuts(seed=1, progress=False)


def test_the_groups_hold_the_fit_under_its_labels(fit):
    converted, level = fit.to_arviz(), fit.program.terms[1][0].levels[2]
    effect = converted.posterior["r_chain"].sel(chain__level=level, chain__coefficient="km/h")
    assert_array_equal(effect.values.ravel(), fit.draws()[f"r_chain[{level},km/h]"])
    assert_array_equal(converted.posterior["b_km∕h"].values.ravel(), fit.draws()["b_km/h"])
    assert_array_equal(converted.observed_data["draw_"], fit.observed)
    assert_array_equal(converted.log_likelihood["draw_"].values.reshape(4000, 96), fit.log_lik())
    assert converted.sample_stats["diverging"].dtype == bool
    assert not hasattr(fit.to_arviz(log_likelihood=False), "log_likelihood")


def test_arviz_summarises_scores_and_plots_it(fit):
    import arviz as az
    import matplotlib.pyplot as plt

    converted = fit.to_arviz()
    summary = az.summary(converted, round_to="none")
    assert_allclose(summary.loc["sigma", "ess_bulk"], fit.summary().loc["sigma", "ess_bulk"], rtol=0.01)
    score = az.loo(converted)
    assert_allclose(score["elpd_loo"] if isinstance(score, pd.Series) else score.elpd, tb.loo(fit).elpd, atol=0.05)
    az.plot_trace(converted, var_names=["b_km∕h", "r_a∕b"], backend="matplotlib")
    assert plt.gcf().axes
    plt.close("all")


def test_prior_draws_go_in_the_prior_group(model):
    converted = model.sample_prior(draws=10, seed=1).to_arviz()
    assert converted.prior["sigma"].shape == (1, 10)
    assert not hasattr(converted, "posterior")


def test_the_sites_of_a_pyro_model_are_arrays_again():
    names = ("chain", *(f"w[{i},{j}]" for i in range(2) for j in range(3)), "own[5]")
    values = np.arange(80.0).reshape(2, 5, 8)
    fit = tb.Fit(SavedModel(None, None), Draws(names, values), "nuts", Diagnostics(), 1.0, {})
    posterior = fit.to_arviz().posterior
    assert_array_equal(posterior["w"].sel(w_dim_0=1, w_dim_1=0), values[..., 4])
    assert_array_equal(posterior["chain_"], values[..., 0])
    assert_array_equal(posterior["own[5]"], values[..., 7])
