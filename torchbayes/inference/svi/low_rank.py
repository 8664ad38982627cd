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
from torch import Tensor

from torchbayes.engines import Geometry, NativeDensity
from torchbayes.inference.modes.laplace import positive_spectrum, times_hessian
from torchbayes.numerics.arrays import Floats

_BLOCK, _SHORTEST_RUN = 8, 64  # In directions.
_NEGLIGIBLE_NATS = 0.25
_MOST_ENTRIES = 2_500_000  # Of U.


class LowRankMove:
    def __init__(self, density: NativeDensity, laplace: Geometry, reach: int, zero: Tensor, cores: int) -> None:
        """`laplace` is dense over θ. The noise is that of the later coordinates, up to `reach`."""
        count = len(laplace.dense_scale)
        self.own = own = slice(count, reach)

        def products(vectors: Floats, rows: slice, columns: slice) -> Floats:
            found = times_hessian(lambda points: density(points, cores), laplace, vectors, rows, columns)
            # A step across a wall of the likelihood says nothing of the curvature.
            return np.nan_to_num(found, posinf=0, neginf=0)

        curvatures, directions = far_from_identity(lambda vectors: products(vectors, own, own), reach - count)
        of_globals, mixed = np.hsplit(products(np.eye(count), slice(count), slice(reach)), [count])
        derivatives = -mixed - (mixed @ directions * (1 / curvatures - 1)) @ directions.T
        marginal, axes = positive_spectrum(of_globals + derivatives @ mixed.T)

        self.global_scale = laplace.dense_scale @ axes / np.sqrt(marginal)  # A square root of cov θ.
        self.centre = zero.new_tensor(laplace.centre[:count])
        self.derivatives = zero.new_tensor(np.linalg.solve(laplace.dense_scale.T, derivatives))
        self.directions, self.stretches = zero.new_tensor(directions), zero.new_tensor(curvatures**-0.5)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The moved points, and the log Jacobian. Points that hold θ alone are left as they are."""
        if points.shape[1] == self.own.start:
            return points, points.new_zeros(())
        head, noise = points[:, : self.own.start], points[:, self.own]
        stretched = noise + (noise @ self.directions * (self.stretches - 1)) @ self.directions.T
        moved = torch.cat(
            [head, stretched + (head - self.centre) @ self.derivatives, points[:, self.own.stop :]], dim=1
        )
        return moved, self.stretches.log().sum()


def far_from_identity(times_matrix: Callable[[Floats], Floats], size: int) -> tuple[Floats, Floats]:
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
        if is_new_run and new.start and (size - new.start) * np.sum(block**2) / len(block) / 4 < _NEGLIGIBLE_NATS:
            break
    curvatures, rotation = positive_spectrum(basis[:rank] @ products[:rank].T)
    return curvatures, basis[:rank].T @ rotation
