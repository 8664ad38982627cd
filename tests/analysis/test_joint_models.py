"""The functions of a fit, on models of several responses, curves, mixtures, series and noisy predictors."""

import pickle
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import torchbayes as tb
from torchbayes.analysis.checks import model_difference
from torchbayes.analysis.fitted_rows import map_log_likelihoods
from torchbayes.analysis.loo_refits import Ladder
from torchbayes.reporting.figures import _of_the_model
from torchbayes.results.arviz_bridge import _arviz
from torchbayes.results.categories import observed_values

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
QUIET = {"seed": 1, "progress": False}


def _table():
    """Fifteen series of four rows, in no order."""
    rng, count = np.random.default_rng(0), 60
    g, (x, z, shared) = np.arange(count) // 4, rng.normal(size=(3, count))
    effects, s = rng.normal(size=15)[g], rng.uniform(0.3, 0.8, count)
    data = pd.DataFrame({"g": g, "t": np.arange(count) % 4, "x": x, "z": z, "s": s, "half": rng.random(count) < 0.6})
    data = data.assign(
        y=1 + x + effects + shared + rng.normal(0, 0.5, count),
        v=10 * (0.5 * z + effects + shared + rng.normal(0, 0.5, count)),
        k=rng.poisson(np.exp(1.5 + 0.7 * x)),
        o=np.digitize(x + rng.logistic(size=count), [-1, 1]) + 1,
        two=np.where(rng.random(count) < 0.4, -3, 3) + 0.5 * x + rng.normal(0, 0.8, count),
        grown=2 * np.exp(0.5 * x) + rng.normal(0, 0.3, count),
        xs=x + s * rng.normal(size=count),
        xm=np.where(rng.random(count) < 0.2, np.nan, x),
        w=rng.integers(1, 3, count),
    )
    return data.iloc[rng.permutation(count)]


DATA = _table()
MODELS = {
    "rescor": {"formula": "mvbind(y, v) ~ x + z"},
    "shared effects": {"formula": "mvbind(y, v) ~ x + (1 | p | g)"},
    "apart": {"formula": ["y | subset(half) ~ x", "k ~ x + z"], "family": {"y": "gaussian", "k": "poisson"}},
    "ordinal": {"formula": ["y ~ s(x, k = 4)", "o ~ x + (1 | g)"], "family": {"y": "gaussian", "o": "cumulative"}},
    "path": {"formula": ["v ~ y + x", "y ~ x"]},
    "curve": {"formula": ["grown ~ a * exp(b * x)", "a ~ 1 + z", "b ~ 1"], "nl": True, "priors": {"b": "normal(0, 2)"}},
    "mixture": {"formula": "two ~ x", "family": "mixture(gaussian, gaussian)"},
    "mixed mixture": {
        "formula": ["two ~ x", "mu2 ~ x + (1 | g)", "theta2 ~ 1"],
        "family": "mixture(gaussian, gaussian)",
    },
    "ar": {"formula": "y ~ x + ar(t, g)"},
    "me": {"formula": "y ~ me(xs, s) + z"},
    "me of counts": {"formula": "k ~ me(xs, s)", "family": "poisson"},
    "mi": {"formula": ["y ~ mi(xm) + z", "xm | mi() ~ z + v"]},
}


def model_of(name, data=DATA, **changes):
    return tb.Regression(data=data, **MODELS[name] | changes)


@cache
def fit_of(name):
    return model_of(name).fit_nuts(**QUIET)


def quick(formula, data=DATA, **options):
    return tb.Regression(formula, data, **options).fit_nuts(draws=50, chains=2, **QUIET)


