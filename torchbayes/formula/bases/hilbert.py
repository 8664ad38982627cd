"""The Hilbert-space approximation of a Gaussian process, and how fine it must be.

On a box of half-width L, the Laplacian has the eigenfunctions φⱼ(x) = Π_d sin(ω_jd (x_d + L)) / √L, with frequencies
ω = π (1, …, k) / 2L along each axis. A stationary kernel with spectral density S is near Σⱼ S(ωⱼ) φⱼ(x) φⱼ(x′)
(Solin and Särkkä 2020; Riutort-Mayol et al. 2023, "Practical Hilbert space approximate Bayesian Gaussian processes
for probabilistic programming", Statistics and Computing 33). Short length scales need a larger k, and long ones a
larger box, which brms sets by c.

One box that suits both ends needs functions in proportion to the ratio of the length scales. So where the basis is ours
to choose, a process of one variable gets outer boxes instead, each four times as wide as the last. A box keeps the
share 1 - w(ω) of the spectrum that reaches it, and hands the rest outwards. With w(ω) = exp(-ω² ℓ² / 2), for the
longest ℓ that the box suits, the next one needs only a few low frequencies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from torchbayes.formula.bases.inputs import MAX_BASIS, spread_over
from torchbayes.formula.bases.kernels import SMOOTHNESS, log_spectral_density
from torchbayes.formula.matrix import row_products
from torchbayes.numerics.arrays import Floats

# A basis is fine enough within both. experiments/smooth_bases.py measures how far a posterior then moves.
MAX_COVARIANCE_ERROR = 0.1
MAX_LOST_FREEDOM = 2.0
DEFAULT_C = 1.25

_NUM_PROBES = 64
_BOXES = DEFAULT_C * 1.2 ** np.arange(16)  # Half-widths to try, in units of the inputs' extent.
_WIDENING, _MOST_OUTER = 4, 3
_CLEARANCE = 2.7  # Between the inputs and a wall, in length scales.
_REACH = 3.0  # The ωℓ beyond which w(ω) is negligible.


class Resolution(NamedTuple):
    k: int  # Basis functions along each axis.
    c: float
    outer: int = 0  # The number of outer boxes.


class Domain(NamedTuple):
    """The inputs of one process, as far as its basis depends on them."""

    dmax: float  # What the inputs are divided by. Length scales are in this unit, as brms reports them.
    centre: Floats  # (variable,), after that division.
    probes: Floats  # (point, variable): some of the scaled and centred inputs, with the outermost.

    @classmethod
    def of(cls, distinct: Floats, centre: Floats, dmax: float) -> "Domain":
        chosen = np.r_[spread_over(len(distinct), _NUM_PROBES), distinct.argmin(axis=0), distinct.argmax(axis=0)]
        return cls(dmax, centre / dmax, distinct[np.unique(chosen)] / dmax - centre / dmax)

    def standardised(self, points: Floats) -> Floats:
        return points / self.dmax - self.centre

    def half_width(self, c: float) -> float:
        """brms's L. It is c times the whole extent, where the paper has half."""
        return c * max(1.0, float(np.ptp(self.probes)))

    def size(self, resolution: Resolution) -> int:
        """The number of basis functions."""
        return sum(count ** len(self.centre) for _, count, _ in self._boxes(resolution))

    def frequencies(self, resolution: Resolution) -> Floats:
        """(basis function, variable), box by box, with the first variable's varying fastest."""
        parts, num_variables = [], len(self.centre)
        for half_width, count, _ in self._boxes(resolution):
            steps = np.indices((count,) * num_variables).reshape(num_variables, -1)[::-1].T + 1
            parts.append(steps * np.pi / (2 * half_width))
        return np.vstack(parts)

    def eigenfunctions(self, standardised: Floats, resolution: Resolution) -> Floats:
        """(point, basis function), times the root of each one's share of the spectrum."""
        parts, handed_on = [], 0.0  # The squared ℓ of the product of the inner boxes' w.
        for number, (half_width, count, longest) in enumerate(self._boxes(resolution)):
            along_axis = np.arange(1, count + 1) * np.pi / (2 * half_width)
            kept = -np.expm1(-((along_axis * longest) ** 2) / 2) if number < resolution.outer else 1.0
            roots = np.sqrt(kept * np.exp(-handed_on * along_axis**2 / 2) / half_width)
            parts.append(row_products([np.sin(np.outer(x + half_width, along_axis)) * roots for x in standardised.T]))
            handed_on += longest**2
        return np.hstack(parts)

    def _boxes(self, resolution: Resolution) -> Iterator[tuple[float, int, float]]:
        """From the innermost: its half-width, its functions along an axis, and the longest length scale it suits."""
        half_width, count = self.half_width(resolution.c), resolution.k
        for _ in range(1 + resolution.outer):
            longest = max(half_width - np.abs(self.probes).max(), half_width / 4) / _CLEARANCE
            yield half_width, count, longest
            half_width *= _WIDENING
            count = round(2 * half_width / np.pi * _REACH / longest)

    def covariance_error(self, kernel: str, resolution: Resolution, lscales: Floats) -> Floats:
        """For each of (draw, length scale), the largest error of a covariance between inputs, as a share of sdgp².

        What the basis lacks, beyond its last frequency and near its walls, is itself a covariance. So the largest
        error is in a variance, whose exact value is sdgp².
        """
        squares = np.square(self.eigenfunctions(self.probes, resolution))
        frequencies, lscales = self.frequencies(resolution).T, lscales.T[:, :, None]
        density = np.exp(log_spectral_density(kernel, list(frequencies), 1.0, list(lscales)))
        return np.abs(density @ squares.T - 1).max(axis=1)

    def lost_freedom(self, kernel: str, resolution: Resolution, lscales: Floats, signal: Floats | float) -> Floats:
        """For each draw, a bound on the degrees of freedom that the data would give the frequencies left out.

        Precise data see even a small error, so this is the variance in those frequencies over that of the noise,
        summed over rows (Burt, Rasmussen and van der Wilk 2019, "Rates of convergence for sparse variational Gaussian
        process regression"). Under the spectral density, ℓω along an axis is Student's t with 2ν degrees of freedom.

        Args:
            signal: sdgp² times the information that the rows hold about a shift of the process: n / sigma² for a
                gaussian response, and in general Σ by² · (−∂² log-likelihood / ∂ predictor²) over rows.
        """
        cutoff = (resolution.k + 0.5) * np.pi / (2 * self.half_width(resolution.c))
        lscales = np.broadcast_to(lscales, (len(lscales), len(self.centre)))
        return signal * 2 * special.stdtr(2 * SMOOTHNESS[kernel], -cutoff * lscales).sum(axis=1)

    def resolution_for(
        self, kernel: str, lscales: Floats, signal: Floats | float, *, budget: int = MAX_BASIS, c: float | None = None
    ) -> Resolution:
        """A basis that is within both limits for every draw, or else the finest within the budget of functions.

        The boxes are the smallest that suit the longest length scales. The innermost is `c`, if that is given.
        """
        ends, extent = np.stack([lscales.min(axis=0), lscales.max(axis=0)]), float(np.ptp(self.probes))
        largest = max(int(budget ** (1 / len(self.centre)) + 1e-9), 1)
        boxes = [c] if c else [float(f"{each * extent / max(1.0, extent):.3g}") for each in _BOXES]
        choices = [Resolution(largest, box) for box in boxes]
        if len(self.centre) == 1:
            choices = [Resolution(0, boxes[0], outer) for outer in range(_MOST_OUTER + 1)]
            choices = [each._replace(k=max(budget - self.size(each), 1)) for each in choices]
        errors = [self.covariance_error(kernel, each, ends[1:])[0] for each in choices]
        finest = choices[int(np.argmin(np.maximum(errors, MAX_COVARIANCE_ERROR / 2)))]
        for k in np.unique(np.geomspace(min(4, finest.k), finest.k, 40).round().astype(int)).tolist():
            resolution = finest._replace(k=k)
            if (
                self.lost_freedom(kernel, resolution, lscales, signal).max() <= MAX_LOST_FREEDOM
                and self.covariance_error(kernel, resolution, ends).max() <= MAX_COVARIANCE_ERROR
            ):
                break
        return resolution
