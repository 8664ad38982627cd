import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from torchbayes import plots
from torchbayes.plots import replicates
from torchbayes.plots.statistics import STATISTICS


def observed_lines(figure):
    return [[line.get_xdata()[0] for line in axes.lines] for axes in figure.axes]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_densities_are_one_for_each_draw_and_repeat_with_a_seed(fit):
    first, second = (plots.pp_check(fit, draws=7, seed=1).axes[0].collections[0].get_segments() for _ in "12")
    assert len(first) == 7
    assert_allclose(first, second)


def test_a_statistic_sees_whole_data_sets_in_row_order_however_they_are_batched(fit, data, monkeypatch):
    monkeypatch.setattr(replicates, "_BATCH_SIZE", 2000)
    seen = []
    plots.pp_check(fit, stat=lambda y: seen.append(y) or y[0], draws=200, seed=1)
    *predicted, observed = seen
    assert_allclose(observed, data["y"])
    assert np.unique(predicted, axis=0).shape == (200, 240)
    errors = (np.mean(predicted, axis=0) - fit.fitted()["mean"]) / np.std(predicted, axis=0) * np.sqrt(200)
    assert np.abs(errors).max() < 5


def test_new_data_are_compared_with_their_own_response(fit, data):
    new = data[:50].assign(y=np.arange(50.0))
    assert observed_lines(plots.pp_check(fit, kind="stat", newdata=new)) == [[24.5]]
    figure = plots.pp_check(fit, newdata=new.drop(columns="y"))
    assert legend_of(figure) == ["posterior predictive"]


def test_a_group_that_was_never_tested_shows_only_predictions(fit, data):
    new = pd.concat([data.assign(block="old"), data[:20].assign(block="new", y=np.nan)])
    untested, tested = observed_lines(plots.pp_check(fit, stat="median", group="block", newdata=new, draws=50))
    assert (untested, tested) == ([], [data["y"].median()])


def test_groups_get_their_own_rows_and_their_names_stay_text(fit, data, drawn_text):
    figure = plots.pp_check(fit, stat="sd", group="f", draws=50)
    titles = [axes.get_title().replace("\\", "").removeprefix("f = ") for axes in figure.axes]
    assert_allclose(np.ravel(observed_lines(figure)), data.groupby("f")["y"].std()[titles])
    assert "f = $x$" in drawn_text(figure)


@pytest.mark.parametrize(
    ("column", "family", "labels"),
    [("answer", "bernoulli", ["no", "yes"]), ("rating", "cumulative", ["bad", "fair", "good"])],
)
def test_categories_are_bars(prior_of, data, column, family, labels):
    (axes,) = plots.pp_check(prior_of(f"{column} ~ x", family)).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == labels
    assert_allclose([bar.get_height() for bar in axes.patches], data[column].value_counts(normalize=True)[labels])


def test_weights_count_as_repeated_rows(prior_of):
    rows = pd.DataFrame({"y": [0, 1], "x": [0.0, 1.0], "w": [30, 10]})
    (axes,) = plots.pp_check(prior_of("y | weights(w) ~ x", "bernoulli", rows)).axes
    assert [bar.get_height() for bar in axes.patches] == [0.75, 0.25]


@pytest.mark.parametrize("intercept", ["normal(0.5, 0.1)", "normal(0, 10)"])
def test_count_bars_hold_every_row_under_any_prior(prior_of, data, intercept):
    (axes,) = plots.pp_check(prior_of("count ~ x", "poisson", Intercept=intercept), seed=1).axes
    heights = [bar.get_height() for bar in axes.patches]
    assert len(heights) <= 30
    assert_allclose([heights[0], sum(heights)], [(data["count"] == 0).mean(), 1])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("sigma", ["normal(0, 3)", "normal(0, 1000)"])
def test_wild_prior_predictions_get_a_bent_axis_that_holds_the_data(prior_of, data, sigma, drawn_text):
    prior = prior_of("exp(y) ~ x", "lognormal", sigma=sigma)
    for figure in plots.pp_check(prior, seed=1), plots.pp_check(prior, stat="mean", seed=1):
        low, high = figure.axes[0].get_xlim()
        assert figure.axes[0].get_xscale() != "linear"
        assert low < np.exp(data["y"]).mean() < high
        assert "prior predictive" in drawn_text(figure)


def test_censored_rows_are_never_drawn_as_observed_values(prior_of):
    rows = pd.DataFrame({"t": [1.0, 2, 3, 4], "x": [0.0, 1, 0, 1], "right": [0, 1, 0, 0], "left": [0, -1, 0, 0]})
    tight = {"Intercept": "normal(1, 0.1)", "sigma": "normal(0, 0.1)", "b": "normal(0, 0.1)"}
    right, left = (prior_of(f"t | cens({side}) ~ x", "lognormal", rows, **tight) for side in ("right", "left"))
    x, survival = plots.pp_check(right).axes[0].lines[0].get_data()
    assert_allclose(np.interp([1.5, 2.5, 3.5], x, survival), [0.75, 0.75, 0.375])
    band = plots.pp_check(left).axes[0].collections[-1].get_paths()[0]
    assert [band.contains_point((1.5, share)) for share in (0.45, 0.55, 0.7, 0.8)] == [
        False,
        True,
        True,
        False,
    ]
    assert observed_lines(plots.pp_check(right, stat="mean")) == [[]]