def without_row(fit, row, response):
    """Its log predictive density by a fit to the other rows."""
    rest = tb.Regression.from_program(fit.program.on_rows(np.delete(np.arange(len(DATA)), row)))
    log_lik = rest.fit_nuts(draws=2500, **QUIET).log_lik(DATA.iloc[[row]], response=response)
    return special.logsumexp(log_lik, b=1 / len(log_lik))


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_is_the_same_after_saving_and_shows_no_hidden_groups(name, tmp_path):
    fit = fit_of(name)
    fit.save(tmp_path / "fit.nc")
    for copy in (tb.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(tb.waic(copy).pointwise, tb.waic(fit).pointwise)
        assert model_difference(copy, fit) is None
    shown = f"{fit} {tb.table({'fit': fit})} {list(fit.draws())} {list(tb.compare_fits(fit, fit).effects.index)}"
    assert "r_me(" not in shown
    assert "of me(" not in shown


@pytest.mark.parametrize("name", ["rescor", "ordinal", "curve", "mixture", "ar", "me of counts", "mi"])
def test_every_plot_of_a_response_is_drawn(name):
    fit, plots = fit_of(name), dict(_of_the_model(fit_of(name)))
    for response in fit.program.response_names:
        whose = f": {response}" * fit.program.is_joint
        for caption in ("Predictive check", "Quantile residuals", "Conditional effects"):
            assert plots[caption + whose]().axes[0].has_data()
        assert tb.plots.pp_check(fit, kind="loo_pit", response=response).axes[0].has_data()
    assert [caption for caption in plots if "Effects of" in caption] == ["Effects of g__o"] * (name == "ordinal")
    plt.close("all")


def test_effects_has_panels_for_what_each_mean_reads():
    def labels(name, *predictors, **options):
        figure = tb.plots.effects(fit_of(name), *predictors, **options)
        plt.close(figure)
        return [(each.get_xlabel(), each.get_ylabel().removeprefix("expected ")) for each in figure.axes]

    assert labels("apart") == [("x", "y"), ("x", "k"), ("z", "k")]
    assert labels("apart", "z") == labels("apart", response="k")[1:] == [("z", "k")]
    assert labels("curve") == [("x", "grown"), ("z", "grown")]
    assert labels("curve", parameter="a") == [("z", "a")]
    assert labels("mi", points=True) == [("xm", "y"), ("z", "y"), ("z", "xm"), ("v", "xm")]


@pytest.mark.parametrize(
    "call",
    [
        tb.avg_predictions,
        tb.icc,
        tb.plots.pp_check,
        tb.plots.residuals,
        lambda fit: tb.avg_slopes(fit, "x"),
        lambda fit: tb.plots.comparisons(fit, "x", by="x"),
        lambda fit: tb.marginal_means(fit, "x"),
        lambda fit: tb.contrast(fit, {"x": 1}, {"x": 0}),
    ],
)
def test_a_function_of_one_response_asks_which(call):
    with pytest.raises(tb.InputError, match="Pass response=, with one of 'y', 'v'"):
        call(fit_of("shared effects"))


@pytest.mark.parametrize(
    ("name", "response", "column", "slope"),
    [
        ("rescor", "v", "z", "b_v_z"),
        ("path", "v", "x", "b_v_x"),
        ("apart", "y", "x", "b_y_x"),
        ("ar", None, "x", "b_x"),
        ("me", None, "xs", "bsp_me(xs)"),
        ("mi", "y", "xm", "bsp_y_mi(xm)"),
        ("mi", "y", "z", "b_y_z"),
    ],
)
def test_the_effect_of_a_linear_predictor_is_its_coefficient(name, response, column, slope):
    fit, options = fit_of(name), {"summary": False, "response": response}
    means = tb.marginal_means(fit, column, at={column: [1, 0]}, pairwise=True, **options)
    contrast = tb.contrast(fit, {column: 1}, {column: 0}, **options)
    for found in (tb.avg_slopes(fit, column, **options), tb.avg_comparisons(fit, column, **options), means, contrast):
        assert_allclose(np.ravel(found), fit.draws()[slope], atol=1e-7)


def test_averages_over_curves_mixtures_and_missing_values():
    a, by_z, b = (fit_of("curve").draws()[[f"b_{each}"]].to_numpy() for each in ("a_Intercept", "a_z", "b_Intercept"))
    slopes = (a + by_z * DATA["z"].to_numpy()) * b * np.exp(b * DATA["x"].to_numpy())
    assert_allclose(np.ravel(tb.avg_slopes(fit_of("curve"), "x", summary=False)), slopes.mean(axis=1), rtol=1e-5)
    mixed = fit_of("mixture").draws().eval("theta1 * b_mu1_x + theta2 * b_mu2_x")
    assert_allclose(np.ravel(tb.avg_slopes(fit_of("mixture"), "x", summary=False)), mixed, atol=1e-7)
    assert tb.avg_predictions(fit_of("mixture"), scale="linear").index.name == "component"
    for response in ("y", "xm"):
        average = tb.avg_predictions(fit_of("mi"), response=response, summary=False)
        assert_allclose(np.ravel(average), fit_of("mi").fitted(summary=False, response=response).mean(axis=1))
    assert f"{DATA['xm'].count()} fitted rows that have every" in tb.avg_slopes(fit_of("mi"), "z", response="y").caption


def test_each_response_has_its_own_rope_r2_icc_and_coefficients():
    fit = fit_of("shared effects")
    assert_allclose(tb.equivalence_test(fit).loc[["b_y_x", "b_v_x"], "rope_upper"], 0.1 * DATA[["y", "v"]].std())
    assert "b_y_x" not in tb.describe(fit, response="v").index
    assert "inside_rope" not in tb.describe(fit_of("curve"))
    fitted, draws = fit.fitted(summary=False), fit.draws()
    explained, left = fitted.var(axis=1), (fit.observed - fitted).var(axis=1)
    assert_allclose(tb.bayes_r2(fit, summary=False), explained / (explained + left))
    assert tb.bayes_r2(fit_of("ordinal"))["mean"].isna().to_dict() == {"R2y": False, "R2o": True}
    between, within = draws["sd_g__v_Intercept"] ** 2, draws["sigma_v"] ** 2
    assert_allclose(tb.icc(fit, response="v", summary=False)["g"], between / (between + within))
    own = draws["b_v_Intercept"] + draws["r_g__v[3,Intercept]"]
    for table in (fit.coef("g", response="v"), fit.coef("g__v")):
        assert_allclose(table.loc[("3", "Intercept"), "mean"], own.mean())


def test_an_icc_leaves_out_errors_of_measurement_and_refuses_a_series():
    draws = (fit := quick("y ~ me(xs, s) + (1 | g)")).draws()
    between = draws["sd_g__Intercept"] ** 2
    assert_allclose(tb.icc(fit, summary=False)["g"], between / (between + draws["sigma"] ** 2))
    with pytest.raises(tb.InputError, match=r"Under ar\(t, g\)"):
        tb.icc(fit_of("ar"))


@pytest.mark.parametrize(("response", "formula", "family"), [("y", "y ~ x", "gaussian"), ("k", "k ~ x + z", "poisson")])
def test_responses_with_nothing_shared_score_as_their_separate_fits(response, formula, family):
    """One outlier is left out: its Pareto k is about 1, and neither waic nor loo_r2 can refit."""
    data = DATA.drop(48)
    fit, rows = model_of("apart", data).fit_nuts(**QUIET), data[data["half"]] if response == "y" else data
    alone = tb.Regression(formula, rows, family).fit_nuts(**QUIET)
    for score in (tb.loo, tb.waic):
        assert_allclose(score(fit, response=response).pointwise, score(alone).pointwise, atol=0.1)
    assert tb.loo_compare({"joint": fit.of_response(response), "alone": alone})["elpd_diff"].abs().max() < 0.3
    assert_allclose(tb.loo_r2(fit, response=response, seed=1), tb.loo_r2(alone, seed=1), atol=0.02)
    folds = {"folds": DATA["t"] % 2} | QUIET
    assert_allclose(tb.kfold(fit, response=response, **folds).pointwise, tb.kfold(alone, **folds).pointwise, atol=0.15)
    with pytest.raises(tb.DataError, match="needs the same observations"):
        tb.loo_compare({"joint": fit, "alone": alone})


@pytest.mark.parametrize(
    ("name", "response"),
    [("rescor", None), ("rescor", "v"), ("shared effects", None), ("shared effects", "v"), ("mi", None)],
)
def test_loo_and_its_refits_leave_out_whole_rows(name, response):
    # With 4,000 draws, plain importance sampling has an error of 0.15 on the most influential row.
    fit = fit_of(name) if name == "shared effects" else model_of(name).fit_nuts(draws=15_000, **QUIET)
    found = tb.loo(fit, refit=False, response=response, progress=False)
    row = int(np.argmax(found.influence_k * ~found.doubtful))
    assert found.integrated[row] == (name == "shared effects")
    ladder = Ladder(fit.of_response(response), row, 0.0, np.random.default_rng(0))
    while (weight := ladder.next_weight()) is not None:
        ladder.refit(weight)
    assert_allclose([found.pointwise[row], ladder.log_density], without_row(fit, row, response), atol=0.15)


def test_loo_integrates_out_the_effects_of_a_component():
    fit = fit_of("mixed mixture")
    found = tb.loo(fit, refit=False, progress=False)
    row = int(np.argmax(found.influence_k * (found.integrated & ~found.doubtful)))
    assert found.integrated[row]
    assert_allclose(found.pointwise[row], without_row(fit, row, None), atol=0.15)
    assert "log(theta2 / theta1) = Intercept_theta2" in str(model_of("mixed mixture"))


@pytest.mark.parametrize("name", ["rescor", "me", "mi"])
def test_kfold_of_single_rows_agrees_with_loo(name):
    """Rows 0 and 1 are held out alone."""
    found = tb.kfold(fit_of(name), folds=np.minimum(np.arange(len(DATA)), 2) + 2 * (np.arange(len(DATA)) > 30), **QUIET)
    assert_allclose(found.pointwise[:2], tb.loo(fit_of(name), refit=False).pointwise[:2], atol=0.05)
    assert len(tb.loo_compare({"folds": found, "waic": tb.waic(fit_of(name))})) == 2


def test_loo_integrates_out_the_true_values():
    fit = fit_of("me of counts")
    found, draws = tb.loo(fit, refit=False, progress=False), fit.draws().iloc[::4]
    a, b, mean, sd = (draws[[name]].to_numpy() for name in ("b_Intercept", "bsp_me(xs)", "meanme_xs", "sdme_xs"))
    x, s, k = (DATA[name].to_numpy() for name in ("xs", "s", "k"))
    gain, (nodes, weights) = sd**2 / (sd**2 + s**2), special.roots_hermitenorm(40)
    true = (mean + gain * (x - mean))[..., None] + (np.sqrt(gain) * s)[..., None] * nodes
    marginal = stats.poisson.pmf(k[:, None], np.exp(a[..., None] + b[..., None] * true)) @ weights / weights.sum()
    assert found.integrated.sum() > 30
    assert_allclose(found.pointwise, -np.log((1 / marginal).mean(axis=0)), atol=0.15)


def test_whole_weights_count_repeats_of_a_whole_row():
    weighted = tb.Regression("mvbind(y, v) | weights(w) ~ x", DATA).fit_nuts(**QUIET)
    repeated = tb.Regression("mvbind(y, v) ~ x", DATA.loc[DATA.index.repeat(DATA["w"])]).fit_nuts(**QUIET)
    for response in (None, "v"):
        first, second = (tb.loo(each, response=response) for each in (weighted, repeated))
        assert_allclose([first.elpd, first.se], [second.elpd, second.se], atol=0.3)


def _of_residuals(term, draw):
    """Their covariance in one series of four, where sigma is 1."""
    lags, shift = np.abs(np.arange(4) - np.arange(4)[:, None]), np.eye(4, k=-1)
    if term.startswith("cosy"):
        return np.where(lags, draw["cosy"], 1)
    if term.startswith("unstr"):
        return np.array([[draw.get(f"cortime__{min(i, j)}__{max(i, j)}", 1) for i in range(4)] for j in range(4)])
    if "cov" in term:
        return draw["ar[1]"] ** lags / (1 - draw["ar[1]"] ** 2)
    ar = np.eye(4) - draw["ar[1]"] * shift - draw.get("ar[2]", 0) * shift @ shift
    return np.linalg.solve(ar, np.eye(4) + draw.get("ma[1]", 0) * shift)  # Its root, as sigma scales the innovations.


@pytest.mark.parametrize("others", [[], ["sigma ~ z"]], ids=str)
@pytest.mark.parametrize("term", ["ar(t, g, p = 2)", "arma(t, g)", "ar(t, g, cov = TRUE)", "cosy(t, g)", "unstr(t, g)"])
def test_a_row_of_a_series_is_taken_given_all_the_others(term, others):
    data = DATA.query("not (g < 5 and t == 3)")
    fit = quick([f"y ~ x + {term}", *others], data)
    found = np.concatenate(list(map_log_likelihoods(fit, lambda _, whole, __: whole[:, -1], None)))
    draw, sigma = fit.draws().iloc[-1], fit.fitted(parameter="sigma", summary=False)[-1]
    residuals = (data["y"] - draw["b_Intercept"] - draw["b_x"] * data["x"]).to_numpy()
    g, t = data["g"].to_numpy(), data["t"].to_numpy()
    matrix = _of_residuals(term, draw)[t[:, None], t] * (g[:, None] == g)
    is_root = term.startswith("ar") and "cov" not in term
    precision = np.linalg.inv((matrix * sigma**2) @ matrix.T if is_root else matrix * np.outer(sigma, sigma))
    own = np.diag(precision)
    assert_allclose(found, stats.norm.logpdf(precision @ residuals / own, scale=own**-0.5), atol=1e-8)


def test_loo_of_a_series_against_quadrature():
    """Each row's predictive density is the ratio of the marginal likelihoods with it and without it."""
    data, priors = DATA.sort_values(["g", "t"]), {"b": "normal(0, 5)", "sigma": "lognormal(0, 1)"}
    fit = tb.Regression("y ~ 0 + Intercept + ar(t, g, cov = TRUE)", data, priors=priors).fit_nuts(**QUIET)
    y, lags, rows = data["y"].to_numpy(), np.abs(np.arange(4) - np.arange(4)[:, None]), [0, 13, 30, 59]

    def log_marginal(kept):
        terms = []
        for ar in np.linspace(-0.5, 0.9, 20):
            unit = linalg.block_diag(*[ar**lags / (1 - ar**2)] * 15)[np.ix_(kept, kept)]
            for sigma in np.geomspace(0.9, 3, 20):
                root = np.linalg.cholesky(25 + sigma**2 * unit)
                squares = (linalg.solve_triangular(root, y[kept], lower=True) ** 2).sum() + np.log(sigma) ** 2
                terms.append(-0.5 * squares - np.log(np.sqrt(2 * np.pi) * np.diag(root)).sum())
        return special.logsumexp(terms)

    whole, found = log_marginal(np.arange(60)), tb.loo(fit)
    assert_allclose(found.pointwise[rows], [whole - log_marginal(np.delete(range(60), row)) for row in rows], atol=0.03)
    assert_allclose(tb.waic(fit).pointwise[rows], found.pointwise[rows], atol=0.03)


@pytest.mark.parametrize("name", ["rescor", "ar"])
def test_arviz_gets_the_same_loo_and_a_variable_for_each_response(name):
    fit = fit_of(name)
    converted = fit.to_arviz(posterior_predictive=True, seed=1)
    score = _arviz().loo(converted)
    assert_allclose(score.elpd if hasattr(score, "elpd") else score.elpd_loo, tb.loo(fit, refit=False).elpd, atol=0.05)
    for response in fit.program.response_names:
        assert_array_equal(converted["observed_data"][response], DATA[response])
        assert abs(converted["posterior_predictive"][response].std() / DATA[response].std() - 1) < 0.2


def test_a_series_is_held_out_whole_or_refused():
    options = {"draws": 100, "k": 3} | QUIET
    found = tb.kfold(fit_of("ar"), **options)
    assert (pd.Series(found.folds).groupby(DATA["g"].to_numpy()).nunique() == 1).all()
    assert_array_equal(tb.kfold(fit_of("ar"), group="g", **options).pointwise, found.pointwise)
    with pytest.raises(tb.InputError, match="split a series"):
        tb.kfold(fit_of("ar"), folds=DATA["t"])
    with pytest.raises(tb.InputError, match="has only one"):
        tb.kfold(tb.Regression("y ~ ar()", DATA))
    for fit, cause in [
        (quick("y ~ ar(t, g)", family="student"), "the student family"),
        (quick("y | weights(w) ~ ar(t, g)"), "weights"),
    ]:
        for call in (tb.loo, tb.waic, tb.loo_r2, lambda fit: tb.plots.pp_check(fit, kind="loo_pit")):
            with pytest.raises(tb.InputError, match=f"cannot leave one row out of ar.* under {cause}"):
                call(fit)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"formula": "y ~ ar(t, g)"}, {"formula": "y ~ ar(t, g, cov = TRUE)"}, "series of y"),
        ({"formula": "y ~ ar(t, g)"}, {"formula": "y ~ ar(x, g)"}, "time"),
        ({"formula": "mvbind(y, v) ~ 1"}, {"formula": "mvbind(y, v) ~ 1", "rescor": False}, "rescor"),
        ({"formula": "y ~ me(xs, s)"}, {"formula": "y ~ me(xs, s / 2)"}, "measurements"),
        (
            MODELS["curve"],
            MODELS["curve"] | {"formula": ["grown ~ a + exp(b * x)", "a ~ 1 + z", "b ~ 1"]},
            "non-linear",
        ),
    ],
)
def test_unlike_models_are_not_compared_as_one(first, second, words):
    with pytest.raises(tb.InputError, match=f"different models.*{words}"):
        tb.compare_fits(quick(**first), quick(**second))


