"""Multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017), as a compiled state machine.

A chain never calls the density. It leaves a point in `query`; whoever drives it writes the gradient there
into `answer` and calls `advance` with the log density. So the same code serves a compiled loop on one thread
and a batched call of torch, where each chain is at its own place in its own tree. On a GPU it is `device_kernel`.

The chain moves in whitened coordinates y, with x = centre + T y and unit mass. T is lower triangular in its
leading block and diagonal after it.

The posterior is nearly standard normal in y, so the integrator is one that follows that density exactly. With
momentum p and gradient g, a step of size h is

    p += tan(h/2) g,   y += sin(h) p,   p += tan(h/2) g

For g = m - y, whatever the mean m, these three moves make a rotation by the angle h. Like leapfrog, which they
become as h shrinks, they are reversible and keep volume for any g. But only a departure from the normal costs
energy, so thousands of group effects no longer force small steps. Shahbaba, Lan, Johnson and Neal (2014) split off
a normal part in this way, with kicks of h/2 and a known m.

On a long, even slope it is leapfrog that is exact, and these moves gain h²/4 of the energy that the fall sets free. So
in the warm-up, where the kernel may depend on the past, a chain that is still falling takes leapfrog steps.
"""

import math
from functools import cache
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from numba import types

from torchbayes.numerics import triangular
from torchbayes.numerics.native import Matrix, Vector, Words, c_function, call, compiled, inlined, load
from torchbayes.numerics.vectors import dot, uniform_to_normal

DIVERGENT_ENERGY = 1000.0
# Three such steps pass the half turn at which a trajectory ends. Larger ones save nothing, and near π go nowhere.
LOG_LARGEST_STEP = math.log(1.25)
DEEP = 6  # A tree this deep has steps too short to gain by following a normal.
STATISTICS = ("lp", "energy", "acceptance_rate", "step_size", "tree_depth", "n_steps", "diverging")

STATE = np.dtype(
    [
        ("iteration", "i8"),  # Within the current run.
        ("num_iterations", "i8"),
        ("max_depth", "i8"),
        ("is_adapting", "i8"),
        ("has_gradient", "i8"),  # Whether `current` has one; it does not when a run begins.
        ("log_step", "f8"),
        ("log_step_start", "f8"),
        ("log_step_mean", "f8"),
        ("mean_shortfall", "f8"),
        ("damping", "f8"),  # γ, of dual averaging.
        ("is_falling", "i8"),  # By its last trajectory.
        ("step", "f8"),  # h, in this trajectory,
        ("kick", "f8"),  # and the weights of its moves.
        ("drift", "f8"),
        ("side", "i8"),  # The end of the trajectory that is growing: 0 backwards, 1 forwards.
        ("depth", "i8"),
        ("leaves", "i8"),  # Of the subtree being built.
        ("top", "i8"),  # Of the stack of subtrees.
        ("num_steps", "i8"),
        ("summed_acceptance", "f8"),
        ("first_energy", "f8"),
        ("first_lp", "f8"),
        ("highest_lp", "f8"),
        ("weight", "f8"),  # The log weight of the trajectory so far,
        ("subtree_weight", "f8"),  # and of the subtree.
        ("current_lp", "f8"),
        ("current_energy", "f8"),
        ("candidate_lp", "f8"),
        ("candidate_energy", "f8"),
    ]
)

# Rows of `positions` and `gradients`: the two ends, the draw so far, and the subtree's candidate for it.
CURRENT, CANDIDATE = 2, 3


