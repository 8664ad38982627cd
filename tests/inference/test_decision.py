"""The decision on a guide, from plain arrays. The posterior is a standard normal."""

import numpy as np
import pytest

from torchbayes.inference.svi.decision import decide
from torchbayes.results.agreement import LIMITS, STRICT_LIMITS

NAMES = list("abcde")


def normal(seed, length=4000):
    return np.random.default_rng(seed).normal(size=(4, length, len(NAMES)))


def decided(guide, chains, *, divergent_share=0.0, limits=STRICT_LIMITS):
    return decide(NAMES, guide, chains, np.arange(1000) < 1000 * divergent_share, limits)


def test_an_exact_guide_clearly_passes():
    decision = decided(normal(0), normal(1))
    assert (decision.is_final, decision.problems) == (True, [])


@pytest.mark.parametrize(
    ("shift", "factor", "text"),
    [(0.5, 1, "mean off by +0.50 sd"), (-0.5, 1, "mean off by -0.50 sd"), (0, 0.6, "0.60 times"), (0, 2, "2.00 times")],
)
def test_a_wrong_guide_clearly_fails_by_name(shift, factor, text):
    guide = normal(0)
    guide[..., 1] = shift + factor * guide[..., 1]
    decision = decided(guide, normal(0))
    assert decision.is_final
    assert decision.in_doubt.tolist() == [name == "b" for name in NAMES]
    (problem,) = decision.problems
    assert "posterior for b (" in problem
    assert text in problem


def test_the_limits_are_the_callers():
    guide, chains = normal(0) + 0.225, normal(0)
    assert decided(guide, chains).problems
    assert not decided(guide, chains, limits=LIMITS).problems


@pytest.mark.parametrize(("errors_beyond", "text"), [(-0.5, "unverified for 'a', 'b'"), (1, "does not match")])
@pytest.mark.parametrize(("length", "is_final"), [(500, False), (4000, True)])
def test_a_guide_near_a_limit_is_not_passed(errors_beyond, text, length, is_final):
    chains = normal(0, length)
    decision = decided(chains + STRICT_LIMITS.shift + errors_beyond * np.sqrt(2 / chains[..., 0].size), chains)
    assert decision.is_final == is_final
    assert text in decision.problems[0]


def test_chains_too_short_to_rule_out_a_wrong_width_pass_nothing():
    chains = normal(0, length=60)
    decision = decided(np.tile(chains, (1, 50, 1)), chains)
    assert (decision.ess > 100, decision.is_final) == (True, False)
    assert "unverified for" in decision.problems[0]


def test_a_long_tail_that_the_guide_cuts_is_caught_however_short_the_chains():
    """The guide's interval is 1.5 limits too narrow. Chains that have seen little of the tail agree with it."""
    rng, passes = np.random.default_rng(0), 0
    guide = np.exp(rng.normal(size=(1, 20_000, 1)))
    low, high = np.quantile(guide, [0.025, 0.975])
    guide = np.minimum(guide, low + (high - low) / LIMITS.width**1.5)
    for length in np.repeat([100, 200, 400, 800], 50):
        passes += not decide(["a"], guide, np.exp(rng.normal(size=(4, length, 1))), np.zeros(1), LIMITS).problems
    assert passes <= 3


def test_a_scale_with_no_mean_is_judged_by_a_winsorised_one():
    guide, chains = np.abs(np.random.default_rng(0).standard_cauchy((2, 4, 5000, len(NAMES))))
    guide[0, 0] = 1e12
    assert not decided(guide, chains, limits=LIMITS).problems
    assert "does not match" in decided(guide + 6, chains, limits=LIMITS).problems[0]


@pytest.mark.parametrize(("length", "passes"), [(300, False), (1000, True)])
def test_slow_chains_need_far_more_effective_draws(length, passes):
    chains = np.repeat(normal(1, length), 10, axis=1)
    decision = decided(chains, chains, limits=LIMITS)
    assert decision.ess > 500
    assert decision.has_mixed == (not decision.problems) == passes


@pytest.mark.parametrize(("shift", "is_final"), [(0.4, False), (1, True)])
def test_slow_chains_stop_early_only_for_a_gross_fault(shift, is_final):
    chains = np.repeat(normal(1, 300), 10, axis=1)
    decision = decided(chains + shift, chains, limits=LIMITS)
    assert decision.is_final == is_final == ("does not match" in decision.problems[0])


@pytest.mark.parametrize(("length", "passes"), [(300, False), (1000, True)])
def test_where_a_tail_is_suspected_quick_chains_need_as_many(length, passes):
    given = NAMES, normal(0), normal(1, length), np.zeros(1), LIMITS
    assert not decide(*given).problems
    assert (not decide(*given, suspects_tail=True).problems) == passes


def test_an_indicator_is_judged_by_its_mean():
    guide, chains = normal(0), normal(1)
    guide[..., 0], chains[..., 0] = guide[..., 0] > 2.0, chains[..., 0] > 1.9
    assert not decided(guide, chains).problems
    guide[..., 0] = guide[..., 1] > 1
    assert "posterior for a (" in decided(guide, chains).problems[0]


def test_the_three_worst_are_named_and_the_rest_counted():
    (problem,) = decided(normal(0) + np.array([1, 2, 16, 8, 4]), normal(0)).problems
    assert problem.index(" c (") < problem.index(" d (") < problem.index(" e (") < problem.index("and 2 more")


@pytest.mark.parametrize(
    "chains",
    [normal(1) + np.arange(4)[:, None, None], normal(1, length=10), np.ones((4, 500, len(NAMES)))],
    ids=["apart", "short", "stuck"],
)
@pytest.mark.parametrize("shift", [0, 10])
def test_chains_that_have_not_mixed_neither_pass_a_guide_nor_blame_it(chains, shift):
    decision = decided(normal(0) + shift, chains)
    assert not decision.is_final
    assert "unverified" in decision.problems[0]


def test_divergences_withhold_a_pass_but_not_a_failure():
    assert not decided(normal(0), normal(1), divergent_share=0.01).problems
    assert "unverified" in decided(normal(0), normal(1), divergent_share=0.03).problems[0]
    assert "does not match" in decided(normal(0) + 1, normal(1), divergent_share=0.03).problems[0]


def test_a_constant_is_left_out_and_the_names_stay_in_step():
    guide, chains = normal(0), normal(1)
    guide[..., 0] = chains[..., 0] = 1
    assert not decided(guide, chains).problems
    guide[..., 3] += 1
    assert "posterior for d (" in decided(guide, chains).problems[0]
