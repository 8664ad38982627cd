"""The distribution of a gaussian or student response given others that its residual is correlated with.

A joint density is the product of such conditionals. Under a multivariate t, k earlier residuals whose squared
Mahalanobis length is q raise nu by k, and multiply the squared scale by (nu + q) / (nu + k) (Ding 2016).
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbayes.families import FAMILIES, FamilyDistribution, Row
from torchbayes.numerics.normals import Normals
from torchbayes.parameters import Values
from torchbayes.terms.series import Order, Series
from torchbayes.terms.term import without_plate


class Located(NamedTuple):
    mean: Tensor
    scale: Tensor
    nu: Tensor | None = None  # Under student.

    @classmethod
    def of(cls, distribution: FamilyDistribution, *, has_se: bool = False) -> "Located":
        row = distribution.row
        sigma, *nu = row.auxiliary
        scale = (sigma * sigma + row.known * row.known).sqrt() if has_se else sigma
        return cls(distribution.family.link.mean(row.eta), scale, *nu)

    @property
    def distribution(self) -> FamilyDistribution:
        family, others = ("gaussian", ()) if self.nu is None else ("student", (self.nu,))
        return FamilyDistribution(FAMILIES[family], Row(self.mean, (self.scale, *others), self.mean.new_zeros(1)))

    def after(self, count: Any, squares: Any) -> "Located":
        if self.nu is None:
            return self
        return Located(self.mean, self.scale * ((self.nu + squares) / (self.nu + count)).sqrt(), self.nu + count)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], units: np.ndarray | None = None) -> Tensor:
        """Standard draws, as (draw, row). Under student, the rows of one of the `units` share their chi-square."""
        normal = torch.from_numpy(rng.standard_normal(shape))
        return normal if self.nu is None else normal * self.stretch(rng, shape, units)

    def stretch(self, rng: np.random.Generator, shape: tuple[int, ...], units: np.ndarray | None = None) -> Tensor:
        nu = np.broadcast_to(np.asarray(self.nu), shape)
        stretches = np.sqrt(nu / rng.chisquare(nu))
        return torch.from_numpy(stretches if units is None else stretches[:, units])


def given_earlier_responses(
    marginals: Sequence[Located], ys: Sequence[Tensor], seen: Sequence[Tensor | float], factor: Tensor
) -> Iterator[Located]:
    """Under `rescor`, whose Cholesky `factor` this is. A response that is missing in a row is not conditioned on."""
    normals = Normals.of([0.0] * len(ys), [1.0] * len(ys), factor)
    count: Any = 0.0
    squares: Any = 0.0
    for k, (own, y, is_seen) in enumerate(zip(marginals, ys, seen, strict=True)):
        mean, variance = normals.means[k], normals.covariances[k][k]
        yield Located(own.mean + own.scale * mean, own.scale * variance.sqrt(), own.nu).after(count, squares)
        if k + 1 < len(ys):
            standard = (y - own.mean) / own.scale
            count, squares = count + is_seen, squares + is_seen * (standard - mean) ** 2 / variance
            normals = normals.given(k, standard, is_seen=is_seen)


def draw_correlated(
    marginals: Sequence[Located], factor: Tensor, rng: np.random.Generator, shape: tuple[int, int]
) -> Tensor:
    """As (draw, row, response)."""
    noise = torch.from_numpy(rng.standard_normal((*shape, len(marginals)))) @ without_plate(factor, 2).mT
    if marginals[0].nu is not None:
        noise = noise * marginals[0].stretch(rng, shape)[..., None]
    return torch.stack([own.mean + own.scale * z for own, z in zip(marginals, noise.unbind(-1), strict=True)], dim=-1)


def given_past(own: Located, y: Tensor, series: Series, values: Values, order: Order) -> Located:
    """Given the earlier rows of its series."""
    if not series.is_covariance:
        return own._replace(mean=y - series.innovations(y - own.mean, values, order)[0])
    innovations, sds = series.innovations((y - own.mean) / own.scale, values, order)
    located = Located(y - own.scale * innovations, own.scale * sds, own.nu)
    if own.nu is None:
        return located
    return located.after(order.zero.new_tensor(order.places), order.sum_of_earlier((innovations / sds) ** 2))


def given_all_others(own: Located, y: Tensor, series: Series, values: Values, order: Order) -> Located:
    """Of a gaussian response, as leaving one row out needs (Bürkner, Gabry and Vehtari 2021).

    With W the map from residuals to standardised innovations, the precision is Q = W'W, and row i has the variance
    1 / Q_ii and the mean y_i - (Q r)_i / Q_ii. Rows that are too far apart to enter one innovation can share a probe
    for their columns of W.
    """

    def whitened(residuals: Tensor) -> Tensor:
        if not series.is_covariance:
            return series.innovations(residuals, values, order)[0] / own.scale
        return torch.div(*series.innovations(residuals / own.scale, values, order))

    standard, period = whitened(y - own.mean), series.memory(order) + 1
    if not series.is_covariance and (own.scale == own.scale[..., :1]).all():
        # W is the same at every time, so W' is W run backwards, and one probe has all its columns.
        mirror, squares = order.index(order.mirrored), whitened(order.zero.new_tensor(order.places == 0)) ** 2
        precisions = (order.sum_of_earlier(squares) + squares)[..., mirror]
        return Located(y - whitened(standard[..., mirror])[..., mirror] / precisions, precisions.rsqrt())
    precisions, pulls = torch.zeros_like(standard), torch.zeros_like(standard)
    for first in range(min(period, order.longest)):
        columns = whitened(order.zero.new_tensor(order.places % period == first).expand_as(standard))
        owners = order.index(order.earlier((order.places - first) % period))
        precisions.index_add_(-1, owners, columns * columns)
        pulls.index_add_(-1, owners, columns * standard)
    return Located(y - pulls / precisions, precisions.rsqrt())


def filled_in(
    own: Located, past: Tensor, series: Series, values: Values, order: Order, noise: Tensor | float
) -> Tensor:
    """The response, where each unknown (NaN) value is drawn given those before it, with this standard `noise`.

    Only the first run of unknown values in a series has a known past, so each round settles one more run.
    """
    is_unknown, unit = past.isnan(), own.scale if series.is_covariance else 1.0
    starts = is_unknown & (order.lagged(is_unknown.double(), 1) == 0)
    residuals = torch.where(is_unknown, 0.0, (past - own.mean) / unit)
    for _ in range(int((order.sum_of_earlier(starts.double()) + starts).max().round())):
        innovations, sds = series.innovations(residuals, values, order)
        fresh = noise * sds * (own.scale / unit)
        drawn = series.residuals(torch.where(is_unknown, fresh, innovations), values, order)
        residuals = torch.where(is_unknown, drawn, residuals)
    return own.mean + unit * residuals
