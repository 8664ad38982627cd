import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from torchbayes.results import Diagnostics
from torchbayes.results.convergence import ess_mean
from torchbayes.results.pareto_smoothing import smooth_weights


def exact_pointwise(case, columns=(0, 1, 2)):
    """p(y_i | the others) = p(y) / p(the others)."""
    others = [case.log_marginal(columns, np.arange(30) != row) for row in range(30)]
    return case.log_marginal(columns) - np.array(others)


def nuts(formula, data, **options):
    return tb.Regression(formula, data, **options).fit_nuts(seed=1, progress=False)


@pytest.mark.parametrize("method", ["fit", "svi"])
def test_against_exact_leave_one_out(known_noise, method):
    found, exact = tb.loo(getattr(known_noise, method)), exact_pointwise(known_noise)
    # The Monte Carlo error of elpd is about √(p_loo / draws) = 0.03.
    assert_allclose(found.pointwise, exact, atol=0.08)
    assert_allclose([found.elpd, found.se], [exact.sum(), np.sqrt(30) * exact.std(ddof=1)], atol=0.15)
    assert found.looic == -2 * found.elpd
    assert not found.problems
    assert ("guide" in str(found)) == (method == "svi")


def test_a_pyro_model(known_noise, pyro_fit):
    assert_allclose(tb.loo(pyro_fit).pointwise, exact_pointwise(known_noise, (0,)), atol=0.08)
    assert len(tb.loo_compare({"pyro": pyro_fit, "formula": known_noise.fit})) == 2


def test_chunks_do_not_change_the_result(known_noise, monkeypatch):
    whole = tb.loo(known_noise.fit)
    monkeypatch.setattr("torchbayes.results.summary.CHUNK_SIZE", 30_000)
    assert_allclose(tb.loo(known_noise.fit).pointwise, whole.pointwise)


def test_a_slow_chain_gets_a_longer_tail(known_noise):
    """Each draw ten times over has about a tenth of the efficiency."""
    posterior = known_noise.fit.posterior
    slow = replace(known_noise.fit, posterior=replace(posterior, values=posterior.values[:, :100].repeat(10, axis=1)))
    log_lik = slow.log_lik().T
    efficiency = ess_mean(np.exp(log_lik).reshape(30, 4, 1000)) / 4000
    assert (efficiency < 0.2).all()
    assert_allclose(tb.loo(slow).influence_k, smooth_weights(-log_lik, efficiency)[1], atol=1e-6)


def test_a_guide_that_is_not_ok_warns(known_noise):
    bad = replace(known_noise.svi, diagnostics=Diagnostics(["Use fit_nuts."]))
    with pytest.warns(tb.DiagnosticWarning, match="own predictions are not to be trusted: Use fit_nuts"):
        tb.loo(bad)
    with pytest.warns(tb.DiagnosticWarning, match="LOO is not to be trusted: Use fit_nuts"):
        tb.loo(bad, refit=False)
    with pytest.warns(tb.DiagnosticWarning, match="For 'quick'"):
        tb.loo_compare({"quick": bad, "full": known_noise.fit})


def narrowed(fit):
    values = fit.posterior.values
    return replace(fit, posterior=replace(fit.posterior, values=(values + values.mean(axis=1)) / 2))


def test_a_guides_error_enters_only_without_the_refit(known_noise):
    wrong, exact = narrowed(known_noise.svi), exact_pointwise(known_noise).sum()
    corrected, raw = tb.loo(wrong), tb.loo(wrong, refit=False)
    assert abs(corrected.elpd - exact) < 0.15
    assert raw.elpd > exact + 0.5
    assert "NUTS was run for 4,000 draws" in str(corrected)
    assert "as they are" in str(raw)
    assert tb.loo_compare({"wrong": wrong}).loc["wrong", "elpd"] == corrected.elpd


def test_saved_svi_fits(known_noise, pyro_fit, tmp_path):
    known_noise.svi.save(tmp_path / "regression.nc")
    assert_allclose(tb.loo(tb.load(tmp_path / "regression.nc")).elpd, tb.loo(known_noise.svi).elpd, atol=0.15)
    pyro_fit.save(tmp_path / "pyro.nc")
    with pytest.warns(tb.DiagnosticWarning, match="keeps no density"):
        found = tb.loo(replace(tb.load(tmp_path / "pyro.nc"), method="svi"))
    assert found.elpd == tb.loo(replace(pyro_fit, method="svi"), refit=False).elpd


