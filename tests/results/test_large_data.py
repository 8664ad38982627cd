"""The compiled and threaded ways through many rows give what the plain ones do."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import torchbayes as tb
from tests.simulate import dataset, fit_at_truth
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.engines.native.quick_generator import QuickGenerator
from torchbayes.families.counts import Poisson
from torchbayes.results import linear_predictors, prediction, summary, work
from torchbayes.results.pareto_smoothing import plain_loo, smooth_weights
from torchbayes.results.tail_filter import quick_estimates

PRIORS = {"Intercept": "normal(1, 0.3)", "b": "normal(0, 0.2)", "sd": "normal(0, 0.3)"}
PRIORS |= {"Intercept_shape": "normal(1, 0.3)", "sd_g__shape": "normal(0, 0.3)"}


@pytest.fixture(scope="module")
def fit():
    data = dataset("negbinomial", 50).assign(y=lambda rows: rows["y"] + 1)
    formula = [
        "y | cens(c) + trunc(ub = 99) + weights(w) ~ x + mo(k) + offset(z) + (x | g) + (0 + z | h)",
        "shape ~ (1 | g)",
    ]
    return tb.Regression(formula, data, "negbinomial", priors=PRIORS).sample_prior(draws=45, seed=1)


def compiled(monkeypatch):
    monkeypatch.setattr(prediction, "WORTH_COMPILING", 0)


@pytest.mark.parametrize("most_laid_out", [0, 10**6])
def test_the_predictors_are_those_of_the_pyro_model(fit, most_laid_out, monkeypatch):
    monkeypatch.setattr(linear_predictors, "_MOST_LAID_OUT", most_laid_out)
    monkeypatch.setattr(summary, "CHUNK_SIZE", 7 * fit.num_draws)
    program = fit.program
    values = {name: each[:, None] for name, each in program.site_values(fit.posterior.values[0]).items()}
    for group, effects in zip(program.sites.groups, fit.posterior.effects, strict=True):
        values[group.effects_site] = torch.tensor(effects[0])
    for name, eta in program.equations().linear_predictors(values).items():
        assert_allclose(fit.fitted(scale="linear", parameter=name, summary=False), eta, atol=1e-12)


def test_compiled_densities_and_tails_are_those_of_torch(fit, monkeypatch):
    expected = fit.log_lik()
    compiled(monkeypatch)
    assert_allclose(fit.log_lik(), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("family", ["cumulative", "multinomial", "zero_inflated_binomial"])
def test_each_shape_of_family_is_compiled(family, monkeypatch):
    fit = fit_at_truth(family)
    expected = fit.log_lik(), fit.fitted(summary=False, draws=9)
    compiled(monkeypatch)
    assert_allclose(fit.log_lik(), expected[0], rtol=1e-10)
    assert_allclose(fit.fitted(summary=False, draws=9), expected[1], rtol=1e-10)


def test_a_mean_that_is_not_portable_is_left_to_torch(monkeypatch):
    class Doubled(Poisson):
        name = "doubled"

        def mean(self, row):
            return 2 * torch.exp(row.eta)

    fit = tb.Regression("y ~ 1", dataset("poisson"), Doubled).sample_prior(draws=9, seed=1)
    compiled(monkeypatch)
    assert_allclose(fit.fitted(summary=False)[:, 0], 2 * np.exp(fit.draws()["b_Intercept"]))


def test_threads_change_no_result(fit, monkeypatch):
    monkeypatch.setattr(summary, "CHUNK_SIZE", 3 * fit.num_draws)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
        found.append([fit.predict(summary=False, seed=1), fit.log_lik()])
    assert_array_equal(*found)


def test_pieces_do_not_repeat_one_stream(monkeypatch):
    monkeypatch.setattr(summary, "CHUNK_SIZE", 100)
    fit = fit_at_truth("gaussian")
    noise = fit.predict(summary=False, seed=1) - fit.fitted(summary=False)
    assert np.abs(np.corrcoef(noise.T) - np.eye(120)).max() < 0.6


def test_only_slow_work_shows_a_bar(fit, monkeypatch, capsys):
    fit.fitted()
    assert not capsys.readouterr().err
    monkeypatch.setattr(work, "SECONDS_BEFORE_BAR", 0)
    fit.fitted()
    assert "Fitted values" in capsys.readouterr().err


@pytest.mark.parametrize("prob", [0.5, 0.9, 0.95, 0.9999])
def test_filtered_estimates_are_those_of_a_whole_sort(prob):
    rng = np.random.default_rng(0)
    awkward = [np.ones(4000), np.arange(4000.0), np.resize(np.arange(25.0), 4000), rng.poisson(0.1, 4000)]
    awkward += [np.r_[each, rng.normal(size=3999)] for each in (np.nan, np.inf)]
    draws = np.vstack([1e6 + rng.standard_t(2, (300, 4000)), rng.poisson(8, (50, 4000)), *awkward])
    assert_allclose(quick_estimates(draws, prob), summary.estimates(draws, prob), rtol=1e-12)
    finite = draws[:-2]
    expected = [finite.mean(1), finite.std(1, ddof=1), *np.quantile(finite, [(1 - prob) / 2, (1 + prob) / 2], axis=1)]
    assert_allclose(quick_estimates(finite, prob).T, expected, rtol=1e-9)


def test_many_tails_are_smoothed_as_each_is_alone():
    rng = np.random.default_rng(0)
    ratios, efficiency = rng.standard_t(5, (120, 1000)), rng.uniform(0.2, 3, 120)
    ratios[0], ratios[1, :9], ratios[2, 0], ratios[3], ratios[4, 0] = 0, -np.inf, np.inf, 30 * ratios[3], 1e4
    weights, k = smooth_weights(ratios, efficiency)
    alone = [smooth_weights(each[None], own) for each, own in zip(ratios, efficiency, strict=True)]
    assert_allclose(k, [each[1][0] for each in alone])
    assert_allclose(np.exp(weights), np.exp([each[0][0] for each in alone]), atol=1e-12)

    found = plain_loo(-ratios, lambda _: efficiency)
    assert np.isnan(found[0, [0, 1, 2, 4]]).all()
    left_out, in_sample = special.logsumexp(weights[5:] - ratios[5:], 1), special.logsumexp(-ratios[5:], 1, b=1e-3)
    assert_allclose(found[:, 5:], [left_out, k[5:], ratios[5:].var(axis=1), in_sample], atol=1e-6)


@pytest.mark.parametrize("parameter", [0.02, 0.7, 1, 3.5, 99, 101, 1e7])
def test_quick_draws_have_their_distributions(parameter):
    rng, values = QuickGenerator(np.random.PCG64(1)), np.full((3, 33_335), parameter)
    assert stats.kstest(rng.standard_gamma(values).ravel(), stats.gamma(parameter).cdf).pvalue > 1e-4
    counts, exact = rng.poisson(values).ravel(), stats.poisson(parameter)
    assert stats.kstest(exact.cdf(counts) - rng.random(len(counts)) * exact.pmf(counts), "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("right", "family", "passes"),
    [("f + x", "poisson", 1), ("f + x", "gaussian", 1), ("f * x", "poisson", 3), ("f + x", "bernoulli", 3)],
)
def test_a_setting_that_moves_all_rows_alike_needs_no_pass_of_its_own(right, family, passes, monkeypatch):
    model = tb.Regression(f"y ~ {right} + (1 | g)", dataset(family), family, priors={"b": "normal(0, 0.3)"})
    fit = model.sample_prior(draws=45, seed=1)
    expected = tb.avg_comparisons(fit, "f", by="g", summary=False), tb.contrast(fit, {"f": "b"}, {"f": "a"})
    compiled(monkeypatch)
    calls, sums = [], Expectation.sums
    monkeypatch.setattr(Expectation, "sums", lambda *given: calls.append(given) or sums(*given))
    assert_allclose(tb.avg_comparisons(fit, "f", by="g", summary=False), expected[0], rtol=1e-8, atol=1e-13)
    assert len(calls) == passes
    assert_allclose(tb.contrast(fit, {"f": "b"}, {"f": "a"}), expected[1], rtol=1e-8)
