"""Fits a guide by its ELBO. Call everything here inside `isolated_pyro`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from torchbayes.errors import InputError
from torchbayes.inference.svi.correction_steps import Progress, step_corrections
from torchbayes.inference.svi.corrections import Context
from torchbayes.inference.svi.elbo import Particles
from torchbayes.inference.svi.fixed_elbo import AnyParticles, FixedElbo, FlowElbo, ReseededElbo
from torchbayes.inference.svi.flow import COUPLINGS, Flow
from torchbayes.inference.svi.noise import GROUP, balanced_noise, even_normals, fresh_noise, mirrored
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.lbfgs import Iterate, Objective, descend, line_search

# The ELBO still to be gained, in nats, at which to stop: that of a mean 0.045 posterior sds from its best.
_NEGLIGIBLE_GAIN, _ROUGH_GAIN = 1e-3, 0.1
_STEPS_BEFORE_RESCALING = 40
_MAX_STEPS = 3000
# Numbers that the model may work through in one evaluation of the ELBO, which sets the number of particles.
_BUDGET = 1_500_000
_FEWEST_PARTICLES, _MOST_PARTICLES = 16, 512
# The weight of a tail is a fourth moment, which fewer particles than this would overfit. Tails are worth
# several times the budget.
_PARTICLES_FOR_TAILS, _BUDGET_FOR_TAILS = 128, 12_000_000
_FEW_COORDINATES = 8  # With no more, a flow needs many of its couplings, and they fit little noise.
_MOST_TURNS, _STEPS_PER_TURN = 10, 4  # The corrections and the flow take turns.
_SETTLED_GAIN = 0.02  # The nats below which a step of the corrections, or a turn of the flow, is the last.
# The corrections' particles, as multiples of the flow's. They double while their noise may hide more nats than the
# first of these, and their last doubling has brought more than the second.
_FIRST_BATCH, _LARGEST_BATCH = 0.5, 4
_HIDDEN_GAIN, _WORTH_DOUBLING = 0.5, 0.06
# A thorough context has dozens of features. Steps on fewer particles than this would add more noise than they mend.
_THOROUGH_BATCH = 6
_DRAWS_TO_FOCUS = 512
# The corrections are fitted on θ's noise times this. Where they have never been, they fit badly, and θ would not go.
_WIDENING = 1.3


class _ImpossibleStart(InputError):
    pass


@dataclass
class Ascent:
    """The climb so far, over every phase of a fit."""

    max_steps: int | None
    on_step: Callable[[float], None]
    elbo: list[float] = field(default_factory=list)
    was_cut_short: bool = False
    gain: float = 0.0  # In the last call of `follow`.

    @property
    def num_steps(self) -> int:
        return max(0, len(self.elbo) - 1)

    def follow(
        self, iterates: Iterator[Iterate], *, limit: float, tolerance: float, is_white: bool
    ) -> tuple[Floats, bool]:
        """The point reached within `limit` steps, and whether it is the top.

        `is_white` says that the curvature is about 1 from the start, so that the gain expected can be trusted at once.
        """
        iterate = next(iterates)
        if not np.isfinite(iterate.value) or not np.isfinite(iterate.gradient).all():
            raise _ImpossibleStart(
                "The ELBO is not finite where the guide starts: some of its draws are impossible under the model. "
                "Use fit_nuts, or a model that allows the data at every value of its parameters."
            )
        self.elbo, self.gain = [*self.elbo[:-1], -iterate.value], 0.0
        needed, calm_steps = 1 if is_white else 2, int(is_white and iterate.expected_gain < tolerance)
        while calm_steps < needed and limit > 0:
            if self.num_steps >= (self.max_steps or _MAX_STEPS):
                self.was_cut_short = True
                break
            if (following := next(iterates, None)) is None:
                return iterate.point, True
            gain, iterate, limit = iterate.value - following.value, following, limit - 1
            calm_steps = calm_steps + 1 if iterate.expected_gain < tolerance and gain < 20 * tolerance else 0
            self.elbo.append(-iterate.value)
            self.gain += gain
            self.on_step(-iterate.value)
        return iterate.point, calm_steps == needed


@dataclass(frozen=True, eq=False)
class Problem:
    model: Any  # Of the kind that the particles take.
    # Given a batch size: makes the model of a fresh random batch of rows, weighted to stand for them all.
    draw_batch: Callable[[], Any] | None = None
    starts_far: bool = True  # Whether the guide starts at no estimate of the posterior.


def fit_own_guide(
    problem: Problem, particles: AnyParticles, count: int, ascent: Ascent, rng: np.random.Generator
) -> None:
    """Use `count` particles."""
    assert particles.shape
    flow = particles.shape.flow
    noise = balanced_noise(count, flow.num_linked or min(flow.size, count // 4), flow.size, particles.size, rng)
    if problem.starts_far:
        # A normal density first. Far from the top, the flow's skews and bends would stand in for its links, and stick.
        for early in (["location", "log_scale"], ["location", "log_scale", "links"]):
            _climb_flow(problem, FlowElbo(particles, early, noise), ascent, _ROUGH_GAIN)
    is_sparse = flow.num_shaping is not None and flow.size > _FEW_COORDINATES and not problem.starts_far
    elbo = FlowElbo(particles, _learnt(flow, count), noise, sparse=COUPLINGS if is_sparse else ())
    if particles.shape.corrections:
        _take_turns(problem, elbo, ascent, rng)
    else:
        _climb_flow(problem, elbo, ascent, _tolerance(problem, elbo))


def refine_corrections(
    problem: Problem, particles: AnyParticles, count: int, context: Context, num_steps: int, rng: np.random.Generator
) -> None:
    """Go on from a fit by `count` particles, with more of them, and with corrections that follow this context."""
    _correct(problem.model, particles, _THOROUGH_BATCH * count, num_steps, rng, context)


def _tolerance(problem: Problem, elbo: FlowElbo) -> float:
    """From a good start, the last gains of parameters that outnumber the particles come from fitting those."""
    return _NEGLIGIBLE_GAIN * (1 if problem.starts_far else max(1, len(elbo.read()) / elbo.count))


def _learnt(flow: Flow, count: int) -> list[str]:
    return [name for name, _ in flow.named_parameters() if name != "log_tail" or count >= _PARTICLES_FOR_TAILS]


def _take_turns(problem: Problem, elbo: FlowElbo, ascent: Ascent, rng: np.random.Generator) -> None:
    """The corrections are fitted where θ's draws now lie, and move the best θ in turn."""
    batch = first_batch = GROUP * round(_FIRST_BATCH * elbo.count / GROUP)
    for turn in range(_MOST_TURNS):
        progress = _correct(problem.model, elbo.particles, batch, _STEPS_PER_TURN, rng)
        gain = _climb_flow(problem, elbo, ascent, _SETTLED_GAIN / 4 if turn else _ROUGH_GAIN)
        may_gain = progress.noise > _HIDDEN_GAIN and (batch == first_batch or progress.gain > _WORTH_DOUBLING)
        if turn and may_gain and batch < _LARGEST_BATCH * elbo.count:
            batch *= 2
        elif (turn and gain < _SETTLED_GAIN) or ascent.was_cut_short:
            break


