import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import torchbayes as tb

pytestmark = pytest.mark.filterwarnings("error::torchbayes.TorchbayesWarning")
QUIET = {"seed": 1, "progress": False}


def prior_covariance(data):
    centred = (data["x"] - data["x"].mean()).to_numpy()
    return 4 + np.outer(centred, centred) + np.eye(len(data))


def assert_exact(result, covariance, effective_draws):
    """Against the conditional normal, within four Monte Carlo errors of the mean of each row's density."""
    y = result.observed
    for row, fold in enumerate(result.folds):
        kept = result.folds != fold
        slopes = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept, row])
        mean, variance = slopes @ y[kept], covariance[row, row] - slopes @ covariance[kept, row]
        density = stats.norm.pdf(y[row], mean, np.sqrt(variance))
        # N(y | mu, 1)² = N(y | mu, 1/2) / (2 √π)
        square = stats.norm.pdf(y[row], mean, np.sqrt(variance - 0.5)) / (2 * np.sqrt(np.pi))
        error = np.sqrt((square - density**2) / effective_draws)
        assert abs(np.exp(result.pointwise[row]) - density) < 4 * error


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_rows_get_their_exact_predictive_densities(conjugate, data, method):
    result = tb.kfold(conjugate, k=3, method=method, **QUIET)
    assert_exact(result, prior_covariance(data), 2000)
    assert np.bincount(result.folds).tolist() == [8, 8, 8]
    assert result.row_labels.equals(data.index)
    assert result.elpd == pytest.approx(result.pointwise.sum())
    assert result.se == pytest.approx(24 * stats.sem(result.pointwise))
    assert f"elpd {result.elpd:.1f}" in repr(result)


@pytest.mark.parametrize(("group", "method"), [("g", "nuts"), (None, "nuts"), ("g", "svi")])
def test_group_effects_are_new_for_a_level_that_is_held_out_whole(conjugate, data, group, method):
    priors = {"Intercept": "normal(0, 2)", "b": "normal(0, 1)", "sd": "normal(1.5, 0.001)"}
    model = conjugate.update(formula="y | se(s) ~ x + (1 | g)", priors=priors)
    result = tb.kfold(model, k=2, group=group, method=method, **QUIET)
    same_group = np.equal.outer(*[data["g"].to_numpy()] * 2)
    assert_exact(result, prior_covariance(data) + 1.5**2 * same_group, 2000)
    assert (pd.Series(result.folds).groupby(data["g"].to_numpy()).nunique() == 1).all() == (group == "g")


def test_models_with_and_without_the_group_term_get_the_same_folds(conjugate):
    models = [conjugate.update(formula=f"y | se(s) ~ {term}") for term in ("g", "x + (1 | g)")]
    with pytest.warns(tb.DiagnosticWarning):
        first, second = (tb.kfold(each, group="g", draws=5, **QUIET) for each in models)
    assert first.num_refits == 6
    assert_array_equal(first.folds, second.folds)


def test_a_fit_stands_for_its_model(conjugate):
    fit = conjugate.fit_nuts(**QUIET)
    assert tb.kfold(fit, k=2, **QUIET).elpd == tb.kfold(conjugate, k=2, **QUIET).elpd


def test_loo_compare_takes_the_results(conjugate):
    models = {"slope": conjugate, "none": conjugate.update(formula="y | se(s) ~ 1", priors={})}
    results = {name: tb.kfold(model, k=2, **QUIET) for name, model in models.items()}
    gap = abs(results["slope"].elpd - results["none"].elpd)
    assert tb.loo_compare(results)["elpd_diff"].tolist() == pytest.approx([0, -gap])


def test_a_fold_that_holds_all_of_a_rare_level_gets_a_weak_prior_for_it(data):
    rows = data.assign(rare=np.arange(24) == 0)
    with pytest.warns(tb.DiagnosticWarning, match="rests on 'b_rareTRUE ~ normal"):
        result = tb.kfold(tb.LinearRegression("y ~ rare", rows), folds=data.index, **QUIET)
    assert list(result.problems) == ["fold 0"]
    # The level's effect is unknown, so its row is predicted with nearly the prior's spread.
    left = rows.y[data.index != "a"]
    spread = np.hypot(2.5 * rows.y.std(ddof=0), left.std())
    assert result.pointwise[0] == pytest.approx(stats.norm(left.mean(), spread).logpdf(rows.y.iloc[0]), abs=0.2)


