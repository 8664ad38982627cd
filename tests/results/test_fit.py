"""A fit's tables and predictions, against the same sums done by hand on its draws."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb
from tests.simulate import dataset, left_side
from torchbayes.model import Draws
from torchbayes.results import Diagnostics, summary

DATA = dataset(rows=60)
PRIORS = dict.fromkeys(["Intercept", "b", "sd", "Intercept_sigma", "b_sigma", "sd_h__sigma"], "normal(0, 0.5)")


@pytest.fixture(scope="module")
def fit():
    model = tb.Regression(["y ~ x + (x | g)", "sigma ~ z + (1 | h)"], DATA, priors=PRIORS)
    return model.sample_prior(draws=400, seed=1)


def by_hand(fit, groups=True):
    """mu and sigma, as (draw, row)."""
    draws, x, z = fit.draws(), DATA["x"].to_numpy(), DATA["z"].to_numpy()

    def column(name):
        return draws[[name]].to_numpy()

    def effects(pattern, group):
        return groups * draws[[pattern.format(level) for level in DATA[group]]].to_numpy()

    mu = column("b_Intercept") + effects("r_g[{},Intercept]", "g") + (column("b_x") + effects("r_g[{},x]", "g")) * x
    log_sigma = column("b_sigma_Intercept") + column("b_sigma_z") * z + effects("r_h__sigma[{},Intercept]", "h")
    return mu, np.exp(log_sigma)


def table_of(draws, prob):
    return np.transpose([draws.mean(0), draws.std(0, ddof=1), *np.quantile(draws, [0.5 - prob / 2, 0.5 + prob / 2], 0)])


def test_a_nuts_fit_has_chains_and_their_diagnostics():
    fit = tb.Regression("y ~ x", DATA).fit_nuts(chains=3, draws=500, seed=1, progress=False)
    assert fit.draws().index.names == ["chain", "draw"]
    assert fit.draws().index.levshape == (3, 500)
    assert " ".join(fit.summary()) == "mean sd lower upper mcse r_hat ess_bulk ess_tail"
    assert fit.summary().notna().all(axis=None)
    assert "NUTS, 3 chains of 500 draws" in str(fit)


def test_the_summary_is_that_of_the_draws(fit):
    table, draws = fit.summary(prob=0.8), fit.draws(groups=False)
    assert list(table.index) == list(draws)
    assert_allclose(table.iloc[:, :4], table_of(draws.to_numpy(), 0.8))
    assert_allclose(table["mcse"], table["sd"] / 20)
    assert table[["r_hat", "ess_bulk", "ess_tail"]].isna().all(axis=None)


def test_the_hdi_is_the_narrowest_interval(fit):
    lower, upper = fit.summary(prob=0.5, interval="hdi").loc["sd_g__x", ["lower", "upper"]]
    values = np.sort(fit.draws()["sd_g__x"])
    assert ((values >= lower) & (values <= upper)).sum() == 201
    assert upper - lower == min(values[200:] - values[:200])


@pytest.mark.parametrize(("group", "count"), [("g", 2 * DATA["g"].nunique()), ("h__sigma", 5)])
def test_group_effects_are_labelled_by_level_and_coefficient(fit, group, count):
    table = fit.group_effects(group, prob=0.9)
    names = [f"r_{group}[{level},{coefficient}]" for level, coefficient in table.index]
    assert len(set(names)) == count
    assert_allclose(table.iloc[:, :4], table_of(fit.draws()[names].to_numpy(), 0.9))


@pytest.mark.parametrize("groups", [True, False])
def test_fitted_values(fit, groups):
    mu, sigma = by_hand(fit, groups)
    assert_allclose(fit.fitted(groups=groups, prob=0.5), table_of(mu, 0.5))
    assert_allclose(fit.fitted(groups=groups, summary=False, parameter="sigma"), sigma)
    new = DATA if groups else DATA[["x", "z"]]
    assert_allclose(fit.fitted(new, groups=groups, summary=False, draws=100), mu[::4])


def test_predictive_draws_and_the_log_likelihood(fit):
    response = stats.norm(*by_hand(fit))
    assert_allclose(fit.log_lik(), response.logpdf(DATA["y"]))
    drawn = fit.predict(summary=False, seed=1)
    assert stats.kstest(response.cdf(drawn).ravel(), "uniform").pvalue > 1e-4
    assert_allclose(fit.predict(seed=1), table_of(drawn, 0.95))
    assert not np.array_equal(drawn, fit.predict(summary=False, seed=2))


def test_results_do_not_depend_on_the_size_of_the_pieces(fit, monkeypatch):
    new = DATA.assign(g=DATA["g"] + 4)

    def results():
        return fit.fitted(new, new_levels="sample", seed=1), fit.log_lik(), fit.group_effects("g")

    whole = results()
    monkeypatch.setattr(summary, "CHUNK_SIZE", 3 * fit.num_draws)
    for pieced, expected in zip(results(), whole, strict=True):
        assert_allclose(pieced, expected)


def test_an_ordinal_fit_gives_the_probability_of_each_category():
    data = dataset("cumulative", 60)
    data["y"] = data["y"].astype("category").cat.rename_categories(["no", "low", "fair", "high"]).cat.as_ordered()
    fit = tb.Regression("y ~ x", data, "cumulative", priors={"b": "normal(0, 1)"}).sample_prior(draws=50, seed=1)
    draws = fit.draws()
    eta = np.outer(draws["b_x"], data["x"])
    below = special.expit(draws.filter(like="b_Intercept").to_numpy()[:, None] - eta[..., None])
    expected = np.diff(below, prepend=0, append=1)
    assert_allclose(fit.fitted(summary=False), expected, atol=1e-12)
    assert_allclose(fit.fitted(summary=False, scale="linear"), eta, atol=1e-12)
    assert_allclose(fit.fitted()["mean"][["no", "low", "fair", "high"]], expected.mean(axis=0))


def test_a_fit_prints_with_the_digits_that_each_row_needs():
    fit = tb.Regression("y ~ x + (1 | k)", DATA, priors={"b": "normal(0, 1)"}).sample_prior(draws=3)
    means, sds = [251.4, 0.000524, 26.9, 25.9, 0], [7.4, 0.000062, 6.6, 1.55, 1]
    values = means + np.outer([-1, 0, 1], sds)
    posterior = Draws(fit.posterior.names, values[None], fit.posterior.effects)
    printed = str(replace(fit, posterior=posterior, seconds=0.5, diagnostics=Diagnostics(["Raise draws."])))
    assert printed == textwrap.dedent("""\
        Family:  gaussian (link: identity)
        Formula: y ~ x + (1 | k)
        Data:    60 rows
        Method:  3 draws from the prior (0.50 s)

        Group-level effects of k (3 levels):
                              mean         sd       2.5%      97.5%
        sd_k__Intercept      26.90       6.60      20.63      33.17

        Population-level effects:
                              mean         sd       2.5%      97.5%
        b_Intercept         251.40       7.40     244.37     258.43
        b_x              0.0005240  0.0000620  0.0004651  0.0005829

        Family parameters:
                              mean         sd       2.5%      97.5%
        sigma                25.90       1.55      24.43      27.37

        Problems:
        - Raise draws.""")


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("summary", {"prob": 95}, "between 0 and 1"),
        ("summary", {"interval": "HDI"}, "Did you mean 'hdi'"),
        ("group_effects", {"group": "G"}, "Did you mean 'g'"),
        ("draws", {"groups": "g"}, "True or False"),
        ("fitted", {"groups": None}, "True or False"),
        ("fitted", {"groups": ["G"]}, "Did you mean 'g'"),
        ("draws", {"groups": [True]}, "Unknown grouping factor"),
        ("fitted", {"summary": "no"}, "True or False"),
        ("fitted", {"prob": None}, "between 0 and 1"),
        ("fitted", {"parameter": "nu"}, "'mu', 'sigma'"),
        ("fitted", {"draws": 401}, "more than the 400"),
        ("predict", {"new_levels": "gaussian"}, "'error', 'sample'"),
        ("log_lik", {"newdata": DATA.drop(columns="y")}, "'y'"),
    ],
)
def test_a_bad_option_is_an_error(fit, method, options, message):
    with pytest.raises(tb.InputError, match=message):
        getattr(fit, method)(**options)


@pytest.mark.parametrize("kept", [["g"], ("h",), ["h", "g"], []])
def test_a_list_keeps_the_effects_of_those_grouping_factors(fit, kept):
    mu, sigma = by_hand(fit, "g" in kept)[0], by_hand(fit, "h" in kept)[1]
    for new in (None, DATA[["y", "x", "z", *kept]], DATA.assign(**dict.fromkeys({"g", "h"} - set(kept), "new"))):
        assert_allclose(fit.fitted(new, groups=kept, summary=False), mu)
        assert_allclose(fit.fitted(new, groups=kept, summary=False, parameter="sigma"), sigma)
        assert_allclose(fit.log_lik(new, groups=kept), stats.norm.logpdf(DATA["y"], mu, sigma))
    drawn = fit.predict(groups=kept, summary=False, seed=1)
    assert stats.kstest(((drawn - mu) / sigma).ravel(), "norm").pvalue > 1e-4
    assert {name[2] for name in fit.draws(groups=kept) if name.startswith("r_")} == set(kept)
    assert_allclose(tb.bayes_r2(fit, groups=kept), tb.bayes_r2(mu, observed=DATA["y"]))


def test_new_levels_of_a_kept_factor_are_refused_or_drawn_as_ever(fit):
    new, options = DATA.assign(h="new"), {"parameter": "sigma", "new_levels": "sample", "seed": 1}
    assert_allclose(fit.fitted(new, groups=["h"], **options), fit.fitted(new, **options))
    with pytest.raises(tb.DataError, match=r"'h' has levels.*new_levels"):
        fit.fitted(new, groups=["h"])


@pytest.mark.parametrize(
    ("family", "inverse_link"),
    [
        ("lognormal", np.array),
        ("shifted_lognormal", np.array),
        ("binomial", special.expit),
        ("cumulative", special.expit),
    ],
)
def test_the_parameter_scale_is_the_inverse_link_as_in_brms(family, inverse_link):
    model = tb.Regression(f"{left_side(family)} ~ x", dataset(family, 20), family, priors={"b": "normal(0, 1)"})
    prior = model.sample_prior(draws=10, seed=1)
    draws = prior.draws()
    eta = np.outer(model.data["x"], draws["b_x"]) + np.asarray(draws.get("b_Intercept", 0))
    assert_allclose(prior.fitted(scale="parameter", summary=False), inverse_link(eta.T), atol=1e-12)


def ordinal_prior(categories):
    data = dataset("cumulative", 60)
    data["y"] = data["y"].astype("category").cat.rename_categories(categories).cat.as_ordered()
    return tb.Regression("y ~ x", data, "cumulative", priors={"b": "normal(0, 1)"}).sample_prior(draws=50, seed=1)


@pytest.mark.parametrize("categories", [[-3, 0, 0.5, 10], [4, 3, 2, 1], ["0", "1", "2", "10"]])
def test_ordinal_predictions_are_in_the_responses_own_numbers(categories, tmp_path):
    coded, own, numbers = ordinal_prior([1, 2, 3, 4]), ordinal_prior(categories), np.array(categories, float)
    expected = numbers[coded.predict(summary=False, seed=1).astype(int) - 1]
    own.save(tmp_path / "fit.nc")
    for each in (own, tb.load(tmp_path / "fit.nc")):
        assert_allclose(each.predict(summary=False, seed=1), expected)
        assert_allclose(each.predict(seed=1)["mean"], expected.mean(axis=0))
        assert_allclose(each.observed, numbers[coded.observed.astype(int) - 1])
        assert_allclose(each.log_lik(), coded.log_lik())


def test_named_categories_are_predicted_by_their_probabilities():
    fit = ordinal_prior(["no", "1", "2", "3+"])
    assert list(fit.predict()["mean"]) == ["no", "1", "2", "3+"]
    assert_allclose(fit.predict(prob=0.5), ordinal_prior([1, 2, 3, 4]).fitted(prob=0.5))
