"""Draws by site, and a Pyro model's predictions at new inputs."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.reparam import AutoReparam

import torchbayes as tb
from tests.interface.test_pyro_idioms import QUIET, X, Y, centred, linear
from tests.simulate import dataset

NEW = torch.tensor([[1.0, 5.0], [1.0, -5.0]])


@pytest.fixture(scope="module")
def fit():
    return tb.PyroModel(linear, (X,), {"y": Y}).fit_nuts(**QUIET)


def assert_predicts(found, fit):
    noise = found - fit.draws().to_numpy() @ NEW.numpy().T
    assert noise.shape == (4000, 2)
    assert np.abs(noise.mean(0)).max() < 4 / 4000**0.5
    assert np.abs(noise.var(0) - 1).max() < 4 * (2 / 4000) ** 0.5


def test_pyros_predictive_takes_the_samples(fit):
    torch.manual_seed(0)
    assert_predicts(Predictive(linear, fit.samples())(NEW)["y"].numpy(), fit)


@pytest.mark.parametrize(
    "inputs",
    [
        {"args": (NEW, None)},
        {"args": (NEW.numpy(),), "kwargs": {"y": None}},
        {"args": (NEW, torch.zeros(2))},
        {"args": (NEW,)},
        {"args": (NEW, Y)},
        {"kwargs": {"x": NEW, "y": None}},
    ],
)
def test_predictions_at_new_inputs(fit, inputs):
    assert_predicts(fit.predict(summary=False, seed=1, **inputs), fit)
    assert fit.predict(draws=10, **inputs).shape == (2, 4)


def test_new_inputs_must_be_whole(fit):
    with pytest.raises(tb.InputError, match="missing a required argument: 'x'"):
        fit.predict(kwargs={"y": None})


def test_a_site_outside_any_plate_is_predicted_whole():
    def model(x, y=None):
        b = pyro.sample("b", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.MultivariateNormal(x @ b, torch.eye(len(x))), obs=y)

    fit = tb.PyroModel(model, (X, Y)).fit_nuts(**QUIET)
    assert fit.predict(args=(NEW,), summary=False, draws=20).shape == (20, 2)


def test_a_latent_of_another_size_is_refused():
    fit = tb.PyroModel(AutoReparam()(centred), (Y,)).fit_svi(**QUIET)
    with pytest.raises(tb.InputError, match=r"shape \(2,\) at the new inputs"):
        fit.predict(args=(Y[:2],))
    first = {name: each[:3] for name, each in fit.samples().items()}
    with pyro.get_param_store().scope():
        effects = Predictive(AutoReparam()(centred), first, return_sites=["effect"])(Y)["effect"]
    np.testing.assert_allclose(effects[:, 0], fit.draws()["effect[0]"][:3])


def test_the_samples_of_a_regression():
    model = tb.Regression("y ~ x + (x | g)", dataset())
    fit = model.fit_nuts(**QUIET)
    found = Predictive(model.pyro_model, {name: each[:5] for name, each in fit.samples().items()})()
    np.testing.assert_allclose(found["b_Intercept"].flatten(), fit.draws()["b_Intercept"][:5])
    np.testing.assert_allclose(found["r_g"].reshape(5, -1, 2), fit.posterior.effects[0][0, :5])
    with pytest.raises(tb.InputError, match="newdata"):
        fit.predict(args=(X,))


def test_a_saved_pyro_model_says_what_it_lacks(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = tb.load(tmp_path / "fit.nc")
    with pytest.raises(tb.InputError, match=r"torch\.save"):
        loaded.samples()
    with pytest.raises(tb.InputError, match="saved and loaded"):
        loaded.predict(args=(NEW,))
