"""The compiled executor of a tape, against torch on the same portable arithmetic."""

from functools import cache

import numpy as np
import pytest
import torch
from numba import types
from numpy.testing import assert_allclose

from tests.priors.test_prior import EXAMPLES
from torchbayes.engines.native.kernels.tape import run_backward, run_forward, tape_workspace
from torchbayes.numerics import ops
from torchbayes.numerics.native import c_function, vector_at
from torchbayes.numerics.tape import Recorder
from torchbayes.priors import parse_prior

POINTER = types.CPointer(types.float64)
UNARY = ["exp", "expm1", "log", "log1p", "sqrt", "log_sigmoid", "tanh", "absolute"]


def _run_a_tape(address, point, size, seeds, count, gradients):
    run_forward(address, vector_at(point, size))
    for slot in range(count):
        gradients[slot] = seeds[slot]
    run_backward(address)


@cache
def runner():
    return c_function(_run_a_tape, types.void(types.int64, POINTER, types.int64, POINTER, types.int64, POINTER)).ctypes


def assert_matches_torch(function, point):
    """`function` takes (1, size) to (1,)."""
    point, recorder = np.array(point, float), Recorder(len(point))
    steps, ((slot,),) = recorder.finish([function(recorder.inputs)])
    tape = tape_workspace(steps)
    seeds = np.eye(len(tape.struct.values))[slot]
    first, second, third = (each.ctypes.data_as(runner().argtypes[1]) for each in (point, seeds, tape.struct.gradients))
    runner()(tape.address, first, len(point), second, len(seeds), third)
    x = torch.tensor(point[None], requires_grad=True)
    expected = function(x)
    assert tape.struct.values[slot] == pytest.approx(expected.item(), rel=1e-13)
    assert_allclose(tape.struct.gradients[1 : 1 + len(point)], torch.autograd.grad(expected, x)[0][0], rtol=1e-12)
    return steps


@pytest.mark.parametrize("name", UNARY)
def test_each_step(name):
    function = getattr(ops, name)
    assert_matches_torch(
        lambda x: (function(x[:, :2]) / (3 - x[:, 1:]) - 2 / x[:, :2] * x[:, 1:]).sum(-1), [0.3, 1.7, -2]
    )


def test_long_runs_of_each_step_are_taken_a_vector_at_a_time():
    def function(x):
        parts = [getattr(ops, name)(x[:, 1:]) for name in UNARY]
        return sum(ops.total((part - 9) / x[:, :1] * (x[:, :-1] + part)) for part in parts) + x.cumsum(-1)[:, -1]

    steps = assert_matches_torch(function, np.linspace(0.5, 2, 102))
    assert np.diff(steps.runs)[::2].sum() > 0.85 * len(steps.codes)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_each_prior(kind):
    prior = parse_prior(EXAMPLES[kind][0])
    assert_matches_torch(lambda x: prior.log_kernel(x).sum(-1) + x[:, 0], [1e-3, 0.3, 0.99])


def test_moving_numbers_constants_and_unused_results_leave_no_steps():
    def function(x):
        ops.exp(x)
        moved = ops.pad(ops.stack([x[:, 2], x[:, 0]]), before=1)
        return (2 * moved[:, 1] - 1) * (moved[:, 2] / 3 + moved[:, 0])

    assert len(assert_matches_torch(function, [1.0, 2.0, 3.0]).codes) == 1


def test_a_location_far_from_zero_costs_no_digits():
    assert_matches_torch(lambda x: parse_prior("normal(1e12, 0.01)").log_kernel(x[:, 0]), [1e12 + 2**-5])


def test_an_operation_outside_the_set_is_refused_by_name():
    with pytest.raises(TypeError, match="no step for lgamma"):
        ops.lgamma(Recorder(1).inputs)
