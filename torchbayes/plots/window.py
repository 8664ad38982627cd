"""The part of the number line that a plot shows, and densities within it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy.ndimage import gaussian_filter1d

from torchbayes.numerics.arrays import Floats
from torchbayes.results.angles import unrolled

# The central 99% is 10 times as wide as the central 20% for a normal, 21 for t(3) and 196 for a Cauchy.
_HEAVY_TAILS = 65
LARGEST = 1e100  # Vague priors can overflow, and an axis cannot.
_BINS = 400


@dataclass(frozen=True)
class Window:
    """From `low` to `high` on a "linear", "log" or "asinh" scale. The last is linear within `unit` of 0."""

    low: float
    high: float
    scale: str = "linear"
    unit: float = 1.0
    is_circle: bool = False  # Whether its two ends are the same point.

    @classmethod
    def around(cls, samples: Iterable[Floats], *, tail: float = 0.001, include: Any = ()) -> "Window":
        """Show all but the outer `tail` of each sample, and all of `include`. Heavy tails bend the scale."""
        clipped, shares = [np.clip(each, -LARGEST, LARGEST) for each in samples], [tail, 0.005, 0.4]
        marks = np.array([np.nanquantile(each, [shares, 1 - np.array(shares)]) for each in clipped])
        extremes, tails, middles = np.moveaxis(marks, -1, 0)
        middle_widths, reach = np.ptp(middles, axis=1), np.abs(tails).max(axis=1)
        is_long = (np.ptp(tails, axis=1) > _HEAVY_TAILS * middle_widths) & (middle_widths > 0)
        # Bending helps only with a tail that runs away from 0, and not with one from 1 down to it.
        is_heavy = (is_long & (reach > 5 * np.abs(middles).max(axis=1)) | (reach == LARGEST)).any()
        ends = np.concatenate([(tails if is_heavy else extremes).ravel(), np.ravel(include)])
        low, high = float(np.nanmin(ends)), float(np.nanmax(ends))
        if low == high:
            return cls(low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10)
        if not is_heavy:
            return cls(low, high)
        if low > 0:
            return cls(max(low, min(high, 1) / LARGEST), high, "log")
        # With most draws in the linear part, the bend does not split one mode into two.
        sizes = [
            *(np.nanquantile(np.abs(each), 0.75) for each in clipped),
            np.abs(include).max(initial=0),
            high - low,
        ]
        return cls(low, high, "asinh", float(min(size for size in sizes if size > 1 / LARGEST)))

    def forward(self, values: Any) -> Any:
        """To coordinates in which the axis is even."""
        if self.scale == "log":
            return np.log(np.maximum(values, np.finfo(float).tiny))
        return np.arcsinh(values / self.unit) if self.scale == "asinh" else values

    def edges(self, bins: int) -> Floats:
        return self._inverse(np.linspace(*self._ends, bins + 1))

    def apply(self, axes: Axes, label: str, direction: str = "x") -> None:
        """Set up the "x" or "y" axis. `label` must be fit for Matplotlib."""
        axis = getattr(axes, f"{direction}axis")
        if self.scale == "linear":
            axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
        else:
            options = {"linear_width": self.unit} if self.scale == "asinh" else {}
            getattr(axes, f"set_{direction}scale")(self.scale, **options)
            axis.get_major_locator().set_params(numticks=5)
            axis.set_minor_locator(NullLocator())
            label = f"{label} ({'log' if self.scale == 'log' else 'signed log'} scale)".strip()
        start, end = self._ends
        limits = self._inverse(np.array([start, end]) + (end - start) * np.array([-0.03, 0.03]))
        axes.set(**{f"{direction}lim": tuple(limits), f"{direction}label": label})

    def density(self, values: Floats, weights: Floats | None = None) -> tuple[Floats, Floats]:
        """Points and a kernel density at them, for each unit of `forward`.

        The bandwidth is Silverman's rule of thumb. The kernel is reflected where the sample ends abruptly, so
        that no mass spills over a bound such as an sd's 0. Values outside the window count towards the total.
        """
        places, (start, end) = self.forward(np.clip(values, -LARGEST, LARGEST)), self._ends
        least, lower, upper, most = np.nanquantile(places, [0, 0.25, 0.75, 1])
        spread = min(np.nanstd(places), (upper - lower) / 1.34 or np.inf)
        if self.is_circle:
            spread = unrolled(places).std()
        bandwidth = np.clip(0.9 * spread * len(values) ** -0.2, (end - start) / 1000, end - start)
        # A large sample traces its own tails. A small one gets the kernel's, unless that end is crowded.
        reach, is_small = 3 * bandwidth, len(values) < 500
        if least == most or (is_small and (places < least + bandwidth / 2).sum() < 10):
            least = max(least - reach, self.forward(0.0) if np.nanmin(values) > 0 else -np.inf)
        if lower == most or (is_small and (places > most - bandwidth / 2).sum() < 10):
            most += reach
        first, last = max(start - reach, least), min(end + reach, most)
        if self.is_circle:
            first, last = start, end
        if not first < last:
            return np.full(2, self.low), np.zeros(2)
        counts, edges = np.histogram(places, _BINS, (first, last), weights=weights)
        step, total = edges[1] - edges[0], len(values) if weights is None else weights.sum()
        beyond: Any = "wrap" if self.is_circle else "reflect"
        heights = gaussian_filter1d(counts / (total * step), min(bandwidth / step, _BINS), mode=beyond)
        return self._inverse(edges[:-1] + step / 2), heights

    def share_outside(self, values: Floats) -> float:
        return 1 - float(np.mean((values >= self.low) & (values <= self.high)))

    @property
    def _ends(self) -> tuple[float, float]:
        return self.forward(self.low), self.forward(self.high)

    def _inverse(self, places: Floats) -> Floats:
        if self.scale == "log":
            return np.exp(places)
        return self.unit * np.sinh(places) if self.scale == "asinh" else places
