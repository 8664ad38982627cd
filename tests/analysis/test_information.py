"""WAIC, weights for models and the leave-one-out R², against loo 2.9 and brms 2.23 on the same draws."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from torchbayes.model import Draws

RNG = np.random.default_rng(7)
DATA = pd.DataFrame(RNG.normal(size=(80, 4)), columns=["x", "z", "u", "y"]).eval("y = y + 0.6 * x + 0.5 * z + 0.3 * u")


def exact_fit(column, data=DATA, left="y"):
    """Independent draws from the posterior of a slope, with sigma fixed at 1.2."""
    x, rng = DATA[column], np.random.default_rng(1)
    slopes = rng.normal(x @ DATA["y"] / (x @ x), 1.2 / np.sqrt(x @ x), (4, 500))
    model = tb.Regression(f"{left} ~ 0 + {column}", data, priors={"b": "normal(0, 1)", "sigma": "constant(1.2)"})
    draws = Draws((f"b_{column}", "sigma"), np.stack([slopes, np.full_like(slopes, 1.2)], axis=-1))
    return replace(model.sample_prior(draws=1, seed=1), posterior=draws, method="nuts")


@pytest.fixture(scope="module")
def fits():
    return {column: exact_fit(column) for column in "xzu"}


def test_waic_is_that_of_r(fits):
    found = tb.waic(fits["x"])
    assert_allclose(
        [found.elpd, found.se, found.p_waic, found.waic],
        [-120.487033459, 4.03977089618, 0.928882284238, 240.974066919],
        rtol=1e-8,
    )
    assert tb.loo_compare({name: tb.waic(fit) for name, fit in fits.items()}).loc["x", "p_loo"] == found.p_waic


@pytest.mark.parametrize(
    ("method", "expected", "tolerance"),
    [
        ("stacking", [0.909242, 0, 0.090758], 1e-5),
        ("loo", [0.9993821, 0.0005236, 0.0000944], 1e-6),
        ("pseudobma", [0.927, 0.045, 0.028], 0.015),
    ],
)
def test_weights_are_those_of_r(fits, method, expected, tolerance):
    weights = tb.model_weights(fits, method=method, seed=1)
    assert list(weights.index) == ["x", "z", "u"]
    assert_allclose(weights, expected, atol=tolerance)


def test_loo_r2_is_that_of_brms_within_the_error_of_its_bootstrap(fits):
    draws, (mean, sd) = tb.loo_r2(fits["x"], summary=False, seed=1), (0.23779, 0.08436)
    assert draws.mean() == pytest.approx(mean, abs=4 * sd / np.sqrt(2000))
    assert draws.std() == pytest.approx(sd, rel=0.08)


def test_whole_weights_count_as_repeated_rows():
    table = DATA.assign(n=np.arange(80) % 3)
    counted = {column: exact_fit(column, table, "y | weights(n)") for column in "xz"}
    repeated = {column: exact_fit(column, table.loc[table.index.repeat(table["n"])]) for column in "xz"}
    first, second = (tb.waic(each["x"]) for each in (counted, repeated))
    assert_allclose([first.elpd, first.se, first.p_waic], [second.elpd, second.se, second.p_waic])
    assert_allclose(tb.model_weights(counted), tb.model_weights(repeated), atol=1e-5)
    assert_allclose(*(tb.loo_r2(each["x"], seed=1)[["mean", "sd"]] for each in (counted, repeated)), atol=0.015)


def test_an_influential_row_is_warned_of():
    fit = exact_fit("x", DATA.assign(x=DATA["x"].mask(DATA.index == 3, 40)))
    for function, message in [(tb.waic, "p_waic is above 0.4"), (tb.loo_r2, "Pareto k is above 0.7")]:
        with pytest.warns(tb.DiagnosticWarning, match=f"{message} for 1 of 80 rows"):
            function(fit)


def test_models_of_other_rows_get_no_weights(fits):
    with pytest.raises(tb.DataError, match="model_weights needs the same observations"):
        tb.model_weights({"all": fits["x"], "some": exact_fit("x", DATA[:50])})
