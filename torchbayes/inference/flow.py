"""The guide's density over unconstrained parameters: a normal one, optionally skewed and funnel-shaped.

    e = sinh((asinh ε + skew) × tail)         sinh-arcsinh (Jones and Pewsey 2009)
    f = e × exp(B ε)                          the first coordinates, which are scales, widen the later ones
    x = centre + T (location + scale × (f + C f))

ε is standard normal, and B and C are strictly lower triangular, so the Jacobian is too. The fixed centre and T
whiten the posterior, which leaves every learnt parameter free of units and starting at zero.
"""

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.densities import Geometry


class Flow(nn.Module):
    centre: Tensor
    dense_base: Tensor
    base: Tensor

    def __init__(self, geometry: Geometry, *, num_linked: int, num_scales: int | None) -> None:
        """Every coordinate may correlate with the first `num_linked`. With `num_scales` None it is normal."""
        super().__init__()
        self.size = len(geometry.centre)
        # A triangular T keeps the order of the coordinates, so that the skew of the first is that of a scale.
        triangle = np.linalg.qr(geometry.dense_scale.T, mode="r").T
        self.register_buffer("centre", torch.tensor(geometry.centre))
        self.register_buffer("dense_base", torch.tensor(triangle * np.sign(np.diag(triangle))))
        self.register_buffer("base", torch.tensor(geometry.scale))

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=torch.float64))

        self.location, self.log_scale, self.links = (
            zeros(self.size),
            zeros(self.size),
            zeros(self.size, num_linked),
        )
        self.is_normal = num_scales is None
        if num_scales is not None:
            self.skew, self.log_tail, self.funnel = (
                zeros(self.size),
                zeros(self.size),
                zeros(self.size, num_scales),
            )

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """From ε of shape (particle, size) to x, and log |dx/dε|."""
        shaped = noise
        log_jacobian = self.log_scale.sum() + self.dense_base.diagonal().log().sum() + self.base.log().sum()
        if not self.is_normal:
            tail = self.log_tail.exp()
            angle = (noise.asinh() + self.skew) * tail
            widening = noise[:, : self.funnel.shape[1]] @ self.funnel.tril(-1).T
            # Centred and scaled roughly, so that a change of shape need not be undone by the other parameters.
            shaped = (angle.sinh() - _MEAN_COSH * self.skew) * (widening - _TAIL_GROWTH * self.log_tail).exp()
            stretch = (
                angle.cosh().log()
                - 0.5 * noise.square().log1p()
                + widening
                + (1 - _TAIL_GROWTH) * self.log_tail
            )
            log_jacobian = log_jacobian + stretch.sum(-1)
        linked = shaped + shaped[:, : self.links.shape[1]] @ self.links.tril(-1).T
        return self._unwhiten(self.location + self.log_scale.exp() * linked), log_jacobian

    @torch.no_grad()
    def absorb(self) -> None:
        """Move the learnt location and scale into the fixed part. The density stays; its conditioning improves."""
        num_dense = len(self.dense_base)
        self.centre.copy_(self._unwhiten(self.location))
        self.dense_base *= self.log_scale[:num_dense].exp()
        self.base *= self.log_scale[num_dense:].exp()
        self.location.zero_()
        self.log_scale.zero_()
        if self.links.shape[1] == num_dense == self.size:
            self.dense_base += self.dense_base @ self.links.tril(-1)
            self.links.zero_()

    def _unwhiten(self, whitened: Tensor) -> Tensor:
        head, tail = whitened[..., : len(self.dense_base)], whitened[..., len(self.dense_base) :]
        return self.centre + torch.cat([head @ self.dense_base.T, tail * self.base], dim=-1)


# E cosh(asinh ε), and the rate at which the log sd of e grows with the log tail weight.
_MEAN_COSH, _TAIL_GROWTH = 1.35, 1.5
