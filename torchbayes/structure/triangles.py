"""Coordinates for the covariance of a group's intercept and its slope on a predictor far from zero.

With a predictor whose mean is m, such as a calendar year, the data fix the sd of the effects at m, and the priors are
on those at zero. Neither set of parameters suits a sampler: the first has a funnel where the sd at zero vanishes, and
in the second the posterior is a thin, curved sheet. But the three sds are the sides of a triangle,

    a = sd(intercept + m slope),    b = sd(intercept),    c = |m| sd(slope),    a² = b² + c² + 2 b c cor sign(m)

and any triangle is a = y + z, b = x + z, c = x + y for positive x, y and z. The coordinates are log a, log x and
log(z / y) / 2. They are those at m where the slopes vary much, and have no funnel where they do not. By the half-angle
formula,

    atanh cor = sign(m) log(y z / (x (x + a))) / 2,    and the Jacobian to (log b, log c, atanh cor) is a / (x + a).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchbayes.formula.design import Floats, GroupTerm
from torchbayes.program import Program
from torchbayes.structure.inputs import positions

# In a predictor's own sds. Nearer to zero than this, the sds and their correlation are as good as the triangle.
_FAR = 3.0


@dataclass(frozen=True)
class Triangle:
    intercept: int  # The positions in θ of the two sds,
    slope: int
    correlation: int  # and of their correlation.
    mean: float

    def to_plain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """To log sds and atanh cor, with the log Jacobian."""
        log_a, log_x, balance = (points[..., at] for at in (self.intercept, self.slope, self.correlation))
        log_y, log_z = log_a + logsigmoid(-2 * balance), log_a + logsigmoid(2 * balance)
        log_b, log_c = log_x.logaddexp(log_z), log_x.logaddexp(log_y)
        angle = (log_y + log_z - log_x - log_x.logaddexp(log_a)) / 2
        plain = self._put(points, log_b, log_c - math.log(abs(self.mean)), math.copysign(1, self.mean) * angle)
        return plain, logsigmoid(log_a - log_x)

    def from_plain(self, points: Tensor) -> Tensor:
        b, c = points[..., self.intercept].exp(), abs(self.mean) * points[..., self.slope].exp()
        angle = math.copysign(1, self.mean) * points[..., self.correlation]
        # y z and x (x + a), in forms that do not cancel as the correlation nears 1 or -1.
        inner, outer, gap = b * c * torch.sigmoid(2 * angle), b * c * torch.sigmoid(-2 * angle), b - c
        a = (gap**2 + 4 * inner).sqrt()
        return self._put(points, a.log(), (2 * outer / (a + b + c)).log(), (gap / (2 * inner.sqrt())).asinh())

    def _put(self, points: Tensor, *entries: Tensor) -> Tensor:
        columns = list(points.unbind(-1))
        columns[self.intercept], columns[self.slope], columns[self.correlation] = entries
        return torch.stack(columns, dim=-1)


def distances_from_zero(term: GroupTerm) -> Floats:
    """Each column's mean over its sd, or zero where that is small or the column is constant."""
    means, sds = np.array([(column.mean(), column.std()) for column in term.matrix.T]).T
    distances = np.divide(np.abs(means), sds, out=np.zeros(len(sds)), where=sds > 1e-12 * np.abs(means))
    return np.where(distances > _FAR, distances, 0)


def find_triangles(program: Program) -> tuple[Triangle, ...]:
    """For each block of correlated effects that starts with an intercept: one for its farthest predictor."""
    where, triangles = positions(program), []
    for term, sites in program.terms:
        for end, size, correlation in zip(np.cumsum(term.blocks), term.blocks, sites.correlations, strict=True):
            if correlation and (term.matrix[:, (first := end - size)] == 1).all():
                distances = distances_from_zero(term)[first:end]
                farthest = int(distances.argmax())
                sds = sites.sds[first], sites.sds[first + farthest]
                if distances[farthest] and all((sd.prior.lower, sd.prior.upper) == (0, math.inf) for sd in sds):
                    pair = int(where[correlation][farthest * (farthest - 1) // 2])
                    mean = float(term.matrix[:, first + farthest].mean())
                    triangles.append(Triangle(int(where[sds[0]][0]), int(where[sds[1]][0]), pair, mean))
    return tuple(triangles)
