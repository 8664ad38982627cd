"""`loo` where plain importance sampling fails."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import torchbayes as tb
from torchbayes.analysis.loo_refits import Ladder, bridge
from torchbayes.analysis.loo_rows import RowScores
from torchbayes.results import Diagnostics

pytestmark = pytest.mark.filterwarnings("error:.*(Pareto k is|nothing bounds)")
QUIET = {"seed": 1, "progress": False}
PRIORS = {"b": "normal(0, 5)"}


def log_predictive(covariance, y):
    """log p(y_i | the others), for y ~ normal(0, covariance)."""
    precision = np.linalg.inv(covariance)
    return stats.norm.logpdf(precision @ y / np.diag(precision), scale=np.diag(precision) ** -0.5)


def exact_over_scales(covariance, y, log_prior, *grids):
    """1 / p(y_i | the others) is the posterior mean of the same given the scales, here by quadrature."""
    points = np.stack(np.meshgrid(*grids), -1).reshape(-1, len(grids))
    matrices = [covariance(*point) for point in points]
    heights = [-0.5 * (np.linalg.slogdet(each)[1] + y @ np.linalg.solve(each, y)) for each in matrices]
    log_posterior = special.log_softmax(heights + log_prior(points).sum(axis=1))
    return -special.logsumexp(log_posterior[:, None] - [log_predictive(each, y) for each in matrices], axis=0)


def standard_lognormal(scales):
    """Its log density in the log of the scale, in which the grids are even."""
    return -0.5 * np.log(scales) ** 2


@pytest.fixture(scope="module")
def studies():
    """A meta-analysis, whose precise studies all but fix their own effects."""
    rng = np.random.default_rng(0)
    errors = np.exp(rng.normal(-2, 1, 40))
    data = pd.DataFrame({"study": range(40), "s": errors, "y": rng.normal(1, np.hypot(1, errors))})
    model = tb.Regression("y | se(s) ~ 0 + Intercept + (1 | study)", data, priors=PRIORS | {"sd": "lognormal(0, 1)"})
    grid = np.geomspace(0.3, 4, 60)
    return model, exact_over_scales(
        lambda sd: 25 + np.diag(sd**2 + errors**2), data["y"].to_numpy(), standard_lognormal, grid
    )


@pytest.mark.parametrize(("method", "refit"), [("fit_nuts", True), ("fit_svi", True), ("fit_svi", False)])
def test_an_effect_for_each_row(studies, method, refit, tmp_path):
    model, exact = studies
    fit = getattr(model, method)(**QUIET)
    found = tb.loo(fit, refit=refit)
    assert (found.influence_k > 0.7).sum() > 20
    assert not found.refitted.any()
    assert_allclose(found.pointwise, exact, atol=0.08)
    assert abs(found.elpd - exact.sum()) < 0.2
    in_sample = special.logsumexp(fit.log_lik(), axis=0, b=1 / fit.num_draws).sum()
    assert_allclose(found.p_loo, in_sample - exact.sum(), atol=1)
    assert "integrated out" in str(found)
    fit.save(tmp_path / "fit.nc")
    assert_allclose(tb.loo(tb.load(tmp_path / "fit.nc"), refit=refit).pointwise, found.pointwise, atol=0.08)


@pytest.mark.parametrize(("size", "term", "name"), [(2, "(1 | g)", "one"), (3, "(0 + x | g)", "x")])
def test_small_groups(size, term, name):
    rng, groups = np.random.default_rng(0), np.arange(60) // size
    data = pd.DataFrame({"g": groups, "one": 1.0, "x": rng.normal(size=60)})
    column = data[name].to_numpy()
    y = rng.normal(0, 3, 60)[groups] * column + rng.normal(size=60)
    priors = PRIORS | dict.fromkeys(("sd", "sigma"), "lognormal(0, 1)")
    found = tb.loo(tb.Regression(f"y ~ 0 + Intercept + {term}", data.assign(y=y), priors=priors).fit_nuts(**QUIET))
    shared = (groups == groups[:, None]) * np.outer(column, column)
    grids = np.geomspace(1, 9, 25), np.geomspace(0.3, 2.5, 25)
    exact = exact_over_scales(
        lambda sd, sigma: 25 + sd**2 * shared + sigma**2 * np.eye(60), y, standard_lognormal, *grids
    )
    assert_allclose(found.pointwise, exact, atol=0.15)
    assert abs(found.elpd - exact.sum()) < 0.5


def by_refits(fit, row):
    ladder = Ladder(fit, row, 0.0, np.random.default_rng(row))
    while (weight := ladder.next_weight()) is not None:
        ladder.refit(weight)
    return ladder.log_density


CLASSIC = ("gaussian", "student", "exgaussian", "shifted_lognormal", "beta", "binomial", "negbinomial", "cumulative")


def triples(family):
    rng, groups = np.random.default_rng(0), np.arange(45) // 3
    x, eta = rng.normal(size=45), rng.normal(0, 1.5, 15)[groups]
    noisy = eta + rng.normal(0, 0.5, 45)
    y = {
        "bernoulli": rng.binomial(1, special.expit(2 * eta)),
        "binomial": rng.binomial(20, special.expit(eta)),
        "cumulative": np.digitize(2 * eta + rng.logistic(size=45), [-2, 0, 2]) + 1,
        "beta": special.expit(noisy),
        **dict.fromkeys(("poisson", "negbinomial"), rng.poisson(np.exp(noisy + 2))),
        **dict.fromkeys(("gamma", "lognormal", "shifted_lognormal"), np.exp(noisy)),
    }.get(family, noisy)
    censoring = rng.choice(["none", "left", "right"], 45, p=[0.6, 0.2, 0.2])
    return pd.DataFrame({"y": y, "x": x, "g": groups, "h": np.arange(45) % 14, "n": 20, "c": censoring})


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        *((name, "y | trials(n) ~ (1 | g)" if name == "binomial" else "y ~ (1 | g)") for name in CLASSIC),
        ("lognormal", "y | cens(c) ~ (1 | g)"),
        ("poisson", "y ~ x + (x | g)"),
        ("poisson", "y ~ (1 | g) + (1 | h)"),
        ("gaussian", ["y ~ (1 | g)", "sigma ~ (1 | g)"]),
    ],
    ids=str,
)
def test_integrating_agrees_with_refitting(family, formula):
    # An exgaussian's sigma could otherwise go to zero, with so few rows.
    priors = {"sigma": "lognormal(-1, 0.3)"} if family == "exgaussian" else None
    model = tb.Regression(formula, triples(family), family, "log" if family == "gamma" else None, priors)
    fit = model.fit_nuts(**QUIET)
    with warnings.catch_warnings(action="ignore"):  # Some rows may need a refit as well.
        found = tb.loo(fit, refit=False)
    rows = np.argsort(-found.influence_k * (found.integrated & ~found.doubtful))[:2]
    assert found.integrated[rows].all()
    # Each has a Monte Carlo error of up to 0.05.
    assert_allclose(found.pointwise[rows], [by_refits(fit, row) for row in rows], atol=0.25)


def test_a_row_whose_k_is_just_under_the_limit_after_integration_is_not_trusted():
    """Row 14's k tends to 0.95 as the draws grow, and its integrated estimate can be 0.9 too high at a k of 0.69."""
    fit = tb.Regression("y ~ (1 | g) + (1 | h)", triples("poisson"), "poisson").fit_nuts(**QUIET)
    scores = RowScores(fit, progress=False)
    scores.integrate(np.random.default_rng(0))
    scores.pareto_k[[14, 17]] = 0.6
    assert scores.is_doubtful[[14, 17]].tolist() == [True, False]


