"""What a stage under (1 | p | g) takes from the formulas before it and after it.

The earlier formulas' v are known, and give its effects a prior mean. The later formulas' are not, but their rows speak
of its v too, and where a correlation is near ±1 they may all but fix it. So the stage is conditioned together with
them, with their coefficients first:

    (later u, u) = loadings × (earlier v, later v, v)

The last coordinates of L⁻ᵀ (w + ε) rest on their own ε alone. They are the stage's v with the later ones integrated
out, and the rest are dropped: each later stage finds its own in turn, given this one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from torchbayes.coordinates.conditional import Message, Stage
from torchbayes.numerics.ops import Value, concatenate, pad


@dataclass(frozen=True, eq=False)
class Outlook:
    """A stage, and the later ones that it is conditioned with."""

    own: Stage
    later: tuple[Stage, ...] = ()
    inputs: tuple[int, ...] = ()  # The numbers of the later ones' linear predictors.

    @property
    def num_later(self) -> int:
        """Their coefficients."""
        return sum(stage.shape[0] for stage in self.later)

    def as_one(self) -> Stage:
        """Its coupling to γ is to that of its own linear predictor, and then to those of the later ones."""
        own, messages = self.own, [stage.message for stage in self.later if stage.message]
        if not (own.message and messages):
            return own
        # The stage's κ will multiply theirs too.
        parts: list[Message | Stage] = [*(each.times(each.kappa / own.message.kappa) for each in messages), own]
        size, num_levels = self.num_later + own.shape[0], own.shape[1]
        precision, start = np.zeros((size, size, num_levels)), 0
        for part in parts:
            block = slice(start, start := start + len(part.precision))
            precision[block, block] = part.precision
        fixed = linalg.block_diag(*(part.fixed_coupling for part in parts))
        uncoupled = sparse.csc_array((self.num_later * num_levels, own.coupling.shape[1]))
        return replace(
            own,
            precision=precision,
            shift=np.concatenate([part.shift for part in parts]),
            fixed_coupling=np.roll(fixed, own.fixed_coupling.shape[1], axis=1),
            coupling=sparse.vstack([uncoupled, own.coupling], format="csc"),
        )

    def loadings(self, of_groups: Sequence[Value]) -> tuple[Value, Value]:
        """On the earlier v, and on the rest. They come from each group's `loadings`, or from any table like those."""
        own = of_groups[self.own.term]
        end = own.shape[-1]
        start, blocks = end - own.shape[-2], [*(of_groups[stage.term] for stage in self.later), own]
        rows = concatenate([pad(each, after=end + self.num_later - each.shape[-1]) for each in blocks], axis=-2)
        return rows[..., :start], concatenate([rows[..., end:], rows[..., start:end]])
