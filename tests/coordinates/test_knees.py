import numpy as np
import pytest
import torch

import torchbayes as tb
from tests.simulate import dataset, run_pilot
from torchbayes.coordinates.knees import Knees


def test_the_transform_has_its_inverse_its_jacobian_and_its_three_slopes():
    knees = Knees(0.01, 3.0)
    t = torch.tensor([-30.0, -1, 0, 2, 25, 5000], dtype=torch.float64, requires_grad=True)
    sd, log_jacobian = knees.constrain(t[:, None])
    (derivative,) = torch.autograd.grad(sd.sum(), t)
    np.testing.assert_allclose(knees.unconstrain(sd.detach().numpy())[:, 0], t.detach(), atol=1e-9)
    torch.testing.assert_close(log_jacobian, derivative.log())
    expected = [0.01 * np.exp(-30), 0.01 * 25, 1.5 * np.exp(5000 * 0.01 / 3)]
    assert sd[[0, 4, 5]].tolist() == pytest.approx(expected, rel=0.002, abs=0)


def test_so_has_one_with_a_bend_above_which_it_is_linear_in_the_variance():
    knees = Knees(0.01, 300.0, bend=0.004)
    t = torch.tensor([-30.0, -1, 0, 2, 500, 1000, 1e5], dtype=torch.float64, requires_grad=True)
    sd, log_jacobian = knees.constrain(t[:, None])
    (derivative,) = torch.autograd.grad(sd.sum(), t)
    np.testing.assert_allclose(knees.unconstrain(sd.detach().numpy())[:, 0], t.detach(), atol=1e-8)
    torch.testing.assert_close(log_jacobian, derivative.log())
    assert (sd[5] / sd[4]).item() == pytest.approx(2**0.5, rel=0.01)


def test_only_a_factor_of_many_levels_has_a_bend():
    data = dataset(rows=600).assign(many=np.arange(600) % 60)
    knees = run_pilot(tb.Regression("y ~ x + (1 | g) + (1 | many)", data).program).structure.coordinates.knees
    assert knees["sd_many__Intercept"].bend < knees["sd_g__Intercept"].bend == np.inf


def knees_of(data, **options):
    return run_pilot(tb.LinearRegression("y ~ x + (x | g)", data, **options).program).structure.coordinates.knees


def test_the_knees_follow_the_units_of_the_data():
    data, flat = dataset(), {"sd": "flat", "sigma": "flat", "Intercept": "flat"}
    plain, scaled = knees_of(data, priors=flat), knees_of(data.eval("y = 1e6 * y").eval("x = 1e-3 * x"), priors=flat)
    for name, factor in {"sd_g__Intercept": 1e6, "sd_g__x": 1e9}.items():
        assert scaled[name].low == pytest.approx(factor * plain[name].low, rel=0.01)
        assert scaled[name].high == pytest.approx(factor * plain[name].high, rel=0.01)


def test_a_tight_prior_lowers_the_knees_and_a_bounded_one_has_none():
    assert knees_of(dataset(), priors={"sd": "normal(0, 1e-4)"})["sd_g__x"].low < 1e-4
    assert not knees_of(dataset(), priors={"sd": "uniform(0, 5)"})