def test_an_effect_for_each_count_against_quadrature():
    y = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(2, 1.5, 40)))
    priors = {"Intercept": "normal(0, 5)", "sd": "lognormal(0, 1)"}
    fit = tb.Regression("y ~ (1 | row)", pd.DataFrame({"y": y, "row": range(40)}), "poisson", None, priors).fit_nuts(
        **QUIET
    )
    mean, sd = (each.reshape(-1, 1) for each in np.meshgrid(np.linspace(0, 4, 40), np.geomspace(0.5, 4, 40)))
    eta, step = np.linspace(-15, 10, 2500, retstep=True)
    marginal = np.log(step * stats.norm.pdf(eta, mean, sd) @ stats.poisson.pmf(y, np.exp(eta)[:, None]))
    log_posterior = special.log_softmax(marginal.sum(axis=1, keepdims=True) - mean**2 / 50 + standard_lognormal(sd))
    exact, found = -special.logsumexp(log_posterior - marginal, axis=0), tb.loo(fit)
    assert_allclose(found.pointwise, exact, atol=0.1)
    assert abs(found.elpd - exact.sum()) < 0.3


@pytest.fixture(scope="module")
def outlier(known_noise):
    """Without the row, its value is about six predictive sds away. No draw of that refit comes near it."""
    data = known_noise.data.rename(index={4: "odd"})
    data.loc["odd", ["x", "y"]] = 50, -80
    matrix = np.column_stack([np.ones(30), data["x"], data["z"]])
    fit = known_noise.model.update(data=data).fit_nuts(**QUIET)
    return fit, log_predictive(np.eye(30) + matrix @ matrix.T, data["y"].to_numpy())