def test_a_pyro_model_is_checked_on_its_observations():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor([1.0, 2.0, 6.0]))

    fit = tb.PyroModel(model).fit_svi(seed=1, progress=False)
    assert observed_lines(plots.pp_check(fit, stat="mean", draws=20)) == [[3.0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "dens"}, "Did you mean 'density'"),
        ({"kind": "density", "stat": "mean"}, "kind='stat'"),
        ({"stat": "mode"}, "Unknown stat"),
        ({"stat": np.sort}, "one number"),
        ({"group": "count"}, "pass newdata=data"),
        ({"group": [1, 2]}, "240 rows"),
        ({"group": "x"}, "Bin it"),
        ({"draws": 5000}, "Ask for fewer"),
    ],
)
def test_bad_input_is_named(fit, options, message):
    with pytest.raises(tb.InputError, match=message):
        plots.pp_check(fit, **options)


def geometry(figure):
    """The numbers of all that is drawn."""
    shapes = [each.get_verts() for axes in figure.axes for each in axes.patches]
    shapes += [line.get_xydata() for axes in figure.axes for line in axes.lines]
    shapes += [path.vertices for axes in figure.axes for each in axes.collections for path in each.get_paths()]
    return np.concatenate(shapes)


@pytest.mark.parametrize("options", [{}, {"group": "x"}, {"stat": "sd"}, {"stat": lambda y: (y == 1).mean()}])
@pytest.mark.parametrize(("family", "additions"), [("poisson", []), ("lognormal", []), ("lognormal", ["cens(c)"])])
def test_a_table_of_counts_gets_the_check_of_its_rows(prior_of, family, additions, options):
    table = pd.DataFrame({"y": [1, 2, 5, 3, 90], "x": [0, 0, 1, 1, 2], "n": [80, 3, 40, 9, 0], "c": [0, 1, 0, 0, 0]})
    rows = table.loc[table.index.repeat(table["n"])]
    priors = {"Intercept": "normal(1, 0.1)", "b": "normal(0, 1e-12)"} | (
        {} if family == "poisson" else {"sigma": "gamma(9, 9)"}
    )
    counted = prior_of(f"y | {' + '.join([*additions, 'weights(n)'])} ~ x", family, table, **priors)
    repeated = prior_of(f"{' | '.join(['y', *additions])} ~ x", family, rows, **priors)
    expected = geometry(plots.pp_check(repeated, seed=1, **options))
    for newdata in (None, table):
        assert_allclose(geometry(plots.pp_check(counted, newdata=newdata, seed=1, **options)), expected, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e6])
def test_a_wrong_model_of_a_table_fails_its_check(scale, monkeypatch, drawn_text):
    monkeypatch.setattr(replicates, "MAX_REPEATS", 5000)
    table = pd.DataFrame({"y": range(5), "n": scale * np.array([500, 100, 150, 150, 100])})
    model = tb.Regression("y | weights(n) ~ 1", table, "poisson", priors={"Intercept": "normal(0.223, 0.001)"})
    figure = plots.pp_check(model.sample_prior(draws=100, seed=1), seed=1)
    lower, upper = figure.axes[0].collections[0].get_segments()[0][:, 1]
    assert lower < np.exp(-1.25) < upper < 0.35 < figure.axes[0].patches[0].get_height()
    assert any("vary" in text for text in drawn_text(figure)) == (scale > 1)


@pytest.mark.parametrize("stat", ["mean", "median", "sd", "var", "min", "max"])
def test_statistics_count_weights_as_repeats(stat):
    values, weights = np.array([3.0, 1, 8, 2]), np.array([2, 1, 3, 2])
    expected = pd.Series(values.repeat(weights)).agg(stat.replace("sd", "std"))
    assert STATISTICS[stat](values, weights.astype(float)) == pytest.approx(expected)


def test_fractional_weights_enter_a_named_statistic_and_refuse_a_function(prior_of):
    prior = prior_of("y | weights(w) ~ x", "gaussian", pd.DataFrame({"y": [0.0, 4], "x": [0, 1], "w": [1.5, 0.5]}))
    assert observed_lines(plots.pp_check(prior, stat="mean")) == [[1]]
    with pytest.raises(tb.InputError, match="whole numbers"):
        plots.pp_check(prior, stat=np.ptp)


