"""Gives a guide the correlations that q(u | θ) leaves among the effects, and between them and θ.

Write the Hessian of minus the log density as A in θ, C in the effects' noise ε, and B between them. Its normal has

    cov θ = (A - B' C⁻¹ B)⁻¹,      ε = -C⁻¹ B (θ - θ̂) + C^(-1/2) × standard noise

C is near the identity in most directions. The others, such as the one that raises all levels of a factor together, are
found by block Lanczos (Golub and Underwood 1977) from differences of the gradient: C ≈ I + U (Λ - I) U'. What is
left out, R, costs the ELBO about |R|² / 4 nats, in the Frobenius norm.

Where several predictors have effects, all this is done in the coordinates that `LevelRoots` has whitened. Each row then
also couples its level of one factor in one predictor to its level of another in another, as a subject's sigma is
coupled to an item's mean. That is slight, but of full rank, and over all rows it can cost a nat or more.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.engines import Geometry, NativeDensity
from torchbayes.inference.modes.laplace import positive_spectrum, times_hessian
from torchbayes.inference.svi.held import in_precision_of, reader
from torchbayes.inference.svi.level_roots import LevelRoots
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, concatenate, pad

_BLOCK, _SHORTEST_RUN = 8, 64  # In directions.
NEGLIGIBLE_NATS = 0.25
# In sds. A guide wants the mean curvature over its width, and a likelihood with kinks has no other.
_STEP = 1.0
_MOST_ENTRIES = 2_500_000  # Of U.
_MOST_SPANNED, _PROBES = 300, 4


class LowRankMove(nn.Module):
    centre: Tensor
    derivatives: Tensor
    directions: Tensor
    stretches: Tensor
    single_directions: Tensor
    offset: Tensor
    log_jacobian: Tensor

    def __init__(
        self,
        density: NativeDensity,
        laplace: Geometry,
        smaller: Sequence[int],
        cores: int,
        negligible: float = NEGLIGIBLE_NATS,
        columns: Sequence[tuple[Hashable, int]] = (),
    ) -> None:
        """`laplace` is dense over θ. U is sought among the `smaller` effects after it, and R may cost `negligible`.

        Where several predictors have effects, give the `columns` of `LevelRoots`. The move then reaches every effect.
        """
        super().__init__()
        count = len(laplace.dense_scale)
        self.size = sum(levels for _, levels in columns) if columns else smaller[-1] + 1
        own = slice(count, count + self.size)

        def products(vectors: Floats, moved: slice, read: slice) -> Floats:
            found = times_hessian(lambda points: density(points, cores), laplace, vectors, moved, read, _STEP)
            # A step across a wall of the likelihood says nothing of the curvature.
            return np.nan_to_num(found, posinf=0, neginf=0)

        def times_c(vectors: Floats) -> Floats:
            return self._by_level(products(self._by_level(vectors), own, own), is_transposed=True)

        self.levels = LevelRoots(lambda vectors: products(vectors, own, own), columns) if columns else None
        curvatures, directions = _spectrum(times_c, self.size, smaller, columns, negligible)
        of_globals, mixed = np.hsplit(products(np.eye(count), slice(count), slice(own.stop)), [count])
        mixed = self._by_level(mixed, is_transposed=True)
        derivatives = -mixed - (mixed @ directions * (1 / curvatures - 1)) @ directions.T
        marginal, axes = positive_spectrum(of_globals + derivatives @ mixed.T)

        self.global_scale = laplace.dense_scale @ axes / np.sqrt(marginal)  # A square root of cov θ.
        arrays = {
            "centre": laplace.centre[:count],
            "derivatives": np.linalg.solve(laplace.dense_scale.T, derivatives),
            "directions": directions,
            "stretches": curvatures**-0.5 - 1,
            "single_directions": directions.astype(np.float32),  # To round them takes as long as to use them.
            # Each predictor's q(u | θ) was built with the others' effects held, and so can be off centre.
            "offset": laplace.centre[own] if columns else np.zeros(self.size),
            "log_jacobian": -np.log(curvatures).sum() / 2 + (self.levels.log_jacobian if self.levels else 0),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, theta: Value, noise: Value) -> Value:
        """From the noise of the effects, as (particle, effect), to their coordinates."""
        read = reader(theta)
        following = (theta - read(self.centre)) @ read(self.derivatives)
        moved = self._stretch(noise[:, : self.size]) + in_precision_of(noise, following)
        return concatenate([self._by_level(moved) + reader(noise)(self.offset), noise[:, self.size :]])

    def pull_back(self, gradient: Floats) -> Floats:
        """Overwrites a gradient by the effects' coordinates with that by their noise. Gives what it adds to θ's."""
        own = self._by_level(gradient[:, : self.size], is_transposed=True)
        by_theta = own @ self.derivatives.numpy(force=True).T
        gradient[:, : self.size] = self._stretch(own)
        return by_theta

    def _by_level(self, rows: Value, *, is_transposed: bool = False) -> Value:
        return self.levels(rows, is_transposed=is_transposed) if self.levels else rows

    def _stretch(self, rows: Value) -> Value:
        read = reader(rows)
        directions = read(self.single_directions if rows.dtype == np.float32 else self.directions)
        return rows + (rows @ directions * read(self.stretches)) @ directions.T


def _spectrum(
    times_matrix: Callable[[Floats], Floats],
    size: int,
    smaller: Sequence[int],
    columns: Sequence[tuple[Hashable, int]],
    negligible: float,
) -> tuple[Floats, Floats]:
    """The diagonal of Λ, and U."""
    if columns:
        crossing = np.union1d(smaller, _beside_largest(columns)).astype(int)
        if _is_worth_spanning(times_matrix, crossing, size, negligible):
            return _with_what_they_move(times_matrix, _placed(np.eye(len(crossing)), crossing, size))

    # With the effects before them, such as a joint block's, which they trade off against.
    count = max(smaller, default=-1) + 1
    curvatures, directions = far_from_identity(
        lambda rows: times_matrix(pad(rows, after=size - count))[:, :count], count, negligible
    )
    if size > count:
        return _with_what_they_move(times_matrix, pad(directions.T, after=size - count))
    return curvatures, directions


def _placed(rows: Floats, places: Sequence[int] | Integers, size: int) -> Floats:
    whole = np.zeros((len(rows), size))
    whole[:, places] = rows
    return whole


def _beside_largest(columns: Sequence[tuple[Hashable, int]]) -> Integers:
    """The effects of all factors but the one that has the most."""
    sizes = [sum(other[1] for other in columns if other == each) for each in columns]
    is_other = [each != columns[int(np.argmax(sizes))] for each in columns]
    return np.flatnonzero(np.repeat(is_other, [levels for _, levels in columns]))


def _is_worth_spanning(times_matrix: Callable[[Floats], Floats], some: Integers, size: int, negligible: float) -> bool:
    """Whether U can hold these effects and all that they move, and C couples them enough to the rest."""
    if not 0 < len(some) <= min(_MOST_SPANNED, _MOST_ENTRIES / 2 / size):
        return False
    probes = _placed(torch.randn(_PROBES, len(some), dtype=torch.float64).sign().numpy(), some, size)
    return bool(np.sum(np.delete(times_matrix(probes), some, axis=1) ** 2) / _PROBES / 2 > negligible)


def _with_what_they_move(times_matrix: Callable[[Floats], Floats], rows: Floats) -> tuple[Floats, Floats]:
    """The diagonal of Λ, and U, within the span of these orthonormal rows and of their products with C."""
    if not len(rows):
        return np.zeros(0), rows.T
    rows = rows[: _MOST_ENTRIES // rows.shape[1]]
    basis = np.linalg.qr(np.vstack([rows, times_matrix(rows)]).T).Q.T
    curvatures, rotation = positive_spectrum(basis @ times_matrix(basis).T)
    return curvatures, basis.T @ rotation


def far_from_identity(
    times_matrix: Callable[[Floats], Floats], size: int, negligible: float = NEGLIGIBLE_NATS
) -> tuple[Floats, Floats]:
    """The diagonal of Λ, and U, given the product of rows with C.

    Each run of Lanczos starts from random directions outside the basis so far, which also measure R.
    """
    most = min(size, max(_SHORTEST_RUN, _MOST_ENTRIES // max(size, 1)))
    basis, products, rank, end_of_run = np.empty((most, size)), np.empty((most, size)), 0, 0
    while rank < most:
        is_new_run = rank >= end_of_run
        if is_new_run:
            block = torch.randn(_BLOCK, size, dtype=torch.float64).numpy()
            end_of_run = rank + max(_SHORTEST_RUN, rank // 2)
        block = block[: most - rank]
        # Twice, since what is left after the first pass can be mostly rounding.
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis[:rank].T @ basis[:rank]).T).Q.T
        new = slice(rank, rank := rank + len(block))
        basis[new], products[new] = block, times_matrix(block)
        block = products[new] - block
        if is_new_run and new.start and (size - new.start) * np.sum(block**2) / len(block) / 4 < negligible:
            break
    curvatures, rotation = positive_spectrum(basis[:rank] @ products[:rank].T)
    return curvatures, basis[:rank].T @ rotation