def test_a_far_outlier_is_refitted(outlier):
    fit, exact = outlier
    found = tb.loo(fit)
    assert exact[4] < -15
    assert_allclose(found.pointwise, exact, atol=0.3)
    assert_array_equal(found.refitted, np.arange(30) == 4)
    assert found.pareto_k.max() < 0.7 < found.influence_k[4]
    assert "Refits were made for 1 of 30 rows ('odd')" in str(found)
    assert tb.loo_compare({"fit": fit})["elpd"].item() == found.elpd


@pytest.mark.parametrize(("options", "most"), [({"refit": False}, 0), ({"max_refits": 0}, 0), ({"max_refits": 1}, 1)])
def test_the_refits_are_bounded_and_what_they_leave_is_named(outlier, monkeypatch, options, most):
    made, refit = [], Ladder.refit
    monkeypatch.setattr(Ladder, "refit", lambda *arguments: made.append(refit(*arguments)))
    with pytest.warns(tb.DiagnosticWarning, match=r"1 of 30 rows \('odd'.*max_refits=200.*kfold"):
        tb.loo(outlier[0], **options)
    assert len(made) == most


def test_a_fit_that_is_not_ok_is_refitted_only_on_request(outlier):
    fit = replace(outlier[0], diagnostics=Diagnostics(["It diverged."]))
    with pytest.warns(tb.DiagnosticWarning, match="It diverged"):
        assert [tb.loo(fit, max_refits=most).refitted.sum() for most in (None, 20)] == [0, 1]


@pytest.mark.parametrize("options", [{"max_refits": -1}, {"refit": [1]}, {"refit": False, "max_refits": 5}])
def test_bad_options(outlier, options):
    with pytest.raises(tb.InputError, match="refit"):
        tb.loo(outlier[0], **options)


def test_where_most_rows_are_influential_those_with_a_low_k_by_chance_are_refitted_too():
    rng = np.random.default_rng(0)
    matrix, y = rng.normal(size=(20, 14)), rng.normal(size=20)
    data = pd.DataFrame(matrix).add_prefix("x")
    fit = tb.Regression(f"y | se(s) ~ 0 + {' + '.join(data)}", data.assign(y=y, s=1), priors=PRIORS).fit_nuts(**QUIET)
    found, exact = tb.loo(fit), log_predictive(np.eye(20) + 25 * matrix @ matrix.T, y)
    assert (found.refitted & (found.influence_k < 0.7)).any()
    assert abs(found.elpd - exact.sum()) < 0.4


