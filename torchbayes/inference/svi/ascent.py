"""Fits a guide by its ELBO. Call everything here inside `isolated_pyro`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from torchbayes.errors import InputError
from torchbayes.inference.svi.elbo import FixedElbo, Particles, PyroFunction
from torchbayes.inference.svi.guide import Guide, balanced_noise, fresh_noise
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.lbfgs import Iterate, Objective, descend, line_search

# The ELBO still to be gained, in nats, at which to stop: that of a mean 0.03 posterior sds from its best.
_NEGLIGIBLE_GAIN, _ROUGH_GAIN = 5e-4, 0.1
_STEPS_BEFORE_RESCALING = 40
_MAX_STEPS = 3000
# Numbers that the model may work through in one evaluation of the ELBO, which sets the number of particles.
_BUDGET = 1_500_000
_FEWEST_PARTICLES, _MOST_PARTICLES = 16, 512
# The weight of a tail is a fourth moment, which fewer particles than this would overfit. Tails are worth
# several times the budget.
_PARTICLES_FOR_TAILS, _BUDGET_FOR_TAILS = 128, 12_000_000
# The corrections' steps before each move of θ, and once it moves less than so many sds. The last ones shrink, to
# average out the particles' noise.
_EARLY_RATES, _SETTLED, _LAST_RATES = (0.6, 0.6, 0.6), 0.15, (0.5, 0.5, 0.4, 0.4, 0.3, 0.3, 0.2, 0.2)
_MOST_ALTERNATIONS, _PARTICLES_FOR_LOCATION = 10, 32


class _ImpossibleStart(InputError):
    pass


@dataclass
class Ascent:
    """The climb so far, over every phase of a fit."""

    max_steps: int | None
    on_step: Callable[[float], None]
    elbo: list[float] = field(default_factory=list)
    was_cut_short: bool = False

    @property
    def num_steps(self) -> int:
        return max(0, len(self.elbo) - 1)

    def follow(self, iterates: Iterator[Iterate], *, limit: float, tolerance: float) -> tuple[Floats, bool]:
        """The point reached within `limit` steps, and whether it is the top."""
        calm_steps, iterate = 0, next(iterates)
        if not np.isfinite(iterate.value) or not np.isfinite(iterate.gradient).all():
            raise _ImpossibleStart(
                "The ELBO is not finite where the guide starts: some of its draws are impossible under the model. "
                "Use fit_nuts, or a model that allows the data at every value of its parameters."
            )
        self.elbo = self.elbo or [-iterate.value]
        while calm_steps < 2 and limit > 0:
            if self.num_steps >= (self.max_steps or _MAX_STEPS):
                self.was_cut_short = True
                break
            if (following := next(iterates, None)) is None:
                return iterate.point, True
            gain, iterate, limit = iterate.value - following.value, following, limit - 1
            calm_steps = calm_steps + 1 if iterate.expected_gain < tolerance and gain < 20 * tolerance else 0
            self.elbo.append(-iterate.value)
            self.on_step(-iterate.value)
        return iterate.point, calm_steps == 2


@dataclass(frozen=True, eq=False)
class Problem:
    model: PyroFunction  # It broadcasts over a plate of particles.
    # Given a batch size: makes the model of a fresh random batch of rows, weighted to stand for them all.
    draw_batch: Callable[[], PyroFunction] | None = None


def fit_own_guide(problem: Problem, particles: Particles, count: int, ascent: Ascent, *, starts_far: bool) -> None:
    """Use `count` particles. `starts_far` says that the flow starts at no estimate of the posterior."""
    guide = particles.guide
    assert isinstance(guide, Guide)
    flow = guide.flow
    num_whitened = flow.links.shape[1] or min(flow.size, count // 4)
    noise = balanced_noise(count, num_whitened, flow.num_learnt, guide.size).to(particles.device)
    learnt = [each for name, each in flow.named_parameters() if name != "log_tail" or count >= _PARTICLES_FOR_TAILS]
    if starts_far:
        # A normal density first. Far from the top, the flow's skews and bends would stand in for its links, and stick.
        for early in ([flow.location, flow.log_scale], [flow.location, flow.log_scale, flow.links]):
            _climb_flow(problem, FixedElbo(particles, early, count, noise), ascent, _ROUGH_GAIN)
    if guide.corrections:
        # The corrections hold at one θ, and move the best θ in turn.
        few = min(count, max(_PARTICLES_FOR_LOCATION, 4 * num_whitened))
        own_noise = balanced_noise(few, num_whitened, flow.num_learnt, guide.size) if few < count else noise
        location = FixedElbo(particles, [flow.location], few, own_noise.to(particles.device))
        for _ in range(_MOST_ALTERNATIONS):
            _correct(problem.model, particles, _EARLY_RATES)
            if _climb_flow(problem, location, ascent, _ROUGH_GAIN) < _SETTLED or ascent.was_cut_short:
                break
        _correct(problem.model, particles, _LAST_RATES)
    _climb_flow(problem, FixedElbo(particles, learnt, count, noise), ascent, _NEGLIGIBLE_GAIN)


def _climb_flow(problem: Problem, elbo: FixedElbo, ascent: Ascent, tolerance: float) -> float:
    """Returns how far the flow's location went, in its own sds."""
    assert isinstance(elbo.particles.guide, Guide)
    flow, narrowings, distance, is_at_top = elbo.particles.guide.flow, iter(range(10)), 0.0, False
    while not (is_at_top or ascent.was_cut_short):
        try:
            is_at_top = _climb(problem, elbo, ascent, limit=_STEPS_BEFORE_RESCALING, tolerance=tolerance)
        except _ImpossibleStart:
            # Near a wall, such as the edge of a link's range, some particles can start beyond it.
            if next(narrowings, None) is None:
                raise
            flow.narrow()
        distance += flow.location.abs().max().item()
        flow.absorb()
    return distance


def _correct(model: PyroFunction, particles: Particles, rates: Sequence[float]) -> None:
    guide = particles.guide
    assert isinstance(guide, Guide)
    assert guide.corrections

    def noise_and_errors(some: slice) -> tuple[Tensor, Tensor]:
        noise = fresh_noise(some.stop - some.start, guide.size, particles.device).requires_grad_()
        (gradients,) = torch.autograd.grad(particles.loss(model, len(noise), noise), noise)
        return noise.detach(), -gradients

    for rate in rates:
        with _overflow_allowed():
            guide.corrections.step(map(noise_and_errors, particles.chunks(_FEWEST_PARTICLES)), rate)


def fit_users_guide(
    problem: Problem, particles: Particles, parameters: Sequence[Tensor], size: int, ascent: Ascent
) -> None:
    """Its particles are independent draws, so it needs more. `size` is the number of latent coordinates."""
    is_full_rank = sum(each.numel() for each in parameters) > size**2 / 2
    count = max(
        affordable_particles(particles.cost, 4 * _FEWEST_PARTICLES, 4 * _MOST_PARTICLES),
        4 * size * is_full_rank,
    )
    _climb(
        problem,
        FixedElbo(particles, parameters, count, None),
        ascent,
        limit=np.inf,
        tolerance=_NEGLIGIBLE_GAIN / 10,
    )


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
        point, is_at_top = ascent.follow(iterates, limit=limit, tolerance=tolerance)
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
