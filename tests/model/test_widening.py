"""brms's default priors are kept where they are weak for the data, and widened where they are not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb
from tests.simulate import dataset, left_side
from torchbayes.families import FAMILIES
from torchbayes.model.projection import Block, least_squares, population_block

ROWS = 120
_rng = np.random.default_rng(0)
X, NOISE, WAIT = _rng.normal(size=ROWS), _rng.normal(size=ROWS), _rng.exponential(size=ROWS)
TABLE = pd.DataFrame({"x": X, "g": np.arange(ROWS) % 12, "h": _rng.integers(0, 7, ROWS), "row": np.arange(ROWS)})
TABLE = TABLE.assign(pair=TABLE["row"] // 2, tiny=X / 1000, year=2000 + 3 * X, positive=np.exp(X), rare=X > 1)
G, H, PAIR = (_rng.normal(size=ROWS)[TABLE[name]] for name in ("g", "h", "pair"))
SHARES = _rng.random(ROWS)
TIMES = 400 + 50 * NOISE + 300 * WAIT


def gamma(mean, shape):
    return stats.gamma.ppf(SHARES, shape, scale=mean / shape)


def beta(mean, phi):
    return stats.beta.ppf(SHARES, mean * phi, (1 - mean) * phi)


def counts(mean, shape):
    return stats.nbinom.ppf(SHARES, shape, shape / (shape + mean))


def widened(formula, y, family="gaussian", link=None, data=TABLE, **options):
    table = tb.Regression(formula, data.assign(y=y), family, link, **options).prior_summary()
    return table.loc[table["source"] == "widened default", "prior"].to_dict()


CASES = {
    "milliseconds": ("beta", "y ~ 1", TIMES, "exgaussian"),
    "milliseconds that look normal": ("beta", "y ~ 1", 400 + 100 * NOISE, "exgaussian"),
    "seconds": ("", "y ~ 1", TIMES / 1e3, "exgaussian"),
    "tiny times": ("", "y ~ 1", TIMES / 1e8, "exgaussian"),
    "milliseconds under a formula": ("Intercept_beta", ["y ~ 1", "beta ~ x"], TIMES, "exgaussian"),
    "tiny times under a formula": ("Intercept_beta", ["y ~ 1", "beta ~ x"], TIMES / 1e8, "exgaussian"),
    "middling times under a formula": ("", ["y ~ 1", "beta ~ x"], TIMES / 30, "exgaussian"),
    "ordinary shape": ("", "y ~ x + (1 | g)", gamma(np.exp(X + G), 40), "gamma"),
    "large shape": ("shape", "y ~ 1", gamma(5, 1e3), "gamma"),
    "shape given x": ("shape", "y ~ x", gamma(np.exp(X), 1e4), "gamma"),
    "shape without x": ("", "y ~ 1", gamma(np.exp(X), 1e4), "gamma"),
    "shape given an offset": ("shape", "y ~ offset(x)", gamma(np.exp(X), 1e4), "gamma"),
    "shape given crossed groups": ("shape", "y ~ year + (year | g) + (1 | h)", gamma(np.exp(G * X + H), 1e6), "gamma"),
    "shape given pairs": ("shape", "y ~ (x | pair)", gamma(np.exp(PAIR), 1e4), "gamma"),
    "an effect for each row": ("", "y ~ (1 | row)", gamma(1, 4), "gamma"),
    "shape under the inverse link": ("shape", "y ~ positive", gamma(1 / (1 + np.exp(X)), 1e4), "gamma", "inverse"),
    "shape with censoring": ("shape", "y | cens(rare) ~ x", np.where(X > 1, 2, gamma(np.exp(X), 1e4)), "gamma"),
    "ordinary phi": ("", "y ~ x", beta(special.expit(X), 30), "beta"),
    "phi given groups": ("phi", "y ~ x + (1 | g)", beta(special.expit(X + G), 1e5), "beta"),
    "phi of small shares": ("phi", "y ~ x", beta(special.expit(X - 6), 1e4), "beta"),
    "clumped counts": ("shape", "y ~ x", counts(np.exp(3 + X / 2), 0.05), "negbinomial"),
    "counts that differ by group": ("", "y ~ (1 | g)", counts(np.exp(3 * G), 5), "negbinomial"),
    "softplus": ("Intercept sd_g__Intercept", "y ~ (1 | g)", 500 + 80 * G + NOISE, "gaussian", "softplus"),
    "most values equal": ("Intercept sigma", "y ~ 1", np.where(SHARES < 0.65, 0, 1000 + 300 * NOISE)),
    "a large effect in few rows": ("", "y ~ rare", 100 + 1000 * (X > 1) + 10 * NOISE),
    "skewed": ("", "y ~ x + (1 | g)", 300 * np.exp(0.7 * NOISE)),
    "outliers under student": ("", "y ~ (1 | g)", np.where(X > 0.5, 2000, 0) + 30 * NOISE, "student"),
    "a slope in tiny units": ("sd_g__tiny", "y ~ tiny + (tiny | g)", 20 * (G * X + NOISE)),
    "ordinal slope": ("sd_g__tiny", "y ~ (tiny | g)", 1 + np.digitize(G * X + NOISE, [-1, 1]), "cumulative"),
    "a slope of a rare dummy": ("", "y ~ rare + (rare | g)", 30 * G + 20 * NOISE),
    "a slope on a calendar year": ("", "y ~ year + (year | g)", 20 * (G * X + NOISE)),
    "a constant": ("", "y ~ x", 3.0, "gamma"),
    "an exact fit": ("", "y ~ x", np.exp(X), "gamma"),
}  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_just_the_priors_that_fight_the_data_are_widened(case):
    assert list(widened(*case[1:])) == case[0].split()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_data_keep_the_priors_of_brms(family):
    model = tb.Regression(f"{left_side(family)} ~ x + f + (x | g) + (1 | h)", dataset(family), family)
    assert set(model.prior_summary()["source"]) == {"default"}


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_the_posterior_of_beta_is_the_same_in_any_unit(unit):
    """By quadrature, against a flat prior, with the mean and sigma at their true values."""
    sites = tb.Regression("y ~ 1", TABLE.assign(y=TIMES * unit), "exgaussian").program.sites
    grid = np.linspace(150, 600, 400)
    likelihood = special.softmax(stats.exponnorm.logpdf(TIMES[:, None], grid / 50, 400, 50).sum(axis=0))
    posterior = likelihood * np.exp(sites.likelihood.blocks[1].prior.log_density(grid * unit))
    assert_allclose(np.average(grid, weights=posterior), np.average(grid, weights=likelihood), rtol=0.002)


@pytest.mark.parametrize("shape", [1, 30, 100, 300, 1e4, 1e8])
def test_the_prior_of_shape_never_pulls_by_much_over_a_quarter_of_an_sd(shape):
    """By quadrature, against a prior that is flat on the logarithm."""
    y = gamma(np.exp(X), shape)
    prior = tb.Regression("y ~ x", TABLE.assign(y=y), "gamma").program.sites.likelihood.blocks[0].prior
    grid = shape * np.exp(np.linspace(-2, 2, 400))
    likelihood = special.softmax(stats.gamma.logpdf((y / np.exp(X))[:, None], grid, scale=1 / grid).sum(axis=0))
    posterior = special.softmax(np.log(likelihood) + prior.log_density(grid) + np.log(grid))
    mean = likelihood @ grid
    assert abs(posterior @ grid - mean) < 0.3 * np.sqrt(likelihood @ (grid - mean) ** 2)


def test_models_of_one_response_share_a_widened_prior_as_a_bayes_factor_needs():
    y = TIMES + 3000 * X
    assert widened("y ~ 1", y, "exgaussian") == widened("y ~ x", y, "exgaussian") == {"beta": "gamma(1, 1e-05)"}


def test_weights_count_as_repeats():
    table = pd.DataFrame({"y": [99.0, 100, 101, 5], "n": [1, 200, 1, 0]})
    rows = table.loc[table.index.repeat(table["n"])]
    expected = {"shape": "gamma(0.01, 1e-08)"}
    assert widened("y | weights(n) ~ 1", table["y"], "gamma", data=table) == expected
    assert widened("y ~ 1", rows["y"].to_numpy(), "gamma", data=rows) == expected


def test_a_widened_prior_is_shown_and_a_prior_of_the_user_is_never_widened():
    model = tb.Regression("y ~ 1", TABLE.assign(y=TIMES), "exgaussian")
    assert " ".join(str(model).splitlines()[-1].split()) == "beta ~ gamma(1, 0.0001) (widened default)"
    own = model.update(priors={"beta": "gamma(1, 0.1)"}).prior_summary()
    assert own.loc["beta"].tolist() == ["gamma(1, 0.1)", "user"]


def test_the_projection_is_that_of_dense_least_squares():
    program = tb.Regression("y ~ year + (year | g) + (1 | h)", TABLE.assign(y=NOISE)).program
    mu, roots = program.design.predictors[0], np.sqrt(WAIT)
    blocks = [population_block(mu, WAIT), *(Block(term.matrix, WAIT, term) for term in mu.groups)]
    dense = np.hstack([np.eye(12)[TABLE["g"]], np.eye(12)[TABLE["g"]] * X[:, None], np.eye(7)[TABLE["h"]]])
    expected = dense @ np.linalg.lstsq(dense * roots[:, None], NOISE * roots)[0]
    assert [block.rank for block in blocks] == [2, 24, 7]
    assert_allclose(least_squares(blocks, NOISE, WAIT), expected, atol=2e-3)