def test_a_failed_fold_keeps_the_others_and_names_its_cause(data):
    model = tb.LogisticRegression("y ~ 1", data.assign(y=np.arange(24) > 0), priors={"Intercept": "flat"})
    with pytest.warns(tb.DiagnosticWarning, match="1 of 3 refits failed"):
        result = tb.kfold(model, folds=data.index, **QUIET)
    assert list(result.failures) == ["fold 0"]
    assert "separation" in result.failures["fold 0"]
    assert_array_equal(np.isnan(result.pointwise), data.index == "a")
    assert np.isnan(result.elpd)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "at least 2"),
        ({"k": 25}, "the model has 24"),
        ({"group": "subject"}, "Unknown group 'subject'.*folds="),
        ({"folds": [0, 1]}, "each of the 24 rows"),
        ({"folds": [0] * 24}, "two different labels"),
        ({"folds": [0, 1, None] * 8}, "no missing"),
        ({"folds": [0, 1] * 12, "k": 2}, "Leave out k"),
        ({"method": "grid"}, "Unknown method"),
        ({"chain": 2}, "Did you mean 'chains'"),
        ({"draws": 0}, "Every refit failed.*draws must be"),
        ({"executor": 4}, "get_executor"),
    ],
)
def test_bad_options(conjugate, options, message):
    with pytest.raises(tb.InputError, match=message):
        tb.kfold(conjugate, **options, **QUIET)


@pytest.fixture
def quick():
    """kfold with few draws, for what does not depend on them."""

    def run(model, **options):
        with pytest.warns(tb.DiagnosticWarning, match="not ok"):
            return tb.kfold(model, draws=5, chains=1, warmup=10, **options, **QUIET)

    return run


def test_a_series_is_matched_by_index_after_rows_were_dropped(data, quick):
    table = data.set_axis(range(100, 124)).assign(x=lambda table: table["x"].mask(table.index % 7 == 0))
    with pytest.warns(tb.DataWarning):
        model = tb.Regression("y ~ x", table)
    shuffled, kept = table.sort_values("y"), table.dropna()
    assert_array_equal(quick(model, folds=shuffled["g"] % 3).folds, kept["g"] % 3)
    by_series, by_name = quick(model, k=2, group=shuffled["g"]), quick(model, k=2, group="g")
    assert_array_equal(by_series.folds, by_name.folds)
    assert (pd.Series(by_series.folds, kept.index).groupby(kept["g"]).nunique() == 1).all()
    assert by_series.held_out_groups == by_name.held_out_groups == "g"


def test_the_result_says_which_groups_were_held_out_whole(data, quick):
    model = tb.Regression("y | se(s) ~ (1 | g) + (1 | row)", data.assign(row=range(24)))
    schemes = [{"folds": data["g"] % 2}, {"folds": np.arange(24) % 2}, {"k": 2}, {"k": 2, "group": "row"}]
    assert [quick(model, **each).held_out_groups for each in schemes] == ["g", None, None, None]


@pytest.mark.parametrize("options", [{"k": 3}, {"group": "x"}])
def test_a_table_of_counts_is_validated_as_its_rows_are(options):
    table = pd.DataFrame({"y": [0, 1, 0, 1, 0, 1, 1], "x": [0, 0, 1, 1, 2, 2, 2], "n": [60, 20, 30, 50, 10, 70, 0]})
    rows = table.loc[table.index.repeat(table["n"])]
    counted, repeated = (
        tb.kfold(tb.LogisticRegression(formula, each), **options, **QUIET)
        for formula, each in [("y | weights(n) ~ x", table), ("y ~ x", rows)]
    )
    # Both have the same posteriors, so they differ only by the Monte Carlo error of each mean density: under 1%.
    expected = np.bincount(rows.index, repeated.pointwise, len(table))
    assert (np.abs(counted.pointwise - expected) <= 0.04 * table["n"]).all()
    assert counted.se == pytest.approx(repeated.se, rel=0.04)


def test_a_census_is_shared_out_without_being_expanded(quick):
    table = pd.DataFrame({"y": [0, 1], "n": [3e9, 1e9]})
    result = quick(tb.LogisticRegression("y | weights(n) ~ 1", table), k=2)
    assert result.elpd == pytest.approx(3e9 * np.log(0.75) + 1e9 * np.log(0.25), rel=1e-6)


def test_values_for_the_whole_table_lose_the_dropped_rows_where_labels_repeat(data, quick, tmp_path):
    table = data.assign(x=data["x"].mask(np.arange(24) % 7 == 0))
    with pytest.warns(tb.DataWarning):
        model = tb.Regression("y ~ x", table, priors={"b": "normal(0, 1)"})
    model.sample_prior(draws=20, seed=1).save(tmp_path / "fit.nc")
    fit, kept = tb.load(tmp_path / "fit.nc"), table.dropna()
    for folds in (table["g"], table["g"].to_numpy(), kept["g"].tolist()):
        for source in (model, fit):
            assert_array_equal(quick(source, folds=folds).folds, kept["g"])
        figure = tb.plots.pp_check(fit, stat="max", group=folds)
        assert [axes.lines[0].get_xdata()[0] for axes in figure.axes] == kept.groupby("g")["y"].max().tolist()
