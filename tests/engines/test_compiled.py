"""The compiled density against the Pyro model on the original rows, in value and gradient."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import torchbayes as tb
from tests.simulate import dataset, left_side, run_pilot
from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.engines.native.level_table import TILE, merge_levels
from torchbayes.engines.native.row_kernel import BLOCK
from torchbayes.engines.torch.traced import TorchDensity
from torchbayes.families import FAMILIES
from torchbayes.inference.pilot.joining import join
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro

POPULATION = ["1", "x", "f", "x * f", "0 + f", "0 + Intercept + z", "x + offset(z)"]
GROUPS = ["(1 | g)", "(x | g)", "(x + z | g)", "(x || g)", "(0 + f | g)", "(1 | g) + (0 + x + z | g)"]
MORE_GROUPS = ["", "(1 | h)", "(z | h)", "(1 | h / k)", "(1 | h) + (x | k)"]
LOCATIONS = [
    "normal(0, 2)",
    "student_t(4, 0.1, 1)",
    "cauchy(0, 1)",
    "uniform(-3, 4)",
    "logistic(0, 1)",
    "gamma(2, 2)",
]
SCALES = [
    "exponential(1)",
    "normal(1, 2)",
    "lognormal(0, 1)",
    "uniform(0.05, 5)",
    "inv_gamma(3, 2)",
    "beta(2, 2)",
]


def points_near_the_mode(pilot, count=3, sds=0.7):
    return pilot.geometry.unwhiten(sds * np.random.default_rng(0).normal(size=(count, pilot.density.size)))


def assert_matches_pyro(model):
    """In stages, and with joint blocks where it can have them."""
    staged = run_pilot(model.program)
    for pilot in filter(None, [staged, join(staged, budget=100_000)]):
        assert_pilot_matches_pyro(pilot, model)


def assert_pilot_matches_pyro(pilot, model, points=None):
    points = points_near_the_mode(pilot) if points is None else points
    reference = TorchDensity(
        PyroProgram(model.pyro_model),
        StructuredCoordinates(pilot.structure).constrain_sampled,
        points.shape[1],
    )
    expected = reference.evaluate(torch.tensor(points)).numpy()
    values, gradients = pilot.density(points)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(values, expected[:, 0], rtol=1e-9, atol=1e-8)
    np.testing.assert_allclose(*map(pilot.geometry.whiten_gradient, (gradients, expected[:, 1:])), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(pilot.density.without_gradients(points)[0], expected[:, 0], rtol=1e-9, atol=1e-8)


@settings(max_examples=60)
@given(
    family=st.sampled_from(["gaussian", "lognormal", "bernoulli", "poisson"]),
    terms=st.tuples(*map(st.sampled_from, (POPULATION, GROUPS, MORE_GROUPS))),
    is_weighted=st.booleans(),
    location=st.sampled_from(LOCATIONS),
    scale=st.sampled_from(SCALES),
    eta=st.sampled_from([0.7, 1, 3]),
    rows=st.sampled_from([40, 300]),
)
def test_generated_models(family, terms, is_weighted, location, scale, eta, rows):
    formula = f"y{' | weights(w)' * is_weighted} ~ {' + '.join(filter(None, terms))}"
    data = dataset(family, rows).round({"x": 0, "z": 0})
    priors = {"b": location} if terms[0] != "1" else {}
    model = tb.Regression(formula, data, family, priors=priors | {"sd": scale})
    if "cor" in model.program.sites.keys:
        model = model.update(priors=priors | {"sd": scale, "cor": f"lkj({eta})"})
    assert_matches_pyro(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_near_the_mode_and_ten_sds_out(family):
    model = tb.Regression(f"{left_side(family)} ~ x + f + (1 | g)", dataset(family, 300), family)
    pilot = run_pilot(model.program)
    assert_pilot_matches_pyro(pilot, model, np.vstack([points_near_the_mode(pilot, 2, sds) for sds in (0.7, 10)]))


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y | se(s) ~ x + (1 | g)"),
        ("gaussian", "y | se(s, sigma = TRUE) ~ x + (1 | g)"),
        ("gaussian", "y ~ 0 + (1 | g)"),
        ("lognormal", "y | cens(c) + weights(w) ~ x + (1 | g)"),
        ("gaussian", ["y ~ f + (1 | g)", "sigma ~ f + (1 | g) + (1 | h)"]),
        ("student", ["y ~ x", "nu ~ z", "sigma ~ (x | g)"]),
        ("negbinomial", ["y ~ x + offset(z)", "shape ~ f"]),
        ("gaussian", "y | trunc(lb = -3, ub = 5 + z) + cens(c) ~ x + (1 | g)"),
        ("zero_inflated_poisson", ["y | trunc(ub = 30) + cens(c) ~ x", "zi ~ z + (1 | g)"]),
        ("zero_inflated_beta_binomial", "y | trials(n + 1) + cens(c) ~ x"),
        ("hurdle_gamma", ["y ~ x + (1 | g)", "hu ~ (1 | h)", "shape ~ z"]),
        ("wiener", ["y | dec(choice) ~ x", "bs ~ f", "bias ~ (1 | g)"]),
        ("cox", "y | cens(c) + trunc(lb = y / 2) ~ x + (1 | g)"),
        ("asym_laplace", ["y ~ x + (1 | g)", "quantile = 0.25"]),
        ("cumulative", ["y | thres(gr = f) ~ x + (1 | g)", "disc ~ 0 + z"]),
        ("cumulative", "y ~ x + cs(z) + (1 | g)"),
        ("sratio", "y ~ x + cs(z + f) + (1 | g)"),
        ("acat", "y | thres(gr = f) ~ x + (1 | g)"),
        ("categorical", ["y ~ x + (1 | g)", "mu3 ~ z + (z | h)"]),
        ("dirichlet", ["cbind(y1, y2, y3) ~ x", "phi ~ z + (1 | g)"]),
    ],
)
def test_additions_and_distributional_formulas(family, formula):
    assert_matches_pyro(tb.Regression(formula, dataset(family, 600), family))


@pytest.mark.parametrize("family", ["gaussian", "student", "shifted_lognormal", "bernoulli", "gamma", "cumulative"])
def test_points_far_in_the_tails(family):
    """Ten posterior sds out in every coordinate, or sds and correlations at their extremes."""
    model = tb.Regression(f"{left_side(family)} ~ x + mo(k) + (x + z | g) + (1 | h)", dataset(family, 300), family)
    staged = run_pilot(model.program)
    for pilot in (staged, join(staged, budget=100_000)):
        points = points_near_the_mode(pilot, 4, sds=10)
        where, extremes = pilot.structure.coordinates.positions, np.tile(pilot.geometry.centre, (2, 1))
        extremes[0, where["sd_g__x"]], extremes[1, where["L_g"]] = -25, [5, -5, 3]
        if pilot.structure.blocks:
            # A joint block inverts the covariance, and so loses digits as that nears singular.
            points[:, where["L_g"]], extremes[1, where["L_g"]] = points[:, where["L_g"]].clip(-2, 2), [3, -3, 2]
        assert_pilot_matches_pyro(pilot, model, np.vstack([points, extremes]))


@pytest.mark.parametrize("mean", [2000, -40])
@pytest.mark.parametrize(
    ("family", "term"), [("gaussian", "year | g"), ("poisson", "z + year | g"), ("gaussian", "year || g")]
)
def test_a_slope_on_a_predictor_far_from_zero(family, term, mean):
    data = dataset(family, 300).assign(year=lambda rows: mean + 3 * rows["x"])
    model = tb.Regression(f"y ~ year + ({term}) + (1 | h)", data, family)
    assert run_pilot(model.program).structure.coordinates.triangles
    assert_matches_pyro(model)


def test_a_joint_block_before_two_large_factors():
    data = dataset("bernoulli", 3000).assign(a=np.arange(3000) // 4, b=np.arange(3000) * 7 % 701)
    model = tb.LogisticRegression("y ~ x + (1 | h / k) + (1 | a) + (1 | b)", data)
    pilot = join(run_pilot(model.program), budget=100_000)
    assert [len(term.rows) for term in pilot.structure.blocks[0].terms] == [5, 15]
    assert_pilot_matches_pyro(pilot, model)


def test_integrating_out_is_exact_at_any_effects():
    """compiled(θ) = pyro(θ, u) - log q(u | θ), not only at the mean of u."""
    model = tb.LinearRegression("y ~ x + (x + z | g) + (1 | h)", dataset())
    pilot, program = run_pilot(model.program), PyroProgram(model.pyro_model)
    coordinates, point = StructuredCoordinates(pilot.structure), points_near_the_mode(pilot)[0]
    for noise in np.random.default_rng(1).normal(size=(3, coordinates.size - len(point))):
        values, log_jacobian = coordinates.constrain(torch.tensor(np.concatenate([point, noise])))
        log_q = -0.5 * (noise**2 + math.log(2 * math.pi)).sum()
        with isolated_pyro():
            expected = float(program.log_joint(values) + log_jacobian) - log_q
        assert pilot.density(point[None])[0][0] == pytest.approx(expected, abs=1e-9)


def test_effects_are_those_of_the_pyro_model():
    program = tb.LogisticRegression("y ~ x + (x | g) + (1 | h)", dataset("bernoulli")).program
    pilot = run_pilot(program)
    points = points_near_the_mode(pilot)
    coordinates = StructuredCoordinates(pilot.structure)
    values, _ = coordinates.constrain(torch.tensor(points))
    np.testing.assert_allclose(coordinates.unconstrain(values), points, atol=1e-10)
    effects = pilot.density.effects(points[None].copy(), seed=np.random.SeedSequence(0))
    for found, term in zip(effects, program.sites.groups, strict=True):
        np.testing.assert_allclose(found[0], values[term.standard_site] @ term.scale_factor(values).mT, atol=1e-12)


@pytest.mark.parametrize("terms", ["(1 | a) + (1 | b)", "(x + z | a) + (x | b)"])
def test_a_sparse_coupling(terms):
    """The second has more than one band of rows."""
    data = dataset(rows=3000).assign(a=np.arange(3000) // 2, b=np.arange(3000) * 7 % 400)
    assert_matches_pyro(tb.LinearRegression(f"y ~ x + {terms}", data))


def unbalanced(family, rows, levels):
    """Levels of `a` have from one row to hundreds. They are nested in `parent`, and crossed with the rest."""
    rng = np.random.default_rng(2)
    shares = rng.lognormal(0, 1.5, levels)
    a = rng.permutation(np.concatenate([np.arange(levels), rng.choice(levels, rows - levels, p=shares / shares.sum())]))
    return dataset(family, rows).assign(a=a, parent=a // 7, row=np.arange(rows))


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("bernoulli", "y ~ x + z + (1 | a)"),
        ("poisson", "y | weights(w) ~ x + offset(z) + (x | a) + (z | parent) + (x | h)"),
        ("poisson", "y ~ x + (1 | row) + (1 | a)"),
        ("cumulative", "y ~ x + (1 | a)"),
        ("lognormal", "y | cens(c) + weights(w) ~ x + (x | a) + (1 | h)"),
        ("gaussian", ["y ~ x + (1 | g)", "sigma ~ z + (1 | a)"]),
    ],
)
def test_many_blocks_of_unbalanced_levels(family, formula):
    """Weights of zero leave some levels with no rows."""
    assert_matches_pyro(tb.Regression(formula, unbalanced(family, 5003, 1100), family))


@pytest.mark.parametrize("rows", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_rows_that_end_around_the_end_of_a_block(rows):
    data = dataset("bernoulli", rows).assign(a=np.arange(rows) % 8)
    assert_matches_pyro(tb.LogisticRegression("y ~ x + (x | a)", data))


def test_rows_that_are_all_alike():
    data = dataset("poisson", 20).assign(y=3)
    assert_matches_pyro(tb.Regression("y ~ 1", data, "poisson"))


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y ~ x + (x + z | a)"),
        ("gaussian", "y | weights(w) ~ x + (x | a) + (1 | parent) + (z | h)"),
        ("bernoulli", "y ~ x + (x + z | a) + (x | parent)"),
    ],
)
@pytest.mark.parametrize("levels", [TILE, 2 * TILE + 3])
def test_many_tiles_of_levels(family, formula, levels):
    assert_matches_pyro(tb.Regression(formula, unbalanced(family, 4000, levels), family))


def repeated_measures(levels, seed=3):
    """Most levels have one of a few designs. A third of a day makes their sums depend on the order of the rows."""
    rng = np.random.default_rng(seed)
    data = dataset(rows=6 * levels).assign(a=np.arange(6 * levels) // 6, day=(np.arange(6 * levels) % 6 - 2.5) / 3)
    data["y"] += rng.normal(size=levels)[data["a"]]
    return data[rng.random(len(data)) > 0.1]


@pytest.mark.parametrize(
    "formula",
    ["y ~ x + f + (1 | a)", "y ~ x + day + (day | a)", "y | weights(w) ~ 0 + (1 | a)", "y | weights(w) ~ (day | a)"],
)
def test_levels_that_are_merged(formula):
    model = tb.LinearRegression(formula, repeated_measures(1500))
    stage = run_pilot(model.program).structure.integrated
    merged, repeats = merge_levels(stage)
    assert merged.shape[1] < stage.shape[1] == merged.shape[1] + repeats.sum()
    assert_matches_pyro(model)


def test_precisions_that_differ_by_rounding_are_merged():
    data = dataset(rows=1200).assign(a=np.arange(1200) // 6, day=(np.arange(1200) % 6 - 2.5) / 3)
    stage = run_pilot(tb.LinearRegression("y ~ x + (day | a)", data).program).structure.integrated
    assert np.unique(stage.precision[0, 1]).size > 1
    assert len(merge_levels(stage)[1]) == 1


@pytest.mark.parametrize("term", ["1", "day"])
def test_integrated_effects_are_drawn_from_their_conditional_on_any_number_of_cores(term, monkeypatch):
    """For an odd number of levels, which are merged in the density, and span two tiles."""
    monkeypatch.setattr("torchbayes.engines.native.compiled._EFFECTS_PER_CALL", 10_000)
    pilot = run_pilot(tb.LinearRegression(f"y ~ x + ({term} | a)", repeated_measures(TILE + 1)).program)
    points = np.tile(pilot.geometry.centre, (2, 100, 1))
    (effects,), (again,) = (
        pilot.density.effects(points.copy(), seed=np.random.SeedSequence(0), cores=cores) for cores in (1, 3)
    )
    np.testing.assert_array_equal(effects, again)

    coordinates, (sites,) = StructuredCoordinates(pilot.structure), pilot.structure.program.sites.groups
    values, _ = coordinates.globals.constrain(torch.tensor(points.reshape(200, -1)))
    drawn = torch.tensor(effects.reshape(200, *effects.shape[2:]))
    values[sites.standard_site] = drawn @ torch.linalg.inv(sites.scale_factor(values)).mT
    noise = coordinates.unconstrain(values)[:, pilot.density.size :].numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4
    assert np.abs(noise.mean(axis=0)).max() < 5.5 / math.sqrt(200)
    correlations = np.corrcoef(noise.T)[np.triu_indices(noise.shape[1], 1)]
    assert np.abs(correlations).max() < 6.5 / math.sqrt(200)


@pytest.mark.parametrize("far", [0, 1e7])
def test_a_response_far_from_zero(far):
    """Only near zero can the offset be folded into the coefficients. The posterior just moves with the response."""
    data = dataset("student", 600)
    near, moved = (
        run_pilot(tb.Regression("y ~ x + (1 | g)", data.assign(y=data["y"] + by), "student", priors=priors).program)
        for by in (1, far)
        for priors in [{"Intercept": f"normal({by}, 1)"}]
    )
    heights = [pilot.density(pilot.geometry.centre[None])[0][0] for pilot in (near, moved)]
    assert heights[0] == pytest.approx(heights[1], abs=1e-3)