class Chain(NamedTuple):
    state: Annotated[Any, numba.from_dtype(STATE)[::1]]  # One record.
    target_accept: float
    next_uniform: int  # A NumPy bit generator's C function,
    generator: int  # and its state.
    centre: Vector
    dense_scale: Matrix  # The transpose of T's leading block,
    strip_ends: Words  # and where its rows end.
    scale: Vector  # T's diagonal after that block.
    noise: Vector  # Room for a momentum, of even length.
    query: Vector
    answer: Vector
    positions: Matrix
    gradients: Matrix
    momenta: Matrix
    # A stack of finished subtrees: their first, last and summed momenta. Row 0 is the whole trajectory.
    first: Matrix
    last: Matrix
    summed: Matrix
    # Kept while adapting: y and its gradient in the dense block, and after it the sums of each and its square.
    position_trace: Matrix
    gradient_trace: Matrix
    moments: Matrix
    # Kept otherwise.
    draws: Matrix
    statistics: Matrix


@compiled
def advance(address: int, log_density: float) -> bool:
    """Take the answer to the last query, and make the next. False once the run is over."""
    chain = load(Chain, address)
    state = chain.state[0]
    if not state.has_gradient:
        state.has_gradient, state.current_lp = True, log_density
        _whiten_gradient(address, chain.gradients[CURRENT])
        _begin_trajectory(address)
    else:
        has_diverged = not _add_leaf(address, log_density)
        if has_diverged or not _grow(address):
            _record(address, has_diverged)
            if state.iteration == state.num_iterations:
                return False
            _begin_trajectory(address)

    # The first half of a step; `_add_leaf` makes the second.
    kick, drift = (2 * state.side - 1) * state.kick, (2 * state.side - 1) * state.drift
    position, momentum = chain.positions[state.side], chain.momenta[state.side]
    gradient = chain.gradients[state.side]
    for i in range(len(position)):
        momentum[i] += kick * gradient[i]
        position[i] += drift * momentum[i]
    _unwhiten(address, position, chain.query)
    return True


@compiled
def _begin_trajectory(address: int) -> None:
    chain = load(Chain, address)
    state = chain.state[0]
    for i in range(len(chain.noise)):
        chain.noise[i] = _uniform(chain)
    uniform_to_normal(chain.noise)
    momentum = chain.summed[0]
    _copy(chain.noise[: len(momentum)], momentum)
    for side in range(2):
        _copy(momentum, chain.momenta[side])
        _copy(chain.positions[CURRENT], chain.positions[side])
        _copy(chain.gradients[CURRENT], chain.gradients[side])
    state.first_energy = state.current_energy = 0.5 * dot(momentum, momentum) - state.current_lp
    state.first_lp = state.highest_lp = state.current_lp
    if state.is_adapting and state.is_falling:
        state.step = math.exp(state.log_step)
        state.kick, state.drift = state.step / 2, state.step
    else:
        state.step = math.exp(min(state.log_step, LOG_LARGEST_STEP))
        state.kick, state.drift = math.tan(state.step / 2), math.sin(state.step)
    state.depth = state.num_steps = 0
    state.weight = state.summed_acceptance = 0.0
    _begin_subtree(address)


@compiled
def _begin_subtree(address: int) -> None:
    chain = load(Chain, address)
    state = chain.state[0]
    state.side = _uniform(chain) < 0.5
    state.leaves = state.top = 0
    _copy(chain.momenta[1 - state.side], chain.first[0])
    _copy(chain.momenta[state.side], chain.last[0])


@compiled
def _add_leaf(address: int, log_density: float) -> bool:
    """Finish the step, and push its end on the stack. False if it diverged."""
    chain = load(Chain, address)
    state = chain.state[0]
    momentum, gradient = chain.momenta[state.side], chain.gradients[state.side]
    _whiten_gradient(address, gradient)
    kick = (2 * state.side - 1) * state.kick
    for i in range(len(momentum)):
        momentum[i] += kick * gradient[i]

    state.num_steps += 1
    if log_density > state.highest_lp:
        state.highest_lp = log_density
    energy = 0.5 * dot(momentum, momentum) - log_density
    weight = state.first_energy - energy
    if not (weight > -DIVERGENT_ENERGY and weight < math.inf):
        return False
    state.summed_acceptance += math.exp(weight) if weight < 0 else 1.0

    # Keeping each leaf with its share of the weight so far picks one in proportion to its weight.
    state.subtree_weight, share = _join(state.subtree_weight, weight) if state.leaves else (weight, 1.0)
    if share == 1 or _uniform(chain) < share:
        _copy(chain.positions[state.side], chain.positions[CANDIDATE])
        _copy(gradient, chain.gradients[CANDIDATE])
        state.candidate_lp, state.candidate_energy = log_density, energy

    state.leaves += 1
    state.top += 1
    _copy(momentum, chain.first[state.top])
    _copy(momentum, chain.last[state.top])
    _copy(momentum, chain.summed[state.top])
    return True


