import mpmath as mp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from torchbayes.families import LINKS


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


MEANS = {
    "identity": lambda x: x,
    "log": mp.exp,
    "inverse": lambda x: 1 / x,
    "sqrt": lambda x: x * x,
    "softplus": softplus,
    "squareplus": lambda x: (x + mp.sqrt(x * x + 4)) / 2,
    "logm1": lambda x: 1 + mp.exp(x),
    "tan_half": lambda x: 2 * mp.atan(x),
    "logit": logistic,
    "probit": mp.ncdf,
    "probit_approx": lambda x: logistic(0.07056 * x**3 + 1.5976 * x),
    "cloglog": lambda x: -mp.expm1(-mp.exp(x)),
    "cauchit": lambda x: mp.atan(x) / mp.pi + 0.5,
    "softit": lambda x: softplus(x) / (1 + softplus(x)),
}
COMPLEMENTS = {"cloglog": lambda x: mp.exp(-mp.exp(x)), "softit": lambda x: 1 / (1 + softplus(x))}
POINTS = np.array([-800, -40, -36, -5, -0.3, 0, 0.3, 2, 5, 40, 600])


def assert_matches_logarithm(function, exact, points):
    eta = torch.tensor(points, requires_grad=True)
    value = function(eta)
    with mp.workdps(40):
        expected = [float(mp.log(exact(mp.mpf(x)))) for x in points]
        slopes = [float(mp.diff(lambda t: mp.log(exact(t)), x)) for x in points]
    assert_allclose(value.detach(), expected, rtol=1e-12, atol=1e-30)
    assert_allclose(torch.autograd.grad(value.sum(), eta)[0], slopes, rtol=1e-9, atol=1e-30)


@pytest.mark.parametrize("name", LINKS)
def test_log_mean_and_its_slope_are_accurate_far_out(name):
    link = LINKS[name]
    positive_everywhere = link.limits is not None and link.limits[0] == 0
    assert_matches_logarithm(link.log_mean, MEANS[name], POINTS if positive_everywhere else POINTS[POINTS > 0])


@pytest.mark.parametrize("name", [name for name, link in LINKS.items() if link.limits == (0, 1)])
def test_log_complement_and_its_slope_are_accurate_far_out(name):
    exact = COMPLEMENTS.get(name, lambda x: MEANS[name](-x))
    assert_matches_logarithm(lambda eta: LINKS[name].log_tails(eta).above, exact, POINTS)


@pytest.mark.parametrize("name", LINKS)
def test_forward_inverts_the_mean(name):
    link, means = LINKS[name], np.array([1e-9, 0.2, 0.5, 0.9]) + (name == "logm1")
    eta = link.forward(means)
    assert_allclose(link.mean(eta), means, rtol=1e-12)
    assert_allclose(link.mean(torch.tensor(eta)), means, rtol=1e-12)
