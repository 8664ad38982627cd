"""Gaussian responses as one stack, with cross-products and an integrated stage."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.engines.test_compiled import points_near_the_mode
from tests.joint.cases import DATA, model
from torchbayes.inference.targets import RegressionTarget

STACKED = ["rescor", "rescor, crossed", "rescor, nested", "rescor, no groups", "mediation"]


def target_of(regression):
    return RegressionTarget(regression.program, "compiled", "cpu")


@pytest.mark.parametrize("name", STACKED)
def test_the_effects_are_those_of_the_pyro_model(name):
    target = target_of(model(name))
    assert target.structure.is_exact
    assert bool(target.structure.integrated) == ("no groups" not in name)
    points = points_near_the_mode(target.pilot, 3, 1.0)[None]
    draws = target.draws(points.copy(), seed=np.random.SeedSequence(0), cores=1)
    assert_allclose(target.points(draws), points, atol=1e-7)


def test_the_effects_that_were_integrated_out_are_drawn_from_their_conditional():
    target = target_of(model("rescor"))
    points = np.tile(target.geometry.centre, (1, 4000, 1))
    draws = target.draws(points, seed=np.random.SeedSequence(0), cores=1)
    sites = target.source.sites_of_draws(draws, slice(None))
    noise = target.coordinates.unconstrain({name: torch.as_tensor(each) for name, each in sites.items()})
    noise = noise[0, :, target.structure.num_sampled :].numpy()
    assert noise.shape[1] == 2 * DATA["g"].nunique()
    assert_allclose(noise.T @ noise / 4000, np.eye(noise.shape[1]), atol=5 * np.sqrt(2 / 4000))


@pytest.mark.parametrize(
    "changes",
    [
        {"formula": ["y ~ x + (x | p | g)", "v ~ x + (1 | p | g)"]},
        {"formula": ["y ~ x + (1 | g)", "v ~ x"]},
        {"formula": ["mvbind(y, v) ~ x", "sigma_v ~ z"]},
        {"formula": ["vm | mi() ~ z", "y ~ x"]},
        {"formula": ["y | subset(half) ~ z", "v ~ x"]},
        {"formula": ["y | weights(w) ~ z", "v ~ x"], "rescor": False},
        {"formula": ["y | cens(half) ~ z", "v ~ x"], "rescor": False},
        {"formula": ["y | se(s) ~ z", "v ~ x"], "rescor": False},
        {"formula": "mvbind(y, v) ~ (1 | gr(g, dist = 'student'))"},
        {"formula": "mvbind(y, v) ~ s(x)"},
        {"family": "student"},
    ],
    ids=str,
)
def test_other_models_keep_their_rows(changes):
    assert target_of(model("rescor", **changes)).structure.stack is None
