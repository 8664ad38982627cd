"""The posterior of up to three parameters on a regular grid, in their natural units.

A grid cannot see what lies beyond it or between its points. So a weighted sample from a heavy-tailed proposal
is taken first: it gives the default ranges, and is what the grid is judged against.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd
import torch
from scipy import special

from torchbayes.errors import InputError, check_choice, check_count, listing
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.inference.run_size import RunSize
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.native import Stopwatch
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Diagnostics, Fit
from torchbayes.results.summary import chunks

Ranges = Mapping[str, tuple[float, float]]

_MOST_PARAMETERS = 3
_USUAL_POINTS = {1: 200, 2: 200, 3: 60}
_MOST_DEFAULT_POINTS, _MOST_POINTS = 4_000_000, 100_000_000
_SAMPLE_SIZE, _MIN_EFFECTIVE_SIZE = 2**15, 500
# The mass left beyond each end of a default range: the first of these that leaves the cells narrow enough.
_TAILS = (1e-5, 1e-4, 5e-4)
_MOST_CUT_OFF = 0.005
# Widths of a cell, in sds of its parameter given the others. Jitter adds width² / 12 to that variance.
_AIMED_WIDTH, _MOST_WIDTH = 0.5, 1.0
_MOST_CDF_ERROR = 0.03


def fit_grid(program: Program, *, points: int | None, ranges: Ranges | None, draws: int, seed: int | None) -> Fit:
    """The points are the middles of equal cells that fill the ranges. A draw is uniform within its cell."""
    stopwatch, sequence = Stopwatch(), seed_sequence(seed)
    bounds = _bounds(program)
    RunSize(draws).check_memory(program)
    if points is not None:
        check_count("points", points, minimum=2)
        if int(points) ** len(bounds) > _MOST_POINTS:
            raise InputError(
                f"points={points} along {len(bounds)} parameters makes more than {_MOST_POINTS:,} in all. "
                "Ask for fewer."
            )
    given = _checked_ranges(ranges, bounds)
    posterior = _Posterior(program, list(bounds))
    low, high, counts = _layout(posterior, given, points)
    width = (high - low) / counts
    grid = low + width * (np.indices(counts.tolist()).reshape(len(counts), -1).T + 0.5)
    log_densities = posterior.log_density(grid)
    if not np.isfinite(log_densities).any():
        raise InputError("The posterior density is zero at every point of the grid. Leave out ranges.")
    probability = special.softmax(log_densities)

    rng = np.random.default_rng(sequence)
    drawn = grid[rng.choice(len(grid), draws, p=probability)] + width * (rng.random((draws, len(low))) - 0.5)
    values = posterior.site_values(drawn[None])
    # Jitter can swap two thresholds that lie within a cell of each other.
    tensors = {block.name: torch.from_numpy(block.nearest_allowed(values[block.name])) for block in program.sites}
    problems = _problems(posterior, low, high, probability.reshape(counts))
    return Fit(
        program,
        Draws(program.parameter_names, program.parameters(tensors)),
        "grid",
        Diagnostics(problems),
        stopwatch.read(),
        {"seed": cast(int, sequence.entropy), "points": int(counts.max())},
        grid=pd.DataFrame(grid, columns=posterior.names).assign(probability=probability),
    )


def _bounds(program: Program) -> dict[str, tuple[float, float]]:
    """Of each parameter, in the order of the summary."""
    if program.groups:
        raise InputError("A grid cannot hold the effects of group terms. Use fit_nuts or fit_svi.")
    if not program.sites.is_linear or any(
        block.is_detail or block.size < len(block.parameter_names) for block in program.sites
    ):
        raise InputError(
            "A grid cannot hold a constant(), a simplex or a special term, such as mo(). Use fit_nuts or fit_svi."
        )
    priors = {name: site.prior for site in program.sites for name in site.parameter_names}
    auxiliary = [site.name for site in program.sites.family_blocks]
    names = [name for name in priors if name not in auxiliary] + auxiliary
    if len(names) > _MOST_PARAMETERS:
        raise InputError(
            f"A grid takes up to three parameters, but this model has {len(names)}: {listing(names, 8)}. "
            "Use fit_nuts or fit_svi."
        )
    return {name: (priors[name].lower, priors[name].upper) for name in names}


def _checked_ranges(ranges: Ranges | None, bounds: Ranges) -> Ranges:
    """Each range, less what lies beyond its parameter's bounds."""
    if ranges is not None and not isinstance(ranges, Mapping):
        raise InputError(f"ranges must be a dict such as {{'sigma': (1, 40)}}, not {ranges!r}.")
    checked = {}
    for name, ends in (ranges or {}).items():
        check_choice("parameter in ranges", name, bounds)
        is_pair = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2
        if not (is_pair and all(isinstance(end, Real) and math.isfinite(end) for end in ends)):
            raise InputError(f"The range of {name!r} must be two finite numbers, not {ends!r}.")
        lower, upper = bounds[name]
        low, high = checked[name] = max(ends[0], lower), min(ends[1], upper)
        if not low < high:
            raise InputError(
                f"The range of {name!r}, {ends!r}, holds no possible value. Give the lowest value and "
                f"then the highest, between {lower:g} and {upper:g}."
            )
    return checked


