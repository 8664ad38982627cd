"""Every portable function, on each of its three back ends, against mpmath or SciPy."""

from functools import cache

import mpmath as mp
import numba
import numpy as np
import pytest
import torch
from numba import types
from numba.extending import intrinsic
from numpy.testing import assert_allclose, assert_array_equal

from torchbayes.numerics import ops, special, tails
from torchbayes.numerics.lanes import WORD, Lanes, strides


@cache
def compile_on_lanes(function, arity):
    @intrinsic
    def loop(typing_context, count, source, target):
        def generate(context, builder, signature, values):
            size = values[0]
            inputs, outputs = (context.make_array(source)(context, builder, array).data for array in values[1:])
            with strides(builder, size, 4) as (start, live):
                at = [[builder.add(start, builder.mul(size, WORD(k)))] for k in range(arity + 1)]
                result = function(*(live.load(builder.gep(inputs, at[k])).as_input(k) for k in range(arity)))
                for offset, part in zip(at, [result, *map(result.derivative, range(arity))], strict=True):
                    live.store(builder.gep(outputs, offset), part)
            return context.get_dummy_value()

        return types.none(count, source, target), generate

    return numba.njit(lambda *arguments: loop(*arguments), fastmath={"contract", "reassoc", "nsz"})


def on_lanes(function, arguments):
    results = np.empty((len(arguments) + 1, arguments.shape[1]))
    compile_on_lanes(function, len(arguments))(arguments.shape[1], np.ascontiguousarray(arguments), results)
    return results[0], results[1:]


def on_tensors(function, arguments):
    inputs = torch.tensor(arguments, requires_grad=True)
    result = function(*inputs)
    result.sum().backward()
    return result.detach().numpy(), inputs.grad.numpy()


def exactly(function, arguments):
    """Values, and derivatives by central differences, in arithmetic of 60 digits."""
    values, derivatives = [], []
    with mp.workdps(60):
        for column in arguments.T:
            point = mp.matrix(column.tolist())
            steps = [mp.eye(len(point))[:, k] * (abs(x) or 1) * mp.mpf("1e-20") for k, x in enumerate(point)]
            values.append(function(*point))
            derivatives.append([(function(*point + h) - function(*point - h)) / (2 * mp.norm(h)) for h in steps])
    return np.array(values, float), np.array(derivatives, float).T


def signed(magnitudes):
    return np.concatenate([-magnitudes, [0.0], magnitudes])


def exact_log_ndtr(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


ANYWHERE = np.concatenate([signed(np.geomspace(1e-12, 700, 50)), np.linspace(-3, 3, 61)])
POSITIVE = np.concatenate([np.geomspace(1e-100, 1e100, 41), np.linspace(0.05, 12, 120)])
# Each function, its exact form, where to try it, and the absolute error allowed beside its zeros.
ELEMENTARY = {
    "sin": (ops.sin, mp.sin, ANYWHERE, 1e-15),
    "cos": (ops.cos, mp.cos, ANYWHERE, 1e-15),
    "arctan": (ops.arctan, mp.atan, ANYWHERE, 0),
    "i0e": (ops.i0e, lambda x: mp.exp(-x) * mp.besseli(0, x), np.geomspace(1e-9, 1e7, 200), 0),
    "exp": (ops.exp, mp.exp, ANYWHERE, 0),
    "expm1": (ops.expm1, mp.expm1, ANYWHERE[ANYWHERE > -50], 0),
    "log": (ops.log, mp.log, np.append(POSITIVE, 1 + signed(np.geomspace(1e-15, 0.1, 9))), 0),
    "log1p": (ops.log1p, mp.log1p, np.append(POSITIVE, -np.geomspace(1e-20, 0.999999, 30)), 0),
    "sqrt": (ops.sqrt, mp.sqrt, POSITIVE, 0),
    "log_sigmoid": (ops.log_sigmoid, lambda x: -mp.log1p(mp.exp(-x)), ANYWHERE, 0),
    "log_ndtr": (ops.log_ndtr, exact_log_ndtr, np.append(ANYWHERE[ANYWHERE < 8], [-1e5]), 0),
    "lgamma": (ops.lgamma, mp.loggamma, POSITIVE, 1e-14),
    "erfcx": (ops.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), np.append(ANYWHERE[ANYWHERE > 1e-9], 0), 0),
    "arccot": (ops.arccot, mp.acot, POSITIVE[POSITIVE > 1e-20], 0),
    "log1m_exp": (special.log1m_exp, lambda x: mp.log1p(-mp.exp(x)), ANYWHERE[ANYWHERE < 0], 0),
    "log_softplus": (special.log_softplus, lambda x: mp.log(mp.log1p(mp.exp(x))), ANYWHERE, 1e-15),
}


@pytest.mark.parametrize("name", ELEMENTARY)
def test_compiled_functions_and_their_derivatives_are_accurate(name):
    function, exact, points, near_zero = ELEMENTARY[name]
    value, derivative = on_lanes(function, points[None])
    expected, expected_derivative = exactly(exact, points[None])
    assert_allclose(value, expected, rtol=2e-14, atol=near_zero)
    assert_allclose(derivative, expected_derivative, rtol=1e-12, atol=near_zero)
    assert_allclose(function(points), expected, rtol=2e-14, atol=near_zero)
    assert_allclose(function(torch.tensor(points)), expected, rtol=2e-14, atol=near_zero)