@compiled
def _grow(address: int) -> bool:
    """Merge the subtrees that the new leaf completes. False if the trajectory ends here."""
    chain = load(Chain, address)
    state = chain.state[0]
    # The n-th leaf completes one subtree for each time that 2 divides n.
    count = state.leaves
    while count % 2 == 0:
        if not _merge(address, count == state.leaves):
            return False
        count //= 2
    if state.leaves < 1 << state.depth:
        return True

    # The new half is favoured, which moves the chain further (Betancourt 2017, appendix A.3.2).
    state.weight, share = _join(state.weight, state.subtree_weight)
    if _uniform(chain) * (1 - share) < share:
        _copy(chain.positions[CANDIDATE], chain.positions[CURRENT])
        _copy(chain.gradients[CANDIDATE], chain.gradients[CURRENT])
        state.current_lp, state.current_energy = state.candidate_lp, state.candidate_energy
    state.depth += 1
    if not _merge(address, state.depth == 1) or state.depth == state.max_depth:
        return False
    _begin_subtree(address)
    return True


@compiled
def _merge(address: int, is_pair: bool) -> bool:
    """Join the top two subtrees. False on a U-turn.

    As in Stan, the test is made on the whole, and on each half with the nearest point of the other, which
    catches a turn that falls between the halves. A pair of points is not tested: in a few dimensions a single step
    often passes a turning point, and to stop there would leave the chain where it was.
    """
    chain = load(Chain, address)
    state = chain.state[0]
    state.top -= 1
    old, new = state.top, state.top + 1
    old_first, old_last, old_sum = chain.first[old], chain.last[old], chain.summed[old]
    new_first, new_last, new_sum = chain.first[new], chain.last[new], chain.summed[new]
    goes_on = True
    if not is_pair:
        a = b = c = d = e = f = 0.0
        for i in range(len(old_sum)):
            whole, early, late = old_sum[i] + new_sum[i], old_sum[i] + new_first[i], old_last[i] + new_sum[i]
            a, b = a + whole * old_first[i], b + whole * new_last[i]
            c, d = c + early * old_first[i], d + early * new_first[i]
            e, f = e + late * old_last[i], f + late * new_last[i]
        goes_on = a > 0 and b > 0 and c > 0 and d > 0 and e > 0 and f > 0
    for i in range(len(old_sum)):
        old_sum[i] += new_sum[i]
    _copy(new_last, old_last)
    return goes_on


@compiled
def _record(address: int, has_diverged: bool) -> None:
    chain = load(Chain, address)
    state = chain.state[0]
    position, gradient = chain.positions[CURRENT], chain.gradients[CURRENT]
    acceptance = state.summed_acceptance / state.num_steps
    row = chain.statistics[state.iteration]
    row[0], row[1], row[2] = state.current_lp, state.current_energy, acceptance
    row[3], row[4], row[5], row[6] = state.step, state.depth, state.num_steps, has_diverged
    if state.is_adapting:
        num_dense = len(chain.dense_scale)
        _copy(position[:num_dense], chain.position_trace[state.iteration])
        _copy(gradient[:num_dense], chain.gradient_trace[state.iteration])
        _add_moments(position[num_dense:], chain.moments[0], chain.moments[1])
        _add_moments(gradient[num_dense:], chain.moments[2], chain.moments[3])
        # A settled chain's log density varies by √(size / 2), and its trajectories are short.
        has_far_to_go = state.highest_lp - state.first_lp > 10 + 5 * math.sqrt(len(position)) or state.depth >= DEEP
        state.is_falling = has_far_to_go or (state.is_falling and has_diverged)
        _adapt_step_size(state, chain.target_accept - acceptance)
    else:
        _unwhiten(address, position, chain.draws[state.iteration])
    state.iteration += 1


