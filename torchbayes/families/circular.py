"""The von Mises family, for angles."""

import math
from collections.abc import Iterator

import numpy as np

from torchbayes.families.auxiliary import KAPPA
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, i0e, log, sin
from torchbayes.priors import Prior


class VonMises(Family):
    """p(y) ∝ exp(kappa cos(y - mu)). Its `mean` is the mean direction. Angles have no order, and so no tails."""

    name = "von_mises"
    equation = "VonMises(mu, kappa)"
    links = ("tan_half", "identity")
    auxiliary = (KAPPA,)
    support = (-math.pi, math.pi)

    def log_density(self, y: Value, row: Row) -> Value:
        # 1 - cos(d) = 2 sin²(d / 2), which keeps its digits under a large kappa.
        (kappa,), half_chord = row.auxiliary, sin(0.5 * (y - self.link.mean(row.eta)))
        return -2 * kappa * half_chord * half_chord - log(2 * math.pi * i0e(kappa))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return np.asarray(rng.vonmises(self.link.mean(row.eta), row.auxiliary[0]))

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        # π is often rounded up.
        yield np.abs(y) > 3.1416, "an angle in radians from -π to π. Convert degrees, and take 2π from angles above π."

    def rough_mu(self, response: Response) -> Floats:
        """Drawn in towards the mean direction, and kept on its side of ±π, where tan_half is infinite."""
        direction = _direction(response)
        reach = (math.pi - abs(direction)) / 2
        return direction + np.angle(np.exp(1j * (observed(response) - direction))).clip(-reach, reach)

    def other_intercepts(self, response: Response) -> tuple[float, ...]:
        """tan_half cuts the circle at ±π. What lies beyond the cut is a mode at the other end of the line."""
        if self.link.name != "tan_half":
            return ()
        count = len(observed(response)) if response.weights is None else response.weights.sum()
        error = min(1 / math.sqrt(count * self.start("kappa", response)), 1)
        direction = _direction(response)
        return (-math.copysign(2 / error, direction),) if abs(direction) > math.pi - 6 * error else ()

    def default_intercept_prior(self, response: Response, *, offset: float = 0.0) -> Prior:
        """Under tan_half, a Cauchy prior is uniform on the circle."""
        if self.link.name == "tan_half":
            return Prior("student_t", (1, 0, 1))
        return super().default_intercept_prior(response, offset=offset)


def _direction(response: Response) -> float:
    return float(np.angle(np.average(np.exp(1j * observed(response)), weights=response.weights)))
