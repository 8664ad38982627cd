"""The drift diffusion model of a choice between two options, and of the time that it takes (Ratcliff 1978)."""

import math
from dataclasses import dataclass

import numpy as np

from torchbayes.families.auxiliary import BIAS, BS, DECISION_NDT
from torchbayes.families.family import Family, observed
from torchbayes.families.positive import Positive
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, absolute, cos, exp, expm1, log, maximum, minimum, sin, where
from torchbayes.numerics.special import HALF_LOG_2_PI

# The scaled time at which the two series change over. With the terms below, both are then right to twelve digits.
_CHANGE_OVER = 0.4
_IMAGES, _HARMONICS = (-1, 1, -2, 2, -3), 4
# Of drift times separation. Below it, the mean time comes from its series, and draws are made at this value.
_SMALL_DRIFT = 1e-3


@dataclass(frozen=True)
class Wiener(Positive):
    """A Brownian motion with the drift mu starts at `bias` of the way from 0 to `bs`. The response is `ndt` plus the
    time until it reaches either end, and a row's `known` is 1 if that was the upper one."""

    is_signed: bool = False  # Whether a time that is drawn is negative where the lower end was reached.

    name = "wiener"
    equation = "Wiener(mu, bs, ndt, bias)"
    links = ("identity", "log", "softplus", "squareplus")
    concave_links = ("identity",)
    auxiliary = (BS, DECISION_NDT, BIAS)
    additions = Family.additions | {"dec"}
    required_additions = frozenset({"dec"})

    def log_density(self, y: Value, row: Row) -> Value:
        """At the lower end, exp(-v a w - v² t / 2) f(t / a², w) / a² (Navarro and Fuss 2009).

        The upper end is its mirror image.
        """
        (separation, ndt, bias), drift, is_upper = row.auxiliary, self.link.mean(row.eta), row.known == 1
        drift, start = where(is_upper, -drift, drift), where(is_upper, 1 - bias, bias)
        time = where(y <= ndt, 1.0, y - ndt)
        driftless = _log_first_passage(time / (separation * separation), start) - 2 * log(separation)
        return where(y <= ndt, -math.inf, driftless - drift * (separation * start + 0.5 * drift * time))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        """Given the end, a time is proposed as if the other end were not there, which makes it inverse Gaussian. It is
        kept with the chance that the path missed the other end. That takes two tries or fewer on average.
        """
        separation, ndt, bias = row.auxiliary
        drift = self.link.mean(row.eta) * separation
        is_upper = rng.random(drift.shape) < _chance_of_upper(drift, bias)
        distance, speed = np.where(is_upper, 1 - bias, bias).ravel(), np.maximum(np.abs(drift), _SMALL_DRIFT).ravel()
        times, waiting = np.empty(drift.size), np.arange(drift.size)
        while len(waiting):
            own = distance[waiting]
            times[waiting] = proposed = rng.wald(own / speed[waiting], own * own)
            log_chance = _log_first_passage(proposed, own) - _log_one_ended(proposed, own) - log(own)
            waiting = waiting[-rng.standard_exponential(len(own)) > log_chance]
        return np.where(self.is_signed & ~is_upper, -1, 1) * (
            ndt + separation * separation * times.reshape(drift.shape)
        )

    def mean(self, row: Row) -> Value:
        """By Wald's identity, the mean distance covered is the drift times the mean time."""
        separation, ndt, bias = row.auxiliary
        drift = self.link.mean(row.eta) * separation
        is_small = absolute(drift) < _SMALL_DRIFT
        usable = where(is_small, 1.0, drift)
        spread = bias * (1 - bias)
        series = spread * (1 + drift * (1 - 2 * bias - drift * spread) / 3)
        return ndt + separation * separation * where(is_small, series, (_chance_of_upper(usable, bias) - bias) / usable)

    def rough_mu(self, response: Response) -> Floats:
        """By the same identity."""
        times = observed(response) - DECISION_NDT.start(self, response)
        return (response.known - 0.5) * BS.start(self, response) / np.average(times, weights=response.weights)

    def rope_scale(self, response: Response) -> float:
        return 0.1


def _chance_of_upper(drift: Value, start: Value) -> Value:
    """Between 0 and 1: expm1(-2 v w) / expm1(-2 v), written so that it cannot overflow."""
    size = maximum(absolute(drift), 1e-100)
    return expm1(-2 * size * start) / expm1(-2 * size) * exp(2 * minimum(drift, 0.0) * (1 - start))


def _log_one_ended(time: Value, start: Value) -> Value:
    """Lévy's density of the time to reach 0, over the start."""
    return -HALF_LOG_2_PI - 1.5 * log(time) - 0.5 * start * start / time


def _log_first_passage(time: Value, start: Value) -> Value:
    """log f(t, w): the density of reaching 0 at t, and before 1, without drift.

    Early on it is a sum over images, Σ (w + 2k) exp(-(w + 2k)² / 2t) / √(2π t³). Later it is one over harmonics,
    π Σ k exp(-k² π² t / 2) sin(k π w).
    """
    early, late = minimum(time, _CHANGE_OVER), maximum(time, _CHANGE_OVER)
    rate = 2 / early
    images = start + sum((start + 2 * k) * exp(-k * (start + k) * rate) for k in _IMAGES)

    decay, twice_cosine = -0.5 * math.pi**2 * late, 2 * cos(math.pi * start)
    previous, sine = 0.0, sin(math.pi * start)
    harmonics = sine
    for k in range(2, _HARMONICS + 1):
        previous, sine = sine, twice_cosine * sine - previous
        harmonics = harmonics + k * sine * exp((k * k - 1) * decay)

    is_early = time < _CHANGE_OVER
    leading = where(is_early, _log_one_ended(early, start), math.log(math.pi) + decay)
    return leading + log(where(is_early, images, harmonics))
