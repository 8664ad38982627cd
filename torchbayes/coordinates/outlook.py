"""What a stage takes from the same factor's stages in the formulas before it and after it.

The earlier formulas' effects are known. They give its own a prior mean under (1 | p | g), and move its b where the
likelihood couples them. The later formulas' are not known, but their rows speak of its v too, and where a correlation
is near ±1 they may all but fix it. So the stage is conditioned together with them, with their coefficients first:

    (later u, u) = loadings × (earlier v, later v, v)

The last coordinates of L⁻ᵀ (w + ε) rest on their own ε alone. They are the stage's v with the later ones integrated
out, and the rest are dropped: each later stage finds its own in turn, given this one.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from torchbayes.coordinates.conditional import Parabola, Stage
from torchbayes.coordinates.inputs import Input
from torchbayes.numerics.ops import Value, concatenate, pad
from torchbayes.terms import GroupBlock

# Of a stage with the later ones: its coefficients, whose cube a gradient costs, and the entries of its coupling to γ.
_MOST_COEFFICIENTS, _MOST_ENTRIES = 12, 2_000_000


@dataclass(frozen=True, eq=False)
class Outlook:
    """The mappings are by the numbers of the linear predictors."""

    predictor: int
    own: Stage
    earlier: Mapping[int, Stage]  # Those whose effects it is coupled to.
    later: Mapping[int, Stage]
    num_fixed: Mapping[int, int]  # The length of each γ that it is coupled to.

    @classmethod
    def of(cls, stage: Stage, predictors: Mapping[Stage, int], inputs: Sequence[Input]) -> "Outlook":
        """`predictors` has every stage. A non-centred one has no message, and so neither gives nor takes anything.

        Whatever is left out makes q(u | θ) less exact, and no less valid. So are a predictor's second stage of one tie,
        and the later stages past the limits.
        """
        number, tie = predictors[stage], stage.message and stage.message.tie
        tied = {k: other for other, k in predictors.items() if other.message and other.message.tie == tie}
        size, entries = stage.shape[0], stage.shape[1] * sum(len(inputs[k].basis) for k in tied)
        later = {}
        for k, other in tied.items():
            if k > number and (size := size + other.shape[0]) <= min(_MOST_COEFFICIENTS, _MOST_ENTRIES / (1 + entries)):
                later[k] = other
        read = {k for each in (stage, *later.values()) if each.message for k in each.message.parabolas}
        earlier = {k: other for k, other in tied.items() if k < number and k in read}
        read = {number, *earlier, *later, *(k for k in read if not inputs[k].groups)}
        return cls(number, stage, earlier, later, {k: len(inputs[k].basis) for k in sorted(read)})

    @property
    def extra_cost(self) -> int:
        """Over that of the stage alone, in the units of `Structure.cost`."""
        size, num_levels = self.num_later + self.own.shape[0], self.own.shape[1]
        by_level = 10 * self.num_later + size**3 // 8 + size * sum(self.num_fixed.values()) // 4
        return num_levels * by_level if len(self.num_fixed) > 1 else 0

    @property
    def num_later(self) -> int:
        """Their coefficients."""
        return sum(stage.shape[0] for stage in self.later.values())

    def as_one(self) -> Stage:
        """It is coupled to all those γ, and to the earlier effects of its own predictor and then of the others."""
        own, members = self.own, {**self.later, self.predictor: self.own}
        if not own.message:
            return own
        rows, known = (_spans({key: stage.shape[0] for key, stage in each.items()}) for each in (members, self.earlier))
        gammas, size, num_levels = _spans(self.num_fixed), self.num_later + own.shape[0], own.shape[1]
        precision = np.zeros((size, size + sum(stage.shape[0] for stage in self.earlier.values()), num_levels))
        shift, fixed = np.zeros((size, num_levels)), np.zeros((size, num_levels, sum(self.num_fixed.values())))
        for number, stage in members.items():
            assert stage.message
            # The stage's κ will multiply theirs too.
            at, factor, parabolas = rows[number], stage.message.kappa / own.message.kappa, stage.message.parabolas
            if stage is own:
                parabolas = {**parabolas, number: Parabola(own.precision, own.shift, own.fixed_coupling)}
            for other in parabolas.keys() & gammas.keys():
                part = parabolas[other]
                shift[at] += factor * part.shift.reshape(stage.shape)
                fixed[at, :, gammas[other]] = factor * part.fixed_coupling.reshape(*stage.shape, self.num_fixed[other])
                if other in rows:
                    precision[at, rows[other]] = factor * part.precision
                elif other in known:
                    precision[at, size:][:, known[other]] = factor * part.precision
        of_own = sparse.vstack([sparse.csc_array((self.num_later * num_levels, own.start)), own.coupling])
        of_others = [sparse.vstack(list(map(sparse.diags_array, each))) for each in precision[:, size:].swapaxes(0, 1)]
        return replace(
            own,
            precision=precision[:, :size],
            shift=shift.ravel(),
            fixed_coupling=fixed.reshape(shift.size, fixed.shape[-1]),
            coupling=sparse.hstack([of_own, *of_others], format="csc"),
        )

    def loadings(self, groups: Sequence[GroupBlock], of_groups: Sequence[Value]) -> tuple[Value, Value]:
        """On the earlier v, and on the rest. They come from each group's `loadings`, or from any table like those.

        A later stage's loadings on any v that this one knows nothing of are left out.
        """
        terms, own = [stage.term for stage in (*self.later.values(), self.own)], groups[self.own.term]
        if not self.later:
            return of_groups[self.own.term][..., : own.num_earlier], of_groups[self.own.term][..., own.num_earlier :]

        def row(term: int, columns: Iterable[GroupBlock]) -> Value:
            spans = _spans({block: len(block.sds) for block in (*groups[term].earlier, groups[term])})
            whole, nothing = of_groups[term], of_groups[term][..., :0]
            parts = [
                whole[..., spans[each]] if each in spans else pad(nothing, after=len(each.sds)) for each in columns
            ]
            return concatenate(parts)

        rows = concatenate([row(term, (*own.earlier, *(groups[each] for each in terms))) for term in terms], axis=-2)
        return rows[..., : own.num_earlier], rows[..., own.num_earlier :]


def _spans(lengths: Mapping[Any, int]) -> dict[Any, slice]:
    """Where each lies when they are put end to end."""
    ends = pairwise(accumulate(lengths.values(), initial=0))
    return {key: slice(*own) for key, own in zip(lengths, ends, strict=True)}
