"""Posteriors with several modes, against quadrature."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import torchbayes as tb
from experiments.modes.cases import generate
from experiments.modes.study import answer_to, outcome
from tests.simulate import assert_moments, chains_of
from torchbayes.engines import Geometry
from torchbayes.inference.modes.laplace import Mode
from torchbayes.inference.modes.partition import Share
from torchbayes.inference.pilot.search import run_pilots

QUIET = {"seed": 1, "progress": False}


def standard_normals(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


def moments(weights, grid):
    mean = np.average(grid, weights=weights)
    return mean, np.average((grid - mean) ** 2, weights=weights)


def conflict(distance):
    """30 rows far from the intercept's prior. The model, a grid, and the log joint density times a cell's area."""
    y = distance + standard_normals(30)
    mu, log_sigma = np.meshgrid(np.arange(-6, distance + 3, 0.01), np.arange(-1.5, 5, 0.01))
    sigma = np.exp(log_sigma)
    log_likelihood = -30 * (log_sigma + np.log(2 * np.pi) / 2 + (y.var() + (y.mean() - mu) ** 2) / (2 * sigma**2))
    log_joint = log_likelihood + stats.norm.logpdf(mu) + stats.norm.logpdf(log_sigma, 0, 3) + 2 * np.log(0.01)
    priors = {"Intercept": "normal(0, 1)", "sigma": "lognormal(0, 3)"}
    return tb.Regression("y ~ 1", pd.DataFrame({"y": y}), priors=priors), mu, log_joint


@pytest.fixture(scope="module")
def two_modes():
    model, mu, log_joint = conflict(12)
    weights = special.softmax(log_joint)
    assert 0.1 < weights[mu > 7].sum() < 0.9
    return model, mu, log_joint


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_each_mode_gets_its_share(two_modes, engine):
    model, mu, log_joint = two_modes
    fit = model.fit_nuts(engine=engine, draws=1000 if engine == "compiled" else 500, **QUIET)
    assert fit.diagnostics.ok
    assert_moments(chains_of(fit, "Intercept"), *moments(special.softmax(log_joint), mu))


def test_the_modes_are_named_in_print_and_after_saving(two_modes, tmp_path):
    two_modes[0].fit_nuts(**QUIET).save(tmp_path / "fit.nc")
    (line,) = [line for line in str(tb.load(tmp_path / "fit.nc")).splitlines() if line.startswith("Modes:")]
    assert line.count("% near") == 2


@pytest.mark.parametrize("method", ["svi", "grid"])
def test_an_approximation_of_one_mode_is_not_ok(two_modes, method):
    with pytest.warns(tb.DiagnosticWarning, match="Use fit_nuts"):
        fit = getattr(two_modes[0], f"fit_{method}")(**QUIET if method == "svi" else {"seed": 1})
    assert method == "grid" or fit.diagnostics.problems[0].count("% near") == 2


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_marginal_likelihood_counts_every_mode(two_modes, method):
    model, _, log_joint = two_modes
    fit = getattr(model, f"fit_{method}")(**QUIET)
    found = tb.bayes_factor(fit, fit, seed=1)
    assert found.log_marginals[0] == pytest.approx(special.logsumexp(log_joint), abs=4.5 * found.errors[0])


@pytest.mark.parametrize("distance", [9, 20])
def test_the_main_mode_is_found_on_either_side_of_a_conflict(distance):
    model, mu, log_joint = conflict(distance)
    fit = model.fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert_moments(chains_of(fit, "Intercept"), *moments(special.softmax(log_joint), mu))


@pytest.fixture(scope="module")
def miscoded():

    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=120), "g": np.arange(120) % 12})
    data["y"] = 2 * data["x"] + rng.normal(0, 0.5, 12)[data["g"]] + 0.5 * rng.standard_t(3, 120)
    data.loc[0, "x"] = 999
    return data


@pytest.mark.parametrize("method", ["nuts", "svi"])
@pytest.mark.parametrize("groups", ["", " + (1 | g)"])
def test_robust_regression_gives_up_on_a_miscoded_predictor(miscoded, groups, method):
    options = {"family": "student", "priors": {"Intercept": "flat"}}
    fit = getattr(tb.Regression(f"y ~ x{groups}", miscoded, **options), f"fit_{method}")(**QUIET)
    clean = tb.Regression(f"y ~ x{groups}", miscoded[1:], **options).fit_nuts(**QUIET).draws()["b_x"]
    assert fit.diagnostics.ok
    assert fit.draws()["b_x"].mean() == pytest.approx(clean.mean(), abs=clean.std())


def test_chains_that_init_holds_in_a_minor_mode_are_not_ok_and_mislead_no_bayes_factor(miscoded):
    model = tb.Regression("y ~ x", miscoded, family="student", priors={"b": "normal(0, 5)"})
    init = {"b_x": 0.0, "Intercept": miscoded["y"].mean(), "sigma": 2.0, "nu": 20.0}
    with pytest.warns(tb.DiagnosticWarning, match="another mode.*Leave out init"):
        stuck = model.fit_nuts(init=init, **QUIET)
    found = tb.bayes_factor(stuck, model.fit_nuts(**QUIET), seed=1)
    assert abs(found.log_bf10) < 4.5 * found.error


def growth(first_year, slope_sd, groups=60):
    rng, x = np.random.default_rng(0), np.arange(10) - 4.5
    y = (
        300
        + rng.normal(0, 37, (groups, 1))
        + rng.normal(10, slope_sd, (groups, 1)) * x
        + rng.normal(0, 25, (groups, 10))
    )
    return pd.DataFrame(
        {"y": y.ravel(), "year": np.tile(np.arange(10) + first_year, groups), "g": np.repeat(range(groups), 10)}
    )


@pytest.mark.parametrize("first_year", [2000, -2000, 60])
def test_slopes_on_a_predictor_far_from_zero(first_year):
    """Each group's least-squares slope has the variance sd² + sigma² / Σ x², which gives the sd's likelihood."""
    data = growth(first_year, slope_sd=12)
    slopes = data.groupby("g").apply(lambda rows: stats.linregress(rows["year"], rows["y"]).slope)
    fit = tb.Regression("y ~ year + (year | g)", data).fit_nuts(**QUIET)
    draws = fit.draws(groups=False)
    assert fit.diagnostics.ok
    assert draws["sd_g__year"].mean() == pytest.approx(
        np.sqrt(slopes.var() - 25**2 / 82.5), abs=draws["sd_g__year"].std()
    )
    assert draws["b_year"].std() == pytest.approx(slopes.sem(), rel=0.1)


@pytest.mark.parametrize("bar", ["|", "||"])
def test_slopes_that_do_not_vary_on_a_calendar_year(bar):
    fit = tb.Regression(f"y ~ year + (year {bar} g)", growth(2000, slope_sd=0)).fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert fit.draws()["sd_g__year"].quantile(0.9) < 0.1


def test_a_level_torn_between_two_clusters_is_named():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(10), 6)
    y = rng.normal(size=60) + 60 * (groups % 2) - 30
    y[:3] += 60
    with pytest.warns(tb.DiagnosticWarning, match=r"second mode for 'r_g\[0,Intercept\]'"):
        tb.Regression("y ~ (1 | g)", pd.DataFrame({"y": y, "g": groups}), family="student").fit_nuts(**QUIET)


@pytest.mark.parametrize("is_torn", [True, False])
def test_a_torn_level_is_found_among_many_rows(is_torn):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(2000), 6)
    y = rng.standard_t(3, size=len(groups)) + rng.normal(0, 30, 2000)[groups]
    y[42:48] = [-30, -30.5, -29.5, 30, 30.5, 29.5] if is_torn else y[42:48]
    model = tb.Regression("y ~ (1 | g)", pd.DataFrame({"y": y, "g": groups}), family="student")
    with warnings.catch_warnings(action="ignore"):
        problems = model.fit_svi(**QUIET).diagnostics.problems
    assert any("second mode for 'r_g[7,Intercept]'" in each for each in problems) == is_torn


def test_a_log_concave_posterior_is_not_searched(monkeypatch):
    monkeypatch.setattr("torchbayes.inference.modes.search.climb", lambda *_, **__: pytest.fail("It climbed."))
    data = pd.DataFrame({"y": [0, 1, 0, 1, 1, 0], "x": [1, 2, 3, 4, 5, 2]})
    assert len(run_pilots(tb.LogisticRegression("y ~ x", data).program)) == 1


def test_the_shares_add_up_to_one_and_have_the_right_gradients():
    rng = np.random.default_rng(0)
    modes = [Mode(Geometry(rng.normal(size=4), rng.normal(size=(3, 3)), np.ones(1)), mass) for mass in (0, -2, 1)]
    shares, points = [Share(modes, number) for number in range(3)], rng.normal(size=(5, 4))
    np.testing.assert_allclose(sum(np.exp(share(points)[0]) for share in shares), 1)
    steps = 1e-6 * np.eye(4)
    differences = (shares[1](points[0] + steps)[0] - shares[1](points[0] - steps)[0]) / 2e-6
    np.testing.assert_allclose(shares[1](points)[1][0], differences, atol=1e-6)


def pyro_model(log_likelihood, scale):
    def model():
        pyro.factor("likelihood", log_likelihood(pyro.sample("w", dist.Normal(0.0, scale))))

    grid = torch.linspace(-6 * scale, 6 * scale, 200_001, dtype=torch.float64)
    return tb.PyroModel(model), grid.numpy(), special.softmax((log_likelihood(grid) - (grid / scale) ** 2 / 2).numpy())


def test_a_pyro_models_modes_are_weighed_by_mass_and_not_by_height():
    """The narrow mode is 20 times as high, and has under a third of the mass."""
    model, grid, weights = pyro_model(
        lambda w: torch.where(w < 0, 3 - ((w + 5) / 0.01) ** 2 / 2, -((w - 5) ** 2) * 2), 5.0
    )
    fit = model.fit_nuts(draws=500, **QUIET)
    assert fit.diagnostics.ok
    assert_moments(chains_of(fit, "w"), *moments(weights, grid))


def test_svi_of_a_pyro_model_goes_to_the_main_mode_or_names_them():
    model, grid, weights = pyro_model(lambda w: (-40 - 50 * w**2).logaddexp(-50 * (w - 7) ** 2), 5.0)
    fit = model.fit_svi(**QUIET)
    assert fit.diagnostics.ok
    assert fit.draws()["w"].mean() == pytest.approx(moments(weights, grid)[0], abs=0.03)
    with pytest.warns(tb.DiagnosticWarning, match="several modes"):
        pyro_model(lambda w: -20 * (w**2 - 1) ** 2, 2.0)[0].fit_svi(**QUIET)


def test_many_equal_modes_are_not_ok():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 3.0).expand([8]).to_event(1))
        pyro.sample("y", dist.Normal(x * x, 0.3).to_event(1), obs=torch.full((8,), 4.0))

    with pytest.warns(tb.DiagnosticWarning, match="too many modes"):
        tb.PyroModel(model).fit_nuts(draws=100, warmup=100, **QUIET)


def test_a_climb_that_ends_at_a_minimum_hides_no_mode():
    def model():
        x = pyro.sample("x", dist.Normal(30.0, 20.0))
        pyro.sample("y", dist.Laplace((x - 30) ** 2, 0.3), obs=torch.tensor(100.0))

    assert (tb.PyroModel(model).fit_nuts(**QUIET).draws()["x"] > 30).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_slope_within_groups_that_opposes_the_one_between_them(method):
    rng, groups = np.random.default_rng(62), np.repeat(range(10), 30)
    between, within = rng.normal(0, 3, 10)[groups], rng.normal(0, 0.08, 300)
    data = pd.DataFrame({"g": groups, "x": between + within, "y": 2 * between - 2 * within + rng.normal(0, 0.4, 300)})
    centred = data - data.groupby("g").transform("mean")
    fit = getattr(tb.Regression("y ~ x + (1 | g)", data), f"fit_{method}")(**QUIET)
    slope = fit.draws()["b_x"]
    assert slope.mean() == pytest.approx(stats.linregress(centred["x"], centred["y"]).slope, abs=slope.std())


def test_both_slopes_are_found_among_hundreds_of_coefficients():
    """A start needs the whole curvature. Scaled by its mean alone, the climbs here miss the main mode."""
    rng, groups = np.random.default_rng(6), np.repeat(range(10), 60)
    between, within = rng.normal(0, 3, 10)[groups], rng.normal(0, 0.05, 600)
    data = pd.DataFrame(rng.normal(size=(600, 210))).add_prefix("z").assign(x=between + within)
    formula = f"y ~ {' + '.join(data)} + (1 | g)"
    data = data.assign(y=2 * between - 2 * within + rng.normal(0, 0.4, 600), g=groups)
    pilots = run_pilots(tb.Regression(formula, data).program)
    slopes = [each.structure.coordinates.constrain(each.mode.geometry.centre)[0]["b_x"] for each in pilots]
    assert sorted(np.sign(slopes)) == [-1, 1]


@pytest.mark.parametrize("seed", [1, 3, 7])
def test_a_small_mode_beyond_a_shallow_valley_gets_its_share(seed, tmp_path_factory):
    """Chains can cross this valley, but so seldom that most runs never do."""
    problem = generate(505).problem
    result = outcome(problem, answer_to(problem, tmp_path_factory.getbasetemp()), "nuts", seed)
    assert result["ok"]
    assert not result["wrong"]


def test_the_lower_of_two_clusters_is_found_where_the_best_subsets_all_follow_the_other(tmp_path):
    problem = generate(773).problem
    result = outcome(problem, answer_to(problem, tmp_path), "nuts", seed=1)
    assert result["ok"]
    assert not result["wrong"]


def test_too_many_modes_are_not_ok():
    with pytest.warns(tb.DiagnosticWarning, match="too many modes"):
        pyro_model(lambda w: 30 * (3 * w).cos(), 10.0)[0].fit_nuts(draws=100, warmup=100, **QUIET)


@pytest.mark.parametrize("family", ["cumulative", "cratio"])
def test_an_ordinal_fit_can_give_up_on_leverage_rows(family):
    """With two categories both families are P(y = 1) = F(threshold - b x), which leaves two dimensions to sum over."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=150), rng.normal(25, 1, 8)]
    y = 1 + np.r_[4 * x[:150] + rng.standard_cauchy(150) > 0, np.zeros(8, bool)]
    priors = {"b": "normal(0, 5)", "Intercept": "normal(0, 20)"}
    fit = tb.Regression("y ~ x", {"x": x, "y": y}, family, "cauchit", priors).fit_nuts(**QUIET)

    slope, threshold = np.meshgrid(np.linspace(-2, 20, 1101), np.linspace(-4, 4, 81), indexing="ij")
    log_density = stats.norm.logpdf(slope, 0, 5) + stats.norm.logpdf(threshold - slope * x.mean(), 0, 20)
    log_density += stats.cauchy.logcdf((3 - 2 * y) * (threshold[..., None] - slope[..., None] * x)).sum(axis=-1)
    weights = special.softmax(log_density)
    mean = (weights * slope).sum()
    assert mean > 2
    assert fit.diagnostics.ok
    assert_moments(chains_of(fit, "b_x"), mean, (weights * (slope - mean) ** 2).sum())


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
@pytest.mark.parametrize(("is_torn", "sd", "is_screened"), [(True, 3, False), (False, 3, False), (True, 8, True)])
def test_a_rater_who_gives_only_the_two_ends_is_found_under_heavy_tails(method, is_torn, sd, is_screened, monkeypatch):
    if is_screened:
        monkeypatch.setattr("torchbayes.inference.modes.stranded_effects._MANY_ROWS", 0)
    rng, groups = np.random.default_rng(0), np.repeat(range(60), 24)
    x = rng.normal(size=len(groups))
    y = 1 + np.digitize(x + rng.normal(0, sd, 60)[groups] + rng.standard_cauchy(len(x)), np.r_[-5, 0, 5] * sd / 3)
    y[groups == 6] = [1, 4] * 12 if is_torn else [2, 3] * 12
    model = tb.Regression("y ~ x + (1 | g)", {"x": x, "y": y, "g": groups}, "cumulative", "cauchit")
    problems = getattr(model, method)(**QUIET).diagnostics.problems
    assert any("second mode for 'r_g[6,Intercept]'" in each for each in problems) == is_torn


@pytest.mark.parametrize("term", ["(1 | g)", "(1 | p | g)"])
def test_the_sigmas_of_groups_can_give_up_on_either_half_of_them(term):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    x, noise = rng.normal(size=(2, 200))
    # The second half mirrors the first, so the two slopes have the same mass.
    data = pd.DataFrame(
        {"g": g, "x": np.r_[x, -x], "y": np.tile(2 * x + rng.normal(size=20)[g[:200]] + 0.1 * noise, 2)}
    )
    pilots = run_pilots(tb.Regression([f"y ~ x + {term}", f"sigma ~ {term}"], data).program)
    slopes = [each.structure.coordinates.constrain(each.geometry.centre)[0]["b_x"] for each in pilots[:2]]
    np.testing.assert_allclose(sorted(slopes), [-2, 2], atol=0.05)
