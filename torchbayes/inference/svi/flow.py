"""The guide's density over unconstrained parameters: a normal one, optionally skewed, funnel-shaped and bent.

    e = sinh((asinh ε + skew) × tail)             sinh-arcsinh (Jones and Pewsey 2009)
    f = e × exp(B ε) + D √(1 + ε²)                the first coordinates widen and shift the later ones
    x = centre + T (location + scale × (f + C f))

ε is standard normal, and B, C and D are strictly lower triangular, so the Jacobian is too. The fixed centre and
T whiten the posterior, which leaves every learnt parameter free of units and starting at zero.
"""

import torch
from torch import Tensor, nn

from torchbayes.engines import Geometry
from torchbayes.numerics.roots import triangular_root

# E √(1 + ε²), and the rate at which the log sd of e grows with the log of the tail weight. They centre and scale
# f roughly, so that a change of shape need not be undone by the other parameters.
_MEAN_COSH, _TAIL_GROWTH = 1.35, 1.5


class Flow(nn.Module):
    centre: Tensor
    dense_base: Tensor
    base: Tensor

    def __init__(
        self, geometry: Geometry, *, num_linked: int, num_shaping: int | None, num_learnt: int | None = None
    ) -> None:
        """
        Args:
            num_linked: The columns of C: later coordinates may correlate with this many first ones.
            num_shaping: The columns of B and D. With None the density is normal.
            num_learnt: Coordinates past this many keep the geometry's normal density.
        """
        super().__init__()
        self.size = len(geometry.centre)
        self.num_learnt = count = self.size if num_learnt is None else num_learnt
        # A triangular T keeps the order of the coordinates, so that the skew of the first is that of a scale.
        self.register_buffer("dense_base", torch.tensor(triangular_root(geometry.dense_scale)))
        self.register_buffer("centre", torch.tensor(geometry.centre))
        self.register_buffer("base", torch.tensor(geometry.scale))

        def zeros(*columns: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(count, *columns, dtype=torch.float64))

        self.location, self.log_scale, self.links = zeros(), zeros(), zeros(num_linked)
        self.is_normal = num_shaping is None
        if num_shaping is not None:
            self.skew, self.log_tail = zeros(), zeros()
            self.funnel, self.bend = zeros(num_shaping), zeros(num_shaping)

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """From ε of shape (particle, size) to x, and log |dx/dε|. The learnt part of ε alone gives that of x."""
        shaped, fixed = noise[:, : self.num_learnt], noise[:, self.num_learnt :]
        log_jacobian = self.log_scale.sum() + self.dense_base.diagonal().log().sum() + self.base.log().sum()
        if not self.is_normal:
            shaped, log_stretch = self._shape(shaped)
            log_jacobian = log_jacobian + log_stretch.sum(-1)
        linked = shaped + shaped[:, : self.links.shape[1]] @ self.links.tril(-1).T
        return self._unwhiten(torch.cat([self.location + self.log_scale.exp() * linked, fixed], dim=-1)), log_jacobian

    @torch.no_grad()
    def absorb(self) -> None:
        """Move the learnt location and scale into the fixed part. The density stays; its conditioning improves."""
        padding, num_dense = (0, self.size - self.num_learnt), len(self.dense_base)
        self.centre.copy_(self._unwhiten(nn.functional.pad(self.location, padding)))
        scale = nn.functional.pad(self.log_scale, padding).exp()
        self.dense_base *= scale[:num_dense]
        self.base *= scale[num_dense:]
        self.location.zero_()
        self.log_scale.zero_()
        if self.links.shape == self.dense_base.shape == (self.size, self.size):
            self.dense_base += self.dense_base @ self.links.tril(-1)
            self.links.zero_()

    @torch.no_grad()
    def narrow(self) -> None:
        self.dense_base /= 2
        self.base /= 2

    def _shape(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """f, and the log of each df/dε"""
        first, cosh = noise[:, : self.funnel.shape[1]], (1 + noise.square()).sqrt()
        angle = (noise.asinh() + self.skew) * self.log_tail.exp()
        curved = cosh[:, : first.shape[1]] - _MEAN_COSH
        widening = first @ self.funnel.tril(-1).T - _TAIL_GROWTH * self.log_tail
        shift = curved @ self.bend.tril(-1).T
        shaped = (angle.sinh() - _MEAN_COSH * self.skew) * widening.exp() + shift
        return shaped, (angle.cosh() / cosh).log() + self.log_tail + widening

    def _unwhiten(self, whitened: Tensor) -> Tensor:
        head, tail = whitened[..., : len(self.dense_base)], whitened[..., len(self.dense_base) :]
        num_dense = head.shape[-1]
        pieces = head @ self.dense_base[:num_dense, :num_dense].T, tail * self.base[: tail.shape[-1]]
        return self.centre[: whitened.shape[-1]] + torch.cat(pieces, dim=-1)
