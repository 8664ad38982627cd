import numpy as np
import pandas as pd
import pytest
import torch

import torchbayes as tb
from tests.simulate import assert_is_the_pyro_model, run_pilot
from torchbayes.coordinates.correlations import CorrelationMap
from torchbayes.numerics.correlations import reordered_factor
from torchbayes.parameters import Correlation
from torchbayes.priors import parse_prior


def table(num_levels=400, unit=1.0):
    """The slopes of `x` do not vary. Those of `z` do, and follow the intercepts."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(num_levels), 12)
    (x, z, noise), effects = rng.normal(size=(3, len(g))), rng.normal(size=(2, num_levels))[:, g]
    y = 0.7 * effects[0] + (0.3 * effects[0] + 0.4 * effects[1]) * z + noise
    return pd.DataFrame({"g": g, "half": g % 2, "x": x / unit, "z": z, "y": unit * y})


def map_of(formula, data, **options):
    return run_pilot(tb.Regression(formula, data, **options).program).structure.coordinates.correlations.get("L_g")


def block_of(dimension):
    return Correlation("L", ("",) * (dimension * (dimension - 1) // 2), parse_prior("lkj(2)"), "user")


def test_a_reordered_factor_is_the_cholesky_factor_of_the_reordered_matrix():
    factors, order = block_of(5).draw(np.random.default_rng(0), (7,)), [3, 0, 4, 2, 1]
    expected = np.linalg.cholesky((factors @ factors.mT)[:, order][:, :, order])
    np.testing.assert_allclose(reordered_factor(factors, order), expected, atol=1e-12)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_the_map_has_its_inverse_and_its_jacobian(order):
    rng, below = np.random.default_rng(0), tuple(np.tril_indices(4, -1))
    own = CorrelationMap(block_of(4), order, tuple("abcd"), rng.random(4), 9 * rng.random(6), rng.normal(size=6))
    sds, t = dict(zip("abcd", torch.tensor(rng.random(4)), strict=True)), torch.tensor(rng.normal(size=6))
    factor, log_jacobian = own.constrain(t, sds)
    derivatives = torch.autograd.functional.jacobian(lambda at: own.constrain(at, sds)[0][below], t)
    assert log_jacobian.item() == pytest.approx(derivatives.slogdet()[1].item())
    np.testing.assert_allclose(own.unconstrain({k: v.numpy() for k, v in (sds | {"L": factor}).items()}), t)


def test_a_weak_effect_comes_last_in_any_units():
    flat = dict.fromkeys(("sd", "sigma", "Intercept"), "flat")
    plain, scaled = (map_of("y ~ x + z + (x + z | g)", table(unit=unit), priors=flat) for unit in (1, 1e5))
    assert plain.sds == scaled.sds == ("sd_g__Intercept", "sd_g__z", "sd_g__x")
    np.testing.assert_allclose(scaled.gains, plain.gains, rtol=0.02)


def test_there_is_no_map_for_effects_that_are_all_strong_or_have_few_levels():
    assert not map_of("y ~ z + (z | g)", table())
    assert not map_of("y ~ x + (x | g)", table(8))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z + (x + z | g)", {}),
        ("y ~ x + z + (x + z | g)", {"family": "student"}),
        ("y ~ x + z + (x + z | gr(g, by = half))", {}),
        ("y ~ x + z + (x + z | g)", {"priors": {"sd_g__z": "constant(0.5)"}}),
        (["y ~ x + z + (x + z | p | g)", "sigma ~ (1 | p | g)"], {}),
    ],
)
def test_the_compiled_density_is_the_pyro_models(formula, options):
    model = tb.Regression(formula, table(), **options)
    pilot = run_pilot(model.program)
    assert any(each.order != tuple(sorted(each.order)) for each in pilot.structure.coordinates.correlations.values())
    assert_is_the_pyro_model(model, pilot)


def test_the_funnel_is_gone():
    """Between the draws with the smallest sds and those with the largest, the coordinate's spread hardly changes."""
    model = tb.Regression("y ~ x + z + (x | g)", table(1000))
    own, draws = map_of("y ~ x + z + (x | g)", table(1000)), model.fit_nuts(seed=1, progress=False).draws(groups=False)
    values = {name: draws[name].to_numpy() for name in own.sds}
    correlations = draws["cor_g__Intercept__x"].to_numpy()
    t = own.unconstrain(values | {"L_g": own.block.from_reported(correlations[:, None])})[:, 0]
    low, *_, high = np.array_split(np.argsort(values["sd_g__x"]), 5)
    assert np.arctanh(correlations[low]).std() > 2.5 * np.arctanh(correlations[high]).std()
    assert t[low].std() == pytest.approx(t[high].std(), rel=0.25)