@pytest.mark.parametrize(
    ("formula", "null", "claim"),
    [
        ({"formula": "mvbind(y, z) ~ 1"}, {"formula": "mvbind(z, y) ~ 1", "rescor": False}, "rescor__y__z = 0"),
        ({"formula": "z ~ ar(t, g, cov = TRUE)"}, {"formula": "z ~ 1"}, "`ar[1]` = 0"),
    ],
)
def test_the_two_bayes_factors_agree(formula, null, claim):
    fit, simpler = (tb.Regression(data=DATA, **each).fit_nuts(**QUIET) for each in (formula, null))
    assert abs(np.log(tb.hypothesis(fit, claim).bf01) + tb.bayes_factor(fit, simpler, seed=1).log_bf10) < 0.15


def test_a_bayes_factor_needs_the_same_measurements():
    priors = dict.fromkeys(("b", "meanme", "sdme"), "normal(0, 2)")
    fits = [tb.Regression("y ~ me(xs, s)", DATA, priors=priors), tb.Regression("y ~ 1", DATA)]
    with pytest.raises(tb.InputError, match=r"Only one of the models has 'me\(xs\)'"):
        tb.bayes_factor(*(each.fit_nuts(draws=100, **QUIET) for each in fits))


def simulated(formula, values, count=6000, **options):
    rows = np.arange(count)
    design = pd.DataFrame({"g": rows // 3, "t": rows % 3, "x": rows % 2, "xs": 5 + rows / count, "s": 0.5})
    design = design.assign(y=np.nan, m=np.nan)
    return tb.Regression(formula, design, **options).simulate(values, seed=1)


def test_a_series_is_simulated_from_its_own_past():
    rows = simulated("y ~ 1 + ar(t, g)", {"b_Intercept": 0, "sigma": 1, "ar[1]": 0.8})
    root = np.tril(0.8 ** np.subtract.outer(range(3), range(3)))
    assert_allclose(np.cov(rows["y"].to_numpy().reshape(-1, 3).T), root @ root.T, rtol=0.15)


@pytest.mark.parametrize("rescor", [0, 0.5])
def test_a_response_is_simulated_after_those_that_it_reads(rescor):
    values = {"b_y_Intercept": 0, "b_y_m": 2, "b_m_Intercept": 1, "b_m_x": 0, "sigma_y": 1, "sigma_m": 1}
    rows = simulated(
        ["y ~ m", "m ~ x"], values | ({"rescor__y__m": rescor} if rescor else {}), 60_000, rescor=bool(rescor)
    )
    assert_allclose(np.cov(rows["y"] - 2 * rows["m"], rows["m"]), [[1, rescor], [rescor, 1]], atol=0.06)
    assert_allclose(rows[["y", "m"]].mean(), [2, 1], atol=0.1)


def test_a_plan_does_not_scale_by_a_response_that_it_lacks():
    with pytest.raises(tb.DataError, match="learns from 'm'"):
        simulated(["y ~ scale(m)", "m ~ x"], {}, 20)


@pytest.mark.parametrize("others", [[], ["sigma ~ 0 + me(xs, s)"]], ids=["integrated", "sampled"])
def test_measurements_are_simulated_too(others):
    values = {"b_Intercept": 0, "bsp_me(xs)": 2, "meanme_xs": 1, "sdme_xs": 1}
    rows = simulated(["y ~ me(xs, s)", *others], values | ({"bsp_sigma_me(xs)": 0} if others else {"sigma": 1}))
    assert_allclose(rows[["xs", "y"]].cov(), [[1.25, 2], [2, 5]], rtol=0.07)
    assert_allclose(rows[["xs", "y"]].mean(), [1, 2], atol=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_simulated_data_keep_their_gaps_and_can_be_fitted(name):
    model, responses = model_of(name), list(fit_of(name).program.response_names)
    rows = model.simulate(fit_of(name).summary()["mean"], seed=1)
    assert_array_equal(np.isnan(observed_values(model.update(data=rows).program)), np.isnan(fit_of(name).observed))
    assert (rows[responses] != DATA[responses]).any().all()


def test_calibration_simulates_several_responses_and_series():
    priors = {"b": "normal(0, 1)", "sigma": "lognormal(0, 0.5)", "Intercept": "normal(0, 1)", "ar": "normal(0, 0.3)"}
    model = tb.Regression(["y ~ x + ar(t, g)", "v | subset(half) ~ z"], DATA, priors=priors)
    found = tb.calibrate(model, simulations=30, max_rank=19, chains=1, draws=100, **QUIET)
    assert found.passed
    assert not found.failures
    with pytest.raises(tb.InputError, match="'v' has another response among its own"):
        tb.calibrate(model_of("path", priors={"b": "normal(0, 1)"}))


def test_other_priors_reach_every_response():
    found = tb.prior_sensitivity(fit_of("rescor"), {"b": "normal(0, 0.01)"}, draws=100, **QUIET)
    assert found.table.loc["b ~ normal(0, 0.01)"].loc[["b_y_x", "b_v_z"], "sd"].max() < 0.015


def imputed_fits(formula, **options):
    tables = (DATA.assign(xm=DATA["xm"].fillna(fill)) for fill in (-3, 0, 3))
    return [
        tb.Regression(formula, each, **options).fit_nuts(draws=500, seed=k, progress=False)
        for k, each in enumerate(tables)
    ]


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ xm + (1 | g)", "gaussian"), ("o ~ xm", "cumulative"), ("mvbind(y, v) ~ xm + s(z, k = 4)", "gaussian")],
)
def test_a_pooled_fit_predicts_as_its_fits_do(formula, family, tmp_path):
    fits, rows = imputed_fits(formula, family=family), DATA.dropna().head()
    tb.pool(fits).save(tmp_path / "pooled.nc")
    pooled = tb.load(tmp_path / "pooled.nc")
    assert_allclose(
        pooled.fitted(rows, summary=False), np.concatenate([fit.fitted(rows, summary=False) for fit in fits])
    )
    assert_array_equal(
        pooled.draws().filter(regex="^[br]_"), pd.concat(fit.draws() for fit in fits).filter(regex="^[br]_")
    )
    slopes, within = (
        pooled.summary().filter(like="xm", axis=0),
        [fit.summary().filter(like="xm", axis=0) for fit in fits],
    )
    assert_allclose(slopes["r_hat"], np.max([each["r_hat"] for each in within], axis=0))
    assert_allclose(slopes["ess_bulk"], sum(each["ess_bulk"] for each in within))
    assert pooled.diagnostics.ok == all(fit.diagnostics.ok for fit in fits)
    assert "pooled from fits to 3 data sets" in str(pooled)


def test_a_pooled_fit_refuses_what_it_cannot_know():
    pooled = tb.pool(fits := imputed_fits("y ~ xm + z"))
    of_rows = [tb.loo, tb.waic, tb.bayes_r2, tb.loo_r2, tb.icc, tb.kfold, tb.avg_predictions, tb.plots.pp_check]
    of_rows += [tb.Fit.fitted, tb.Fit.predict, tb.Fit.log_lik, tb.Fit.residuals, tb.plots.residuals]
    for call in (*of_rows, lambda fit: tb.contrast(fit, {"z": 1}, {"z": 0}), lambda fit: tb.bayes_factor(fit, fit)):
        with pytest.raises(tb.InputError, match="pools 3 data sets"):
            call(pooled)
    scaled = tb.pool(imputed_fits("y ~ scale(xm)"))
    for call in (lambda fit: fit.predict(DATA.dropna()), tb.plots.effects):
        with pytest.raises(tb.InputError, match="coded a predictor differently"):
            call(scaled)
    for other, words in [(quick("y ~ xm + z", DATA.dropna()), "chains or draws"), (fit_of("ar"), "only one of them")]:
        with pytest.raises(tb.InputError, match=words):
            tb.pool([fits[0], other])
    with pytest.raises(tb.InputError, match="levels of 'g'"):
        tb.pool([quick("y ~ (1 | g)"), quick("y ~ (1 | g)", DATA.assign(g=DATA["g"] + 1))])