@pytest.mark.parametrize("mean", [20, 60, 1000])
@pytest.mark.parametrize("zeros", [1, 600])
def test_zero_has_a_bar_of_its_own(prior_of, mean, zeros):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"y": np.r_[[0] * zeros, rng.poisson(mean, 2000 - zeros)], "x": rng.normal(size=2000)})
    prior = prior_of("y ~ x", "poisson", rows, Intercept=f"normal({np.log(mean)}, 0.1)", b="normal(0, 0.1)")
    (axes,) = plots.pp_check(prior, seed=1).axes
    heights = [bar.get_height() for bar in axes.patches]
    assert (axes.get_xticklabels()[0].get_text(), heights[0]) == ("0", zeros / 2000)
    assert len(heights) <= 30


def test_a_series_of_groups_is_matched_by_index(prior_of, data):
    with pytest.warns(tb.DataWarning):
        prior = prior_of("y ~ x", "gaussian", data.assign(x=data["x"].mask(data.index < 9)))
    for newdata, rows in [(None, data[9:]), (data[:99], data[:99])]:
        figure = plots.pp_check(prior, stat="mean", group=data.sort_values("y")["period"], newdata=newdata, draws=20)
        assert_allclose(np.ravel(observed_lines(figure)), rows.groupby("period")["y"].mean())


def test_an_ordinal_statistic_is_in_the_responses_own_values(prior_of, data):
    rows, seen = data.assign(y=10 * data["period"] - 20), []
    prior = prior_of("ordered(y) ~ x", "cumulative", rows)
    plots.pp_check(prior, stat=lambda y: seen.append(y) or y.mean(), draws=20, seed=1)
    assert set(np.ravel(seen)) == {-10, 0, 10}
    assert_allclose(seen[-1], rows["y"])
    (axes,) = plots.pp_check(prior).axes
    assert_allclose([bar.get_height() for bar in axes.patches], rows["y"].value_counts(normalize=True).sort_index())


def test_a_histogram_and_an_ecdf_are_of_the_observed_rows(fit, data):
    bars = plots.pp_check(fit, kind="hist", draws=20, seed=1).axes[0].patches
    edges = [*(bar.get_x() - 1e-9 for bar in bars), np.inf]
    assert_allclose([bar.get_height() for bar in bars], np.histogram(data["y"], edges)[0] / 240)
    x, below = plots.pp_check(fit, kind="ecdf", draws=20, seed=1).axes[0].lines[0].get_data()
    assert_allclose(below, (data["y"].to_numpy() <= x[:, None]).mean(axis=1), atol=1e-12)


def test_a_rootogram_hangs_the_observed_roots_from_the_expected_ones(prior_of, data):
    prior = prior_of("count ~ x", "poisson", Intercept="normal(1, 1e-9)", b="normal(0, 1e-9)")
    (axes,) = plots.pp_check(prior, kind="rootogram", draws=300, seed=1).axes
    bars, expected = axes.patches[:4], axes.lines[0].get_ydata()[:4]
    assert_allclose([bar.get_height() ** 2 for bar in bars], np.bincount(data["count"])[:4])
    assert_allclose([bar.get_y() + bar.get_height() for bar in bars], expected)
    assert_allclose(expected**2, 240 * stats.poisson(np.e).pmf(range(4)), rtol=0.06)


def test_each_row_is_set_beside_its_own_predictions(fit, data):
    mean, observed = plots.pp_check(fit, kind="scatter", seed=1).axes[0].lines[0].get_data()
    assert_allclose(observed, data["y"])
    assert_allclose(mean, fit.fitted()["mean"], atol=0.2)
    (axes,) = plots.pp_check(fit, kind="intervals", seed=1).axes
    (lower, upper), observed = np.array(axes.collections[0].get_segments())[..., 1].T, axes.lines[0].get_ydata()
    assert sorted(observed) == sorted(data["y"][::2])
    assert 0.8 < ((lower < observed) & (observed < upper)).mean() < 0.99


def test_loo_pit_and_the_residual_plot_show_the_quantile_residuals(fit, data):
    residuals = fit.residuals("quantile")
    x, excess = plots.pp_check(fit, kind="loo_pit").axes[0].lines[0].get_data()
    assert_allclose(excess + x, (stats.norm.cdf(residuals) <= x[:, None]).mean(axis=1), atol=1e-12)
    left, right = plots.residuals(fit, data["x"][::-1]).axes
    assert_allclose(left.lines[0].get_ydata(), np.sort(residuals))
    assert_allclose(right.lines[0].get_data(), [data["x"], residuals])


@pytest.mark.parametrize(
    ("formula", "family", "kind", "message"),
    [
        ("y ~ x", "gaussian", "bars", "Use 'hist'"),
        ("rating ~ x", "cumulative", "rootogram", "Use 'bars'"),
        ("f ~ x", "categorical", "scatter", "no order"),
        ("y | cens(x > 1) ~ x", "gaussian", "ecdf", "censored"),
    ],
)
def test_a_kind_that_does_not_suit_the_response_is_refused(prior_of, formula, family, kind, message):
    with pytest.raises(tb.InputError, match=message):
        plots.pp_check(prior_of(formula, family), kind=kind)
