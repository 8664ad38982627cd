"""Each marginal quantity against its definition, and marginal means against emmeans 2.0.4."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from tests.simulate import KINDS_OF_FAMILY, assert_moments, dataset, fit_at_truth
from torchbayes.results import summary

PRIORS = {"Intercept": "normal(0, 1)", "b": "normal(0, 0.5)", "sd": "normal(0, 1)"}
DATA = dataset("bernoulli", 90).assign(t=lambda rows: (rows["z"] > 0).astype(int)).rename(index=lambda row: f"r{row}")


def prior(formula, family="bernoulli", data=DATA):
    priors = {key: value for key, value in PRIORS.items() if key != "sd" or "| g" in formula}
    return tb.Regression(formula, data, family, priors=priors).sample_prior(draws=40, seed=1)


@pytest.fixture(scope="module")
def fit():
    return prior("y ~ x * f + t + (x | g) + (1 | h)")


def mean_by(fit, rows, by=None, weights=None, **options):
    """The definition, as (draw, level)."""
    expected = fit.fitted(rows, summary=False, **options)
    by, weights = (
        np.zeros(len(rows)) if by is None else np.asarray(by),
        np.ones(len(rows)) if weights is None else weights,
    )
    return np.stack(
        [np.average(expected[:, by == each], 1, np.asarray(weights)[by == each]) for each in np.unique(by)], 1
    )


@pytest.mark.parametrize("options", [{}, {"groups": False}, {"groups": ["h"]}, {"scale": "linear"}])
def test_predictions_are_means_of_fitted(fit, options, monkeypatch):
    monkeypatch.setattr(summary, "CHUNK_SIZE", 7 * fit.num_draws)
    expected = mean_by(fit, DATA, DATA["f"], **options)
    assert_allclose(tb.avg_predictions(fit, by="f", summary=False, **options), expected)
    table = tb.avg_predictions(fit, by="f", prob=0.8, **options)
    assert list(table.index) == ["a", "b", "c"]
    assert_allclose(table.T, [expected.mean(0), expected.std(0, ddof=1), *np.quantile(expected, [0.1, 0.9], axis=0)])


def test_a_series_is_matched_by_its_index_and_cells_keep_their_own_values(fit):
    shuffled = DATA.sample(frac=1, random_state=1)
    found = tb.avg_predictions(fit, by=shuffled["k"], weights=shuffled["w"], summary=False)
    assert list(found) == [0, 1, 2]
    assert_allclose(found, mean_by(fit, DATA, DATA["k"], DATA["w"]))
    assert tb.avg_predictions(fit, by=["t", "f"]).index.tolist() == [(t, f) for t in (0, 1) for f in "abc"]


def test_poststratification_draws_new_levels_as_fitted_does(fit):
    table = DATA[:30].assign(g=lambda rows: rows["g"] + 5)
    options = {"new_levels": "sample", "seed": 3}
    found = tb.avg_predictions(fit, newdata=table, weights="n", summary=False, **options)
    assert_allclose(found, mean_by(fit, table, weights=table["n"], **options))
    assert f"for {(table['g'].unique() > 7).sum()} new levels of g" in found.caption
    assert "weighted by n" in found.caption


def test_the_caption_says_which_groups(fit):
    assert "effects of g, h (the observed groups)" in " ".join(repr(tb.avg_predictions(fit)).split())
    assert "for a typical g (effects of 0)" in tb.avg_slopes(fit, "x", groups=["h"]).caption
    assert "for a typical g, h" in tb.marginal_means(fit, "f").caption


def test_the_models_weights_count_as_repeats():
    weighted = prior("y | weights(w) ~ x")
    assert_allclose(tb.avg_predictions(weighted, summary=False), mean_by(weighted, DATA, weights=DATA["w"]))


@pytest.mark.parametrize(
    ("comparison", "function"),
    [("difference", np.subtract), ("ratio", np.divide), ("odds_ratio", lambda b, a: b / (1 - b) / (a / (1 - a)))],
)
def test_comparisons_are_of_the_averages_and_by_only_selects(fit, comparison, function):
    low, high = (mean_by(fit, DATA.assign(t=value), DATA["t"]) for value in (0, 1))
    assert_allclose(tb.avg_comparisons(fit, "t", comparison=comparison, by="t", summary=False), function(high, low))


def test_what_each_kind_of_variable_compares(fit):
    def change(name, start, end):
        return mean_by(fit, DATA.assign(**{name: end})) - mean_by(fit, DATA.assign(**{name: start}))

    for variable, labels, expected in [
        ("f", ["b - a", "c - a"], np.hstack([change("f", "a", level) for level in "bc"])),
        ("x", ["(x + 1) - x"], change("x", DATA["x"], DATA["x"] + 1)),
        ({"x": (2, -0.5)}, ["x-0.5 - x2"], change("x", 2, -0.5)),
        ({"h": ("u", "w")}, ["w - u"], change("h", "u", "w")),
    ]:
        found = tb.avg_comparisons(fit, variable, summary=False)
        assert list(found) == labels
        assert_allclose(found, expected)


def test_the_odds_of_counts_are_those_of_all_the_trials():
    counts = prior("y | trials(n) ~ t + x", "binomial")
    low, high = (mean_by(counts, DATA.assign(t=value)) / DATA["n"].mean() for value in (0, 1))
    found = tb.avg_comparisons(counts, "t", comparison="odds_ratio", summary=False)
    assert_allclose(found, high * (1 - low) / (low * (1 - high)))
    assert_allclose(
        tb.marginal_means(counts, "t", summary=False), tb.marginal_means(counts, "t", scale="parameter", summary=False)
    )


def test_slopes_are_the_exact_derivatives_up_to_the_ends_of_the_range():
    rows = DATA.assign(s=np.exp(6 * DATA["z"]))
    fit = prior("y ~ log(s) + x + I(x^2) + mo(k)", data=rows)
    b, p = fit.draws(), fit.fitted(summary=False)
    by_s = b[["b_log(s)"]].to_numpy() / rows["s"].to_numpy()
    by_x = b[["b_x"]].to_numpy() + 2 * b[["b_I(x^2)"]].to_numpy() * rows["x"].to_numpy()
    for name, by_eta in {"s": by_s, "x": by_x}.items():
        assert_allclose(tb.avg_slopes(fit, name, summary=False)[name], (p * (1 - p) * by_eta).mean(axis=1), rtol=1e-4)
    assert np.isfinite(tb.avg_slopes(fit, "k")).all(axis=None)


def test_marginal_means_weigh_cells_equally(fit):
    grid = pd.DataFrame([(f, t) for f in "abc" for t in (0, 1)], columns=["f", "t"]).assign(x=DATA["x"].mean())
    means = mean_by(fit, grid, grid["f"], groups=False)
    assert_allclose(tb.marginal_means(fit, "f", summary=False), means)
    pairs = tb.marginal_means(fit, "f", pairwise=True, summary=False)
    assert list(pairs) == ["a - b", "a - c", "b - c"]
    assert_allclose(pairs, means[:, [0, 0, 1]] - means[:, [1, 2, 2]])
    simple = tb.marginal_means(fit, "t", by="x", at={"x": [1, 2], "f": "b"}, pairwise=True, summary=False)
    low, high = (fit.fitted(pd.DataFrame({"t": t, "x": [1, 2], "f": "b"}), groups=False, summary=False) for t in (0, 1))
    assert_allclose(simple, low - high)
    assert tb.hypothesis(simple, "t0 - t1, 1 > t0 - t1, 2").probability == (np.diff(low - high) < 0).mean()


@pytest.mark.parametrize("family", [*KINDS_OF_FAMILY, "categorical"])
def test_every_kind_of_family(family):
    fit, rows = fit_at_truth(family, 30), dataset(family, 30, group_sd=0)
    high, low = (mean_by(fit, rows.assign(x=rows["x"] + step)).reshape(100, -1) for step in (1e-4, -1e-4))
    assert_allclose(tb.avg_slopes(fit, "x", summary=False), (high - low) / 2e-4, rtol=1e-4)
    table = tb.avg_predictions(fit, by=rows["k"])
    assert_allclose(table["mean"], mean_by(fit, rows, rows["k"]).mean(axis=0).ravel())
    assert ("category" in table.index.names) == fit.program.family.has_categories


def test_an_empty_cell_of_an_interaction_is_warned_of():
    fit = prior("y ~ f * t", data=DATA.query("not (f == 'c' and t == 1)"))
    for call in (lambda: tb.marginal_means(fit, "t"), lambda: tb.avg_comparisons(fit, "t")):
        with pytest.warns(tb.DiagnosticWarning, match="no rows with 'f = c, t = 1'"):
            assert "no rows" in call().caption


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: tb.avg_predictions(fit, by="k"), "pass newdata=data"),
        (lambda fit: tb.avg_predictions(fit, by=["f", "T"]), "Did you mean 't'"),
        (lambda fit: tb.avg_predictions(fit, weights="x"), "0 or more"),
        (lambda fit: tb.avg_predictions(fit, weights=[0] * 90), "Every weight is 0"),
        (lambda fit: tb.avg_predictions(fit, newdata=DATA.assign(g=99)), "new_levels"),
        (lambda fit: tb.avg_comparisons(fit, "X"), "Did you mean 'x'"),
        (lambda fit: tb.avg_comparisons(fit, {"x": 1}), "a dict such as"),
        (lambda fit: tb.avg_comparisons(fit, "h", groups=False), "left out"),
        (lambda fit: tb.avg_comparisons(fit, "t", comparison="odds_ratio", scale="linear"), "no odds"),
        (lambda fit: tb.avg_comparisons(prior("y ~ mo(k)"), "k"), "name two values"),
        (lambda fit: tb.avg_slopes(fit, "f"), "no slope"),
        (lambda fit: tb.avg_slopes(prior("y ~ factor(k)"), "k"), "no slope"),
        (lambda fit: tb.avg_slopes(prior("y ~ n + I(n >= 6)"), "n"), "no slope"),
        (lambda fit: tb.marginal_means(fit, "g"), "groups=True"),
        (lambda fit: tb.marginal_means(fit, "f", by="f"), "twice"),
        (lambda fit: tb.marginal_means(fit, "x", pairwise=True), "with `at`"),
        (lambda fit: tb.marginal_means(fit, "f", at={"x": range(50_000)}), "combinations"),
    ],
)
def test_bad_input_is_named(fit, call, message):
    with pytest.raises(tb.InputError, match=message):
        call(fit)


def least_squares(formula, data, sigma):
    """With flat priors and lm()'s sigma, the posterior means and sds are its estimates and standard errors."""
    priors = {"Intercept": "normal(0, 10000)", "sigma": f"constant({sigma})"}
    return tb.Regression(formula, data, priors=priors).fit_nuts(seed=1, progress=False)


