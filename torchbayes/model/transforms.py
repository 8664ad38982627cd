"""Maps from unconstrained space to a support."""

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.transforms import CorrCholeskyTransform

from torchbayes.numerics.correlations import correlation_factor


def transform_to(support: constraints.Constraint) -> Transform:
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        return transform_to(support.base_constraint)
    return _CorrelationFactor() if support is constraints.corr_cholesky else biject_to(support)


class _CorrelationFactor(CorrCholeskyTransform):
    """Torch's map, row by row. Torch indexes with a mask, which can be neither batched nor replayed on a GPU."""

    def _call(self, x: Tensor) -> Tensor:
        return correlation_factor(x, self.forward_shape(x.shape)[-1])[0]

    def _inverse(self, y: Tensor) -> Tensor:
        # sinh x = z / √(1 - z²), which is an entry over the length of the rest of its row.
        lengths = y.square().flip(-1).cumsum(-1).flip(-1).sqrt()
        return torch.cat([(y[..., i, :i] / lengths[..., i, 1 : i + 1]).asinh() for i in range(y.shape[-1])], dim=-1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: object = None) -> Tensor:
        return correlation_factor(x, y.shape[-1])[1] + x.new_zeros(x.shape[:-1])