def test_a_row_that_alone_bounds_a_coefficient():
    data = pd.DataFrame({"y": np.random.default_rng(0).normal(size=30), "kind": ["rare", *["usual"] * 29]})
    with pytest.warns(tb.DiagnosticWarning, match="rows 0, nothing bounds a coefficient.*proper prior"):
        tb.loo(tb.Regression("y ~ kind", data).fit_nuts(**QUIET))


def test_a_pyro_model_warns():
    def model(y):
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(0.0, 1.0)), 0.1), obs=y)

    fit = tb.PyroModel(model, (torch.linspace(-2, 2, 8),)).fit_nuts(draws=300, warmup=100, **QUIET)
    with pytest.warns(tb.DiagnosticWarning, match="probably too high. A Pyro model cannot be refitted"):
        tb.loo(fit)


@pytest.mark.parametrize("gap", [0.1, 3, 30])
def test_bridging_two_normals(gap):
    """q₂ / q₁ = exp(gap · x + 7) moves a standard normal by the gap."""
    first, second = (gap * (special.ndtri((np.arange(n) + 0.5) / n) + at) + 7 for n, at in [(4000, 0), (1000, gap)])
    answer, overlap = bridge(first, second)
    assert (overlap > 0.1) == (gap < 30)
    if gap < 30:
        assert_allclose(answer, gap**2 / 2 + 7, atol=0.01)


@pytest.mark.parametrize("term", ["", " + (1 | g)"])
@pytest.mark.parametrize("weights", [[0, 1, 1, 2, 7], [0, 0.3, 1, 1.5, 6.2]], ids=["repeats", "fractions"])
def test_weights(weights, term):
    """One repeat is left out, or else the whole row, and the row counts by its weight. So it is in kfold."""
    rng, w, groups = np.random.default_rng(0), np.tile(weights, 4), np.arange(20) // 2
    x, y = np.r_[rng.normal(size=19), 12], rng.normal(0, 2, 10)[groups] * bool(term) + rng.normal(size=20)
    data = pd.DataFrame({"y": y, "x": x, "w": w, "g": groups, "s": 1})
    priors = PRIORS | ({"sd": "normal(2, 0.001)"} if term else {})
    found = tb.loo(
        tb.Regression(f"y | se(s) + weights(w) ~ 0 + Intercept + x{term}", data, priors=priors).fit_nuts(**QUIET)
    )

    matrix = np.column_stack([np.full(20, 5), 5 * x, 2 * bool(term) * np.eye(10)[groups]])
    is_whole, exact = (w % 1 == 0).all(), []
    for row, own in enumerate(matrix):
        left = np.where(np.arange(20) == row, np.maximum(w - 1, 0) * is_whole, w)
        covariance = np.linalg.inv(np.eye(12) + matrix.T * left @ matrix)
        exact.append(
            stats.norm.logpdf(y[row], own @ covariance @ (matrix.T * left) @ y, (1 + own @ covariance @ own) ** 0.5)
        )
    assert_allclose(found.pointwise[w > 0] / w[w > 0], np.array(exact)[w > 0], atol=0.2)
    assert not found.pointwise[w == 0].any()
    each = np.repeat(exact, w) if is_whole else w * exact
    assert_allclose(found.se, np.sqrt(len(each)) * each.std(ddof=1), rtol=0.1)


def test_a_table_of_counts_is_compared_as_its_rows_would_be():
    table = pd.DataFrame({"y": [0, 1, 0, 1], "x": [0, 0, 1, 1], "n": [90, 30, 50, 70]})
    forms = {"y | weights(n)": table, "y": table.loc[table.index.repeat(table["n"])].reset_index()}
    short, long = (
        tb.loo_compare({right: tb.LogisticRegression(f"{left} ~ {right}", data).fit_nuts(**QUIET) for right in "1x"})
        for left, data in forms.items()
    )
    assert_allclose(short, long, atol=0.25)


def test_a_model_of_one_row_has_nothing_to_refit():
    fit = tb.Regression("y | se(s) ~ 1", pd.DataFrame({"y": [1.0], "s": 0.01})).fit_nuts(**QUIET)
    with pytest.warns(tb.DiagnosticWarning, match="1 of 1 rows"):
        tb.loo(fit)