def assert_like_r(draws, estimates, errors):
    for column, estimate, error in zip(
        draws.to_numpy().T, estimates, np.broadcast_to(errors, len(estimates)), strict=True
    ):
        assert_moments(column.reshape(4, -1), estimate, error**2)


def test_the_warp_breaks_of_tippett_agree_with_emmeans():
    breaks = "26 30 54 25 70 52 51 26 67 18 21 29 17 12 18 35 30 36 36 21 24 18 10 43 28 15 26 "
    breaks += "27 14 29 19 29 31 41 20 44 42 26 19 16 39 28 21 39 29 20 21 24 17 13 15 15 16 28"
    tension = pd.Categorical(np.repeat(list("LMHLMH"), 9), list("LMH"))
    data = pd.DataFrame({"breaks": map(int, breaks.split()), "wool": np.repeat(["A", "B"], 27), "tension": tension})
    fit = least_squares("breaks ~ wool * tension", data, 10.940284)
    assert_like_r(tb.marginal_means(fit, "tension", summary=False), [36.38889, 26.38889, 21.66667], 2.57865)
    simple = tb.marginal_means(fit, "tension", by="wool", pairwise=True, summary=False)
    assert list(simple)[:3] == ["L - M, A", "L - M, B", "L - H, A"]
    assert_like_r(simple, [20.55556, -0.55556, 20, 9.44444, -0.55556, 10], 5.1573)


