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
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchbayes.coordinates.inputs import positions
from torchbayes.formula.design import GroupTerm
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats

# In a predictor's own sds. Nearer to zero than this, the sds and their correlation are as good as the triangle.
_FAR = 3.0


@dataclass(frozen=True)
class Triangle:
    intercept: int  # The positions in θ of the two sds,
    slope: int
    correlation: int  # and of their correlation, or -1 if they have none.
    mean: float

    def to_plain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """To log sds and atanh cor, with the log Jacobian."""
        if self.correlation < 0:
            log_a, log_ratio = points[..., self.intercept], points[..., self.slope]
            log_b = log_a + logsigmoid(-2 * log_ratio) / 2
            return self._put(points, log_b, log_b + log_ratio - math.log(abs(self.mean))), torch.zeros_like(log_a)
        log_a, log_x, balance = (points[..., at] for at in (self.intercept, self.slope, self.correlation))
        log_y, log_z = log_a + logsigmoid(-2 * balance), log_a + logsigmoid(2 * balance)
        log_b, log_c = log_x.logaddexp(log_z), log_x.logaddexp(log_y)
        angle = (log_y + log_z - log_x - log_x.logaddexp(log_a)) / 2
        plain = self._put(points, log_b, log_c - math.log(abs(self.mean)), math.copysign(1, self.mean) * angle)
        return plain, logsigmoid(log_a - log_x)

    def from_plain(self, points: Tensor) -> Tensor:
        b, c = points[..., self.intercept].exp(), abs(self.mean) * points[..., self.slope].exp()
        if self.correlation < 0:
            return self._put(points, b.hypot(c).log(), (c / b).log())
        angle = math.copysign(1, self.mean) * points[..., self.correlation]
        # y z and x (x + a), in forms that do not cancel as the correlation nears 1 or -1.
        inner, outer, gap = b * c * torch.sigmoid(2 * angle), b * c * torch.sigmoid(-2 * angle), b - c
        a = (gap**2 + 4 * inner).sqrt()
        return self._put(points, a.log(), (2 * outer / (a + b + c)).log(), (gap / (2 * inner.sqrt())).asinh())

    def _put(self, points: Tensor, *entries: Tensor) -> Tensor:
        columns = list(points.unbind(-1))
        for at, entry in zip((self.intercept, self.slope, self.correlation), entries, strict=False):
            columns[at] = entry
        return torch.stack(columns, dim=-1)


def distances_from_zero(term: GroupTerm) -> Floats:
    """Each column's mean over its sd, or zero where that is small or the column is constant."""
    means, sds = np.array([(column.mean(), column.std()) for column in term.matrix.T]).T
    distances = np.divide(np.abs(means), sds, out=np.zeros(len(sds)), where=sds > 1e-12 * np.abs(means))
    return np.where(distances > _FAR, distances, 0)


def find_triangles(program: Program) -> tuple[Triangle, ...]:
    """For each group term that starts with an intercept: one for its farthest predictor, if that is far."""
    where, triangles = positions(program), []
    for term, sites in program.terms:
        if len(sites.sds) == 1 or not (term.matrix[:, 0] == 1).all():
            continue
        distances = distances_from_zero(term)
        farthest = int(distances.argmax())
        sds, correlation = (sites.sds[0], sites.sds[farthest]), sites.correlations[0]
        if distances[farthest] and all((sd.prior.lower, sd.prior.upper) == (0, math.inf) for sd in sds):
            is_correlated = correlation and farthest < term.blocks[0]
            pair = int(where[correlation][farthest * (farthest - 1) // 2]) if correlation and is_correlated else -1
            mean = float(term.matrix[:, farthest].mean())
            triangles.append(Triangle(int(where[sds[0]][0]), int(where[sds[1]][0]), pair, mean))
    return tuple(triangles)
