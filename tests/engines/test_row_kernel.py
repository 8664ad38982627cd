import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, THRESHOLDS, censorable, each, make_case
from torchbayes.engines.native.row_kernel import BLOCK, row_kernel
from torchbayes.families import LINKS, get_family

UNTOUCHED = 123.0
EACH_LINK_ONCE = [
    next(family for family in EVERY_LINK if family.link is link and family.discrete)
    for link in LINKS.values()
    if link.name != "inverse"
] + [get_family("gamma", "inverse"), get_family("cumulative", "cloglog")]
COMPILED = list(dict.fromkeys(DEFAULT_LINK + EACH_LINK_ONCE))


def run_kernel(case, weights):
    rows, parameters = len(case.y), case.parameters
    if case.family.response_kind == "ordinal":
        padded = np.concatenate([[50.0], THRESHOLDS, [-50.0]])
        parameters = [padded[case.y.astype(int) - 1], padded[case.y.astype(int)]]
    inputs, slopes = np.full((3, BLOCK), np.nan), np.full((3, BLOCK), UNTOUCHED)
    inputs[: case.family.num_inputs, :rows] = [case.eta, *parameters]
    arrays = (case.y, case.known, weights, case.censoring, case.upper, inputs, slopes)
    pointers = (None if x is None else x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for x in arrays)
    return row_kernel(case.family, censored=case.censoring is not None).ctypes(rows, *pointers, None, 2), slopes


def assert_matches_torch(case):
    rows, count = len(case.y), case.family.num_inputs
    weights, inputs = np.linspace(0.5, 3, rows), case.tensors()
    expected = case.log_prob(*inputs) @ torch.tensor(weights)
    expected_slopes = [slope.numpy() for slope in torch.autograd.grad(expected, inputs)]
    if case.family.response_kind == "ordinal":
        padded = np.pad(expected_slopes.pop(), [(0, 0), (1, 1)])
        expected_slopes += [padded[range(rows), case.y.astype(int) - back] for back in (1, 0)]
    value, slopes = run_kernel(case, weights)
    assert np.isfinite(value)
    assert_allclose(value, expected.item(), rtol=1e-12)
    assert_allclose(slopes[:count, :rows], expected_slopes, rtol=1e-9, atol=1e-11, equal_nan=False)
    assert np.all(slopes[:, rows:] == UNTOUCHED)
    assert np.all(slopes[count:] == UNTOUCHED)


@each(COMPILED)
def test_kernel_matches_torch(family):
    for rows in (1, 13, BLOCK):
        assert_matches_torch(make_case(family, rows))


@each(censorable(DEFAULT_LINK))
def test_censored_kernel_matches_torch(family):
    assert_matches_torch(make_case(family, 43, censored=True))


@each([family for family in COMPILED if family.link.limits == family.mu_range or family.link.limits == (0, 1)])
def test_kernel_matches_torch_far_out_and_at_zero(family):
    case = make_case(family, 45)
    case.eta = np.resize([-45.0, -8.0, 0.0, 8.0, 45.0], 45)
    assert_matches_torch(case)


@each(DEFAULT_LINK)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_cannot_be_computed_spoils_the_sum_unless_its_weight_is_zero(family, bad):
    case, weights = make_case(family), np.ones(13)
    row = np.flatnonzero(family.separable_ends(case.response()) != 1)[0]
    case.eta[row] = bad
    assert not run_kernel(case, weights)[0] > -1e300
    weights[row] = 0
    value, slopes = run_kernel(case, weights)
    assert_allclose(value, np.delete(case.log_prob().detach().numpy(), row).sum())
    assert_array_equal(slopes[: family.num_inputs, row], 0)


def test_a_later_process_finds_the_vectorised_kernel_in_the_cache(tmp_path):
    script = (
        "from torchbayes.engines.native.row_kernel import row_kernel; from torchbayes.families import get_family\n"
        "kernel = row_kernel(get_family('bernoulli'), censored=False)\n"
        "print(kernel.cache_hits, kernel.inspect_llvm())"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert (first.stdout.split()[0], second.stdout.split()[0]) == ("0", "1")
    assert re.search(r"fdiv .*<8 x double>", first.stdout)
    assert not re.search(r"call .*@(llvm\.)?(exp|log|log1p)\b", first.stdout)
