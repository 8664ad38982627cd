"""Lets the effects of a mean follow a dispersion that differs by level, as in `sigma ~ (1 | g)`.

The lower a level's sigma, the more closely its rows fix its mean. So the two form a funnel, which curvatures that are
frozen at the pilot's sigma would leave in every level. The dispersion's effects are therefore placed first, and level
j's A and b are then multiplied by k_j, with

    log k_j = Σ W_i s_i (η_i - η°_i) / Σ W_i    over its rows

Here η is the dispersion's linear predictor, η° its value where the rows' curvatures W were found, and s = d log W / dη.
Under a gaussian likelihood with one log sigma for each level, the mean's conditional is then exact.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from torchbayes.coordinates.conditional import Conditional, LevelWeights
from torchbayes.coordinates.inputs import Input
from torchbayes.formula.design import GroupTerm, is_nested
from torchbayes.model.likelihood import Modelled
from torchbayes.numerics.arrays import Floats


class Dispersion(NamedTuple):
    number: int  # Of its input.
    linear: Input
    parameter: Modelled
    matrix: sparse.csr_array  # Z
    fitted: Floats  # η°, less its offset.

    def with_weights(self, conditional: Conditional, mean: Input, curvatures: Floats) -> Conditional:
        """A mean's conditional, which was built from these W."""
        stages = (
            replace(stage, weights=self._weights(term, curvatures)) if self._reaches(term) else stage
            for stage, (_, term) in zip(conditional.stages, mean.groups, strict=True)
        )
        return replace(conditional, stages=tuple(stages))

    def _reaches(self, term: GroupTerm) -> bool:
        """Whether each of those levels lies within one of its own. Otherwise their weights mostly average out."""
        if term.others or term.covariance is not None or self.linear.mixings:
            return False
        return any(not own.others and is_nested(term.index, own.index) for _, own in self.linear.groups)

    def _weights(self, term: GroupTerm, curvatures: Floats) -> LevelWeights:
        totals = np.bincount(term.index, curvatures, len(term.levels)).clip(min=1e-300)
        entries, rows = -curvatures * self._slopes() / totals[term.index], np.arange(len(curvatures))
        mean = sparse.csr_array((entries, (term.index, rows)), (len(totals), len(rows)))
        return LevelWeights(self.number, mean @ self.fitted, mean @ self.linear.basis.T, (mean @ self.matrix).tocsc())

    @torch.enable_grad()
    def _slopes(self) -> Floats:
        eta = torch.tensor(self.linear.offset + self.fitted, requires_grad=True)
        (slopes,) = torch.autograd.grad(self.parameter.link.log_mean(eta).sum(), eta)
        return self.parameter.definition.precision_power * slopes.nan_to_num(0, 0, 0).numpy()
