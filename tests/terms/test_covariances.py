"""Smooths, processes, areas and group terms with options: each against a dense covariance that is written out."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import torchbayes as tb
from tests.engines.test_compiled import assert_matches_pyro
from tests.simulate import assert_moments, chains_of
from tests.terms.cases import COVARIANCE, RING, TERMS, model, table

QUIET = {"seed": 1, "progress": False}
DATA = table()
ONE_HOT = np.eye(8)[DATA["g"]]
every_term = pytest.mark.parametrize("term", TERMS.values(), ids=TERMS)


@every_term
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_compiled_density_is_the_pyro_models(term, family):
    assert_matches_pyro(model(f"y ~ {term}" + " + (1 | h)" * (family == "poisson"), family))


@pytest.mark.parametrize(
    ("formula", "family", "priors"),
    [
        ("y ~ x + z + f + (1 | g)", "gaussian", {"b": "horseshoe(3, par_ratio = 0.5)"}),
        ("y ~ x + z + f", "cumulative", {"b": "R2D2(0.3, 4)"}),
        (["y ~ s(x, k = 4) + gp(z, k = 5) + (1 | g)", "sigma ~ s(z, k = 4)"], "gaussian", {}),
        ("y ~ s(x, k = 4) + (1 | gr(g, cov = A)) + (1 | g2)", "gaussian", {"sds": "constant(2)"}),
        (["y ~ (x | p | g) + (1 | h)", "sigma ~ (z | p | g)"], "gaussian", {}),
        (
            ["y ~ (1 | q | gr(g, cov = A))", "nu ~ (1 | q | gr(g, cov = A))", "sigma ~ (1 | q | gr(g, cov = A))"],
            "student",
            {},
        ),
        ("y ~ (1 | p | g)", "categorical", {}),
        ("y ~ gp(z, k = 53) + (x | g) + (1 | g:h) + (1 | g2)", "gaussian", {}),
    ],
    ids=str,
)
def test_so_it_is_with_several_together(formula, family, priors):
    assert_matches_pyro(model(formula, family, priors))


def test_so_it_is_over_several_tiles_of_levels():
    data = table(rows=1400).assign(g=np.arange(1400) % 700)
    assert_matches_pyro(tb.Regression(["y ~ (1 | p | g)", "sigma ~ (1 | p | g)"], data))
    assert_matches_pyro(tb.Regression("y ~ (1 | gr(g, dist = 'student'))", data))


def membership():
    shares = (DATA["s"] / (DATA["s"] + DATA["n"])).to_numpy()[:, None]
    return shares * ONE_HOT + (1 - shares) * np.eye(8)[DATA["g2"]]


def laplacian(share=1.0):
    return np.diag(RING.sum()) - share * RING.to_numpy()


INTRINSIC = np.linalg.pinv(laplacian())
SOFT = INTRINSIC + 1e-6
Z = DATA["z"].to_numpy()
KNOWN = {
    "(1 | gr(g, cov = A))": ({"sd": 0.5}, 0.25 * ONE_HOT @ COVARIANCE.to_numpy() @ ONE_HOT.T),
    "(1 | mm(g, g2, weights = cbind(s, n)))": ({"sd": 0.5}, 0.25 * membership() @ membership().T),
    "(1 | gr(g, by = half))": (
        {"sd_g__Intercept:halflow": 0.1, "sd_g__Intercept:halfhigh": 2},
        ONE_HOT @ np.diag([0.01] * 4 + [4] * 4) @ ONE_HOT.T,
    ),
    "car(W, gr = g)": ({"sdcar": 2, "car": 0.7}, 4 * ONE_HOT @ np.linalg.inv(laplacian(0.7)) @ ONE_HOT.T),
    "car(W, gr = g, type = 'esicar')": ({"sdcar": 2}, 4 * ONE_HOT @ INTRINSIC @ ONE_HOT.T),
    "car(W, gr = g, type = 'icar')": ({"sdcar": 2}, 4 * ONE_HOT @ SOFT @ ONE_HOT.T),
    "car(W, gr = g, type = 'bym2')": (
        {"sdcar": 2, "rhocar": 0.3},
        4 * ONE_HOT @ (0.7 * np.eye(8) + 0.3 * SOFT / stats.gmean(INTRINSIC.diagonal())) @ ONE_HOT.T,
    ),
    "gp(z, k = 40, c = 3, scale = FALSE)": (
        {"sdgp": 1.5, "lscale": 0.4},
        2.25 * np.exp(-0.5 * (np.subtract.outer(Z, Z) / 0.4) ** 2),
    ),
}


@pytest.mark.parametrize("term", KNOWN)
def test_at_known_scales_the_posterior_is_that_of_the_dense_covariance(term):
    scales, covariance = KNOWN[term]
    priors = {key: f"constant({value})" for key, value in (scales | {"sigma": 0.6}).items()} | {
        "Intercept": "normal(0, 2)"
    }
    fit = model(f"y ~ {term}", priors=priors).fit_nuts(**QUIET)
    prior = covariance + 4
    gain = np.linalg.solve(prior + 0.36 * np.eye(len(prior)), prior)
    means, variances = DATA["y"].to_numpy() @ gain, np.diag(prior - prior @ gain)
    for row, draws in enumerate(fit.fitted(DATA[:6], summary=False).T):
        assert_moments(draws.reshape(4, -1), means[row], variances[row])
    # The Bayes factors need the density's constant too.
    other = model(f"y ~ {term}", priors=priors | {"Intercept": "normal(3, 2)"}).fit_nuts(**QUIET)
    exact = [
        stats.multivariate_normal(np.full(len(Z), mean), prior + 0.36 * np.eye(len(Z))).logpdf(DATA["y"])
        for mean in (0, 3)
    ]
    assert_allclose(np.log(tb.bayes_factor(fit, other, seed=1).bf10), exact[0] - exact[1], atol=0.03)


def test_the_sd_of_a_smooth_has_its_exact_posterior():
    priors = {"Intercept": "normal(0, 2)", "bs": "normal(0, 3)", "sds": "exponential(0.5)", "sigma": "constant(0.6)"}
    regression = model("y ~ s(x, k = 6)", priors=priors)
    straight, wiggly = (each.matrix for each in regression.program.design.predictors[0].specials)
    grid, rest = np.linspace(0.02, 24, 600), 4 + 9 * straight @ straight.T + 0.36 * np.eye(len(DATA))
    values, vectors = np.linalg.eigh(wiggly.T @ np.linalg.solve(rest, wiggly))
    scores, squares = vectors.T @ wiggly.T @ np.linalg.solve(rest, DATA["y"]), grid[:, None] ** 2
    weights = np.exp(
        (0.5 * scores**2 * squares / (1 + squares * values) - 0.5 * np.log1p(squares * values)).sum(1) - 0.5 * grid
    )
    mean = np.average(grid, weights=weights)
    assert_moments(
        chains_of(regression.fit_nuts(**QUIET), "sds_s(x)_1"), mean, np.average((grid - mean) ** 2, weights=weights)
    )


@every_term
def test_any_rows_are_predicted_as_they_were_fitted_also_from_a_file(term, tmp_path):
    prior = model(f"y ~ {term}", priors={"b": "normal(0, 1)"} if term[0] in "sft" else {}).sample_prior(draws=7, seed=1)
    prior.save(tmp_path / "fit.nc")
    loaded, rows = tb.load(tmp_path / "fit.nc"), [41, 3, 77]
    whole = prior.fitted(summary=False)
    assert np.ptp(whole, axis=1).min() > 0
    for fit in (prior, loaded):
        assert_allclose(fit.fitted(DATA.iloc[rows], summary=False), whole[:, rows], rtol=1e-9, atol=1e-9)
    assert str(loaded) == str(prior)
    updated = tb.Regression.from_program(loaded.program).update(data=DATA[:100])
    assert updated.program.main_names == prior.program.main_names


def test_a_summary_leaves_out_a_terms_details_which_the_draws_have():
    fit = model("y ~ s(x, k = 4) + car(W, gr = g)", priors={"b": "normal(0, 1)"}).sample_prior(draws=9, seed=1)
    assert list(fit.summary().index) == ["b_Intercept", "bs_s(x)_1", "sds_s(x)_1", "sdcar", "car", "sigma", "Intercept"]
    draws, at_zero = fit.draws(), fit.fitted(pd.DataFrame({"x": 0, "g": [2, 5]}), summary=False)
    assert_allclose(draws["rcar[5]"] - draws["rcar[2]"], at_zero[:, 1] - at_zero[:, 0])
    assert "Smoothing parameters" in str(fit)


def test_each_level_reports_the_effects_of_its_own_by_level():
    fit = model("y ~ 0 + (x | gr(g, by = half))").sample_prior(draws=5, seed=1)
    effects = fit.draws().filter(like="r_g[")
    assert list(effects) == [f"r_g[{level},{name}]" for name in ("Intercept", "x") for level in range(8)]
    assert_allclose(
        fit.fitted(pd.DataFrame({"x": 1, "g": [1, 6], "half": ["low", "high"]}), summary=False),
        effects.to_numpy().reshape(5, 2, 8).sum(1)[:, [1, 6]],
    )
    assert_allclose(fit.group_effects("g").loc[("6", "x"), "mean"], effects["r_g[6,x]"].mean())


def test_student_effects_are_drawn_from_a_t_for_old_levels_and_new():
    fit = model(
        "y ~ 0 + (1 | gr(g, dist = 'student'))", priors={"df": "constant(3)", "sd": "constant(2)"}
    ).sample_prior(seed=1)
    for draws in fit.fitted(pd.DataFrame({"g": [0, 99]}), summary=False, new_levels="sample", seed=1).T:
        assert stats.kstest(draws, stats.t(3, 0, 2).cdf).pvalue > 1e-4


def test_effects_that_two_formulas_share_are_correlated_for_old_levels_and_new():
    priors = {"sd": "constant(2)", "sd_g__sigma": "constant(0.5)"}
    fit = model(["y ~ 0 + (1 | p | g)", "sigma ~ 0 + (1 | p | g)"], priors=priors).sample_prior(seed=1)
    correlation, new = (
        fit.draws()["cor_g__Intercept__sigma_Intercept"].to_numpy()[:, None],
        pd.DataFrame({"g": [0, 99]}),
    )
    first, second = (
        fit.fitted(new, scale="linear", parameter=name, summary=False, new_levels="sample", seed=1)
        for name in ("mu", "sigma")
    )
    rest = (second / 0.5 - correlation * first / 2) / np.sqrt(1 - correlation**2)
    assert min(stats.kstest(each, "norm").pvalue for each in (*rest.T, *first.T / 2)) > 1e-4


def test_a_matrix_is_matched_by_its_labels_in_any_order():
    rows, columns = np.random.default_rng(0).permuted(np.tile(np.arange(9), (2, 1)), axis=1)
    larger = COVARIANCE.reindex(range(9), columns=range(9), fill_value=0).iloc[rows, columns].rename(columns=str)
    term, block = tb.Regression("y ~ (1 | gr(g, cov = A))", DATA, data2={"A": larger}).program.groups[0]
    assert_array_equal(term.covariance, (COVARIANCE + COVARIANCE.T) / 2)
    identity = torch.eye(8, dtype=torch.float64)
    root = block.effects({block.standard_site: identity[..., None]}, identity[:1, :1])[..., 0]
    assert_allclose(root.T @ root, COVARIANCE)


def changed(frame, place, value):
    values = frame.to_numpy(float, copy=True)
    values[place] = value
    return pd.DataFrame(values)


@pytest.mark.parametrize(
    ("term", "matrix", "message"),
    [
        ("(1 | gr(g, cov = A))", changed(COVARIANCE, (1, 5), 0.9), "not symmetric, as at '1' and '5'"),
        ("(1 | gr(g, cov = A))", changed(COVARIANCE, (2, 2), 0.01), "not positive definite"),
        ("(1 | gr(g, cov = A))", changed(COVARIANCE, (2, 2), np.nan), "only finite numbers"),
        ("(1 | gr(g, cov = A))", COVARIANCE.iloc[:7, :7], "lacks these levels of 'g': '7'"),
        ("(1 | gr(g, cov = A))", COVARIANCE.iloc[:7], "must be square"),
        ("(1 | gr(g, cov = A))", COVARIANCE.to_numpy(), "needs labels"),
        ("(1 | gr(g, cov = B))", COVARIANCE, "no matrix 'B'"),
        ("(1 | gr(g, by = f))", None, "'f' must be the same in all rows of a level of 'g'"),
        ("(1 | gr(g, cov = A, by = half))", COVARIANCE, "cannot be combined"),
        ("(1 | gr(g, cov = A)) + (0 + x | g)", COVARIANCE, "different options"),
        ("(1 | gr(g, dist = 'cauchy'))", None, "Unknown dist"),
        ("(1 | mm(g, g2, weights = cbind(s)))", None, "a weight for each"),
        ("(1 | mm(g, g2, weights = cbind(s, z)))", None, "'z' must be a weight of 0 or more"),
        ("car(A, gr = g)", COVARIANCE, "1 for neighbours"),
        ("car(A, gr = g)", RING * np.outer(*[np.arange(8) > 0] * 2), "'0' has no neighbour"),
        ("car(A)", RING, "names each row's area"),
        ("s(k, k = 4)", None, r"k = 3"),
        ("x + s(x)", None, "collinear"),
        ("s(x) + s(x, k = 4)", None, "two things"),
    ],
)
def test_bad_terms_are_explained(term, matrix, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression(f"y ~ {term}", DATA, data2={"A": matrix})


def test_a_new_level_has_no_known_covariance():
    prior = model("y ~ (1 | gr(g, cov = A))").sample_prior(draws=2, seed=1)
    with pytest.raises(tb.DataError, match="under cov"):
        prior.predict(pd.DataFrame({"g": [99]}), new_levels="sample")


def test_a_fit_that_leaves_a_strong_wave_says_so():
    x, priors = np.linspace(0, 1, 200), {"lscale": "lognormal(-1, 0.01)"}
    data = pd.DataFrame({"x": x, "y": np.sin(60 * x) + np.random.default_rng(0).normal(0, 0.2, 200)})
    with pytest.warns(tb.DiagnosticWarning, match="strong, quick wave"):
        tb.Regression("y ~ gp(x)", data, priors=priors).fit_nuts(draws=100, **QUIET)


@pytest.mark.parametrize("frequency", [130, 170])
def test_a_process_gets_the_basis_that_quick_turns_need(frequency):
    x = np.linspace(0, 1, 400)
    truth = np.sin(frequency * x)
    regression = tb.Regression(
        "y ~ gp(x)", pd.DataFrame({"x": x, "y": truth + np.random.default_rng(0).normal(0, 0.2, 400)})
    )
    fit = regression.fit_nuts(draws=300, **QUIET)
    assert not any("basis" in problem for problem in fit.diagnostics.problems)
    assert np.sqrt(np.mean((fit.fitted()["mean"] - truth) ** 2)) < 0.1


@pytest.mark.parametrize(("term", "slope", "wave"), [("gp(x)", 2, 0), ("gp(x, c = 2)", 0, 1), ("gp(x)", 0, 0)])
def test_a_process_without_k_has_the_posterior_of_the_exact_one(term, slope, wave):
    """A line wants length scales far longer than the data, and no effect leaves them as wide as their prior."""
    x = np.linspace(0, 1, 30)
    y = slope * x + wave * np.sin(8 * x) + np.random.default_rng(0).normal(0, 0.1, 30)
    priors = {"Intercept": "normal(0, 2)", "sigma": "constant(0.1)", "sdgp": "lognormal(-1, 1.5)"}
    fit = tb.Regression(f"y ~ {term}", pd.DataFrame({"x": x, "y": y}), priors=priors).fit_nuts(**QUIET)
    basis = fit.program.sites.terms[-1].basis
    assert fit.diagnostics.ok
    assert basis.resolution.c == (1.25 if term == "gp(x)" else 2)

    log_lscale, log_sd = np.meshgrid(np.linspace(-5.5, 5, 70), np.linspace(-8, 4, 50))
    gaps = np.subtract.outer(x, x) / np.exp(log_lscale)[..., None, None]
    covariances = np.exp(2 * log_sd[..., None, None] - gaps**2 / 2) + 4 + 0.01 * np.eye(30)
    heights = -(np.linalg.slogdet(covariances)[1] + np.linalg.solve(covariances, y) @ y) / 2
    (shape, scale), normal = basis.lscale_priors[0], stats.norm(-1, 1.5)
    weights = np.exp(heights - shape * log_lscale - scale * np.exp(-log_lscale)) * normal.pdf(log_sd)
    for name, grid in {"lscale_gp(x)": log_lscale, "sdgp_gp(x)": log_sd}.items():
        mean = np.average(grid, weights=weights)
        assert_moments(np.log(chains_of(fit, name)), mean, np.average((grid - mean) ** 2, weights=weights))


def test_a_dot_stands_for_the_other_columns():
    data = DATA[["x", "y", "w", "f"]].rename(columns={"x": "km/h"})
    regression = tb.Regression("y | weights(w) ~ . - f + I(0.5 * w)", data)
    assert regression.program.design.predictors[0].coefficients == ("km/h", "I(0.5 * w)")
    assert (
        tb.Regression(["y ~ 1", "mu ~ x"], DATA).program.main_names == tb.Regression("y ~ x", DATA).program.main_names
    )