@pytest.mark.parametrize("name", ELEMENTARY)
def test_compiled_functions_agree_with_numpy_at_the_edges(name):
    function = ELEMENTARY[name][0]
    points = np.array([np.nan, np.inf, 0.0, 5e-324, 1e-310, 709.7, 710.0, 1e300])
    if name == "lgamma":
        points = np.delete(points, [3, 4])  # SciPy overflows there.
    elif name in ("sin", "cos"):
        points = points[:-1]  # No angle is known to a turn out there.
    elif name not in ("erfcx", "arccot", "i0e"):
        points = np.append(points, [-np.inf, -1.0, -2.0, -720.0, -746.0, -1e300])
    with np.errstate(all="ignore"):
        assert_allclose(on_lanes(function, points[None])[0], function(points), rtol=1e-13, atol=1e-307)


def test_log_factorial_is_right_on_both_sides_of_its_table():
    counts = np.append(np.arange(600.0), [1e6, 1e15])
    assert_allclose(on_lanes(ops.log_factorial, counts[None])[0], ops.lgamma(counts + 1), rtol=1e-14)


def clamp(x):
    return ops.maximum(ops.minimum(x, 1.0), -1.0)


@pytest.mark.parametrize("evaluate", [on_lanes, on_tensors])
def test_clamps_keep_nan(evaluate):
    assert_array_equal(evaluate(clamp, np.array([[np.nan, -3, 0.5, 3]]))[0], [np.nan, -1, 0.5, 1])


def test_branching_on_a_compiled_value_is_refused():
    with pytest.raises(TypeError, match="where"):
        bool(Lanes(None, None))


@pytest.mark.parametrize("evaluate", [on_lanes, on_tensors])
def test_log_gamma_ratio_does_not_cancel(evaluate):
    points = np.array([(a, n) for a in (1e-3, 2.5, 999, 1001, 1e8, 1e20) for n in (0.5, 7, 1e5)]).T
    value, derivatives = evaluate(special.log_gamma_ratio, points)
    expected, expected_derivatives = exactly(lambda a, n: mp.loggamma(a + n) - mp.loggamma(a), points)
    assert_allclose(value, expected, rtol=1e-12)
    assert_allclose(derivatives, expected_derivatives, rtol=1e-10)


def gamma_log_odds(shape, log_x):
    below, above = tails.gamma_tails(shape, log_x)
    return below - above


def exact_gamma_log_odds(shape, log_x):
    x = mp.exp(log_x)
    if x > shape + 1 and shape < 50:
        above = mp.gammainc(shape, x, regularized=True)
        return mp.log((1 - above) / above)
    below = mp.exp(shape * log_x - x - mp.loggamma(shape + 1)) * mp.hyp1f1(1, shape + 1, x, maxterms=10**5)
    return mp.log(below / (1 - below))


def beta_log_odds(a, b, log_odds):
    below, above = tails.beta_tails(a, b, log_odds)
    return below - above


def exact_beta_log_odds(a, b, log_odds):
    if log_odds > mp.log((a + 1) / (b + 1)) + 1e-6:
        return -exact_beta_log_odds(b, a, -log_odds)
    x = 1 / (1 + mp.exp(-log_odds))
    term = total = mp.mpf(1)  # The hypergeometric series of DLMF 8.17.8.
    for k in range(10**5):
        term *= x * (a + b + k) / (a + 1 + k)
        total += term
        if term < mp.mpf("1e-45") * total:
            below = x**a * (1 - x) ** b / (a * mp.beta(a, b)) * total
            return mp.log(below / (1 - below))
    raise ArithmeticError("The series did not converge.")


# Places on both sides of the switch between the tails, and far out; in rough sds of the logarithm.
OFFSETS = (-40, -3, -0.3, -1e-3, 1e-3, 0.3, 1, 3, 6)
GAMMA_POINTS = [(a, np.log(a + 1) + z / np.sqrt(a + 1)) for a in (1e-3, 0.4, 1, 7.5, 300, 1e5) for z in OFFSETS]
BETA_POINTS = [
    (a, b, np.log((a + 1) / (b + 1)) + z * np.sqrt(1 / (a + 1) + 1 / (b + 1)))
    for a, b in [(0.01, 0.02), (0.5, 0.5), (1, 3), (15, 0.5), (0.05, 40), (200, 30), (3000, 5000)]
    for z in OFFSETS
]


@pytest.mark.parametrize(
    ("function", "exact", "points"),
    [(gamma_log_odds, exact_gamma_log_odds, GAMMA_POINTS), (beta_log_odds, exact_beta_log_odds, BETA_POINTS)],
    ids=["gamma", "beta"],
)
def test_incomplete_functions_are_accurate_for_small_and_large_shapes(function, exact, points):
    points = np.array(points).T
    expected, expected_derivatives = exactly(exact, points)
    assert_allclose(function(*points), expected, rtol=1e-9, atol=1e-9)
    for value, derivatives in (on_lanes(function, points), on_tensors(function, points)):
        assert_allclose(value, expected, rtol=1e-9, atol=1e-9)
        assert_allclose(derivatives, expected_derivatives, rtol=1e-7, atol=1e-9)


def test_a_long_array_is_integrated_in_parts_with_the_same_result():
    log_x = np.linspace(-3, 3, 40_000)
    whole = tails.gamma_tails(2.0, log_x).below
    assert_allclose(whole[::400], tails.gamma_tails(2.0, log_x[::400]).below, rtol=1e-13)
