"""What the families add to a whole model: identities between them, their parameters and links, and flat priors."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from scipy import integrate, special, stats

import torchbayes as tb
from tests.simulate import dataset, left_side, predictors
from torchbayes.families import FAMILIES
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.inference.targets import RegressionTarget
from torchbayes.parameters import Ordered
from torchbayes.priors import parse_prior

PROPER = {"b": "normal(0, 0.3)", "Intercept": "normal(0, 0.3)"}


def log_likelihood(model, **values):
    """Of each row."""
    given = {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    site = poutine.trace(poutine.condition(model.pyro_model, given)).get_trace().nodes["y"]
    return site["fn"].log_prob(site["value"]).numpy()


@pytest.mark.parametrize(
    ("family", "left", "link"),
    [
        *((name, "y + 1", "probit") for name in ("cumulative", "sratio")),
        *((name, "y + 1", "cloglog") for name in ("cratio", "acat")),
        ("categorical", "y", "logit"),
        ("multinomial", "cbind(`0` = 1 - y, `1` = y) | trials(1)", "logit"),
    ],
)
def test_two_categories_equal_bernoulli(family, left, link):
    data = dataset("bernoulli")
    expected = log_likelihood(tb.Regression("y ~ x", data, "bernoulli", link), Intercept=0.4, b_x=-0.7)
    values = {"Intercept_mu1": 0.4, "b_mu1_x": -0.7} if left != "y + 1" else {"Intercept": [-0.4], "b_x": -0.7}
    assert_allclose(log_likelihood(tb.Regression(f"{left} ~ x", data, family, link), **values), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("family", "left", "others"),
    [
        ("poisson", "y | trunc(lb = 1)", {}),
        ("negbinomial", "y | trunc(lb = 1)", {"shape": 2.0}),
        ("gamma", "y", {"shape": 2.0}),
        ("lognormal", "y", {"sigma": 0.7}),
    ],
)
def test_a_hurdle_is_the_product_of_its_two_models(family, left, others):
    data, mean = dataset(f"hurdle_{family}"), {"b_Intercept": 0.2, "b_x": 0.5} | others
    # The truncated counts' tails are found by quadrature, which is good to about ten digits.
    whole = tb.Regression(["y ~ 0 + Intercept + x", "hu ~ z"], data, f"hurdle_{family}")
    expected = log_likelihood(tb.Regression("y == 0 ~ z", data, "bernoulli"), Intercept=-1.0, b_z=0.3)
    rest = tb.Regression(f"{left} ~ 0 + Intercept + x", data[data["y"] > 0], family)
    expected[data["y"] > 0] += log_likelihood(rest, **mean)
    assert_allclose(log_likelihood(whole, Intercept_hu=-1.0, b_hu_z=0.3, **mean), expected, rtol=1e-9)


@pytest.mark.parametrize("family", ["poisson", "negbinomial", "geometric"])
@pytest.mark.parametrize("additions", ["trunc(lb = 1)", "trunc(lb = 1, ub = 60) + cens(c)"])
def test_a_count_that_lacks_its_zeros_has_the_same_density_with_no_quadrature(family, additions):
    """The compiled engine takes the short cut. Some of the points have means of about exp(-30)."""
    data = dataset("poisson").query("y > 0")
    data = data.assign(c=np.resize([0, 0, 1, -1], len(data)))
    program = tb.Regression(f"y | {additions} ~ x", data, family).program
    target = RegressionTarget(program, "torch", torch.device("cpu"))
    points = target.geometry.unwhiten(np.random.default_rng(0).normal(size=(4, target.density.size)))
    points[2:, target.structure.coordinates.positions["Intercept"][0]] = -30
    for found, expected in zip(target.pilot.density(points), target.density(points), strict=True):
        assert np.isfinite(found).all()
        assert_allclose(found, expected, rtol=1e-8, atol=1e-7)


ROWS = predictors(60)
IS_B, COUNTS, RANKS = ROWS["f"] == "b", 1 + np.arange(60) % 5, 1 + np.arange(60) % 4


@pytest.mark.parametrize(
    ("formulas", "family", "y", "message", "key"),
    [
        (["y ~ x", "hu ~ x"], "hurdle_gamma", COUNTS, "all point to hu = 0", "b_hu"),
        (["y ~ x", "zi ~ x"], "zero_inflated_poisson", COUNTS, "all point to zi = 0", "b_zi"),
        (["y ~ x", "hu ~ f"], "hurdle_poisson", COUNTS * (IS_B | (RANKS > 1)), "separation: 'b_hu_fb'", "b_hu_fb"),
        ("y ~ f", "zero_inflated_negbinomial", COUNTS * ~IS_B, "constant in the rows where 'y' is not 0", "b_fb"),
        ("y ~ f", "hurdle_poisson", np.where(IS_B, RANKS % 2, COUNTS), "separation: 'b_fb'", "b_fb"),
        (["y ~ x", "coi ~ x"], "zero_one_inflated_beta", COUNTS / 5, "all point to coi = 1", "b_coi"),
        (["y ~ x", "coi ~ x"], "zero_one_inflated_beta", COUNTS / 6, "no rows where 'y' is 0 or 1", "b_coi_x"),
        ("factor(y, levels = 1:5) ~ x", "categorical", RANKS, "category '5' never occurs", "b_mu5"),
        ("cbind(a = y, z = 0 * y) | trials(y) ~ x", "multinomial", RANKS, "'z' never", "b_muz"),
        ("y ~ f", "categorical", np.where(IS_B, RANKS.clip(max=3), RANKS), "separation: 'b_mu4_fb'", "b_mu4_fb"),
        ("y ~ f", "sratio", np.where(IS_B, 4, RANKS), "separation: 'b_fb'", "b_fb"),
        ("y ~ cs(f)", "sratio", np.where(IS_B & (RANKS == 2), 1, RANKS), r"separation: 'bcs_fb\[2\]'", "bcs_fb[2]"),
        ("y ~ cs(x)", "acat", np.where(RANKS == 2, 1, RANKS), r"next to Intercept\[1\] has no rows", "bcs"),
        ("y | cens(f == 'b') ~ f", "cox", COUNTS, "separation: 'b_fb'", "b_fb"),
    ],
)
def test_a_flat_prior_that_nothing_bounds_is_refused_with_a_prior_that_mends_it(formulas, family, y, message, key):
    data = ROWS.assign(y=y)
    with pytest.raises(tb.PriorError, match=message) as caught:
        tb.Regression(formulas, data, family)
    assert f"priors={{{key!r}:" in str(caught.value)
    assert tb.Regression(formulas, data, family, priors={key: "normal(0, 1)"}).program.user_priors


@pytest.mark.parametrize(
    ("left", "family", "y", "message"),
    [
        ("y", "gamma", [1, 0, 2], "is 0 in row 'b'.*hurdle_gamma"),
        ("y", "hurdle_gamma", [0, -1, 2], "is -1 in row 'b'.*0, or else above 0"),
        ("y", "zero_inflated_beta", [0, 1, 0.5], "is 1 in row 'b'.*zero_one_inflated_beta"),
        ("y | trials(2)", "zero_inflated_binomial", [0, 3, 1], "is 3 in row 'b'.*at most the number of trials"),
        ("y", "von_mises", [0, 90, 3], "is 90 in row 'b'.*radians"),
        ("y | cens(-1)", "cox", [1, 0, 2], "is 0 in row 'b'.*left-censored"),
        ("y | thres(2)", "acat", [1, 4, 2], "is 4 in row 'b'.*thres"),
        ("cbind(y, v)", "dirichlet", [0.5, 0.25, 0.5], r"is \(0.25, 0.5\) in row 'b'.*add up to 1"),
    ],
)
def test_a_response_outside_the_support_is_shown_with_its_row(left, family, y, message):
    with pytest.raises(tb.DataError, match=message):
        tb.Regression(f"{left} ~ 1", pd.DataFrame({"y": y, "v": 0.5}, list("abc")), family)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.auxiliary])
def test_fitted_gives_each_parameter_on_each_scale_with_a_formula_or_without(name):
    """The last parameter has a formula, under its second link."""
    data, (*constants, last) = dataset(name, 60), FAMILIES[name].auxiliary
    link = next(each for each in last.links[1:] if each != "identity") if len(last.links) > 2 else last.links[0]
    priors = PROPER | {f"b_{last.name}": "normal(0, 0.1)"}
    model = tb.Regression([f"{left_side(name)} ~ x", f"{last.name} ~ z"], data, name, {last.name: link}, priors)
    prior, new = model.sample_prior(draws=3, seed=1), data.head(2).assign(z=[0.0, 2.0])
    draws = prior.draws()
    linear = draws[[f"b_{last.name}_Intercept", f"b_{last.name}_z"]].to_numpy() @ [[1, 1], [0, 2]]
    expected = {last.name: (linear, tb.families.LINKS[link].mean(linear))}
    for each in constants:
        value = draws[[each.name] * 2].to_numpy()
        expected[each.name] = (each.default_link.forward(value), value)
    for parameter, (linear, value) in expected.items():
        for scale, own in {"linear": linear, "parameter": value, "response": value}.items():
            assert_allclose(prior.fitted(new, parameter=parameter, scale=scale, summary=False), own, rtol=1e-9)


def test_links_and_constants_last_through_update_and_save(tmp_path):
    links, data = {"mu": "log", "sigma": "softplus"}, dataset("gamma")
    first = tb.Regression(["y ~ x", "quantile = 0.25"], data, "asym_laplace", links, PROPER)
    assert_array_equal(
        first.update(data=data.head(50)).sample_prior(draws=2).fitted(parameter="quantile")["mean"], 0.25
    )
    priors = PROPER | {"quantile": "constant(0.25)"}
    prior = first.update(formula=["y ~ x", "sigma ~ 1"], priors=priors).sample_prior(draws=3, seed=1)
    prior.save(tmp_path / "prior.nc")
    loaded = tb.load(tmp_path / "prior.nc")
    assert "link: log; sigma: softplus" in str(loaded)
    draws = {name: column.to_numpy()[:, None] for name, column in loaded.draws().items()}
    mu, sigma = (
        np.exp(draws["b_Intercept"] + draws["b_x"] * data["x"].to_numpy()),
        np.logaddexp(0, draws["Intercept_sigma"]),
    )
    exact = stats.laplace_asymmetric(np.sqrt(1 / 3), mu, sigma / np.sqrt(3 / 16))
    assert_allclose(loaded.log_lik(), exact.logpdf(data["y"]), rtol=1e-9)


def test_a_prior_on_one_threshold_is_normalised_drawn_from_saved_and_printed(tmp_path):
    data = ROWS.assign(y=RANKS.clip(max=3))
    model = tb.Regression(
        "y ~ 1", data, "cumulative", priors={"Intercept": "normal(0, 2)", "Intercept[2]": "normal(1, 1)"}
    )
    (block,) = (each for each in model.program.sites if isinstance(each, Ordered))
    chance = stats.norm.cdf(1 / np.sqrt(5))  # That the two come out in order.
    expected = stats.norm(0, 2).logpdf(-0.5) + stats.norm(1, 1).logpdf(0.7) - np.log(chance)
    assert_allclose(block.log_prior(np.array([-0.5, 0.7])), expected, rtol=1e-5)

    prior, grid = model.sample_prior(seed=1), np.linspace(-6, 8, 2001)
    below = (
        integrate.cumulative_trapezoid(stats.norm(1, 1).pdf(grid) * special.ndtr(grid / 2), grid, initial=0) / chance
    )
    assert stats.kstest(prior.draws()["Intercept[2]"], lambda x: np.interp(x, grid, below)).pvalue > 1e-4
    assert (prior.draws()["Intercept[1]"] < prior.draws()["Intercept[2]"]).all()
    prior.save(tmp_path / "prior.nc")
    loaded = tb.Regression.from_program(tb.load(tmp_path / "prior.nc").program)
    assert list(map(parse_prior, loaded.prior_summary()["prior"])) == list(
        map(parse_prior, ["normal(0, 2)", "normal(1, 1)"])
    )
    assert "Intercept[2] ~ normal(1, 1)" in str(loaded)


def test_each_set_of_thresholds_serves_its_own_rows_also_in_new_data():
    data = ROWS.assign(y=np.where(IS_B, RANKS.clip(max=2), RANKS))
    prior = tb.Regression("y | thres(gr = f) ~ x", data, "cumulative", priors=PROPER).sample_prior(draws=1, seed=1)
    draw, new = prior.draws().iloc[0], pd.DataFrame({"f": ["c", "b"], "x": 2.0})
    for level, found in zip(new["f"], prior.fitted(new, summary=False)[0], strict=True):
        below = special.expit(draw.filter(like=f"b_Intercept[{level},") - 2 * draw["b_x"])
        assert_allclose(found, np.diff([0, *below, 1, 1, 1])[:4], atol=1e-12)
    wider = tb.Regression("y | thres(5) ~ 1", data, "sratio").sample_prior(draws=1, seed=1)
    assert wider.fitted(summary=False).shape == (1, 60, 6)


def test_angles_near_the_cut_of_tan_half_get_a_pilot_on_each_side():
    angles = np.angle(np.exp(1j * (3.03 + stats.vonmises(4).ppf((np.arange(40) + 0.5) / 40))))
    pilots = run_pilots(tb.Regression("y ~ 1", pd.DataFrame({"y": angles}), "von_mises").program)
    assert [np.sign(each.structure.coordinates.constrain(each.geometry.centre)[0]["Intercept"]) for each in pilots] == [
        1,
        -1,
    ]


@pytest.mark.parametrize(
    ("name", "advice"), [("zero_inflated_gamma", "same as 'hurdle_gamma'"), ("hurdle_weibull", r"Mine\(Hurdle, wraps=")]
)
def test_a_wrapper_that_is_not_built_in_is_not_mistaken_for_another(name, advice):
    with pytest.raises(tb.InputError, match=advice):
        tb.Regression("y ~ 1", dataset(), name)