class _Posterior:
    """The posterior in natural units. Points are (..., parameter), in the order of `names`.

    Attributes:
        sample, weights: A weighted sample of it.
        spread: Near the mode, the sd of each parameter given the others. Correlation makes it small.
    """

    def __init__(self, program: Program, names: list[str]) -> None:
        pilot, *self.other_modes = run_pilots(program)
        self.names, self._coordinates = names, pilot.structure.coordinates
        self._density, self._geometry = pilot.density, pilot.geometry
        self._cost = 1 if pilot.structure.is_exact else 1 + pilot.structure.design.num_rows // 100
        self._columns = {site: [names.index(name) for name in site.parameter_names] for site in program.sites}
        self.sample, self.weights = self._weighted_sample()
        steps = 0.01 * np.eye(len(names))
        gradients = (self._natural(steps) - self._natural(-steps)) / 0.02
        self.spread = 1 / np.linalg.norm(np.linalg.inv(gradients), axis=1)

    def site_values(self, points: Floats) -> dict[str, Floats]:
        return {block.name: block.from_reported(points[..., columns]) for block, columns in self._columns.items()}

    def log_density(self, points: Floats) -> Floats:
        """log p(x) = log p(θ) - log |dx/dθ|, for the unconstrained θ of the compiled density."""
        free = self._coordinates.unconstrain(self.site_values(points))
        with np.errstate(all="ignore"):
            result = self._free_log_density(free) - self._coordinates.constrain(free)[1]
        return np.where(np.isfinite(result), result, -np.inf)

    def quantiles(self, share: float) -> Floats:
        weights = np.broadcast_to(self.weights[:, None], self.sample.shape)
        return np.quantile(self.sample, share, axis=0, weights=weights, method="inverted_cdf")

    def _free_log_density(self, free: Floats) -> Floats:
        # In chunks, between which Ctrl-C is heard.
        return np.concatenate([self._density(free[some])[0] for some in chunks(len(free), self._cost)])

    def _natural(self, whitened: Floats) -> Floats:
        with np.errstate(all="ignore"):
            values, _ = self._coordinates.constrain(self._geometry.unwhiten(whitened))
        points = np.empty_like(whitened)
        for site, columns in self._columns.items():
            points[:, columns] = site.reported(values[site.name])
        return points

    def _weighted_sample(self) -> tuple[Floats, Floats]:
        """Quasi-random points of a multivariate Cauchy distribution at the mode, with importance weights."""
        from scipy.stats import qmc

        size = len(self.names)
        normal = special.ndtri(qmc.Sobol(size + 1, seed=0).random(_SAMPLE_SIZE))
        whitened = normal[:, 1:] / np.abs(normal[:, :1])
        log_proposal = -(size + 1) / 2 * np.log1p((whitened**2).sum(axis=1))
        log_weights = self._free_log_density(self._geometry.unwhiten(whitened)) - log_proposal
        sample = self._natural(whitened)
        is_valid = np.isfinite(log_weights) & np.isfinite(sample).all(axis=1)
        return sample[is_valid], special.softmax(log_weights[is_valid])


def _layout(posterior: _Posterior, given: Ranges, points: int | None) -> tuple[Floats, Floats, Integers]:
    """The two ends and the number of points, for each parameter."""
    for tail in _TAILS:
        low, high = posterior.quantiles(tail), posterior.quantiles(1 - tail)
        for name, ends in given.items():
            number = posterior.names.index(name)
            low[number], high[number] = ends
        spans = (high - low) / posterior.spread
        counts = _default_counts(spans) if points is None else np.full(len(spans), points)
        if all(
            span <= _AIMED_WIDTH * count
            for name, span, count in zip(posterior.names, spans, counts, strict=True)
            if name not in given
        ):
            break
    return low, high, counts


def _default_counts(spans: Floats) -> Integers:
    """The usual number, or more where heavy tails or correlation call for them, as far as is affordable."""
    usual = _USUAL_POINTS[len(spans)]
    counts = np.clip(np.ceil(spans / _AIMED_WIDTH), usual, _MOST_DEFAULT_POINTS)
    while counts.prod() > _MOST_DEFAULT_POINTS:
        # Points are taken from the parameter whose cells are narrowest.
        finest = np.argmin(np.where(counts > usual / 2, spans / counts, np.inf))
        counts[finest] = np.floor(0.95 * counts[finest])
    return counts.astype(np.intp)


def _problems(posterior: _Posterior, low: Floats, high: Floats, probability: Floats) -> list[str]:
    sample, weights, names = posterior.sample, posterior.weights, np.array(posterior.names)
    if posterior.other_modes or 1 / (weights @ weights) < _MIN_EFFECTIVE_SIZE:
        return ["The posterior is too far from one smooth peak for the grid to be checked. Use fit_nuts."]
    problems, is_outside = [], (sample < low) | (sample > high)
    is_cut = (cut_off := weights @ is_outside) > _MOST_CUT_OFF
    for number in np.flatnonzero(is_cut).tolist():
        problems.append(
            f"The range of {posterior.names[number]!r}, {low[number]:.6g} to {high[number]:.6g}, cuts off "
            f"{cut_off[number]:.1%} of the posterior. Widen it, or leave it out of ranges."
        )
    is_coarse = (high - low) / probability.shape > _MOST_WIDTH * posterior.spread
    # The spread is that at the mode, which says nothing of a spike elsewhere, such as at a bound.
    for number in () if is_cut.any() else range(len(names)):
        marginal = np.moveaxis(probability, number, 0).reshape(probability.shape[number], -1).sum(axis=1)
        expected, _ = np.histogram(sample[:, number], len(marginal), (low[number], high[number]), weights=weights)
        is_coarse[number] |= np.abs(np.cumsum(marginal - expected)).max() > _MOST_CDF_ERROR
    if is_coarse.any():
        problems.append(
            f"The grid is too coarse for {listing(names[is_coarse])}, so the draws are blurred. "
            "Raise points, narrow the ranges, or use fit_nuts."
        )
    return problems
