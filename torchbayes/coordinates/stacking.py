"""Several gaussian responses as one, so that they keep their cross-products and an integrated stage.

With W the inverse of the Cholesky factor of the residuals' covariance, these are independent standard normals:

    Σ_l W_kl (t_l - X_l δ_l - Z u_l),   l ≤ k

They are the residuals of one regression on a stack of the rows, with a copy for each response k. Its response is
zero, and its columns are data: those of X and t, with the weights Σ_l W_kl δ_l and -W_kl. A factor's effects in it
are Σ_l W_kl u_l, which have the model's own z, and the triangular scale factor (W ⊗ I) Λ. The Jacobian is |W| a row.

Under `rescor` every response must therefore have the same Z. Without it W is diagonal, and each may have its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from scipy.linalg import block_diag

from torchbayes.coordinates.inputs import Input, Squares
from torchbayes.coordinates.merging import row_weights
from torchbayes.formula.design import Design, GroupTerm
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate, like, log, pad
from torchbayes.numerics.orthogonal import thin_qr
from torchbayes.parameters import Block, Values
from torchbayes.terms import GroupBlock, RecordedTerm, ScaledTerm

_MOST_COEFFICIENTS = 16  # Of one level, whose algebra costs their cube.
_MOST_NUMBERS = 100_000_000  # In the stack's basis.


@dataclass(frozen=True, eq=False)
class Whitening:
    sigmas: tuple[str, ...]  # The names of blocks.
    rescor: str | None

    def rows(self, values: Values) -> list[dict[int, Value]]:
        """The entries of W that are not zero, by forward substitution, in portable arithmetic."""
        rows: list[dict[int, Value]] = []
        for k, sigma in enumerate(self.sigmas):
            row = {k: 1 / values[sigma]}
            if self.rescor and k:
                factor = values[self.rescor]
                row |= {at: -sum(factor[..., k, j] * rows[j][at] for j in range(at, k)) for at in range(k)}
                row = {at: entry / factor[..., k, k] for at, entry in row.items()}
            rows.append(row)
        return rows

    def reach(self, k: int) -> range:
        """The keys of one of those rows."""
        return range(0 if self.rescor else k, k + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class StackedBlock(GroupBlock):
    """One factor's effects in all the responses that have it."""

    by_response: dict[int, GroupBlock]
    whitening: Whitening

    @property
    def parts(self) -> tuple[GroupBlock, ...]:
        return tuple(self.by_response.values())

    def scale_factor(self, values: Values) -> Value:
        starts = dict(zip(self.parts, accumulate((len(part.sds) for part in self.parts), initial=0), strict=False))

        def own_rows(part: GroupBlock) -> Iterator[Value]:
            loadings, end = part.loadings(values), 0
            for read in (*part.earlier, part):
                piece = loadings[..., end : (end := end + len(read.sds))]
                yield pad(piece, before=starts[read], after=len(self.sds) - starts[read] - len(read.sds))

        plain, rows = {k: sum(own_rows(part)) for k, part in self.by_response.items()}, self.whitening.rows(values)
        whitened = [sum(entry[..., None, None] * plain[at] for at, entry in rows[k].items()) for k in plain]
        return concatenate(whitened, axis=-2)

    def effects_of_parts(self, effects: Floats, values: Values) -> list[Floats]:
        """In place, to spare memory."""
        ends, rows = np.cumsum([len(part.sds) for part in self.parts]), self.whitening.rows(values)
        own = dict(zip(self.by_response, np.split(effects, ends[:-1], axis=-1), strict=True))
        for k, each in own.items():
            for at in self.whitening.reach(k)[:-1]:
                each -= rows[k][at][..., None, None] * own[at]
            each /= rows[k][k][..., None, None]
        return list(own.values())


@dataclass(frozen=True, eq=False)
class _StackedInput(Input):
    @cached_property
    def movers(self) -> list[tuple[Block, float] | None]:
        return [None] * len(self.origin)


@dataclass(frozen=True, eq=False)
class Stack:
    linear: Input
    groups: tuple[StackedBlock, ...]
    squares: Squares
    whitening: Whitening

    def log_jacobian(self, values: Values) -> Value:
        rows = self.whitening.rows(values)
        return sum(log(row[k]) for k, row in enumerate(rows)) * (self.squares.count / len(rows))


