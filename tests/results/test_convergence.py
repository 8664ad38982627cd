import numpy as np
import pytest
from scipy.signal import lfilter

from torchbayes.results.convergence import convergence, ess_mean
from torchbayes.results.diagnostics import check_nuts


def autoregressive(correlation, chains=4, draws=1000):
    return lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(chains, draws)))


@pytest.mark.arviz
@pytest.mark.parametrize(
    "draws",
    [
        autoregressive(0.0),
        autoregressive(0.9),
        autoregressive(-0.5, 2, 301),
        np.exp(3 * autoregressive(0.5)).round(1),
        autoregressive(0.3) * np.array([[1], [1], [1], [3]]),
    ],
)
def test_the_figures_are_arvizs(draws):
    import arviz as az

    found = convergence(draws[None])
    assert found.r_hat[0] == pytest.approx(float(az.rhat(draws)), abs=2e-4)
    assert found.ess_bulk[0] == pytest.approx(float(az.ess(draws, method="bulk")), rel=1e-3)
    assert found.ess_tail[0] == pytest.approx(float(az.ess(draws, method="tail", prob=(0.05, 0.95))), rel=1e-3)


def test_a_parameters_figures_do_not_depend_on_its_neighbours():
    """Slow and quick ones, with ties that reach from one's highest draw to the next one's lowest."""
    quick, slow = autoregressive(0.1), autoregressive(0.97)
    draws = np.stack([np.minimum(quick, 0.5), np.maximum(slow, 0.5), quick, np.full_like(quick, 0.5), slow.round()])
    alone = np.hstack([convergence(each[None]) for each in draws])
    np.testing.assert_allclose(convergence(draws), alone, rtol=1e-9)


def test_the_ess_of_an_autoregression():
    assert ess_mean(autoregressive(0.5, 4, 50_000)[None])[0] == pytest.approx(200_000 / 3, rel=0.05)


def problems(draws, **changes):
    shape = draws.shape
    statistics = {
        "diverging": np.zeros(shape, bool),
        "tree_depth": np.full(shape, 3),
        "energy": autoregressive(0.3),
    }
    return " ".join(check_nuts(["a"], draws[..., None], statistics | changes, max_depth=10, target_accept=0.8).problems)


def test_good_chains_have_no_problem():
    assert problems(autoregressive(0.2)) == ""


@pytest.mark.parametrize(
    ("draws", "changes", "words"),
    [
        (autoregressive(0) + np.arange(4)[:, None], {}, "R-hat is above 1.01 for 'a'"),
        (np.ones((4, 1000)), {}, "R-hat"),
        (autoregressive(0.95), {}, "effective sample size"),
        (autoregressive(0), {"diverging": np.eye(4, 1000, dtype=bool)}, "4 of 4,000 transitions diverged"),
        (autoregressive(0), {"tree_depth": np.full((4, 1000), 10)}, "Raise max_treedepth"),
        (autoregressive(0), {"energy": autoregressive(0.95)}, "E-BFMI"),
    ],
)
def test_each_fault_is_named(draws, changes, words):
    assert words in problems(draws, **changes)
