"""The judge's search for modes: climbs from many far-flung starts."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from experiments.modes.posterior import Posterior, log_densities, log_density

# A mode this many nats lighter than the heaviest, by Laplace's approximation, has no mass whatever that one's error.
NEGLIGIBLE = 20.0
# A mode that few climbs reach hints at others that none did, so the search goes on until each that matters has enough.
_MATTERS, _ENOUGH_HITS, _BATCH, _MAX_STARTS = 8.0, 5, 200, 1000


@dataclass
class Mode:
    point: np.ndarray
    height: float
    root: np.ndarray  # Times its transpose, the covariance of Laplace's approximation.
    hits: int = 1

    @property
    def log_mass(self) -> float:
        return self.height + np.linalg.slogdet(self.root)[1]

    def holds(self, point: np.ndarray) -> bool:
        return np.linalg.norm(np.linalg.solve(self.root, point - self.point)) < 0.7


def find_modes(posterior: Posterior, rng: np.random.Generator, *, starts: int | None = None) -> list[Mode]:
    """Heaviest first. `starts` fixes the number of climbs."""
    modes: list[Mode] = []
    for _ in range(1 if starts else _MAX_STARTS // _BATCH):
        for _ in range(starts or _BATCH):
            _record(posterior, modes, *_climb(posterior, _start(posterior, rng)))
        modes.sort(key=lambda mode: -mode.log_mass)
        if all(mode.hits >= _ENOUGH_HITS for mode in modes if mode.log_mass > modes[0].log_mass - _MATTERS):
            break
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE]


def _record(posterior: Posterior, modes: list[Mode], point: np.ndarray, height: float, covariance: np.ndarray) -> None:
    # No mode here is e^30 times as wide as another.
    if not height > max((mode.height for mode in modes), default=-np.inf) - NEGLIGIBLE - 30:
        return
    for mode in modes:
        if mode.holds(point):
            mode.hits += 1
            return
    if (root := _laplace(posterior, point, covariance)) is not None:
        modes.append(Mode(point, height, root))


def _start(posterior: Posterior, rng: np.random.Generator) -> np.ndarray:
    """A line through a few rows or all, with some coefficients held at their prior's centre or at zero."""
    y, design = posterior.y, posterior.design
    num_rows, num_coefs = design.shape
    is_held = rng.random(num_coefs) < rng.choice([0, 0.5])
    coefs = np.where(is_held, posterior.priors[:num_coefs, 1], 0)
    rows = rng.permutation(num_rows)[: rng.choice([num_coefs, num_coefs + 2, num_coefs + 6, num_rows])]
    coefs[~is_held] = np.linalg.lstsq(design[rows][:, ~is_held], (y - design @ coefs)[rows])[0]
    # From the scale of the rows that the line suits to that of all rows.
    residuals = y - design @ coefs
    close = np.sort(np.abs(residuals - (np.median(residuals) if rng.random() < 0.3 else 0)))[num_rows // 4]
    log_sigma, log_sd = rng.uniform(*sorted(np.log([close + 1e-3, np.sqrt(np.mean(residuals**2))])), 2)
    if posterior.num_scales > 1 and rng.random() < 0.5:
        # Lines that fan out from x = 0 are far apart by the time that they reach the data.
        log_sd += np.log1p(abs(posterior.means[1]) / design[:, 1].std())
    of_family = [log_sigma, rng.uniform(-3, 3.5)][: 1 + posterior.is_student]
    of_groups = [log_sd + rng.uniform(-2, 1), rng.normal(), rng.uniform(-9, 2)][: posterior.num_scales]
    return np.array([*coefs, *of_family, *of_groups])


@njit(cache=True, error_model="numpy")
def _nudged(posterior, point, step):
    heights, moved = np.empty(len(point)), point.copy()
    for number in range(len(point)):
        moved[number] += step
        heights[number] = log_density(posterior, moved)
        moved[number] = point[number]
    return heights


@njit(cache=True, error_model="numpy")
def _shorten(posterior, point, step, height, gradient):
    """Shortens `step` in place until it gains, and gives the height that it reaches."""
    for _ in range(20):
        reached = log_density(posterior, point + step)
        if reached > height + 1e-4 * (step @ gradient):
            return reached
        step /= 3
    return height


@njit(cache=True, error_model="numpy")
def _update(covariance, step, change):
    """In place, given the fall in the gradient over a step. Where the density curves upward, the steps just grow."""
    along, moved = step @ change, covariance @ change
    if along > 0:
        covariance += (along + change @ moved) / along**2 * np.outer(step, step)
        covariance -= (np.outer(moved, step) + np.outer(step, moved)) / along
    else:
        covariance *= 2


@njit(cache=True, error_model="numpy")
def _climb(posterior, point):
    """BFGS (Nocedal and Wright 2006, section 6.1): the top, its height, and an estimate of the covariance there.

    SciPy's spends ten times as long outside this density as in it. A climb that does not arrive has the height -inf.
    """
    height, nudge = log_density(posterior, point), 1e-6
    curvature = (_nudged(posterior, point, 1e-4) + _nudged(posterior, point, -1e-4) - 2 * height) / 1e-8
    covariance = np.diag(1 / (np.abs(curvature) + 1))
    gradient = (_nudged(posterior, point, nudge) - height) / nudge
    for _ in range(300):
        step = covariance @ gradient
        gain = step @ gradient
        if not np.isfinite(gain):
            break
        if gain < 1e-6:
            return point, height, covariance
        # A step of at most 3 sds, so that a climb seldom leaps out of its basin.
        step *= min(1.0, 3 / np.sqrt(gain))
        reached = _shorten(posterior, point, step, height, gradient)
        if reached <= height:  # Near the top, the error of the differences hides the way up.
            return point, height if gain < 1e-2 else -np.inf, covariance
        point, height = point + step, reached
        change = gradient - (_nudged(posterior, point, nudge) - height) / nudge
        gradient -= change
        _update(covariance, step, change)
    return point, -np.inf, covariance


def _laplace(posterior: Posterior, point: np.ndarray, covariance: np.ndarray) -> np.ndarray | None:
    """A root of the inverse Hessian, by differences along the axes of a guess at it. None where `point` is no top."""
    variances, axes = np.linalg.eigh(covariance)
    root, step, identity = axes * np.sqrt(np.abs(variances)), 0.05, np.eye(len(point))
    sums, differences = identity[:, None] + identity, identity[:, None] - identity
    offsets = step * np.stack([sums, -sums, differences, -differences])
    for _ in range(2):
        heights = log_densities(posterior, point + offsets.reshape(-1, len(point)) @ root.T).reshape(offsets.shape[:3])
        if not np.isfinite(heights).all():
            return None
        curvatures, axes = np.linalg.eigh((heights[2] + heights[3] - heights[0] - heights[1]) / (4 * step**2))
        root = root @ axes / np.sqrt(np.abs(curvatures))
    return root if curvatures.min() > 0 else None
