"""Weights for averaging the predictions of several models (Yao, Vehtari, Simpson and Gelman 2018)."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import optimize, special

from torchbayes.analysis.checks import check_named
from torchbayes.analysis.fitted_rows import bootstrap_means
from torchbayes.analysis.information import Waic, waic
from torchbayes.analysis.leave_one_out import comparable_results
from torchbayes.errors import InputError, check_choice
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit

Method = Literal["stacking", "pseudobma", "loo", "waic"]
_BOOTSTRAPS = 4000


def model_weights(fits: Mapping[str, Any], *, method: Method = "stacking", seed: int | None = None) -> pd.Series:
    """By name, weights that add up to 1. Values may be fits, or results of `loo`, `waic` or `kfold`.

    Args:
        method: "stacking" finds the mixture that predicts left-out rows best. "loo" and "waic" are in proportion to
            exp(elpd). "pseudobma" averages those over a Bayesian bootstrap of the rows, which `seed` repeats.
    """
    check_choice("method", method, get_args(Method))
    check_named("model_weights", fits)
    sequence = seed_sequence(seed)
    if method == "waic":
        if other := [name for name, each in fits.items() if not isinstance(each, Fit | Waic)]:
            raise InputError(f"method='waic' needs fits or results of waic, and {other[0]!r} is neither.")
        fits = {name: waic(each) if isinstance(each, Fit) else each for name, each in fits.items()}
    results = list(comparable_results("model_weights", fits).values())
    pointwise, repeats = np.column_stack([each.pointwise for each in results]), getattr(results[0], "repeats", None)
    counts = np.ones(len(pointwise)) if repeats is None else repeats.astype(float)
    by_observation = pointwise[counts > 0] / counts[counts > 0, None]
    if method == "stacking":
        weights = _stack(by_observation, counts[counts > 0] / counts.sum())
    elif method == "pseudobma":
        means = bootstrap_means(by_observation, counts[counts > 0], _BOOTSTRAPS, sequence)
        weights = special.softmax(counts.sum() * means, axis=1).mean(axis=0)
    else:
        weights = special.softmax(pointwise.sum(axis=0))
    return pd.Series(weights, pd.Index(list(fits), name="model"), name="weight")


def _stack(log_densities: Floats, shares: Floats) -> Floats:
    """Maximises Σ_i share_i log Σ_k w_k p_ik. With Σ w taken off it, the best w ≥ 0 adds up to 1 by itself."""
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))

    def loss(weights: Floats) -> tuple[float, Floats]:
        mixed = densities @ weights
        return weights.sum() - shares @ np.log(mixed), 1 - (shares / mixed) @ densities

    count = densities.shape[1]
    options = {"ftol": 1e-15, "gtol": 1e-10}
    best = optimize.minimize(loss, np.full(count, 1 / count), jac=True, bounds=[(1e-12, None)] * count, options=options)
    return best.x / best.x.sum()
