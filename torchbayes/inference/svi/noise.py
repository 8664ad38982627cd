"""Standard normal noise for a guide, as (particle, coordinate), in arrangements that lower its Monte Carlo error."""

from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri

from torchbayes.numerics.arrays import Floats

# Later Sobol coordinates are strongly dependent in pairs, which a flow would learn. They get a Latin hypercube.
_MOST_SOBOL = 4
GROUP = 4  # Particles that mirror each other.
_EDGE = 2.0**-31


def fresh_noise(count: int, size: int, rng: np.random.Generator) -> Any:
    """Drawn by torch in single precision, which is several times as fast, and left so."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    return torch.randn(count, size, dtype=torch.float32, device="cpu", generator=generator).numpy()


def completed(first: Floats, size: int, rng: np.random.Generator) -> Any:
    """The first coordinates, and fresh noise up to this size, all in single precision."""
    return np.hstack([first, fresh_noise(len(first), size - first.shape[1], rng)], dtype=np.float32)


def even_normals(count: int, size: int, rng: np.random.Generator) -> Floats:
    """Draws, in random order, that cover the space more evenly than independent ones."""
    num_sobol, num_digits = min(size, _MOST_SOBOL), (count - 1).bit_length()
    # A random digital shift, with the later digits drawn anew for each point.
    digits = _sobol(num_digits)[rng.permutation(count), :num_sobol] ^ rng.integers(2**num_digits, size=num_sobol)
    sobol = (digits + rng.random(digits.shape)) / 2**num_digits
    return ndtri(np.hstack([sobol, latin(count, size - num_sobol, rng)]).clip(_EDGE, 1 - _EDGE))


def balanced_noise(count: int, num_whitened: int, num_learnt: int, size: int, rng: np.random.Generator) -> Floats:
    """Fixed particles for the ELBO, laid out as by `mirrored`. `count` is a multiple of 4.

    The coordinates that the flow learns have unit variance, and are uncorrelated with the first `num_whitened`.
    With these moments exact, the ELBO is exact for a normal posterior from very few particles.

    Forcing those moments bends the higher ones, and over thousands of group effects that bias would add up. So the
    other coordinates are true normal draws, one from each stratum of |ε|.
    """
    half = even_normals(count // 2, num_learnt, rng)
    head = np.linalg.qr(half[:, :num_whitened]).Q
    half = np.hstack([head, half[:, num_whitened:] - head @ (head.T @ half[:, num_whitened:])])
    sizes = ndtri((latin(count // 4, size - num_learnt, rng) / 2).clip(min=_EDGE))
    return mirrored(half / np.sqrt((half**2).mean(axis=0)), sizes * (2 * rng.integers(2, size=sizes.shape) - 1))


def mirrored(half: Floats, quarter: Floats) -> Floats:
    """The first coordinates come in mirrored pairs. Both of a pair share the rest, and the next pair mirrors those."""
    noise, width = np.empty((len(quarter), 2, 2, half.shape[1] + quarter.shape[1])), half.shape[1]
    signs = np.array([[1.0], [-1.0]])
    noise[..., :width] = half.reshape(len(quarter), 2, 1, width) * signs
    noise[..., width:] = quarter[:, None, None] * signs[:, None]
    return noise.reshape(4 * len(quarter), -1)


@cache
def _sobol(num_digits: int) -> np.ndarray:
    """The first 2 ** `num_digits` points, as whole numbers below that."""
    with torch.device("cpu"):
        points = torch.quasirandom.SobolEngine(_MOST_SOBOL).draw(2**num_digits, dtype=torch.float64)
    return (points.numpy() * 2**num_digits).astype(np.int64)


def latin(count: int, size: int, rng: np.random.Generator) -> Floats:
    """Uniform draws, (count, size), with one in each of a coordinate's `count` equal parts."""
    strata = rng.permuted(np.broadcast_to(np.arange(count), (size, count)), axis=1).T
    return (strata + rng.random(strata.shape)) / count
