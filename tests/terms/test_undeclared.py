"""A term that declares nothing gets no shortcut, and everything else."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

import torchbayes as tb
from tests.simulate import assert_moments, chains_of
from torchbayes.coordinates.merging import merge_rows
from torchbayes.formula.specials import SPECIALS
from torchbayes.parameters import Scalar
from torchbayes.priors import parse_prior
from torchbayes.terms import SPECIAL_TERMS, Term

QUIET = {"seed": 1, "progress": False}


@dataclass(frozen=True, eq=False)
class Wave(Term):
    """sin(rate x), which is not linear in its parameter."""

    label: str
    rate: Scalar

    @classmethod
    def build(cls, special, suffix, book):
        return cls(special.label, book.block(Scalar, "rate", parse_prior("normal(1, 0.2)")))

    @property
    def blocks(self):
        return (self.rate,)

    def on(self, rows, zero):
        x = zero.new_tensor(rows.special(self.label).matrix[:, 0])
        return lambda values: (values["rate"] * x).sin()

    def equation(self, rows):
        return [f"sin(rate * {self.label})"]


@pytest.fixture(scope="module")
def model():
    """But for x, the rows of a group are alike, and the likelihood is one that could be integrated."""
    rng, groups = np.random.default_rng(0), np.arange(40) % 4
    x = rng.uniform(-3, 3, 40)
    data = pd.DataFrame({"x": x, "g": groups, "s": 0.5, "y": np.sin(1.2 * x) + groups / 4 + rng.normal(0, 0.5, 40)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SPECIALS, "wave", lambda scope, x: scope.numbers(x)[:, None])
        patch.setitem(SPECIAL_TERMS, "wave", Wave.build)
        yield tb.Regression("y | se(s) ~ 0 + wave(x) + (1 | g)", data, priors={"sd": "normal(0, 0.5)"})


@pytest.fixture(scope="module")
def fit(model):
    return model.fit_nuts(**QUIET)


@pytest.fixture(scope="module")
def exact(model):
    """The mean and variance of the rate, the sd and one effect. Given the first two, the effects are normal."""
    data = model.data
    rate, sd = np.meshgrid(np.linspace(0.4, 2, 201), np.linspace(0.005, 2.995, 300))
    residuals = data["y"].to_numpy() - np.sin(rate[..., None] * data["x"].to_numpy())
    scores, variance = residuals @ np.eye(4)[data["g"]] / 0.25, 1 / (10 / 0.25 + sd**-2)
    log_density = -2 * (residuals**2).sum(-1) + variance * (scores**2).sum(-1) / 2 + 2 * np.log(variance / sd**2)
    weights = np.exp(log_density - log_density.max() - (rate - 1) ** 2 / 0.08 - 2 * sd**2)

    def moments(grid, within=0):
        mean = np.average(grid, weights=weights)
        return mean, np.average((grid - mean) ** 2 + within, weights=weights)

    effect = moments(variance * scores[..., 3], variance)
    return {"rate": moments(rate), "sd_g__Intercept": moments(sd), "r_g[3,Intercept]": effect}


def test_no_rows_are_merged_and_no_effect_is_integrated_out(model):
    assert merge_rows(model.program).num_rows == 40
    assert merge_rows(model.update(formula="y | se(s) ~ 0 + (1 | g)").program).num_rows == 8
    assert model._target("auto", torch.device("cpu")).density.size == 2 + 4


def test_nuts_gets_the_right_posterior(fit, exact):
    assert (fit.diagnostics.ok, fit.settings["engine"]) == (True, "compiled")
    for name, (mean, variance) in exact.items():
        assert_moments(chains_of(fit, name), mean, variance)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_svi_gets_the_right_means(model, exact):
    draws = model.fit_svi(**QUIET).draws()
    for name, (mean, variance) in exact.items():
        assert draws[name].mean() == pytest.approx(mean, abs=0.3 * variance**0.5)


def test_it_predicts_is_printed_and_is_plotted(fit, model):
    draws = fit.draws()
    found = fit.fitted(pd.DataFrame({"x": [0.7], "g": [3], "s": 1.0}), summary=False)
    np.testing.assert_allclose(found[:, 0], np.sin(0.7 * draws["rate"]) + draws["r_g[3,Intercept]"])
    assert "sin(rate * wave(x))" in str(model)
    assert "Other parameters:" in str(fit)
    assert [axes.get_xlabel() for axes in tb.plots.effects(fit, "x").axes] == ["x"]


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_it_is_cross_validated_and_saved(fit, model, tmp_path):
    by_loo = tb.loo(fit, progress=False)
    assert tb.kfold(model, k=2, draws=200, **QUIET).elpd == pytest.approx(by_loo.elpd, abs=2 * by_loo.se)
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(tb.load(tmp_path / "fit.nc").log_lik(), fit.log_lik())


def test_what_needs_a_declaration_is_refused_by_name(model):
    with pytest.raises(tb.InputError, match="special term"):
        model.update(formula="y | se(s) ~ wave(x)", priors={}).fit_grid()
