"""Coordinates for the covariance of a group's intercept and its slope on a predictor far from zero.

With a predictor whose mean is m, such as a calendar year, the data fix the sd of the effects at m, and the priors are
on those at zero. Neither set of parameters suits a sampler: the first has a funnel where the sd at zero vanishes, and
in the second the posterior is a thin, curved sheet. But the three sds are the sides of a triangle,

    a = sd(intercept + m slope),    b = sd(intercept),    c = |m| sd(slope),    a² = b² + c² + 2 b c cor sign(m)

and any triangle is a = y + z, b = x + z, c = x + y for positive x, y and z. The coordinates are log a, log x and
log(z / y) / 2. They are those at m where the slopes vary much, and have no funnel where they do not. By the half-angle
formula,

    atanh cor = sign(m) log(y z / (x (x + a))) / 2,    and the Jacobian to (log b, log c, atanh cor) is a / (x + a).

Without a correlation the triangle has a right angle. Its coordinates are log a and log(c / b), with a Jacobian of 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from torchbayes.formula.design import GroupTerm
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, log_sigmoid, stack
from torchbayes.numerics.special import softplus

# In a predictor's own sds. Nearer to zero than this, the sds and their correlation are as good as the triangle.
_FAR = 3.0


@dataclass(frozen=True)
class Triangle:
    intercept: int  # The positions in θ of the two sds,
    slope: int
    correlation: int  # and of their correlation, or -1 if they have none.
    mean: float

    def to_plain(self, points: Value) -> tuple[Value, Value]:
        """To log sds and atanh cor, with the log Jacobian, in portable arithmetic."""
        columns, log_mean = [points[..., at] for at in range(points.shape[-1])], math.log(abs(self.mean))
        log_a, second = columns[self.intercept], columns[self.slope]
        if self.correlation < 0:
            log_b = columns[self.intercept] = log_a + log_sigmoid(-2 * second) / 2
            columns[self.slope] = log_b + second - log_mean
            return stack(columns), 0.0
        log_x, log_odds = second, 2 * columns[self.correlation]
        log_y, log_z = log_a + log_sigmoid(-log_odds), log_a + log_sigmoid(log_odds)
        log_jacobian = log_sigmoid(log_a - log_x)
        columns[self.intercept] = log_x + softplus(log_z - log_x)
        columns[self.slope] = log_x + softplus(log_y - log_x) - log_mean
        columns[self.correlation] = math.copysign(0.5, self.mean) * (log_y + log_z - log_x - log_a + log_jacobian)
        return stack(columns), log_jacobian

    def from_plain(self, points: Floats) -> None:
        """In place."""
        b, c = np.exp(points[..., self.intercept]), abs(self.mean) * np.exp(points[..., self.slope])
        if self.correlation < 0:
            points[..., self.intercept], points[..., self.slope] = np.log(np.hypot(b, c)), np.log(c / b)
            return
        log_odds = math.copysign(2, self.mean) * points[..., self.correlation]
        # y z and x (x + a), in forms that do not cancel as the correlation nears 1 or -1.
        inner, outer, gap = b * c * special.expit(log_odds), b * c * special.expit(-log_odds), b - c
        a = np.sqrt(gap**2 + 4 * inner)
        points[..., self.intercept], points[..., self.slope] = np.log(a), np.log(2 * outer / (a + b + c))
        points[..., self.correlation] = np.arcsinh(gap / (2 * np.sqrt(inner)))


def distances_from_zero(term: GroupTerm) -> Floats:
    """Each column's mean over its sd, or zero where that is small or the column is constant."""
    means, sds = np.array([(column.mean(), column.std()) for column in term.matrix.T]).T
    distances = np.divide(np.abs(means), sds, out=np.zeros(len(sds)), where=sds > 1e-12 * np.abs(means))
    return np.where(distances > _FAR, distances, 0)


def find_triangles(program: Program, where: Mapping[str, Integers]) -> tuple[Triangle, ...]:
    """For each group term that starts with an intercept: one for its farthest predictor, if that is far."""
    triangles = []
    for term, sites in program.groups:
        if len(sites.sds) == 1 or sites.shared or not (term.matrix[:, 0] == 1).all():
            continue
        distances = distances_from_zero(term)
        farthest = int(distances.argmax())
        sds, correlation = (sites.sds[0], sites.sds[farthest]), sites.correlations[0]
        if distances[farthest] and all(sd.size and (sd.prior.lower, sd.prior.upper) == (0, math.inf) for sd in sds):
            is_correlated = correlation and farthest < term.blocks[0]
            pair = int(where[correlation.name][farthest * (farthest - 1) // 2]) if correlation and is_correlated else -1
            mean = float(term.matrix[:, farthest].mean())
            triangles.append(Triangle(int(where[sds[0].name][0]), int(where[sds[1].name][0]), pair, mean))
    return tuple(triangles)
