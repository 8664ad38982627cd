"""Gives a guide the correlations that q(u | θ) leaves among the effects, and between them and θ.

Write the Hessian of minus the log density as A in θ, C in the effects' noise ε, and B between them. Its normal has

    cov θ = (A - B' C⁻¹ B)⁻¹,      ε = -C⁻¹ B (θ - θ̂) + C^(-1/2) × standard noise

C is near the identity in most directions. The others, such as the one that raises all levels of a factor together, are
found by block Lanczos (Golub and Underwood 1977) from differences of the gradient: C ≈ I + U (Λ - I) U'. What is
left out, R, costs the ELBO about |R|² / 4 nats, in the Frobenius norm.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.engines import Geometry, NativeDensity
from torchbayes.inference.modes.laplace import positive_spectrum, times_hessian
from torchbayes.inference.svi.held import reader
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate
from torchbayes.numerics.roots import triangular_root

_BLOCK, _SHORTEST_RUN = 8, 64  # In directions.
NEGLIGIBLE_NATS = 0.25
# In sds. A guide wants the mean curvature over its width, and a likelihood with kinks has no other.
_STEP = 1.0
_MOST_ENTRIES = 2_500_000  # Of U.


class LowRankMove(nn.Module):
    centre: Tensor
    derivatives: Tensor
    directions: Tensor
    stretches: Tensor

    def __init__(
        self, density: NativeDensity, laplace: Geometry, reach: int, cores: int, negligible: float = NEGLIGIBLE_NATS
    ) -> None:
        """`laplace` is dense over θ. The noise is that of the later coordinates, up to `reach`.

        R may cost `negligible` nats.
        """
        super().__init__()
        count = len(laplace.dense_scale)
        own, self.size = slice(count, reach), reach - count

        def products(vectors: Floats, rows: slice, columns: slice) -> Floats:
            found = times_hessian(lambda points: density(points, cores), laplace, vectors, rows, columns, _STEP)
            # A step across a wall of the likelihood says nothing of the curvature.
            return np.nan_to_num(found, posinf=0, neginf=0)

        curvatures, directions = far_from_identity(
            lambda vectors: products(vectors, own, own), reach - count, negligible
        )
        of_globals, mixed = np.hsplit(products(np.eye(count), slice(count), slice(reach)), [count])
        derivatives = -mixed - (mixed @ directions * (1 / curvatures - 1)) @ directions.T
        marginal, axes = positive_spectrum(of_globals + derivatives @ mixed.T)

        self.global_scale = laplace.dense_scale @ axes / np.sqrt(marginal)  # A square root of cov θ.
        self.log_jacobian = float(-np.log(curvatures).sum() / 2)
        arrays = {
            "centre": laplace.centre[:count],
            "derivatives": np.linalg.solve(laplace.dense_scale.T, derivatives),
            "directions": directions,
            "stretches": curvatures**-0.5 - 1,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, theta: Value, noise: Value) -> Value:
        """From the noise of the effects, as (particle, effect), to their coordinates."""
        read = reader(noise)
        moved = self._stretch(noise[:, : self.size]) + (theta - read(self.centre)) @ read(self.derivatives)
        return concatenate([moved, noise[:, self.size :]])

    def pull_back(self, gradient: Floats) -> Floats:
        """Overwrites a gradient by the effects' coordinates with that by their noise. Gives what it adds to θ's."""
        own = gradient[:, : self.size]
        by_theta = own @ self.derivatives.numpy().T
        own[:] = self._stretch(own)
        return by_theta

    def root(self, of_theta: Floats, count: int) -> Floats:
        """A square root of the covariance of θ and the first `count` effects, given one of θ's."""
        of_effects = self.derivatives.numpy(force=True)[:, :count].T @ of_theta, self._stretch(np.eye(count, self.size))
        return triangular_root(np.block([[of_theta, np.zeros((len(of_theta), self.size))], list(of_effects)]))

    def _stretch(self, rows: Value) -> Value:
        read = reader(rows)
        return rows + (rows @ read(self.directions) * read(self.stretches)) @ read(self.directions).T


def far_from_identity(
    times_matrix: Callable[[Floats], Floats], size: int, negligible: float = NEGLIGIBLE_NATS
) -> tuple[Floats, Floats]:
    """The diagonal of Λ, and U, given the product of rows with C.

    Each run of Lanczos starts from random directions outside the basis so far, which also measure R.
    """
    most = min(size, max(_SHORTEST_RUN, _MOST_ENTRIES // size))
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
