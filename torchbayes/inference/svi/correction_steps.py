"""Natural-gradient steps on the ELBO, for corrections that are so many that they would overfit fixed particles.

    c += rate × F⁻¹ mean(d dx/dc),    d = ∇ log p - ∇ log q, by x

F is the Fisher information where c = 0. A step's error vanishes with d as the guide nears the posterior (Roeder, Wu
and Duvenaud 2017), so a few particles are enough for any number of levels.

What error is left would add up over the levels, and distort θ. So each kind of coefficient has its own rate: the share
of its step, over all levels, that is not noise. The noise is measured by the spread among the
particles. A coefficient that no level needs then stays at zero, and the rates fall by themselves.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torchbayes.inference.svi.corrections import MEAN_RADIUS, MIXTURE, Column, Corrections, Shaped
from torchbayes.inference.svi.held import in_precision_of
from torchbayes.inference.svi.noise import GROUP
from torchbayes.inference.svi.shrinking import signal_share
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.quadrature import normal_nodes
from torchbayes.numerics.threads import lazily_in_threads

# F holds only near c = 0, so no step moves an effect's density further than this, in sds.
_LONGEST_STEP = 0.5
_HIGHEST_RATE, _LARGEST_ERROR = 0.9, 3.0
# The noise counts this many times, since where the levels are few or alike a step can stand out from it by chance.
_CAUTION = 1.5


def _roots_of_information() -> tuple[Floats, Floats]:
    """Roots of F⁻¹, for m and the t_k, and for a link, bend and funnel. F = E[v v' + v̇ v̇'], with v = dx/dc."""
    nodes, weights = normal_nodes(40)
    radius = np.sqrt(4 + nodes**2)
    sine, ones = nodes / radius, np.ones(len(nodes))
    # In this order a shift, a scale, a skew and the tails, each of which is made orthogonal to those before.
    values, slopes = np.array([ones, nodes, radius - 2, sine]), np.array([0 * ones, ones, sine, 4 / radius**3])
    to_own = np.eye(4)
    to_own[1:, 1:] = np.linalg.inv(MIXTURE.T)
    root = np.linalg.cholesky((values * weights) @ values.T + (slopes * weights) @ slopes.T)
    of_links = np.array([1, weights @ (radius - MEAN_RADIUS) ** 2, 2 * weights @ sine**2])
    return to_own @ np.linalg.inv(root).T, of_links[:, None] ** -0.5


_OF_SHAPES, _OF_LINKS = _roots_of_information()


class Progress(NamedTuple):
    """In nats."""

    gain: float  # That a step should bring.
    noise: float  # About as much again can lie hidden from so few particles.


class _Share(NamedTuple):
    """What a chunk of particles adds to one column's step."""

    features: Floats  # (particle, feature)
    parts: Floats  # (m and the t_k and then the links, particle, level)
    squares: Floats  # By kind of coefficient.


def step_corrections(
    corrections: Corrections,
    theta: Floats,
    noise: Floats,
    chunks: Sequence[slice],
    gradient: Callable[[slice, Floats], Floats],
    threads: int = 1,
) -> Progress:
    """One step on these fresh particles, on the CPU.

    `gradient` is that of log p by x, given some of the particles and their x. Both run over all the effects.
    """
    features, columns = in_precision_of(noise, corrections.context(theta)[0]), list(corrections)
    steps = [_Step(column, noise.dtype) for column in columns]

    def of_chunk(some: slice) -> list[_Share]:
        shaped = corrections.shape(features[some], noise[some])
        by_x = gradient(some, np.hstack([*(each.value for each in shaped), noise[some, corrections.size :]]))
        errors = _errors(columns, shaped, corrections.split(by_x))
        return [
            step.share(features[some], error, own, [shaped[other] for other in column.earlier])
            for step, column, error, own in zip(steps, columns, errors, shaped, strict=True)
        ]

    for shares in lazily_in_threads(threads, of_chunk, chunks):
        for step, share in zip(steps, shares, strict=True):
            step.add(share)
    return Progress(*map(sum, zip(*(step.take(len(theta)) for step in steps), strict=True)))


