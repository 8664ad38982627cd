"""Gives a guide the correlations among one level's effects in different linear predictors.

q(u | θ) couples only some predictors (see `coordinates.messages`), and takes the rest as if the others stood still. But
a mean and a family's other parameters, too, can make up for each other within a level. With C_j the Hessian of minus
the log density in level j's noise,

    ε_j = R_j × standard noise,    R_j R_j' = C_j⁻¹

All the C_j are found at once, by moving every level of a coefficient with random signs (Bekas, Kokiopoulou and Saad
2007). What one level does to another then averages out.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import nn

from torchbayes.inference.svi.held import reader
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate

_PROBES = 4
_FLATTEST = 1e-3  # A level whose curvature is less has met a wall, or is not at a mode, and is left alone.


class LevelRoots(nn.Module):
    def __init__(self, times_hessian: Callable[[Floats], Floats], columns: Sequence[tuple[Hashable, int]]) -> None:
        """`columns` make up the effects: each coefficient's grouping factor, and the number of that factor's levels."""
        super().__init__()
        self._slices = [slice(*ends) for ends in pairwise(accumulate((count for _, count in columns), initial=0))]
        self._sets = [[at for at, each in enumerate(columns) if each == factor] for factor in dict.fromkeys(columns)]
        self.log_jacobian = 0.0
        for number, own in enumerate(self._sets):
            roots = _roots(self._hessians(times_hessian, [self._slices[at] for at in own]))
            self.log_jacobian += float(np.log(np.linalg.diagonal(roots)).sum())
            self.register_buffer(f"roots_{number}", torch.tensor(np.moveaxis(roots, 0, -1).copy()))

    def forward(self, rows: Value, *, is_transposed: bool = False) -> Value:
        """R times each row, or else R'."""
        pieces = [rows[:, each] for each in self._slices]
        for number, own in enumerate(self._sets):
            roots, given = reader(rows)(getattr(self, f"roots_{number}")), [pieces[at] for at in own]
            for i, at in enumerate(own):
                if is_transposed:
                    pieces[at] = sum(roots[k, i] * given[k] for k in range(i, len(own)))
                else:
                    pieces[at] = sum(roots[i, k] * given[k] for k in range(i + 1))
        return concatenate(pieces)

    def _hessians(self, times_hessian: Callable[[Floats], Floats], slices: list[slice]) -> Floats:
        """(level, coefficient, coefficient)"""
        rows = []
        for own in slices:
            probes = np.zeros((_PROBES, self._slices[-1].stop))
            probes[:, own] = signs = torch.randn(probes[:, own].shape, device="cpu").sign().numpy()
            products = times_hessian(probes)
            rows.append([(signs * products[:, other]).mean(axis=0) for other in slices])
        return np.array(rows).transpose(2, 0, 1)


def _roots(hessians: Floats) -> Floats:
    hessians = (hessians + hessians.mT) / 2
    hessians[np.linalg.eigvalsh(hessians)[:, 0] < _FLATTEST] = np.eye(hessians.shape[1])
    return np.linalg.cholesky(np.linalg.inv(hessians))
