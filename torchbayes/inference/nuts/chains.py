"""Runs NUTS chains on a density: warm-up, then draws."""

import ctypes
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import torch

from torchbayes.engines import Density, Geometry, NativeDensity
from torchbayes.engines.density import DeviceDensity
from torchbayes.errors import InputError
from torchbayes.inference.nuts import adaptation
from torchbayes.inference.nuts.device_kernel import DeviceKernel
from torchbayes.inference.nuts.device_run import DeviceRun
from torchbayes.inference.nuts.kernel import Drive, sampler
from torchbayes.inference.nuts.state import CANDIDATE, CURRENT, STATE, STATISTICS, Chain
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Packed, addresses
from torchbayes.numerics.roots import triangular_root
from torchbayes.numerics.triangular import strip_ends

# Doubles between one chain's numbers and the next's, so that two threads never write to one cache line.
_PADDING = 16
_POLL_SECONDS = 0.1
# Where torch runs here, the compiled kernel keeps the chains. On any other device they are kept there.
_HOST = "cpu"
_EVERY_STEP = 2**62
_LONGER_IN_TURNS = 1.15  # To save a whole step of a short trajectory, a few more rejections are worth it.
# The shares of a run at which it is looked at, if a divergence would end it.
_CHECKPOINTS = (0.1, 0.25, 0.5, 0.75, 1.0)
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
        self._dense_scale = np.array(_lower_triangular(geometry.dense_scale).T, order="C")
        self._strip_ends = strip_ends(self._dense_scale)
        self._scale = np.array(geometry.scale)
        self._generators = [np.random.PCG64(each) for each in seed.spawn(self.num_chains)]
        self._states = np.zeros((self.num_chains, 2), STATE)[:, :1]
        # The energy error of a step h grows as size × h⁴ (Beskos et al. 2013).
        self._states["log_step"] = self._first_log_step = np.log(min(1, 3 * size**-0.25))
        self._queries, self._answers = self._allocate(size), self._allocate(size)
        self._positions, self._gradients = (self._allocate(CANDIDATE + 1, size) for _ in range(2))
        self._positions[:, CURRENT] = self.geometry.whiten(starts)
        self._noise = self._allocate(size + size % 2)
        self._momenta = self._allocate(CURRENT, size)
        self._stacks = [self._allocate(options.max_depth + 2, size) for _ in range(3)]
        self._moments = self._allocate(4, len(self._scale))
        self._stop = np.zeros(1, np.int64)
        self._steps_between_polls = 1
        self._workspaces: list[Packed] = []
        if isinstance(density, NativeDensity):
            # Chains that take turns on one thread share a workspace.
            self._workspaces = (
                [density.workspace() for _ in starts] if options.cores > 1 else [density.workspace()] * len(starts)
            )

    @property
    def geometry(self) -> Geometry:
        return Geometry(self._centre, self._dense_scale.T, self._scale)

    @property
    def step_size(self) -> float:
        return float(np.exp(np.median(self._states["log_step"])))

    def warm_up(self, num_iterations: int, max_depth: int | None = None) -> None:
        lengths, max_depth = adaptation.window_lengths(num_iterations), self._depth(max_depth)
        self._prepare(max(lengths, default=0), is_adapting=True)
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
            gradients = self._traces[1][:, :length]
            squares = np.hstack([np.einsum("cij,cij->cj", gradients, gradients), self._moments[:, 3]])
            masses, best = adaptation.rough_log_masses(last, squares), last.argmax()
            behind = adaptation.stragglers(last, size) & adaptation.stragglers(masses, size)
            change = self._renew_metric(length)
            self._positions[behind], self._states[behind] = self._positions[best], self._states[best]
            if adaptation.has_settled(log_densities, self.density.size, change):
                return

    def _adapt(self, length: int, max_depth: int, *, is_settling: bool = False) -> Floats:
        """Run one window. Returns the log density, as (chain, iteration)."""
        states = self._states
        states["log_step_start"] = states["log_step_mean"] = states["log_step"]
        states["mean_shortfall"] = self._moments[:] = 0
        states["damping"] = adaptation.SETTLING_DAMPING if is_settling else adaptation.DAMPING
        self._run(0, length, max_depth)
        states["log_step"] = states["log_step_mean"]
        return self._statistics[:, :length, STATISTICS.index("lp")]

    def sample(self, num_draws: int, max_depth: int | None = None, *, until_divergence: bool = False) -> Run:
        """With `until_divergence`, the run is cut short soon after its first divergence."""
        points, done = self._prepare(num_draws, is_adapting=False), 0
        for share in _CHECKPOINTS if until_divergence else (1,):
            start, done = done, math.ceil(share * num_draws)
            self._run(start, done, self._depth(max_depth))
            statistics = self._statistics[:, :done]
            if statistics[..., STATISTICS.index("diverging")].any():
                break
        self._finished_iterations += done * self.num_chains
        # The draws are the caller's now, to be freed with the run.
        del self._drive, self._draws, self._on_device
        kinds = {"tree_depth": int, "n_steps": int, "diverging": bool}
        named: dict[str, np.ndarray] = {
            name: statistics[..., k].astype(kinds.get(name, float)) for k, name in enumerate(STATISTICS)
        }
        return Run(points[:, :done], named)

    def sample_turns(self, num_draws: int, angle: float) -> Run:
        """By trajectories that take a standard normal through this angle. On a device, by trees of about that reach."""
        states, log_steps = self._states, self._states["log_step"].copy()
        longest = _LONGER_IN_TURNS * self.step_size
        length = min(math.ceil(angle / longest), 2 ** (self.options.max_depth - 1))
        states["fixed_length"], states["log_step"] = length, math.log(min(longest, angle / length))
        try:
            return self.sample(num_draws, length.bit_length())
        finally:
            states["fixed_length"], states["log_step"] = 0, log_steps

    def sample_thinned(self, num_draws: int, stride: int, *, until_divergence: bool = False) -> Run:
        """Every `stride`-th draw. Its steps, depth and divergence are those of all transitions since the last.

        Only a run that keeps every draw is cut short.
        """
        if stride == 1:
            return self.sample(num_draws, until_divergence=until_divergence)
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
        positions, gradients = (trace[:, :length].reshape(count, num_dense) for trace in self._traces)
        means = self._moments.sum(axis=0) / count
        diagonal = adaptation.diagonal_rescaling(means[1] - means[0] ** 2, means[3] - means[2] ** 2)
        current = self._positions[:, CURRENT]
        self._scale *= diagonal
        current[:, num_dense:] /= diagonal
        dense = adaptation.dense_rescaling(positions, gradients)
        if np.count_nonzero(dense) > num_dense:
            self._dense_scale[:] = dense.T @ self._dense_scale
            self._strip_ends[:] = strip_ends(self._dense_scale)
            current[:, :num_dense] = np.linalg.solve(dense, current[:, :num_dense].T).T
        else:
            self._dense_scale *= np.diag(dense)[:, None]
            current[:, :num_dense] /= np.diag(dense)
        # The narrowest direction limits the step, so where it has been stretched the step can grow.
        factors = np.concatenate([np.diag(dense), diagonal])
        narrowest = factors.min()
        if narrowest < 0.3:
            steps = self._states["log_step"]
            steps[:] = np.minimum(steps - np.log(narrowest), self._first_log_step)
        return float(max(factors.max(), 1 / narrowest))

    def _run(self, start: int, end: int, max_depth: int) -> None:
        """Fill these rows of the records."""
        if start == end:
            return
        states = self._states
        states["iteration"], states["num_iterations"] = start, end
        states["has_gradient"], states["max_depth"] = 0, max_depth
        self._queries[:] = self.geometry.unwhiten(self._positions[:, CURRENT])
        if self._on_device:
            self._run_on_device(self._on_device, slice(start, end))
        elif not self._workspaces:
            self._run_in_batches()
        elif min(self.options.cores, self.num_chains) == 1:
            self._run_on_this_thread()
        else:
            self._run_on_threads()
        self._report()
        self.num_gradients += int(self._statistics[:, start:end, STATISTICS.index("n_steps")].sum())

    def _run_on_this_thread(self) -> None:
        """In spells that are short enough to hear Ctrl-C between them."""
        for number in range(self.num_chains):
            started = time.perf_counter()
            while sampler()(self._drive.address, number, number + 1, self._steps_between_polls):
                if time.perf_counter() - started < _POLL_SECONDS / 4:
                    self._steps_between_polls *= 2
                self._report()
                started = time.perf_counter()

    def _run_on_threads(self) -> None:
        move, drive = sampler(), self._drive.address
        with ThreadPoolExecutor(min(self.options.cores, self.num_chains)) as threads:
            try:
                pending = {threads.submit(move, drive, k, k + 1, _EVERY_STEP) for k in range(self.num_chains)}
                while pending := wait(pending, timeout=_POLL_SECONDS).not_done:
                    self._report()
            except BaseException:
                self._stop[0] = True
                raise

    def _run_in_batches(self) -> None:
        move, drive, calls = sampler(), self._drive, 0
        while True:
            drive.struct.log_densities[:], self._answers[:] = self.density(self._queries)
            if not move(drive.address, 0, self.num_chains, 1):
                return
            if (calls := calls + 1) % 16 == 0:
                self._report()

    def _run_on_device(self, run: DeviceRun, rows: slice) -> None:
        states, positions = self._states[:, 0], self._positions[:, CURRENT]
        run.kernel.load(states, self.geometry, positions, self.options.target_accept)
        run.run(rows.stop * self.num_chains, lambda done: self.on_progress(self._finished_iterations + done))
        run.fetch_state(states, positions, self._moments)
        run.fetch_records(rows, self._statistics, self._traces, self._draws)

    def _prepare_device(self, length: int, is_adapting: bool) -> DeviceRun | None:
        density = self.density
        if not isinstance(density, DeviceDensity) or density.device.type == _HOST:
            return None
        shape, num_dense = self._queries.shape, len(self._dense_scale)
        kernel = DeviceKernel(shape, num_dense, self.options.max_depth, length, is_adapting, density.device)
        return DeviceRun(density, kernel, torch.Generator(density.device).manual_seed(self._generators[0].random_raw()))

    def _report(self) -> None:
        self.on_progress(self._finished_iterations + int(self._states["iteration"].sum()))

    def _prepare(self, length: int, *, is_adapting: bool) -> Floats:
        """Make room for the records of so many iterations, and lay the chains out for the kernel. Returns the draws."""
        self._states["is_adapting"] = is_adapting
        self._statistics = self._allocate(length, len(STATISTICS))
        self._traces = [self._allocate(length if is_adapting else 0, len(self._dense_scale)) for _ in range(2)]
        self._on_device = self._prepare_device(length, is_adapting)
        draws = self._draws = np.empty((self.num_chains, 0 if is_adapting else length, self.density.size))
        own = [
            *(self._noise, self._queries, self._answers, self._positions, self._gradients, self._momenta),
            *(*self._stacks, *self._traces, self._moments, draws, self._statistics),
        ]
        chains = [
            Packed(
                Chain(
                    self._states[number],
                    self.options.target_accept,
                    _function_address(generator.ctypes.next_double),
                    generator.ctypes.state_address,
                    *(self._centre, self._dense_scale, self._strip_ends, self._scale),
                    *(array[number] for array in own),
                )
            )
            for number, generator in enumerate(self._generators)
        ]
        density = self.density.address if isinstance(self.density, NativeDensity) else 0
        drive = Drive(addresses(chains), np.zeros(self.num_chains), density, addresses(self._workspaces), self._stop)
        self._drive = Packed(drive, keep=chains)
        return draws

    def _allocate(self, *shape: int) -> Floats:
        size = math.prod(shape)
        return np.zeros((self.num_chains, size + _PADDING))[:, :size].reshape(self.num_chains, *shape)


def _lower_triangular(root: Floats) -> Floats:
    """A root of the same covariance. It differs by a rotation of y, which NUTS does not notice."""
    return triangular_root(root) if np.triu(root, 1).any() else root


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