def test_an_svi_fit_of_a_pyro_model_is_refitted(known_noise, pyro_fit):
    wrong = replace(pyro_fit, posterior=replace(pyro_fit.posterior, values=pyro_fit.posterior.values + 1))
    found = tb.loo(replace(wrong, method="svi"))
    assert_allclose(found.pointwise, exact_pointwise(known_noise, (0,)), atol=0.08)


def test_prior_draws_are_an_error(known_noise):
    with pytest.raises(tb.InputError, match="prior draws"):
        tb.loo(known_noise.model.sample_prior(seed=1))


def test_compare_ranks_fits_and_results(known_noise):
    full, small = tb.loo(known_noise.fit), tb.loo(known_noise.without_x)
    worse = full.pointwise - np.linspace(0, 2, 30)
    folds = SimpleNamespace(
        elpd=worse.sum(), se=1.0, pointwise=worse, observed=full.observed, row_labels=full.row_labels
    )
    found = tb.loo_compare({"folds": folds, "full": full, "small": known_noise.without_x})
    best = max(full, small, key=lambda each: each.elpd)
    assert found["elpd"].is_monotonic_decreasing
    for name, each in {"folds": folds, "full": full, "small": small}.items():
        gap = each.pointwise - best.pointwise
        assert_allclose(found.loc[name, ["elpd_diff", "se_diff"]], [gap.sum(), np.sqrt(30) * gap.std(ddof=1)])


def test_compare_against_a_named_model(known_noise):
    results = {"full": tb.loo(known_noise.fit), "small": tb.loo(known_noise.without_x)}
    for name, result in results.items():
        found = tb.loo_compare(results, reference=name)
        assert_allclose(found["elpd_diff"], found["elpd"] - result.elpd, atol=1e-12)
        assert found.loc[name, "se_diff"] == 0
    with pytest.raises(tb.InputError, match="'full'"):
        tb.loo_compare(results, reference="ful")


def test_y_and_log_y_cannot_be_compared_but_lognormal_can():
    data = tb.datasets.simulated_reading().head(60)
    priors = {"Intercept": "normal(6, 1)", "sigma": "normal(0, 1)"}
    of_log, lognormal = (
        nuts("log(rt) ~ 1", data, priors=priors),
        nuts("rt ~ 1", data, family="lognormal", priors=priors),
    )
    with pytest.raises(tb.DataError, match="family='lognormal'"):
        tb.loo_compare({"log": of_log, "lognormal": lognormal})
    assert_allclose(tb.loo(lognormal).elpd, tb.loo(of_log).elpd - np.log(data["rt"]).sum(), atol=0.2)


def test_different_rows_are_an_error(known_noise):
    data = known_noise.data
    for other, cause in [(data.iloc[1:], "30 and 29 rows"), (data.iloc[::-1], "different rows")]:
        with pytest.raises(tb.DataError, match=cause):
            tb.loo_compare({"a": known_noise.fit, "b": nuts("y ~ 1", other)})
    assert len(tb.loo_compare({"a": known_noise.fit, "b": nuts("y ~ 1", data.rename(index=str))})) == 2


def test_different_rows_with_equal_responses_are_an_error():
    data = pd.DataFrame({"y": [1, 1, 0, 1] * 5})
    fits = {row: nuts("y ~ 1", data.drop(index=row), family="bernoulli") for row in (0, 1)}
    with pytest.raises(tb.DataError, match="different rows"):
        tb.loo_compare(fits)


@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize("name", ["pupil", "spacebar", "recall", "judging4"])
def test_against_brms(shared, shared_data, name):
    case = json.loads((shared / "reference" / f"{name}.json").read_text())
    fit = nuts(case["formula"], shared_data(case["data"]), family=case["family"], priors=case["priors"])
    found, first = tb.loo(fit), fit.fitted().head(3)
    assert_allclose([found.elpd, found.se, found.p_loo], [case["loo"][x] for x in ("elpd", "se", "p_loo")], atol=1.5)
    # Four Monte Carlo errors at an effective size of 1,600.
    assert (abs(first["mean"] - case["fitted_first_rows"]) < 0.1 * first["sd"]).all()
