"""Small data sets for every family, and checks with tolerances from Monte Carlo error."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import torch
from pyro import poutine

from torchbayes import Regression
from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.families import get_family
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.results.convergence import ess_mean

# Chosen so that every family is well identified by a few hundred rows.
AUXILIARY = {"sigma": 0.5, "nu": 6.0, "shape": 4.0, "ndt": 0.5, "beta": 0.7, "phi": 12.0, "alpha": 3.0, "kappa": 4.0}
AUXILIARY |= {"quantile": 0.3, "bs": 2.0, "bias": 0.4, "zi": 0.2, "hu": 0.2, "zoi": 0.2, "coi": 0.6, "disc": 1.0}
BASELINE = [0.2, 0.2, 0.2, 0.2, 0.2, 0.0, 0.4, 1.0]  # A Cox model's shares and knots.
THRESHOLDS = [-1.0, 0.2, 1.3]
# One of each kind, for slow tests of what treats all families alike.
KINDS_OF_FAMILY = ["gaussian", "student", "shifted_lognormal", "bernoulli", "negbinomial", "cumulative"]
KINDS_OF_FAMILY += ["sratio", "multinomial", "hurdle_gamma", "cox", "wiener"]


def predictors(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": rng.normal(0.5, 1, rows),
            "z": rng.uniform(-1, 1, rows),
            "f": rng.choice(["a", "b", "c"], rows),
            "g": rng.choice(8, rows, p=np.arange(1, 9) / 36),
            "h": rng.choice(list("uvwxy"), rows),
            "k": rng.choice(3, rows),
            "n": rng.integers(1, 12, rows),
            "w": rng.choice([0, 0.5, 1, 2], rows),
            "s": rng.uniform(0.2, 0.8, rows),
            "c": rng.choice([-1, 0, 0, 0, 1], rows),
        }
    )


def dataset(family="gaussian", rows=120, *, seed=0, group_sd=0.4):
    """eta = 0.3 + 0.4 x + an effect of g. An ordinal model has THRESHOLDS in place of the 0.3.

    Of three categories in no order, the second has that eta and the third has -eta.
    """
    data, chosen, rng = predictors(rows, seed), get_family(family), np.random.default_rng(seed + 1)
    eta = 0.4 * data["x"].to_numpy() + rng.normal(0, group_sd, 8)[data["g"]]
    if chosen.name == "cumulative":
        return data.assign(y=1 + np.searchsorted(THRESHOLDS, eta + rng.logistic(size=rows)))
    given = [each.as_input(AUXILIARY[each.name]) for each in chosen.auxiliary] + BASELINE * bool(chosen.shares)
    if chosen.response_kind == "ordinal":
        eta, given = eta - 0.3, [*given, THRESHOLDS]
    eta, parameters = torch.tensor(eta + 0.3), [torch.tensor(each, dtype=torch.float64) for each in given]
    known = torch.tensor(data["n"].to_numpy(float)) if "trials" in chosen.required_additions else None
    chosen = replace(chosen, is_signed=True) if chosen.name == "wiener" else chosen
    y = chosen.distribution((eta, -eta) if chosen.has_several_means else eta, parameters, known=known).draw(rng)
    if chosen.has_columns:
        return data.assign(y1=y[:, 0], y2=y[:, 1], y3=y[:, 2])
    return data.assign(y=np.abs(y), choice=y > 0) if chosen.name == "wiener" else data.assign(y=y)


def left_side(family):
    chosen = get_family(family)
    additions = {"trials": " | trials(n)", "dec": " | dec(choice)"}
    return ("cbind(y1, y2, y3)" if chosen.has_columns else "y") + "".join(map(additions.get, chosen.required_additions))


@cache
def fit_at_truth(family, rows=120):
    """Of data without group effects. Narrow priors hold the parameters at their true values, so nothing is compiled.

    A Cox model takes its knots from the data, so its baseline is not the true one.
    """
    chosen, data = get_family(family), dataset(family, rows, group_sd=0)
    left, centre = left_side(family), 0.4 * data["x"].mean()
    truth = {"Intercept": 0.3 + centre, "b": 0.4}
    if chosen.response_kind == "ordinal":
        truth = {f"Intercept[{k}]": each - centre for k, each in enumerate(THRESHOLDS, start=1)} | {"b": 0.4}
    if chosen.has_several_means:
        signs = {"muy2": 1, "muy3": -1} if chosen.has_columns else {"mu2": 1, "mu3": -1}
        truth = {f"{key}_{name}": sign * value for key, value in truth.items() for name, sign in signs.items()}
    priors = {key: f"normal({value}, 0.001)" for key, value in truth.items()}
    priors |= {each.name: f"constant({AUXILIARY[each.name]})" for each in chosen.auxiliary if each.name != "disc"}
    priors |= {"sbhaz": "dirichlet(10000)"} if chosen.shares else {}
    return Regression(f"{left} ~ x", data, family, priors=priors).sample_prior(draws=100, seed=1)


def run_pilot(program):
    """At the main mode, in stages."""
    return run_pilots(program)[0]


def chains_of(fit, name):
    return fit.draws()[name].to_numpy().reshape(fit.posterior.values.shape[:2])


def mean_and_error(values):
    """Of (chain, draw) values. Poor mixing must not buy a wide tolerance."""
    ess = ess_mean(values[None])[0]
    assert ess > 200
    return values.mean(), values.std() / np.sqrt(ess)


def assert_moments(values, mean, variance):
    """Within 4.5 Monte Carlo errors, which a right sampler misses once in 150,000 checks."""
    for drawn, exact in [(values, mean), ((values - mean) ** 2, variance)]:
        estimate, error = mean_and_error(drawn)
        assert abs(estimate - exact) < 4.5 * error


def assert_same_posterior(first, second):
    """For two (chain, draw) arrays."""
    for transform in (lambda values: values, lambda values: np.abs(values - np.median(first))):
        (a, a_error), (b, b_error) = mean_and_error(transform(first)), mean_and_error(transform(second))
        assert abs(a - b) < 4.5 * np.hypot(a_error, b_error)


def assert_is_the_pyro_model(model, pilot):
    coordinates = StructuredCoordinates(pilot.structure)
    start = pilot.geometry.unwhiten(np.random.default_rng(0).normal(size=pilot.density.size))
    values, log_jacobian = coordinates.constrain_sampled(point := torch.tensor(start, requires_grad=True))
    expected = poutine.trace(poutine.condition(model.pyro_model, values)).get_trace().log_prob_sum() + log_jacobian
    (height,), (gradient,) = pilot.density(start[None])
    np.testing.assert_allclose(height, expected.item(), rtol=1e-9)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, point)[0], rtol=1e-6, atol=1e-6)
    back = coordinates.unconstrain({name: value.detach() for name, value in values.items()})
    np.testing.assert_allclose(back[: len(start)], start, atol=1e-6)
