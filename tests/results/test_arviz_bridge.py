import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchbayes as tb
from torchbayes.analysis.loo_rows import RowScores
from torchbayes.model import Draws
from torchbayes.results import Diagnostics
from torchbayes.results.fit import SavedModel

pytestmark = [pytest.mark.arviz, pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing")]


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
    converted, level = fit.to_arviz(), fit.program.groups[1][0].levels[2]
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
    score, plain = az.loo(converted), RowScores(fit).left_out.sum()
    assert_allclose(score["elpd_loo"] if isinstance(score, pd.Series) else score.elpd, plain, atol=0.05)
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
