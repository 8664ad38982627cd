"""Designs that are hard to sample, and what a run does when it goes badly."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchbayes as tb
from tests.simulate import assert_same_posterior, chains_of, dataset
from torchbayes.inference.nuts import runs
from torchbayes.inference.targets import RegressionTarget

QUIET = {"seed": 1, "progress": False}


def survey(family="gaussian"):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(itertools.product(range(3), range(4), range(2), range(40)), columns=["a", "b", "c", "state"])
    eta = rng.normal(0, 1, 3)[data["a"]] + rng.normal(0, 0.3, 40)[data["state"]] + rng.normal(size=len(data)) / 3
    y = eta if family == "gaussian" else 1 * (eta + rng.logistic(size=len(data)) > 0)
    formula = "y ~ (1 | a) + (1 | b) + (1 | a:b) + (1 | a:c) + (1 | state)"
    return tb.Regression(formula, data.assign(y=y), family, priors={"sd": "exponential(1)"})


def gradients_per_effective_draw(fit):
    return fit.sample_stats["n_steps"].sum() / fit.summary()["ess_bulk"].min()


def test_a_joint_block_is_the_exact_conditional_at_any_sds():
    """With every stage in it and normal priors, its ε are standard normal wherever the scales are."""
    model = tb.LinearRegression("y ~ x + (x | g) + (1 | h / k)", dataset(rows=200), {"Intercept": "normal(1, 2)"})
    target, rng = RegressionTarget(model.program, "compiled", torch.device("cpu")), np.random.default_rng(0)
    points = target.geometry.unwhiten(2 * rng.normal(size=(5, target.density.size)))
    own = slice(target.structure.num_scales, None)
    np.testing.assert_allclose(target.density(points)[1][:, own], -points[:, own], atol=1e-6)
    draws = target.draws(points[None].copy(), seed=np.random.SeedSequence(0), cores=1)
    np.testing.assert_allclose(target.points(draws)[0], points, atol=1e-7)


def test_nested_factors_cost_little_more_than_their_effects():
    data = pd.DataFrame(itertools.product(range(40), range(4), range(3), range(2)), columns=["a", "b", "c", "row"])
    model = tb.LinearRegression("y ~ (1 | a / b / c)", data.assign(y=np.random.default_rng(0).normal(size=len(data))))
    (block,) = RegressionTarget(model.program, "compiled", torch.device("cpu")).structure.blocks
    assert len(block.firsts) == 201
    assert (np.arange(201) - block.firsts).sum() == 40 * 4 + 200


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_overlapping_factors_mix_well(family):
    fit = survey(family).fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert gradients_per_effective_draw(fit) < 30


def test_a_bad_warm_up_changes_the_coordinates(monkeypatch):
    # Without the search, since another mode would keep the coordinates as they are.
    monkeypatch.setattr("torchbayes.inference.pilot.search._search", lambda approximator, first, *others: [first])
    joined = survey().fit_nuts(**QUIET)
    monkeypatch.setattr("torchbayes.inference.pilot.joining.needs_joining", lambda structure: False)
    # The stages take steps of about 0.5 here, which by default is poor but passable.
    for limit in ("_SMALL_STEP", "_BAD_STEP"):
        monkeypatch.setattr(runs, limit, 0.7)
    started, start = [], runs.Runner.start
    monkeypatch.setattr(
        runs.Runner, "start", lambda self, target, **options: started.append(target) or start(self, target, **options)
    )
    fit = survey().fit_nuts(seed=2, progress=False)
    assert [len(target.structure.blocks) for target in started] == [0, 1]
    assert fit.diagnostics.ok
    assert gradients_per_effective_draw(fit) < 30
    for name in ["Intercept", "sd_a:b__Intercept", "r_a[1,Intercept]"]:
        assert_same_posterior(chains_of(fit, name), chains_of(joined, name))


def test_chains_that_mix_slowly_are_lengthened_and_every_step_is_counted():
    rng, pairs = np.random.default_rng(0), np.repeat(np.arange(300), 2)
    y = 1 * (rng.normal(0, 4, 300)[pairs] + rng.logistic(size=600) > 0)
    fit = tb.LogisticRegression("y ~ (1 | pair)", pd.DataFrame({"y": y, "pair": pairs})).fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert fit.num_draws == 4000
    assert 1 < fit.settings["thin"] <= fit.sample_stats["n_steps"].min()
    assert f"keeping 1 in {fit.settings['thin']}" in str(fit)


def test_an_empty_first_category_mixes_well():
    data = pd.DataFrame({"y": np.repeat([2, 3, 4, 5], [20, 40, 30, 10])})
    fit = tb.Regression("ordered(y, levels = 1:5) ~ 1", data, "cumulative").fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert gradients_per_effective_draw(fit) < 30


def test_a_grid_follows_the_shear_of_a_shifted_lognormal():
    data = pd.DataFrame({"y": 200 + np.random.default_rng(0).lognormal(5, 0.8, 60)})
    model = tb.Regression("y ~ 1", data, "shifted_lognormal")
    exact, grid = model.fit_nuts(**QUIET).draws()["Intercept"], model.fit_grid(seed=1).draws()["Intercept"]
    assert grid.mean() == pytest.approx(exact.mean(), abs=0.15 * exact.std())


def test_more_coefficients_than_rows_get_the_exact_posterior_of_sigma():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(20, 40))).add_prefix("x")
    columns, formula = data.to_numpy(), "y ~ 0 + " + " + ".join(data)
    data["y"] = columns @ rng.normal(0, 0.3, 40) + rng.normal(size=20)
    model = tb.Regression(formula, data, priors={"b": "normal(0, 0.3)", "sigma": "exponential(1)"})
    fit = model.fit_nuts(**QUIET)
    assert fit.diagnostics.ok

    grid = np.linspace(0.002, 8, 2000)
    covariances = (0.3**2 * columns @ columns.T + sigma**2 * np.eye(20) for sigma in grid)
    weights = np.exp(-grid) * [stats.multivariate_normal(cov=each).pdf(data["y"]) for each in covariances]
    row = fit.summary().loc["sigma"]
    assert abs(row["mean"] - np.average(grid, weights=weights)) < 4 * row["sd"] / np.sqrt(row["ess_bulk"])