def _errors(columns: list[Column], shaped: list[Shaped], gradients: Iterable[Floats]) -> list[Floats]:
    """Each column's d. With log q = log Normal(ε) - log |dx/dε|, ∇ log q is found from the last column back."""
    by_noise, errors = [-each.noise for each in shaped], list(gradients)
    for number in reversed(range(len(columns))):
        own = shaped[number]
        score = (by_noise[number] - own.log_slope_by_noise()) / own.slope
        errors[number] = errors[number] - score
        for place, term in columns[number].by_earlier_noise(shaped, own, score):
            by_noise[place] -= term
    return errors


class _Step:
    """Of one column, in coordinates in which F is the identity: (kind of coefficient, level)."""

    def __init__(self, column: Column, precision: np.dtype) -> None:
        self.shapes, self.links = column.shapes.numpy(), column.links.numpy()
        # Each effect's typical one, in which m is measured.
        self.scale = np.exp(self.shapes[1:, 0].mean(axis=0), dtype=precision)
        self.num_own = 4 * self.shapes.shape[1]
        self.total = np.zeros((self.num_own + 3 * len(column.earlier), column.num_levels))
        self.squares = np.zeros(len(self.total))  # Of each group's part of the total, over all levels.

    def share(self, features: Floats, error: Floats, own: Shaped, earlier: list[Shaped]) -> _Share:
        scaled, parts = error * self.scale, np.empty((4 + 3 * len(earlier), *error.shape), error.dtype)
        parts[0], parts[1:4] = (
            scaled,
            own.by_log_weights([error * own.noise, error * (own.radius - 2), error * own.sine]),
        )
        parts[:4] = (in_precision_of(parts, _OF_SHAPES.T) @ parts[:4].reshape(4, -1)).reshape(4, *error.shape)
        for number, other in enumerate(earlier):
            changes = scaled * other.noise, scaled * (other.radius - MEAN_RADIUS), error * own.spread * other.sine
            parts[4 + 3 * number :][:3] = in_precision_of(parts, _OF_LINKS[..., None]) * changes
        # A particle that the model rules out says nothing of the way to go, and a wild one must not drown the rest.
        sizes = np.sqrt(np.einsum("kil,kil->il", parts, parts))
        if not sizes.max() <= _LARGEST_ERROR:
            parts = np.where(np.isfinite(sizes), parts * (_LARGEST_ERROR / sizes.clip(min=_LARGEST_ERROR)), 0)
        grouped, weights = (
            parts.reshape(len(parts), -1, GROUP, error.shape[1]),
            features.reshape(-1, GROUP, features.shape[1]),
        )
        products = grouped @ grouped.mT
        squares = (products[:4] @ weights * weights).sum(axis=(1, 2)).ravel(), products[4:].sum(axis=(1, 2, 3))
        return _Share(features, parts, np.concatenate(squares))

    def add(self, share: _Share) -> None:
        self.total[: self.num_own] += (share.features.T @ share.parts[:4]).reshape(self.num_own, -1)
        self.total[self.num_own :] += share.parts[4:].sum(axis=1)
        self.squares += share.squares

    def take(self, count: int) -> Progress:
        num_groups, whole = count // GROUP, np.vecdot(self.total, self.total)
        noise = (num_groups * self.squares - whole) / (num_groups - 1)
        rates = signal_share(whole, _CAUTION * noise).clip(max=_HIGHEST_RATE)
        step = rates[:, None] / count * self.total
        step *= _LONGEST_STEP / np.maximum(np.linalg.norm(step, axis=0), _LONGEST_STEP)
        of_shapes = (_OF_SHAPES @ step[: self.num_own].reshape(4, -1)).reshape(self.shapes.shape)
        of_links = _OF_LINKS * step[self.num_own :].reshape(self.links.shape)
        of_shapes[0] *= self.scale
        of_links[:, :2] *= self.scale
        self.shapes += of_shapes
        self.links += of_links
        return Progress(float(np.vdot(step, step) / 2), float(noise.sum() / count**2 / 2))
