"""q(u | θ): a normal distribution of the group effects u given the global parameters θ.

It comes from a quadratic log-likelihood, -κ/2 Σ w (t - X γ - Z u)², which is exact for gaussian and lognormal
models (κ = 1/σ²), and is otherwise taken from a pilot fit. The grouping factors are taken in stages, from the
smallest to the largest. Given γ and the earlier stages, the levels j of a stage are independent:

    u_j ~ Normal(V_j b_j, V_j / κ),   V_j = (A_j + Σ⁻¹ / κ)⁻¹,   b = shift - coupling (γ, earlier u)

with Σ = Λ Λ' the prior covariance. In the last stage A and b are the level's own cross-products, so it is the
exact conditional. An earlier stage should have the later ones integrated out, which would couple its levels.
It gets the diagonal blocks of that Schur complement, as they are at the pilot's θ, and a shift and coupling
to γ that give the exact conditional mean there. The cost of a draw is then linear in the number of effects.

Under mm() or cov =, a stage's own levels can be coupled too. It is then treated as an earlier stage is.

Standardising effects this way follows Tan (2021, arXiv 1805.07267); integrating out the last stage follows
Lai, Sheldon and Domke (2024, arXiv 2410.24079).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from torchbayes.coordinates.inputs import Input
from torchbayes.numerics.arrays import Floats

_ROUNDING = 1e-14


class Parabola(NamedTuple):
    """What one linear predictor adds to a stage's A and b. Its fields are as in `Stage`."""

    precision: Floats  # The second coefficient is that predictor's.
    shift: Floats
    fixed_coupling: Floats


class Message(NamedTuple):
    """What a stage tells the stages of its factor in other formulas. See `messages`."""

    tie: int  # A label that they all have.
    kappa: float  # At the pilot's θ.
    parabolas: Mapping[int, Parabola]  # By the number of the predictor, its own included.


class LevelWeights(NamedTuple):
    """log k = shift - coupling (γ, u), by level, in those of a dispersion. See `level_weights`."""

    predictor: int  # The dispersion's number.
    shift: Floats
    fixed_coupling: Floats
    coupling: sparse.csc_array


@dataclass(frozen=True, eq=False)
class Stage:
    """One grouping factor. Its effects are ordered by coefficient, and within that by level."""

    term: int  # Its number in `Structure.groups`.
    start: int  # Of its effects, among its linear predictor's.
    precision: Floats  # A: (coefficient, coefficient, level)
    shift: Floats  # (effect,)
    fixed_coupling: Floats  # (effect, basis vector)
    coupling: sparse.csc_array  # (effect, earlier effect)
    is_separable: bool = True  # Whether its levels are independent given the other stages.
    mixing: Floats | None = None  # From its effects to those that the rows read.
    message: Message | None = None
    weights: LevelWeights | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """(coefficient, level)"""
        return self.precision.shape[1], self.precision.shape[2]

    @property
    def effects(self) -> slice:
        return slice(self.start, self.start + len(self.shift))

    def covariances(self, scale: Floats) -> Floats:
        """V as (level, coefficient, coefficient), given `scale` = √κ Λ."""
        inner = np.eye(len(scale)) + scale.T @ self.precision.transpose(2, 0, 1) @ scale
        return scale @ np.linalg.inv(inner) @ scale.T


