import numpy as np
import pandas as pd
import pytest
from scipy import special

import torchbayes as tb
from tests.engines.test_compiled import assert_matches_pyro
from tests.simulate import assert_moments, chains_of, dataset

QUIET = {"seed": 1, "progress": False}
PRIORS = {"b": "normal(0, 1)", "simo": "dirichlet(2, 1)"}


def doses(means):
    dose = np.repeat([4, 5, 6], 10)
    return pd.DataFrame({"dose": dose, "s": 1.0, "y": np.array(means)[dose - 4] + np.tile(np.linspace(-1, 1, 10), 3)})


def exact(data):
    """A grid over the slope and the first share, with the flat intercept integrated out."""
    b, share = np.meshgrid(np.linspace(-4, 4, 801), (np.arange(2000) + 0.5) / 2000)
    gaps = data.groupby("dose")["y"].mean().to_numpy() - np.stack([0 * b, 2 * b * share, 2 * b], axis=-1)
    weights = special.softmax(-15 * gaps.var(axis=-1) - b**2 / 2 + np.log(share))
    means = {"bsp_mo(dose)": (b, (weights * b).sum()), "simo_mo(dose)[1]": (share, (weights * share).sum())}
    return {name: (mean, (weights * (grid - mean) ** 2).sum()) for name, (grid, mean) in means.items()}


def model_of(data):
    return tb.Regression("y | se(s) ~ mo(dose)", data, priors=PRIORS | {"Intercept": "flat"})


@pytest.fixture(scope="module")
def fit():
    return model_of(doses([0, 0.3, 1.5])).fit_nuts(**QUIET)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_nuts_matches_quadrature(engine):
    found = model_of(data := doses([0, 0.3, 1.5])).fit_nuts(engine=engine, **QUIET)
    assert found.diagnostics.ok
    for name, moments in exact(data).items():
        assert_moments(chains_of(found, name), *moments)


def test_svi_matches_quadrature():
    found = model_of(data := doses([0, 0.3, 1.5])).fit_svi(**QUIET)
    assert found.diagnostics.ok
    for name, (mean, variance) in exact(data).items():
        assert found.draws()[name].mean() == pytest.approx(mean, abs=0.15 * variance**0.5)


def test_data_that_rise_and_fall_have_a_mode_for_each():
    found = model_of(data := doses([0, 4, 0])).fit_nuts(**QUIET)
    assert found.diagnostics.ok
    assert "modes" in found.settings
    assert_moments(chains_of(found, "bsp_mo(dose)"), *exact(data)["bsp_mo(dose)"])


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y ~ x + mo(k) + mo(n) + (x | g)"),
        ("cumulative", "y ~ mo(ordered(f)) + (1 | g) + (1 | h)"),
        ("poisson", "y ~ 0 + mo(k)"),
        ("student", ["y ~ mo(k)", "sigma ~ mo(k) + (1 | g)"]),
    ],
)
def test_the_compiled_density_is_the_pyro_models(family, formula):
    assert_matches_pyro(tb.Regression(formula, dataset(family, 300), family))


def test_new_data_also_after_saving(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    draws, new = fit.draws(), pd.DataFrame({"dose": [6, 5, 4.5], "s": 1.0})
    first = 2 * draws["bsp_mo(dose)"] * draws["simo_mo(dose)[1]"]
    expected = draws[["b_Intercept"]].to_numpy() + np.column_stack([2 * draws["bsp_mo(dose)"], first, first / 2])
    for each in (fit, tb.load(tmp_path / "fit.nc")):
        np.testing.assert_allclose(each.fitted(new, summary=False), expected)


def test_it_is_printed_tested_and_plotted(fit):
    assert "Monotonic simplex parameters:" in str(fit)
    assert tb.hypothesis(fit, "`bsp_mo(dose)` > 0").probability > 0.99
    assert tb.contrast(fit, {"dose": 6}, {"dose": 4})["mean"].item() == pytest.approx(
        2 * fit.draws()["bsp_mo(dose)"].mean()
    )
    assert len(tb.plots.effects(fit).axes) == 1
    assert "simo_mo(dose)[2]\ndirichlet(2, 1)" in [axes.get_xlabel() for axes in tb.plots.priors(fit).axes]


def test_prior_draws():
    draws = tb.Regression("y ~ mo(dose)", doses([0, 1, 2]), priors=PRIORS).sample_prior(seed=1).draws()
    assert_moments(draws["simo_mo(dose)[1]"].to_numpy()[None], 2 / 3, 1 / 18)


@pytest.mark.parametrize(
    ("formula", "priors", "message"),
    [
        ("y ~ mo(x)", {}, "whole numbers"),
        ("y ~ mo(f)", {}, "have no order"),
        ("y ~ mo(x > 0)", {}, "3 to 101 categories"),
        ("y ~ mo(k) * x", {}, "term of its own"),
        ("y ~ (mo(k) | g)", {}, "term of its own"),
        ("y ~ mo(k) + k", {}, "collinear"),
        ("y ~ mo(k)", {"simo": "dirichlet(1, 2, 3)"}, "one argument or with 2"),
        ("y ~ mo(k)", {"b": "dirichlet(1)"}, "Use the key 'simo'"),
    ],
)
def test_bad_models_are_refused(formula, priors, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression(formula, dataset(), priors=priors)


def test_new_data_beyond_the_categories_are_refused(fit):
    with pytest.raises(tb.DataError, match="from 4 to 6"):
        fit.fitted(pd.DataFrame({"dose": [7], "s": 1.0}))
