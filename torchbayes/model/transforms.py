"""Maps from unconstrained space to a support."""

import math

import torch
from pyro.distributions.transforms import OrderedTransform
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.transforms import CorrCholeskyTransform
from torch.nn.functional import pad, softplus


def transform_to(support: constraints.Constraint) -> Transform:
    return _CorrelationFactor() if support is constraints.corr_cholesky else biject_to(support)


class OrderedAround(OrderedTransform):
    """To an increasing vector, from its entry at `anchor` and then the logarithms of its gaps."""

    def __init__(self, anchor: int) -> None:
        super().__init__()
        self.anchor = anchor

    def _call(self, x: Tensor) -> Tensor:
        return super()._call(x) - x[..., 1 : self.anchor + 1].exp().sum(-1, keepdim=True)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., self.anchor : self.anchor + 1], y.diff().log()], dim=-1)


class _CorrelationFactor(CorrCholeskyTransform):
    """Torch's map, row by row. Torch indexes with a mask, which can be neither batched nor replayed on a GPU.

    With partial correlations z = tanh x, L[i, j] = z[i, j] ∏ √(1 - z[i, k]²) over k < j, and z[i, i] = 1.
    """

    def _call(self, x: Tensor) -> Tensor:
        dimension = self.forward_shape(x.shape)[-1]
        rows = []
        for row in x.split(list(range(dimension)), dim=-1):
            remainders = pad(_log_sech(row).cumsum(-1), (1, 0)).exp()
            rows.append(pad(pad(row.tanh(), (0, 1), value=1.0) * remainders, (0, dimension - row.shape[-1] - 1)))
        return torch.stack(rows, dim=-2)

    def _inverse(self, y: Tensor) -> Tensor:
        # sinh x = z / √(1 - z²), which is an entry over the length of the rest of its row.
        lengths = y.square().flip(-1).cumsum(-1).flip(-1).sqrt()
        return torch.cat([(y[..., i, :i] / lengths[..., i, 1 : i + 1]).asinh() for i in range(y.shape[-1])], dim=-1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: object = None) -> Tensor:
        rows = _log_sech(x).split(list(range(y.shape[-1])), dim=-1)
        return sum((row + row.cumsum(-1)).sum(-1) for row in rows[1:])  # type: ignore[return-value]


def _log_sech(x: Tensor) -> Tensor:
    """log √(1 - tanh² x)"""
    return math.log(2) - x - softplus(-2 * x, threshold=40)
