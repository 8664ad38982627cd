import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numba
import numpy as np
import torch
from numpy.testing import assert_allclose

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, each, make_case, with_tails
from torchbayes.engines.native import row_kernel
from torchbayes.engines.native.row_kernel import BLOCK, RowForm, run_kernel
from torchbayes.families import LINKS, get_family
from torchbayes.numerics.lanes import WIDTH

# A wrapper's formulas are the same whatever it wraps, so one count and one continuous family stand for the rest.
WRAPPERS = ("zero_inflated_poisson", "hurdle_poisson", "hurdle_lognormal")
EACH_FORMULA_ONCE = [family for family in DEFAULT_LINK if family.name in WRAPPERS or not hasattr(family, "base")]
EACH_LINK_ONCE = [
    next(family for family in EVERY_LINK if family.link is link) for link in LINKS.values() if link.name != "logm1"
]
COMPILED = list(
    dict.fromkeys([*DEFAULT_LINK, *EACH_LINK_ONCE, get_family("gamma", "inverse"), get_family("binomial", "cloglog")])
)


def compiled(case, weights):
    rows, given = len(case.y), [case.eta, *case.parameters]
    # The auxiliary parameters are uniform wherever they can be, as they are in most models.
    form = RowForm(
        case.family if case.censoring is not None else get_family(case.family.name, case.family.link.name),
        (False, *(not np.ptp(each) for each in case.parameters)),
        is_censored=case.censoring is not None,
        has_start=case.bounds.exist,
        has_end=case.bounds.exist,
    )
    data = {"known": case.known, "weights": weights, "censoring": case.censoring, "upper": case.upper}
    data = {name: column for name, column in (data | case.bounds._asdict()).items() if column is not None}
    value, gradients = run_kernel(form, case.y, data, given)
    for line, is_uniform in zip(gradients, form.is_uniform, strict=True):
        assert np.isnan(line[WIDTH if is_uniform else rows :]).all()
    return value, [
        line[:WIDTH].sum() if is_uniform else line[:rows]
        for line, is_uniform in zip(gradients, form.is_uniform, strict=True)
    ]


def uniform(case):
    return replace(case, parameters=[np.full(len(each), each.min()) for each in case.parameters])


def assert_matches_torch(case):
    weights, inputs = np.linspace(0.5, 3, len(case.y)), case.tensors()
    expected = case.log_prob(*inputs) @ torch.tensor(weights)
    value, gradients = compiled(case, weights)
    assert np.isfinite(value)
    assert_allclose(value, expected.item(), rtol=1e-11)
    for actual, by_row in zip(gradients, torch.autograd.grad(expected, inputs), strict=True):
        assert_allclose(actual, by_row if np.ndim(actual) else by_row.sum(), rtol=1e-8, atol=1e-10, equal_nan=False)


@each(COMPILED)
def test_kernel_matches_torch(family):
    for rows in (1, 13, BLOCK):
        assert_matches_torch(uniform(make_case(family, rows)))


@each(with_tails(EACH_FORMULA_ONCE))
def test_censored_and_truncated_kernel_matches_torch(family):
    """Truncation only calls the same tails twice more, which doubles the time to compile."""
    is_truncated = family.name in ("gaussian", "geometric", "hurdle_lognormal", "cox")
    assert_matches_torch(make_case(family, 43, censored=True, truncated=is_truncated))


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
    assert np.isnan(compiled(case, weights)[0])
    weights[row] = 0
    value, gradients = compiled(case, weights)
    assert_allclose(value, np.delete(case.log_prob().detach().numpy(), row).sum())
    assert gradients[0][row] == 0
    assert np.isfinite(gradients[1:]).all()


SCRIPT = """
import sys, numpy as np
from torchbayes.engines.native.row_kernel import RowForm, row_kernel, run_kernel
from torchbayes.families import Family, get_family
class Mine(Family):
    name, links, draw = "mine", ("identity",), None
    def log_density(self, y, row): return row.eta * SLOPE
for SLOPE in map(float, sys.argv[1]):
    form = RowForm(Mine(), (False,))
    print(run_kernel(form, np.zeros(1), {"weights": 1}, [1.0])[0], row_kernel(form).cache_hits)
kernel = row_kernel(RowForm(get_family("bernoulli"), (False,)))
print(kernel.cache_hits, kernel.inspect_llvm())
"""


def test_a_later_process_finds_the_vectorised_kernel_in_the_cache_unless_its_family_was_edited(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(row_kernel, "_compiled", cache(row_kernel._compiled.__wrapped__))
    monkeypatch.setattr(sys, "argv", ["", "2"])
    exec(SCRIPT, {"__name__": "__main__"})
    first, second = capsys.readouterr().out, subprocess.check_output([sys.executable, "-c", SCRIPT, "32"], text=True)
    assert (first.split()[:3], second.split()[:5]) == (["2.0", "0", "0"], ["3.0", "0", "2.0", "1", "1"])
    assert re.search(r"fdiv .*<8 x double>", first)
    assert not re.search(r"call .*@(llvm\.)?(exp|log|log1p)\b", first)