def stack_responses(program: Program, design: Design, inputs: Sequence[Input]) -> Stack | None:
    """None unless every part of the model allows it, and it is of a size that pays."""
    sites, counts = program.sites, row_weights(design.responses[0])
    if not _is_plainly_normal(program, design, inputs):
        return None
    sigmas = tuple(likelihood.sigma.name for likelihood in sites.likelihoods if likelihood.sigma)
    whitening = Whitening(sigmas, sites.rescor.name if sites.rescor else None)
    factors: dict[str, dict[int, tuple[GroupBlock, GroupTerm]]] = {}
    for k, linear in enumerate(inputs):
        for number, term in linear.groups:
            factors.setdefault(term.group, {})[k] = sites.groups[number], term
    if not all(_can_stack(list(each.values()), len(inputs) if sites.rescor else None) for each in factors.values()):
        return None

    # For each copy of the rows, the responses that it reads, in sets that have the same X.
    twins = [next(at for at, other in enumerate(inputs) if _has_same_columns(each, other)) for each in inputs]
    copies = [
        [[at for at in reach if twins[at] == twin] for twin in dict.fromkeys(twins[at] for at in reach)]
        for reach in map(whitening.reach, range(len(inputs)))
    ]
    widths = [sum(len(inputs[alike[0]].origin) + len(alike) for alike in copy) for copy in copies]
    if sum(widths) * len(inputs) * design.num_rows > _MOST_NUMBERS or 2 * max(widths) > design.num_rows:
        return None

    def weights(values: Values) -> Value:
        changes = {at: each.weights(values) for at, each in enumerate(inputs) if each.terms}
        changes = {at: each - like(each, inputs[at].origin) for at, each in changes.items()}
        pieces = []
        for row, copy in zip(whitening.rows(values), copies, strict=True):
            for alike in copy:
                pieces += [sum(row[at][..., None] * changes[at] for at in alike)] if alike[0] in changes else []
                pieces += [-row[at][..., None] for at in alike]
        return concatenate(pieces)

    pairs = zip(sites.likelihoods, design.responses, inputs, strict=True)
    own = [Squares.of(likelihood.family, response, linear) for likelihood, response, linear in pairs]
    roots, bases, rotations = np.sqrt(counts), [], []
    for copy in copies:
        columns = [
            part
            for alike in copy
            for part in (inputs[alike[0]].basis.T @ inputs[alike[0]].rotation, *(own[at].target for at in alike))
        ]
        basis, rotation = thin_qr(np.column_stack(columns) * roots[:, None])
        bases.append(basis / roots)
        rotations.append(rotation)

    by_size = sorted(factors.items(), key=lambda pair: sum(b.num_levels * len(b.sds) for b, _ in pair[1].values()))
    stacked = [_stack_factor(name, parts, whitening) for name, parts in by_size]
    zeros, terms = np.zeros(len(inputs) * design.num_rows), tuple(enumerate(term for _, term in stacked))
    linear = _StackedInput(
        weights, np.zeros(sum(widths)), block_diag(*rotations), block_diag(*bases), zeros, groups=terms
    )
    total = math.fsum(each.constant for each in own)
    squares = Squares(np.tile(counts, len(inputs)), zeros, counts.sum() * len(inputs), total, is_orthonormal=True)
    return Stack(linear, tuple(block for block, _ in stacked), squares, whitening)


def _is_plainly_normal(program: Program, design: Design, inputs: Sequence[Input]) -> bool:
    sites, counts = program.sites, row_weights(design.responses[0])
    if not 1 < len(sites.likelihoods) == len(inputs) == len(sites.predictors) or not counts.all():
        return False
    return not any(isinstance(term, RecordedTerm | ScaledTerm) for term in sites.terms) and all(
        likelihood.is_quadratic(response)
        and likelihood.sigma
        and response.se is None
        and np.array_equal(row_weights(response), counts)
        for likelihood, response in zip(sites.likelihoods, design.responses, strict=True)
    )


def _can_stack(parts: Sequence[tuple[GroupBlock, GroupTerm]], num_alike: int | None) -> bool:
    """`num_alike` responses, if any, must have the factor, all with the same columns."""
    terms = [term for _, term in parts]
    return (
        sum(len(term.coefficients) for term in terms) <= _MOST_COEFFICIENTS
        and all(replace(term, shared_as=None).is_plain and np.array_equal(term.index, terms[0].index) for term in terms)
        and num_alike in (None, sum(np.array_equal(term.matrix, terms[0].matrix) for term in terms))
    )


def _has_same_columns(first: Input, second: Input) -> bool:
    return np.array_equal(first.rotation, second.rotation) and np.array_equal(first.basis, second.basis)


def _stack_factor(
    name: str, parts: dict[int, tuple[GroupBlock, GroupTerm]], whitening: Whitening
) -> tuple[StackedBlock, GroupTerm]:
    blocks, count = {k: block for k, (block, _) in parts.items()}, len(whitening.sigmas)
    first, sds = next(iter(parts.values()))[1], tuple(sd for block in blocks.values() for sd in block.sds)
    matrix = block_diag(*(parts[k][1].matrix if k in parts else first.matrix[:, :0] for k in range(count)))
    term = GroupTerm(name, first.levels, tuple(sd.name for sd in sds), (len(sds),), np.tile(first.index, count), matrix)
    return StackedBlock(name, len(first.levels), sds, (), by_response=blocks, whitening=whitening), term
