"""The guide's density over unconstrained parameters: a normal one, optionally skewed, funnel-shaped and bent.

    e = sinh(tail × (asinh ε + skew))      as in Jones and Pewsey (2009)
    f = e × exp(B ε) + D √(1 + ε²)         the first coordinates widen and shift the later ones
    x = centre + T (location + scale × (f + C f))

ε is standard normal, or comes from that through a `Warp`. B, C and D are strictly lower triangular, so the Jacobian is
too. The fixed centre and T whiten the posterior, which leaves every learnt parameter free of units and starting at 0.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.engines import Geometry
from torchbayes.inference.svi.held import reader
from torchbayes.inference.svi.warp import Warp
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, concatenate, exp, log, sqrt
from torchbayes.numerics.roots import triangular_root

# E √(1 + ε²), and the rate at which the log sd of e grows with the log of the tail weight. They centre
# and scale f roughly, so that a change of shape need not be undone by the other parameters.
_MEAN_COSH, _TAIL_GROWTH = 1.35, 1.5
# Of the ELBO in each parameter, where the posterior is the flow's starting normal.
CURVATURES = {
    "location": 1.0,
    "log_scale": 2.0,
    "links": 1.0,
    "skew": 0.5,
    "log_tail": 1.0,
    "funnel": 2.0,
    "bend": 0.17,
}
COUPLINGS = ("links", "funnel", "bend")  # C, B and D


class Adjoint(NamedTuple):
    """From the gradient of a function by x to those of that function plus log |dx/dε|. It is only for arrays."""

    by_parameters: Callable[[Floats], dict[str, Floats]]  # By name, and summed over the particles.
    by_noise: Callable[[Floats], Floats]


class Flow(nn.Module):
    centre: Tensor
    base: Tensor  # T's leading block,
    diagonal: Tensor  # and its diagonal after that.
    log_volume: Tensor  # log |T|
    below: Tensor  # Ones where B, C and D have entries.

    def __init__(
        self, geometry: Geometry, *, num_linked: int, num_shaping: int | None, order: Integers | None = None
    ) -> None:
        """
        Args:
            geometry: The centre and T.
            num_linked: The columns of C: later coordinates may correlate with this many first ones.
            num_shaping: The columns of B and D. With None the density is normal.
            order: The coordinates of the geometry's dense block from the first to the last, if not as they stand.
        """
        super().__init__()
        self.size, self.num_linked, self.num_shaping = len(geometry.centre), num_linked, num_shaping
        self.warp: Warp | None = None
        # A triangular T keeps the order of the coordinates, so that the skew of the first is that of a scale.
        order = np.arange(len(geometry.dense_scale)) if order is None else order
        root = triangular_root(geometry.dense_scale[order]) if len(order) else geometry.dense_scale
        self.register_buffer("log_volume", torch.tensor(np.log(root.diagonal()).sum() + np.log(geometry.scale).sum()))
        self.register_buffer("base", torch.tensor(root[np.argsort(order)]))
        self.register_buffer("diagonal", torch.tensor(geometry.scale))
        self.register_buffer("centre", torch.tensor(geometry.centre))
        self.register_buffer("below", torch.tensor(np.tri(self.size, max(num_linked, num_shaping or 0), -1)))

        def zeros(*columns: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(self.size, *columns, dtype=torch.float64))

        self.location, self.log_scale, self.links = zeros(), zeros(), zeros(num_linked)
        if num_shaping is not None:
            self.skew, self.log_tail = zeros(), zeros()
            self.funnel, self.bend = zeros(num_shaping), zeros(num_shaping)

    def forward(self, noise: Value) -> tuple[Value, Value, Adjoint]:
        """From ε of shape (particle, size) to x, and log |dx/dε|."""
        read = reader(noise)
        base, diagonal = read(self.base), read(self.diagonal)
        log_scale, below = read(self.log_scale), read(self.below)[:, : self.num_linked]
        links, scale = read(self.links) * below, exp(log_scale)
        warped, log_warp, of_warp = self.warp(noise) if self.warp else (noise, 0.0, lambda gradient: gradient)
        shaped, log_stretch, of_shape = self._shape(warped)
        first = shaped[:, : self.num_linked]
        spread = scale * (shaped + first @ links.T)
        whitened = read(self.location) + spread

        def by_shaped(by_whitened: Floats) -> Floats:
            found = by_whitened * scale
            found[:, : self.num_linked] += found @ links
            return found

        def by_parameters(gradient: Floats) -> dict[str, Floats]:
            by_whitened = _stretch(gradient, base, diagonal)
            return of_shape.by_parameters(by_shaped(by_whitened)) | {
                "location": by_whitened.sum(0),
                "log_scale": (by_whitened * spread).sum(0) + len(noise),
                "links": by_whitened.T @ first * below * scale[:, None],
            }

        def by_noise(gradient: Floats) -> Floats:
            return of_warp(of_shape.by_noise(by_shaped(_stretch(gradient, base, diagonal))))

        points = read(self.centre) + _stretch(whitened, base.T, diagonal)
        return (
            points,
            log_warp + log_stretch + log_scale.sum() + read(self.log_volume),
            Adjoint(by_parameters, by_noise),
        )

    def errors_of_particles(self, noise: Floats) -> dict[str, Floats]:
        """The gradient of these particles' ELBO where the flow is the posterior, and normal. Its mean is zero."""
        zeros = {name: np.zeros(each.shape) for name, each in self.named_parameters()}
        if self.num_shaping is None:
            return zeros
        of_shape = self._shape(noise, lambda each: np.zeros(each.shape))[2]
        return zeros | {name: total / len(noise) for name, total in of_shape.by_parameters(-noise).items()}

    @torch.no_grad()
    def absorb(self) -> None:
        """Move the learnt location and scale into the fixed part. The density stays; its conditioning improves."""
        self.centre += _stretch(self.location[None], self.base.T, self.diagonal)[0]
        self.base *= self.log_scale[: len(self.base)].exp()
        self.diagonal *= self.log_scale[len(self.base) :].exp()
        self.log_volume += self.log_scale.sum()
        self.location.zero_()
        self.log_scale.zero_()
        if len(self.base) == self.num_linked == self.size:
            self.base += self.base @ (self.links * self.below)
            self.links.zero_()

    @torch.no_grad()
    def narrow(self) -> None:
        self.base /= 2
        self.diagonal /= 2
        self.log_volume -= self.size * math.log(2)

    def _shape(self, noise: Value, read: Callable[[Tensor], Value] | None = None) -> tuple[Value, Value, Adjoint]:
        """f, and log |df/dε|"""
        if self.num_shaping is None:
            return noise, 0.0, Adjoint(lambda gradient: {}, lambda gradient: gradient)
        read = read or reader(noise)
        skew, log_tail, below = read(self.skew), read(self.log_tail), reader(noise)(self.below)[:, : self.num_shaping]
        radius, tail = sqrt(1 + noise * noise), exp(log_tail)
        first, curved = noise[:, : self.num_shaping], radius[:, : self.num_shaping] - _MEAN_COSH
        angle = tail * (log(noise + radius) + skew)
        rising = exp(angle)
        sinh, cosh = (rising - 1 / rising) / 2, (rising + 1 / rising) / 2
        funnel, bend = read(self.funnel) * below, read(self.bend) * below
        log_widening = first @ funnel.T - _TAIL_GROWTH * log_tail
        widening = exp(log_widening)
        widened = (sinh - _MEAN_COSH * skew) * widening

        def by_parameters(gradient: Floats) -> dict[str, Floats]:
            by_e, by_log_widening = gradient * widening, gradient * widened + 1
            by_angle = by_e * cosh + sinh / cosh
            return {
                "skew": (by_angle * tail - _MEAN_COSH * by_e).sum(0),
                "log_tail": (by_angle * angle + 1 - _TAIL_GROWTH * by_log_widening).sum(0),
                "funnel": by_log_widening.T @ first * below,
                "bend": gradient.T @ curved * below,
            }

        def by_noise(gradient: Floats) -> Floats:
            sine = noise / radius
            found = ((gradient * widening * cosh + sinh / cosh) * tail - sine) / radius
            own = slice(self.num_shaping)
            found[:, own] += (gradient * widened + 1) @ funnel + gradient @ bend * sine[:, own]
            return found

        log_stretch = (log(tail * cosh / radius) + log_widening).sum(-1)
        return widened + curved @ bend.T, log_stretch, Adjoint(by_parameters, by_noise)


def _stretch(rows: Value, block: Value, diagonal: Value) -> Value:
    """Rows times a matrix that is a dense block and then a diagonal."""
    if not len(diagonal):
        return rows @ block
    return concatenate([rows[:, : len(block)] @ block, rows[:, len(block) :] * diagonal])
