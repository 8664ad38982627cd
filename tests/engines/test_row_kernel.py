import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import torch
from numpy.testing import assert_allclose

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, each, make_case, with_tails
from torchbayes.engines.native.row_kernel import BLOCK, COLUMNS, RowForm, row_kernel
from torchbayes.families import LINKS, get_family
from torchbayes.numerics.lanes import WIDTH

UNTOUCHED = 123.0
EACH_LINK_ONCE = [
    next(family for family in EVERY_LINK if family.link is link) for link in LINKS.values() if link.name != "logm1"
]
COMPILED = list(
    dict.fromkeys([*DEFAULT_LINK, *EACH_LINK_ONCE, get_family("gamma", "inverse"), get_family("binomial", "cloglog")])
)


def run_kernel(case, weights):
    rows, given = len(case.y), [case.eta, *case.parameters]
    # The auxiliary parameters are uniform wherever they can be, as they are in most models.
    form = RowForm(
        case.family if case.censoring is not None else get_family(case.family.name, case.family.link.name),
        (False, *(not np.ptp(each) for each in case.parameters)),
        is_censored=case.censoring is not None,
        has_start=case.bounds.exist,
        has_end=case.bounds.exist,
    )
    inputs, gradients = np.full((len(given), BLOCK), np.nan), np.full((len(given), BLOCK), UNTOUCHED)
    inputs[:, :rows] = given
    data = np.full((len(COLUMNS) + 1, BLOCK), np.nan)
    for line, column in zip(data, (case.known, weights, case.censoring, case.upper, *case.bounds, case.y), strict=True):
        line[:rows] = np.nan if column is None else column
    places = np.arange(len(data))
    pointers = [
        x.ctypes.data_as(ctypes.POINTER(np.ctypeslib.as_ctypes_type(x.dtype)))
        for x in (places, data, data, inputs, gradients)
    ]
    value = row_kernel(form).ctypes(rows, 2, *pointers)
    for line, is_uniform in zip(gradients, form.is_uniform, strict=True):
        assert np.all(line[WIDTH if is_uniform else rows :] == UNTOUCHED)
    return value, [
        line[:WIDTH].sum() if is_uniform else line[:rows]
        for line, is_uniform in zip(gradients, form.is_uniform, strict=True)
    ]


def uniform(case):
    return replace(case, parameters=[np.full(len(each), each.min()) for each in case.parameters])


def assert_matches_torch(case):
    weights, inputs = np.linspace(0.5, 3, len(case.y)), case.tensors()
    expected = case.log_prob(*inputs) @ torch.tensor(weights)
    value, gradients = run_kernel(case, weights)
    assert np.isfinite(value)
    assert_allclose(value, expected.item(), rtol=1e-11)
    for actual, by_row in zip(gradients, torch.autograd.grad(expected, inputs), strict=True):
        assert_allclose(actual, by_row if np.ndim(actual) else by_row.sum(), rtol=1e-8, atol=1e-10, equal_nan=False)


@each(COMPILED)
def test_kernel_matches_torch(family):
    for rows in (1, 13, BLOCK):
        assert_matches_torch(uniform(make_case(family, rows)))


@each(with_tails(DEFAULT_LINK))
def test_censored_and_truncated_kernel_matches_torch(family):
    assert_matches_torch(make_case(family, 43, censored=True, truncated=True))


@each([family for family in COMPILED if family.link.limits == family.mu_range or family.link.limits == (0, 1)])
def test_kernel_matches_torch_far_out_and_at_zero(family):
    case = uniform(make_case(family, 45))
    case.eta = np.resize([-45.0, -8.0, 0.0, 8.0, 45.0], 45)
    assert_matches_torch(case)


@each(DEFAULT_LINK)
def test_a_row_that_cannot_be_computed_spoils_the_sum_unless_its_weight_is_zero(family):
    case, weights = uniform(make_case(family)), np.ones(13)
    row = np.flatnonzero(family.evidence(case.response(), "mu").rows)[0]
    case.eta[row] = np.nan
    assert np.isnan(run_kernel(case, weights)[0])
    weights[row] = 0
    value, gradients = run_kernel(case, weights)
    assert_allclose(value, np.delete(case.log_prob().detach().numpy(), row).sum())
    assert gradients[0][row] == 0
    assert np.isfinite(gradients[1:]).all()


def test_a_later_process_finds_the_vectorised_kernel_in_the_cache(tmp_path):
    script = (
        "from torchbayes.engines.native.row_kernel import RowForm, row_kernel; from torchbayes.families import get_family\n"
        "kernel = row_kernel(RowForm(get_family('bernoulli'), (False,)))\n"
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