@compiled
def _adapt_step_size(state: Any, shortfall: float) -> None:
    """Dual averaging (Hoffman and Gelman 2014, equation 6)."""
    count = state.iteration + 1
    state.mean_shortfall += (shortfall - state.mean_shortfall) / (count + 10)
    state.log_step = state.log_step_start - math.sqrt(count) * state.mean_shortfall / state.damping
    if not state.is_falling:
        state.log_step = min(state.log_step, LOG_LARGEST_STEP)
    state.log_step_mean += (state.log_step - state.log_step_mean) * math.exp(-0.75 * math.log(count))


@compiled
def _unwhiten(address: int, position: Vector, point: Vector) -> None:
    """x = centre + T y"""
    chain = load(Chain, address)
    num_dense = len(chain.dense_scale)
    triangular.multiply_transposed(chain.dense_scale, chain.strip_ends, position, point)
    point_tail, position_tail = point[num_dense:], position[num_dense:]
    for i in range(len(point_tail)):
        point_tail[i] = chain.scale[i] * position_tail[i]
    # Added last, so that a large centre rounds the result only once.
    for i in range(len(point)):
        point[i] += chain.centre[i]


@compiled
def _whiten_gradient(address: int, gradient: Vector) -> None:
    """d/dy = T' d/dx"""
    chain = load(Chain, address)
    num_dense = len(chain.dense_scale)
    triangular.multiply(chain.dense_scale, chain.strip_ends, chain.answer, gradient)
    gradient_tail, answer_tail = gradient[num_dense:], chain.answer[num_dense:]
    for i in range(len(gradient_tail)):
        gradient_tail[i] = chain.scale[i] * answer_tail[i]


@compiled
def _add_moments(values: Vector, sums: Vector, squares: Vector) -> None:
    for i in range(len(values)):
        sums[i] += values[i]
        squares[i] += values[i] * values[i]


@inlined
def _uniform(chain: Chain) -> float:
    return call(chain.next_uniform, (chain.generator,))


@inlined
def _join(old: float, new: float) -> tuple[float, float]:
    """From the logarithms of two weights, that of their sum, and the new one's share of it."""
    ratio = math.exp(-abs(old - new))
    return max(old, new) + math.log(1 + ratio), (1.0 if new > old else ratio) / (1 + ratio)


@inlined
def _copy(source: Vector, target: Vector) -> None:
    for i in range(len(source)):
        target[i] = source[i]


class Drive(NamedTuple):
    """A request to move some chains on, in one of two ways."""

    chains: Words
    log_densities: Vector  # The answers for a batch.
    density: int  # Or, if not 0, a C function `double (model, point, gradient)` to call, with each chain's model,
    models: Words
    stop: Words  # unless another thread sets this flag.


def _sampler(address: int, first: int, end: int, most_steps: int) -> int:
    """Move the chains from `first` up to `end`. Returns the number of them whose run goes on."""
    drive = load(Drive, address)
    running = 0
    for number in range(first, end):
        chain = load(Chain, drive.chains[number])
        goes_on = chain.state[0].iteration < chain.state[0].num_iterations
        for _ in range(most_steps):
            if not goes_on or drive.stop[0]:
                break
            log_density = drive.log_densities[number]
            if drive.density:
                log_density = call(drive.density, (drive.models[number], chain.query, chain.answer))
            goes_on = advance(drive.chains[number], log_density)
        running += goes_on
    return running


@cache
def sampler() -> Any:
    """`_sampler` as a C function."""
    return c_function(_sampler, types.int64(*[types.int64] * 4)).ctypes
