"""Lets the spread of a guide's population-level coefficients follow the groups' covariances.

With few groups, an intercept is as uncertain as the group sd is large, and the sd itself is uncertain. Take
coefficients y that are whitened at the pilot's θ, where the group covariance is Λ̂ Λ̂'. Their estimate there is
linear in the data, so its variance under any other Λ is

    M = I + Σ over terms and levels of V' (D D' - I) V,    D = Λ̂⁻¹ Λ,   V = dv/dy

where v is a level's standardised effect. M is the conditional covariance of y for a balanced design, and right to
first order for any other.
"""

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.roots import triangular_root

# The share of the coefficients' variance that the groups can be given, which keeps M positive definite.
_LARGEST_SHARE = 0.999


class SpreadMove:
    """Multiplies y by the Cholesky factor of M."""

    def __init__(self, coordinates: StructuredCoordinates, centre: Floats, scale: Floats) -> None:
        """`centre` is the pilot's θ, and `scale` a square root of its covariance."""
        sites, zero = coordinates.structure.program.sites, coordinates.zero
        self.globals, self.terms = coordinates.globals, sites.groups
        self.own = slice(coordinates.structure.num_scales, len(centre))
        # With the scales first, the last block of a triangular root is that of the conditional covariance.
        root = triangular_root(scale)[self.own, self.own]
        points = np.tile(np.pad(centre, (0, coordinates.size - len(centre))), (len(root) + 1, 1))
        points[1:, self.own] += root.T
        values, _ = coordinates.to("cpu").constrain(torch.from_numpy(points))

        derivatives = [values[term.standard_site][1:] - values[term.standard_site][0] for term in self.terms]
        products = [torch.einsum("kja,ljb->abkl", each, each) for each in derivatives]
        explained = sum(each.diagonal().sum(-1) for each in products)
        shrinkage = _LARGEST_SHARE / max(_LARGEST_SHARE, float(torch.linalg.eigvalsh(explained)[-1]))
        self.products = [(shrinkage * each).to(zero) for each in products]
        self.rest = (torch.eye(len(root), dtype=zero.dtype) - shrinkage * explained).to(zero)
        self.inverse_scales = [torch.linalg.inv(term.scale_factor(values)[0]).to(zero) for term in self.terms]
        self.centre, self.root = zero.new_tensor(centre[self.own]), zero.new_tensor(root)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The moved points, and the log Jacobian."""
        values, _ = self.globals.constrain(points[:, : self.own.stop])
        covariance = self.rest
        for term, inverse, products in zip(self.terms, self.inverse_scales, self.products, strict=True):
            change = inverse @ term.scale_factor(values)
            covariance = covariance + torch.tensordot(change @ change.mT, products)
        factor = torch.linalg.cholesky_ex(covariance).L
        whitened = torch.linalg.solve_triangular(self.root, (points[:, self.own] - self.centre).T, upper=False).T
        spread = self.centre + (factor @ whitened[..., None])[..., 0] @ self.root.T
        moved = torch.cat([points[:, : self.own.start], spread, points[:, self.own.stop :]], dim=1)
        return moved, factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