@dataclass(frozen=True, eq=False)
class Conditional:
    """q(u | θ) for one linear predictor, and the cross-products that it is made from."""

    stages: tuple[Stage, ...]
    gram: sparse.csr_array  # Z'WZ
    fixed_gram: Floats  # Z'WX
    projection: Floats  # Z'Wt
    basis_products: Callable[[], Floats]  # X'W (X, t), which only a joint block needs.

    def non_centred(self, num_stages: int) -> "Conditional":
        """With the prior for the conditional of the first stages, whose coordinates are then the model's own."""
        plain = [
            replace(
                stage,
                precision=np.zeros_like(stage.precision),
                shift=np.zeros_like(stage.shift),
                fixed_coupling=np.zeros_like(stage.fixed_coupling),
                coupling=sparse.csc_array(stage.coupling.shape),
                message=None,
                weights=None,
            )
            for stage in self.stages[:num_stages]
        ]
        return replace(self, stages=(*plain, *self.stages[num_stages:]))

    def marginal_parabolas(self, scales: Sequence[Floats]) -> list[Parabola]:
        """Each stage's before the earlier ones are known, with those at their mean given γ."""
        sides = [np.column_stack([stage.shift, stage.fixed_coupling]) for stage in self.stages]
        pairs = zip(self.stages, self._scores_and_means(sides, scales)[0], strict=True)
        return [Parabola(stage.precision, score[:, 0], score[:, 1:]) for stage, score in pairs]

    def parabolas_for(self, products: Floats, scales: Sequence[Floats]) -> list[Parabola]:
        """What each stage gains from another t and X, with Z'W (t, X) as given."""
        other = replace(self, projection=products[:, 0], fixed_gram=products[:, 1:])
        stages = [
            replace(stage, shift=other.projection[stage.effects], fixed_coupling=other.fixed_gram[stage.effects])
            for stage in self.stages
        ]
        matched = _match_means(stages, other, scales)
        return [Parabola(stage.precision[:, :0], stage.shift, stage.fixed_coupling) for stage in matched]

    def means(self, coefficients: Floats, scales: Sequence[Floats]) -> Floats:
        """E[u | θ] as the rows read it, given γ and each term's √κ Λ."""
        sides = [(stage.shift - stage.fixed_coupling @ coefficients)[:, None] for stage in self.stages]
        effects = self._scores_and_means(sides, scales)[1][:, 0]
        for stage in self.stages:
            if stage.mixing is not None:
                effects[stage.effects] = (effects[stage.effects].reshape(stage.shape) @ stage.mixing.T).ravel()
        return effects

    def score_changes(self, changes: Floats, scales: Sequence[Floats]) -> list[Floats]:
        """Those of each stage's b as γ changes by each column, and the earlier stages' means with it."""
        return self._scores_and_means([-stage.fixed_coupling @ changes for stage in self.stages], scales)[0]

    def _scores_and_means(self, sides: Sequence[Floats], scales: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """Each stage's b, and all the V b. `sides` are b but for the earlier stages, in any number of columns."""
        scores, effects = [], np.zeros((len(self.projection), sides[0].shape[1]))
        for stage, side in zip(self.stages, sides, strict=True):
            scores.append(side - stage.coupling @ effects[: stage.start])
            by_level = stage.covariances(scales[stage.term]) @ scores[-1].reshape(*stage.shape, side.shape[1]).swapaxes(
                0, 1
            )
            effects[stage.effects] = by_level.swapaxes(0, 1).reshape(side.shape)
        return scores, effects


def effects_matrix(linear: Input) -> sparse.csr_array:
    """Z: (row, effect), with one entry for each row, member and coefficient."""
    num_rows, start = len(linear.offset), 0
    columns, values = [np.zeros((num_rows, 0), np.int32)], [np.zeros((num_rows, 0))]
    for _, term in linear.groups:
        for index, matrix in term.members:
            columns.append(start + index[:, None] + len(term.levels) * np.arange(len(term.coefficients)))
            values.append(matrix)
        start += term.num_effects
    entries = np.hstack(values)
    pointers = entries.shape[1] * np.arange(num_rows + 1)
    return sparse.csr_array((entries.ravel(), np.hstack(columns).ravel(), pointers), shape=(num_rows, start))


def build_conditional(
    linear: Input,
    matrix: sparse.csr_array,
    weights: Floats,
    weighted_target: Floats,
    scales: Sequence[Floats],
) -> Conditional:
    """`matrix` is Z, `weighted_target` is w t, and `scales` are each term's √κ Λ at the pilot's θ."""
    weighted = sparse.csr_array(
        (matrix.data * np.repeat(weights, np.diff(matrix.indptr)), matrix.indices, matrix.indptr),
        matrix.shape,
    ).T
    gram = sparse.csr_array(weighted @ matrix)
    fixed_gram = np.zeros((matrix.shape[1], len(linear.basis)))
    for number, vector in enumerate(linear.basis):
        fixed_gram[:, number] = weighted @ vector
    projection = matrix.T @ weighted_target
    if linear.mixings:
        gram, fixed_gram, projection = _unmixed(linear, gram, fixed_gram, projection)

    raw, start = [], 0
    for number, term in linear.groups:
        size, num_levels = len(term.coefficients), len(term.levels)
        own = slice(start, start + size * num_levels)
        rows = gram[own]
        precision = _diagonal_blocks(rows, start, size, num_levels)
        stage = Stage(number, start, precision, projection[own], fixed_gram[own], rows[:, :start].tocsc())
        is_separable = term.is_plain or not (np.subtract(*rows[:, own].nonzero()) % num_levels).any()
        raw.append(replace(stage, is_separable=is_separable, mixing=linear.mixings.get(number)))
        start = own.stop

    def basis_products() -> Floats:
        return np.column_stack([(linear.basis * weights) @ linear.basis.T, linear.basis @ weighted_target])

    conditional = Conditional(tuple(raw), gram, fixed_gram, projection, basis_products)
    return replace(conditional, stages=_match_means(_eliminate(raw, scales), conditional, scales))


def _unmixed(linear: Input, gram: sparse.csr_array, *right_sides: Floats) -> tuple[sparse.csr_array, Floats, Floats]:
    """The cross-products of Z M in place of Z's. Entries that only rounding keeps from zero are dropped."""
    mixings = [
        (len(term.levels), linear.mixings.get(number)) for number, term in linear.groups for _ in term.coefficients
    ]
    ends = np.cumsum([count for count, _ in mixings])
    spans = [(slice(end - count, end), mixing) for end, (count, mixing) in zip(ends, mixings, strict=True)]

    def block(rows: slice, left: Floats | None, columns: slice, right: Floats | None) -> sparse.csr_array:
        part = gram[rows, columns] if right is None else gram[rows, columns] @ right
        if left is not None:
            part = (part.T @ left).T
            part[np.abs(part) < _ROUNDING * np.abs(part).max()] = 0
        return sparse.csr_array(part)

    upper = [
        [block(*first, *second) if i <= j else None for j, second in enumerate(spans)] for i, first in enumerate(spans)
    ]
    whole = [[upper[i][j] if i <= j else upper[j][i].T for j in range(len(spans))] for i in range(len(spans))]  # type: ignore[union-attr]
    fixed_gram, projection = (
        np.concatenate([each[rows] if left is None else left.T @ each[rows] for rows, left in spans])
        for each in right_sides
    )
    return sparse.block_array(whole, format="csr"), fixed_gram, projection


def integrate_out(conditional: Conditional, num_kept: int, scales: Sequence[Floats]) -> Floats:
    """(Z, X)' W (Z, X, t) for the first stages' Z, with the later stages integrated out."""
    later = conditional.stages[num_kept:]
    count = later[0].start if later else len(conditional.projection)
    fixed = np.column_stack([conditional.fixed_gram, conditional.projection])
    top = np.hstack([conditional.gram[:count, :count].toarray(), fixed[:count]])
    products = np.vstack([top, np.hstack([fixed[:count, :-1].T, conditional.basis_products()])])
    if later:
        links = sparse.hstack([conditional.gram[count:, :count], fixed[count:]], format="csr")
        if len(later) == 1 and later[0].is_separable:
            solved = _block_diagonal(later[0].covariances(scales[later[0].term])) @ links
            products -= (links.T @ solved).toarray()[:-1]
        else:
            whole = products[:, :-1, None].copy()
            products -= (links.T @ _solve(later, conditional.gram[count:, count:], scales, links.toarray()))[:-1]
            products[:, :-1] = _positive_part(products[:, :-1, None], whole)[..., 0]
    return products


def _diagonal_blocks(rows: sparse.csr_array, start: int, size: int, num_levels: int) -> Floats:
    """Entry (a, b) of every level's block lies on one diagonal of the matrix."""
    blocks = np.empty((size, size, num_levels))
    for a in range(size):
        for b in range(a, size):
            diagonal = rows.diagonal(start + (b - a) * num_levels)
            blocks[a, b] = blocks[b, a] = diagonal[a * num_levels : (a + 1) * num_levels]
    return blocks


def _block_diagonal(blocks: Floats) -> sparse.csr_array:
    """From (level, coefficient, coefficient) to a matrix over a stage's effects."""
    num_levels, size, _ = blocks.shape
    columns = np.tile(np.arange(num_levels)[:, None] + num_levels * np.arange(size), (size, 1))
    pointers = size * np.arange(size * num_levels + 1)
    return sparse.csr_array((blocks.transpose(1, 0, 2).ravel(), columns.ravel(), pointers))


def _eliminate(raw: list[Stage], scales: Sequence[Floats]) -> list[Stage]:
    """Block incomplete Cholesky without fill: take C' V C from the earlier stages, where they have entries."""
    stages = list(raw)
    for last in range(len(stages) - 1, 0, -1):
        coupling = stages[last].coupling
        solved = (_block_diagonal(stages[last].covariances(scales[stages[last].term])) @ coupling).tocsc()
        for number, stage in enumerate(stages[:last]):
            size, num_levels = stage.shape
            starts = range(stage.start, stage.effects.stop, num_levels)
            left, right = ([each[:, at : at + num_levels] for at in starts] for each in (coupling, solved))
            explained = np.array([[(left[a] * right[b]).sum(axis=0) for b in range(size)] for a in range(size)])
            remaining = stage.coupling
            if stage.start:
                update = coupling[:, stage.effects].T @ solved[:, : stage.start]
                remaining = sparse.csc_array(remaining - update * (remaining != 0))
            precision = _positive_part(stage.precision - explained, stage.precision)
            if (is_spent := np.trace(precision) <= 0).any() and stage.start:
                # A level that has no precision left cannot be coupled, or the errors would grow from stage to stage.
                remaining = sparse.csc_array(remaining * np.tile(~is_spent, size)[:, None])
            stages[number] = replace(stage, precision=precision, coupling=remaining)
    return stages


def _positive_part(blocks: Floats, original: Floats) -> Floats:
    """Dropping fill can take too much from a block. Negative eigenvalues are set to zero, free of units."""
    units = np.sqrt(np.diagonal(original).mean(axis=0)) + 1e-150
    outer = np.outer(units, units)
    values, vectors = np.linalg.eigh(blocks.transpose(2, 0, 1) / outer)
    clipped = (vectors * np.maximum(values, 0)[:, None]) @ vectors.swapaxes(1, 2) * outer
    return np.ascontiguousarray(clipped.transpose(1, 2, 0))


def _match_means(stages: list[Stage], exact: Conditional, scales: Sequence[Floats]) -> tuple[Stage, ...]:
    """Give the stages the exact conditional mean, u = U₀ - U₁ γ, where (Z'WZ + Σ⁻¹/κ) U = Z'W (t, X)."""
    if len(stages) < 2 and all(stage.is_separable for stage in stages):
        return tuple(stages)
    right_side = np.column_stack([exact.projection, exact.fixed_gram])
    solution = _solve(exact.stages, exact.gram, scales, right_side)
    prior_part = right_side - exact.gram @ solution  # Σ⁻¹ U / κ, with no inverse of a Σ that may be singular.
    matched = []
    for stage in stages[:-1] if stages[-1].is_separable else stages:
        own = solution[stage.effects].reshape(*stage.shape, -1)
        score = np.einsum("abl,blk->alk", stage.precision, own).reshape(len(stage.shift), -1)
        score += prior_part[stage.effects] + stage.coupling @ solution[: stage.start]
        matched.append(replace(stage, shift=score[:, 0], fixed_coupling=score[:, 1:]))
    return (*matched, *stages[len(matched) :])


def _solve(stages: Sequence[Stage], gram: sparse.csr_array, scales: Sequence[Floats], right_side: Floats) -> Floats:
    """Conjugate gradients, in coordinates u = R x that make each level's own block the identity.

    Crossed designs then need few iterations, however large (Pandolfi, Papaspiliopoulos and Zanella 2024).
    """
    roots, priors = [], []
    for stage in stages:
        scale = scales[stage.term]
        inner = np.eye(len(scale)) + scale.T @ stage.precision.transpose(2, 0, 1) @ scale
        inverse = np.linalg.inv(np.linalg.cholesky(inner))
        roots.append(_block_diagonal(scale @ inverse.swapaxes(1, 2)))
        priors.append(_block_diagonal(inverse @ inverse.swapaxes(1, 2)))
    root = sparse.block_diag(roots, format="csr")
    system = sparse.csr_array(root.T @ gram @ root + sparse.block_diag(priors, format="csr"))
    target = root.T @ right_side
    lengths = np.linalg.norm(target, axis=0) + 1e-300
    stacked = LinearOperator((target.size,) * 2, lambda x: (system @ x.reshape(target.shape)).ravel(), dtype=float)
    # An inexact solution costs efficiency, never correctness: any q(u | θ) is a valid change of variables.
    solution, _ = cg(stacked, (target / lengths).ravel(), rtol=1e-7, maxiter=200)
    return root @ (solution.reshape(target.shape) * lengths)