def test_the_unbalanced_pigs_of_windels_agree_with_emmeans():
    conc = "27.8 23.7 31.5 28.5 32.8 34 28.3 30.6 32.7 33.7 39.3 34.8 29.8 39.8 40 39.1 38.5 39.2 40 42.9 "
    conc += "40.6 31 34.6 42.9 50.1 37.4 59.5 41.4 59.8"
    source = pd.Categorical(np.repeat(["fish", "soy", "skim"], [10, 10, 9]), ["fish", "soy", "skim"])
    percent = np.repeat([9, 12, 15, 18] * 3, [2, 3, 2, 3, 3, 3, 3, 1, 3, 3, 2, 1])
    data = pd.DataFrame({"conc": map(float, conc.split()), "source": source, "percent": percent})
    fit = least_squares("log(conc) ~ source + factor(percent)", data, 0.115128)
    means = tb.marginal_means(fit, "percent", summary=False)
    assert_like_r(means, [3.445307, 3.624861, 3.662706, 3.745156], [0.040888, 0.038376, 0.04373, 0.05296])
    pairs = tb.marginal_means(fit, "source", pairwise=True, summary=False)
    assert_like_r(pairs, [-0.272768, -0.402278, -0.12951], [0.052934, 0.054159, 0.053043])
    fit = least_squares("log(conc) ~ source * percent", data, 0.106915)
    means = tb.marginal_means(fit, "source", summary=False)
    assert_like_r(means, [3.389258, 3.64933, 3.798691], [0.034935, 0.034023, 0.036347])
    trends = tb.avg_slopes(fit, "percent", by="source", summary=False)
    assert_like_r(trends, [0.021099, 0.021748, 0.05796], [0.010121, 0.011502, 0.011953])
