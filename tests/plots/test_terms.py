"""Plots of smooths, of the group terms that have options, and of marginal effects."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from tests.terms.cases import TERMS, model, table
from torchbayes.plots.prior_densities import _of_model

DATA = table()


def prior(formula, priors=None):
    priors = {"b": "normal(0, 1)"} if priors is None else priors
    return model(formula, priors=priors).sample_prior(draws=41, seed=1)


def curve(axes):
    return next(line for line in axes.lines if len(line.get_xdata()) > 2).get_data()


def test_a_smooth_is_its_part_of_the_linear_predictor():
    priors = {"b": "normal(0, 1)", "b_sigma": "normal(0, 1)"}
    fit = prior(["y ~ 0 + s(z, by = f, k = 4)", "sigma ~ 0 + s(log(s), by = x, k = 4)"], priors)
    panels = tb.plots.smooths(fit).axes
    assert [each.get_ylabel() for each in panels] == ["s(z):fa", "s(z):fb", "s(z):fc", "sigma_s(log(s)):x"]
    z, median = curve(panels[1])
    assert_allclose([z[0], z[-1]], DATA.query("f == 'b'")["z"].agg(["min", "max"]))
    rows = pd.DataFrame({"z": z, "f": "b", "s": curve(panels[3])[0], "x": 1})
    assert_allclose(median, np.median(fit.fitted(rows, summary=False), axis=0))
    sigma = fit.fitted(rows, parameter="sigma", scale="linear", summary=False)
    assert_allclose(curve(panels[3])[1], np.median(sigma, axis=0))


def test_a_process_is_shown_less_its_mean():
    fit, (figure, ax) = prior("y ~ gp(z, k = 7)", {}), plt.subplots()
    assert tb.plots.smooths(fit, "gp*", ax=ax) is figure
    z, median = curve(ax)
    draws = fit.fitted(pd.DataFrame({"z": z}), summary=False) - fit.fitted(summary=False).mean(axis=1)[:, None]
    assert_allclose(median, np.median(draws, axis=0), atol=1e-9)


def test_a_surface_has_its_first_variable_along_x():
    fit, (_, ax), drawn = prior("y ~ 0 + t2(x, z, k = 3)"), plt.subplots(), []
    ax.contourf = lambda *given, own=ax.contourf, **options: drawn.append(given) or own(*given, **options)
    tb.plots.smooths(fit, ax=ax)
    x, z, median, _ = drawn[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "z")
    assert median.mask.any()
    expected = fit.fitted(pd.DataFrame({"x": [x[20]], "z": z[30]}), summary=False)
    assert median[30, 20] == pytest.approx(np.median(expected))


def test_what_is_no_smooth_is_named():
    with pytest.raises(tb.InputError, match=r"plots\.effects"):
        tb.plots.smooths(prior("y ~ x"))
    with pytest.raises(tb.InputError, match=r"No term is called 's\(z\)'"):
        tb.plots.smooths(prior("y ~ s(x, k = 4)"), "s(z)")


@pytest.mark.parametrize("term", ["by level", "members", "known"])
def test_each_level_gets_the_line_of_its_own_effects(term):
    fit = prior(f"y ~ x + {TERMS[term]}")
    draws, group = fit.draws(), fit.program.sites.groups[0].label
    line = (
        tb.plots.effects(fit, "x", groups=True)
        .axes[0]
        .collections[0]
        .get_segments()[DATA["g"].unique().tolist().index(6)]
    )
    slope = draws["b_x"] + draws.get(f"r_{group}[6,x]", 0)
    assert line[0, 1] == pytest.approx(
        np.median(draws["b_Intercept"] + draws[f"r_{group}[6,Intercept]"] + slope * line[0, 0])
    )
    assert len(tb.plots.group_effects(fit, add_population=True).axes) == 1 + (term != "members")


@pytest.mark.parametrize("shrinkage", ["horseshoe(1)", "R2D2(0.5, 2, 0.5)"])
def test_a_shrunk_coefficient_has_the_prior_of_its_draws(shrinkage):
    own, shares = model("y ~ x + z", priors={"b": shrinkage}), np.array([0.05, 0.3, 0.6, 0.9])
    (marginal,), draws = _of_model(own.program)["b_z"], own.sample_prior(draws=20_000, seed=1).draws()["b_z"]
    assert_allclose([(draws < each).mean() for each in marginal.quantile(shares)], shares, atol=0.02)


def test_comparisons_are_drawn_from_a_fit_a_table_or_draws(fit):
    found = tb.avg_comparisons(fit, "x", by="f")
    draws = tb.avg_comparisons(fit, "x", by="f", summary=False)
    for figure in (tb.plots.comparisons(fit, "x", by="f"), tb.plots.comparisons(found), tb.plots.comparisons(draws)):
        (axes,) = figure.axes
        assert_allclose(axes.lines[0].get_xdata(), found["mean"])
        assert_allclose([each[:, 0] for each in axes.collections[0].get_segments()], found[["lower", "upper"]])
    with pytest.raises(tb.InputError, match="alone"):
        tb.plots.comparisons(found, by="f")


def test_labels_of_comparisons_stay_text(fit, drawn_text):
    assert {"$x$", "<script>"} <= drawn_text(tb.plots.comparisons(fit, "x", by="f"))