def _climb_flow(problem: Problem, elbo: FlowElbo, ascent: Ascent, tolerance: float) -> float:
    """Returns the nats gained."""
    narrowings, gain, is_at_top = iter(range(10)), 0.0, False
    while not (is_at_top or ascent.was_cut_short):
        try:
            is_at_top = _climb(problem, elbo, ascent, limit=_STEPS_BEFORE_RESCALING, tolerance=tolerance)
            gain += ascent.gain
        except _ImpossibleStart:
            # Near a wall, such as the edge of a link's range, some particles can start beyond it.
            if next(narrowings, None) is None:
                raise
            elbo.shape.narrow()
        elbo.shape.flow.absorb()
    return gain


def _correct(
    model: Any,
    particles: AnyParticles,
    count: int,
    most_steps: int,
    rng: np.random.Generator,
    context: Context | None = None,
) -> Progress:
    """Steps of the corrections, each on `count` fresh particles. Gives their gain in all, and the last one's noise."""
    assert particles.shape
    flow, corrections = particles.shape.flow, particles.shape.corrections
    assert corrections
    own, threads = particles.for_threads(count)

    def step() -> Progress:
        noise = mirrored(
            rng.standard_normal((count // 2, flow.size)), fresh_noise(count // 4, particles.size - flow.size, rng)
        )
        flow_noise = _WIDENING * noise[:, : flow.size]
        effects: Floats = noise[:, flow.size :].astype(particles.precision)
        theta = flow(flow_noise)[0]

        def gradient(some: slice, corrected: Floats) -> Floats:
            return own.effect_gradients(model, flow_noise[some], theta[some], corrected)

        return step_corrections(corrections, theta, effects, list(own.chunks(count)), gradient, threads)

    corrections.cpu()
    with _overflow_allowed():
        corrections.focus(flow(_WIDENING * even_normals(max(_DRAWS_TO_FOCUS, 2 * count), flow.size, rng))[0], context)
        steps = [step()]
        while len(steps) < most_steps and steps[-1].gain >= _SETTLED_GAIN:
            steps.append(step())
    corrections.to(flow.centre.device)
    return Progress(sum(each.gain for each in steps), steps[-1].noise)


def fit_users_guide(
    problem: Problem, particles: Particles, parameters: Sequence[Tensor], size: int, ascent: Ascent
) -> None:
    """Its particles are independent draws, so it needs more. `size` is the number of latent coordinates."""
    is_full_rank = sum(each.numel() for each in parameters) > size**2 / 2
    count = max(
        affordable_particles(particles.cost, 4 * _FEWEST_PARTICLES, 4 * _MOST_PARTICLES),
        4 * size * is_full_rank,
    )
    _climb(problem, ReseededElbo(particles, parameters, count), ascent, limit=np.inf, tolerance=_NEGLIGIBLE_GAIN / 20)


def affordable_particles(cost: int, fewest: int = _FEWEST_PARTICLES, most: int = _MOST_PARTICLES) -> int:
    """A power of two, given the numbers that the model works through for each particle."""
    if cost * _PARTICLES_FOR_TAILS <= _BUDGET_FOR_TAILS:
        fewest = min(most, max(fewest, _PARTICLES_FOR_TAILS))
    return int(np.clip(2 ** int(np.log2(max(1, _BUDGET / cost))), fewest, most))


def _climb(problem: Problem, elbo: FixedElbo, ascent: Ascent, *, limit: float, tolerance: float) -> bool:
    whole = partial(elbo, problem.model)
    if (draw_batch := problem.draw_batch) is None:
        iterates = descend(whole, elbo.read())
    else:
        iterates = _descend_by_batches(whole, lambda: partial(elbo, draw_batch()), elbo.read())
    with _overflow_allowed():
        point, is_at_top = ascent.follow(iterates, limit=limit, tolerance=tolerance, is_white=not problem.starts_far)
    elbo.write(point)
    return is_at_top


@contextmanager
def _overflow_allowed() -> Iterator[None]:
    """A line search backs off from a trial step that overflows, and the corrections ignore such a particle."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Encountered NaN")
        yield


def _descend_by_batches(whole: Objective, draw_batch: Callable[[], Objective], point: Floats) -> Iterator[Iterate]:
    """Each step solves the problem on one batch, corrected to have the whole data's gradient where it starts.

    A batch's own optimum is √(rows / batch) posterior sds from the right one. The correction (as in SVRG and
    DANE: Johnson and Zhang 2013; Shamir, Srebro and Zhang 2014) removes that error, at the price of one pass
    over all rows for each step, and the fixed point is exactly that of the whole data. Once a batch no longer
    points the way, the remaining steps use all rows.
    """
    value, gradient = whole(point)
    while True:
        # The flow's parameters are whitened, so their curvature is about 1.
        current = Iterate(point, value, gradient, 0.5 * float(gradient @ gradient))
        yield current
        found = line_search(whole, current, _solve_on_batch(draw_batch(), current) - point, 1.0)
        if found is None or value - found[1] < 0.1 * current.expected_gain:
            yield from islice(descend(whole, point if found is None else found[0]), found is None, None)
            return
        point, value, gradient = found


def _solve_on_batch(batch: Objective, anchor: Iterate) -> Floats:
    correction = anchor.gradient - batch(anchor.point)[1]

    def corrected(point: Floats) -> tuple[float, Floats]:
        value, gradient = batch(point)
        step = point - anchor.point
        # The spring holds a coefficient of which the batch happens to say nothing.
        return float(value + correction @ step + 0.05 * step @ step), gradient + correction + 0.1 * step

    for number, iterate in enumerate(descend(corrected, anchor.point)):
        if iterate.expected_gain < _NEGLIGIBLE_GAIN / 10 or number == _STEPS_BEFORE_RESCALING // 2:
            break
    return iterate.point
