"""Runs NUTS chains on a density: warm-up, then draws."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from torchbayes.engines import Density, Geometry, NativeDensity
from torchbayes.errors import InputError
from torchbayes.inference.nuts import adaptation
from torchbayes.inference.nuts.kernel import CURRENT, STATE, STATISTICS, Chain, Drive, sampler
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Packed, addresses

# Doubles between one chain's numbers and the next's, so that two threads never write to one cache line.
_PADDING = 16
_POLL_SECONDS = 0.1
_OVER_TRANSITIONS: dict[str, Callable[..., np.ndarray]] = {"n_steps": np.sum, "tree_depth": np.max, "diverging": np.any}


@dataclass(frozen=True)
class NutsOptions:
    target_accept: float
    max_depth: int
    cores: int


@dataclass(frozen=True, eq=False)
class Run:
    points: Floats  # (chain, draw, coordinate)
    statistics: dict[str, np.ndarray]  # (chain, draw), under ArviZ's names.


class Chains:
    """Chains that adapt together. Their draws depend on the seeds alone, never on the number of cores."""

    def __init__(
        self,
        density: Density,
        geometry: Geometry,
        starts: Floats,
        options: NutsOptions,
        *,
        seed: np.random.SeedSequence,
        on_progress: Callable[[int], None] = lambda iterations: None,
    ) -> None:
        """`starts` are (chain, coordinate). `on_progress` is told the iterations so far, over all chains."""
        self.density, self.options, self.on_progress = density, options, on_progress
        self.num_chains, size = starts.shape
        self.num_gradients = 0
        self._finished_iterations = 0
        self._centre = np.array(geometry.centre)
        self._dense_scale = np.array(geometry.dense_scale.T, order="C")
        self._scale = np.array(geometry.scale)
        self._generators = [np.random.PCG64(each) for each in seed.spawn(self.num_chains)]
        self._states = np.zeros((self.num_chains, 2), STATE)[:, :1]
        # The energy error of a step h grows as size × h⁴ (Beskos et al. 2013).
        self._states["log_step"] = self._first_log_step = np.log(min(1, 3 * size**-0.25))
        self._queries, self._answers = self._allocate(size), self._allocate(size)
        self._positions, self._gradients = self._allocate(4, size), self._allocate(4, size)
        self._positions[:, CURRENT] = geometry.whiten(starts)
        self._momenta = self._allocate(2, size)
        self._stacks = [self._allocate(options.max_depth + 2, size) for _ in range(3)]
        self._moments = self._allocate(4, len(self._scale))
        self._traces = [self._allocate(0, len(self._dense_scale))] * 2
        self._stop = np.zeros(1, np.int64)
        if isinstance(density, NativeDensity):
            self._workspaces = [density.workspace() for _ in range(self.num_chains)]

    @property
    def geometry(self) -> Geometry:
        return Geometry(self._centre, self._dense_scale.T, self._scale)

    @property
    def step_size(self) -> float:
        return float(np.exp(np.median(self._states["log_step"])))

    def warm_up(self, num_iterations: int, max_depth: int | None = None) -> None:
        lengths, max_depth = adaptation.window_lengths(num_iterations), self._depth(max_depth)
        for number, length in enumerate(lengths, start=1):
            if number == len(lengths):
                self._adapt(length, max_depth, is_settling=number > 1)
            elif number == 1:
                self._approach(length)
            else:
                self._adapt(length, max_depth)
                self._renew_metric(length)
            self._finished_iterations += length * self.num_chains
        self._states["log_step"] = np.median(self._states["log_step"])

    def _depth(self, at_most: int | None) -> int:
        return min(self.options.max_depth, at_most or self.options.max_depth)

    def _approach(self, length: int) -> None:
        """Repeat the first window until the chains have come down to the posterior's mass, however far off it is.

        One metric serves them all, so a chain that is left far behind joins the best. It must be far behind in mass as
        well as in height, since a low basin can be a wide one.
        """
        for _ in range(adaptation.MOST_APPROACHES):
            log_densities = self._adapt(length, self._depth(adaptation.APPROACH_DEPTH))
            last, size = log_densities[:, -1], self.density.size
            squares = np.hstack([np.einsum("cij,cij->cj", self._traces[1], self._traces[1]), self._moments[:, 3]])
            masses, best = adaptation.rough_log_masses(last, squares), last.argmax()
            behind = adaptation.stragglers(last, size) & adaptation.stragglers(masses, size)
            change = self._renew_metric(length)
            self._positions[behind], self._states[behind] = self._positions[best], self._states[best]
            if adaptation.has_settled(log_densities, self.density.size, change):
                return

    def _adapt(self, length: int, max_depth: int, *, is_settling: bool = False) -> Floats:
        """Run one window. Returns the log density, as (chain, iteration)."""
        states, statistics = self._states, self._allocate(length, len(STATISTICS))
        self._traces = [self._allocate(length, len(self._dense_scale)) for _ in range(2)]
        states["log_step_start"] = states["log_step_mean"] = states["log_step"]
        states["mean_shortfall"] = self._moments[:] = 0
        states["damping"] = adaptation.SETTLING_DAMPING if is_settling else adaptation.DAMPING
        self._run(self._pack(self._allocate(0, 0), statistics, max_depth), statistics, is_adapting=True)
        states["log_step"] = states["log_step_mean"]
        return statistics[..., STATISTICS.index("lp")]

    def sample(self, num_draws: int, max_depth: int | None = None) -> Run:
        points = np.empty((self.num_chains, num_draws, self.density.size))
        statistics = np.empty((self.num_chains, num_draws, len(STATISTICS)))
        self._run(self._pack(points, statistics, self._depth(max_depth)), statistics, is_adapting=False)
        self._finished_iterations += num_draws * self.num_chains
        kinds = {"tree_depth": int, "n_steps": int, "diverging": bool}
        named: dict[str, np.ndarray] = {
            name: statistics[..., k].astype(kinds.get(name, float)) for k, name in enumerate(STATISTICS)
        }
        return Run(points, named)

    def sample_thinned(self, num_draws: int, stride: int) -> Run:
        """Every `stride`-th draw. Its steps, depth and divergence are those of all transitions since the last."""
        if stride == 1:
            return self.sample(num_draws)
        points, pieces = np.empty((self.num_chains, num_draws, self.density.size)), []
        for some in filter(len, np.array_split(np.arange(num_draws), stride)):
            run = self.sample(stride * len(some))
            points[:, some] = run.points[:, stride - 1 :: stride]
            pieces.append(run.statistics)
        statistics = {}
        for name in STATISTICS:
            whole = np.hstack([piece[name] for piece in pieces]).reshape(self.num_chains, num_draws, stride)
            statistics[name] = _OVER_TRANSITIONS[name](whole, axis=-1) if name in _OVER_TRANSITIONS else whole[..., -1]
        return Run(points, statistics)

    def _renew_metric(self, length: int) -> float:
        """Returns the largest factor by which a scale changed."""
        count, num_dense = length * self.num_chains, len(self._dense_scale)
        positions, gradients = (trace.reshape(count, num_dense) for trace in self._traces)
        dense = adaptation.dense_rescaling(positions, gradients)
        means = self._moments.sum(axis=0) / count
        diagonal = adaptation.diagonal_rescaling(means[1] - means[0] ** 2, means[3] - means[2] ** 2)
        self._dense_scale[:] = dense.T @ self._dense_scale
        self._scale *= diagonal
        current = self._positions[:, CURRENT]
        current[:, :num_dense] = np.linalg.solve(dense, current[:, :num_dense].T).T
        current[:, num_dense:] /= diagonal
        # The narrowest direction limits the step, so where it has been stretched the step can grow.
        factors = np.concatenate([np.abs(np.diag(dense)), diagonal])
        narrowest = factors.min()
        if narrowest < 0.3:
            steps = self._states["log_step"]
            steps[:] = np.minimum(steps - np.log(narrowest), self._first_log_step)
        return float(max(factors.max(), 1 / narrowest))

    def _run(self, chains: list[Packed], statistics: Floats, *, is_adapting: bool) -> None:
        states, length = self._states, statistics.shape[1]
        states["iteration"] = states["has_gradient"] = 0
        states["num_iterations"], states["is_adapting"] = length, is_adapting
        self._queries[:] = self.geometry.unwhiten(self._positions[:, CURRENT])
        if isinstance(self.density, NativeDensity):
            self._run_on_threads(chains, self.density.address)
        else:
            self._run_in_batches(chains)
        self._report()
        self.num_gradients += int(statistics[..., STATISTICS.index("n_steps")].sum())

    def _run_on_threads(self, chains: list[Packed], density: int) -> None:
        drives = [
            Packed(Drive(addresses([chain]), np.zeros(1), density, workspace.address, self._stop))
            for chain, workspace in zip(chains, self._workspaces, strict=True)
        ]
        drive_chain = sampler()
        # Even one core gets a thread, so that this one stays free to hear Ctrl-C.
        with ThreadPoolExecutor(min(self.options.cores, self.num_chains)) as threads:
            try:
                pending = {threads.submit(drive_chain, drive.address) for drive in drives}
                while pending := wait(pending, timeout=_POLL_SECONDS).not_done:
                    self._report()
            except BaseException:
                self._stop[0] = True
                raise

    def _run_in_batches(self, chains: list[Packed]) -> None:
        log_densities = np.zeros(self.num_chains)
        drive = Packed(Drive(addresses(chains), log_densities, 0, 0, self._stop))
        advance_all, calls = sampler(), 0
        while True:
            log_densities[:], self._answers[:] = self.density(self._queries)
            if not advance_all(drive.address):
                return
            if (calls := calls + 1) % 16 == 0:
                self._report()

    def _report(self) -> None:
        self.on_progress(self._finished_iterations + int(self._states["iteration"].sum()))

    def _pack(self, draws: Floats, statistics: Floats, max_depth: int) -> list[Packed]:
        own = [
            *(self._queries, self._answers, self._positions, self._gradients, self._momenta),
            *(*self._stacks, *self._traces, self._moments, draws, statistics),
        ]
        return [
            Packed(
                Chain(
                    self._states[number],
                    max_depth,
                    self.options.target_accept,
                    _function_address(generator.ctypes.next_double),
                    generator.ctypes.state_address,
                    self._centre,
                    self._dense_scale,
                    self._scale,
                    *(array[number] for array in own),
                )
            )
            for number, generator in enumerate(self._generators)
        ]

    def _allocate(self, *shape: int) -> Floats:
        size = int(np.prod(shape))
        return np.zeros((self.num_chains, size + _PADDING))[:, :size].reshape(self.num_chains, *shape)


def _function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type, return-value]


def dispersed_starts(density: Density, geometry: Geometry, num_chains: int, rng: np.random.Generator) -> Floats:
    """Uniform within 2 of the centre in whitened coordinates, and ever nearer or farther where the density is zero."""
    offsets = rng.uniform(-2, 2, (num_chains, density.size))
    for attempt in range(60):
        starts = geometry.unwhiten(offsets)
        log_densities, gradients = density(starts)
        is_bad = ~(np.isfinite(log_densities) & np.isfinite(gradients).all(axis=1))
        if not is_bad.any():
            return starts
        offsets[is_bad] = rng.uniform(-2, 2, (is_bad.sum(), density.size)) * (0.8 if attempt % 2 else 1.05) ** attempt
    raise InputError(
        "The posterior density or its gradient is not finite at any starting point that was tried. Check that "
        "the priors and the link allow the observed data, or pass `init`."
    )
