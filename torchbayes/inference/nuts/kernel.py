"""Multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017), as a compiled state machine.

A chain never calls the density. It leaves a point in `query`; whoever drives it writes the gradient there
into `answer` and calls `advance` with the log density. So the same code serves a compiled loop on one thread
and a batched call of torch, where each chain is at its own place in its own tree. On a GPU it is `device_kernel`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from numba import types

from torchbayes.inference.nuts.integrator import (
    DIVERGED,
    LOG_LARGEST_STEP,
    MADE,
    UNDER_WAY,
    attempt,
    follow,
    unwhiten,
    whiten_gradient,
)
from torchbayes.inference.nuts.state import CANDIDATE, CURRENT, Chain
from torchbayes.numerics.native import Vector, Words, c_function, call, compiled, inlined, load
from torchbayes.numerics.vectors import dot, uniform_to_normal

DIVERGENT_ENERGY = 1000.0
# A trajectory that reaches less than this many steps in the direction of an end has all but turned. To double it would
# take a nearly normal posterior through a whole turn, at twice the cost and to little gain.
NEARLY_TURNED = 0.35
DEEP = 6  # A tree this deep has steps too short to gain by following a normal.


@compiled
def advance(address: int, log_density: float) -> bool:
    """Take the answer to the last query, and make the next. False once the run is over."""
    chain = load(Chain, address)
    state = chain.state[0]
    if not state.has_gradient:
        state.has_gradient, state.current_lp = True, log_density
        whiten_gradient(address, chain.gradients[CURRENT])
        _begin_trajectory(address)
    else:
        outcome = follow(address, log_density)
        if outcome == UNDER_WAY:
            return True
        state.num_leaves += 1
        if outcome != MADE:
            has_diverged, goes_on = outcome == DIVERGED, False
        elif state.fixed_length:
            has_diverged, goes_on = False, _go_straight(address)
        else:
            has_diverged = not _add_leaf(address)
            goes_on = not has_diverged and _grow(address)
        if not goes_on:
            _record(address, has_diverged)
            if state.iteration == state.num_iterations:
                return False
            _begin_trajectory(address)
    attempt(address, 0, False)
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
    state.near, state.far = 0, 1
    for end in range(2):
        _copy(momentum, chain.momenta[end])
        _copy(chain.positions[CURRENT], chain.positions[end])
        _copy(chain.gradients[CURRENT], chain.gradients[end])
    state.first_energy = state.current_energy = 0.5 * dot(momentum, momentum) - state.current_lp
    state.near_energy = state.far_energy = state.first_energy
    state.first_lp = state.highest_lp = state.current_lp
    is_leapfrog = state.is_adapting and state.is_falling
    state.step = math.exp(state.log_step if is_leapfrog else min(state.log_step, LOG_LARGEST_STEP))
    state.depth = state.num_steps = state.num_leaves = 0
    state.weight = state.summed_acceptance = 0.0
    _begin_subtree(address)


@compiled
def _begin_subtree(address: int) -> None:
    chain = load(Chain, address)
    state = chain.state[0]
    if state.side != (_uniform(chain) < 0.5):
        state.side, state.near, state.far = 1 - state.side, state.far, state.near
        state.near_energy, state.far_energy = state.far_energy, state.near_energy
    state.leaves = state.top = 0
    _copy(chain.momenta[state.far], chain.first[0])
    _copy(chain.momenta[state.near], chain.last[0])


@compiled
def _go_straight(address: int) -> bool:
    """Plain Hamiltonian Monte Carlo (Neal 2011). False once the trajectory has its length, and its end is weighed."""
    chain = load(Chain, address)
    state = chain.state[0]
    if state.num_leaves < state.fixed_length:
        return True
    acceptance = math.exp(min(0.0, state.first_energy - state.near_energy))
    state.summed_acceptance = acceptance * state.num_leaves
    if _uniform(chain) < acceptance:
        _copy(chain.positions[state.near], chain.positions[CURRENT])
        _copy(chain.gradients[state.near], chain.gradients[CURRENT])
        state.current_lp, state.current_energy = state.near_lp, state.near_energy
    return False


@compiled
def _add_leaf(address: int) -> bool:
    """Push the end of the new step on the stack. False if the trajectory has diverged."""
    chain = load(Chain, address)
    state = chain.state[0]
    momentum, log_density, energy = chain.momenta[state.near], state.near_lp, state.near_energy
    if log_density > state.highest_lp:
        state.highest_lp = log_density
    weight = state.first_energy - energy
    if not (weight > -DIVERGENT_ENERGY and weight < math.inf):
        return False
    state.summed_acceptance += math.exp(weight) if weight < 0 else 1.0

    # Keeping each leaf with its share of the weight so far picks one in proportion to its weight.
    state.subtree_weight, share = _join(state.subtree_weight, weight) if state.leaves else (weight, 1.0)
    if share == 1 or _uniform(chain) < share:
        _copy(chain.positions[state.near], chain.positions[CANDIDATE])
        _copy(chain.gradients[state.near], chain.gradients[CANDIDATE])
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
            a += (whole - NEARLY_TURNED * old_first[i]) * old_first[i]
            b += (whole - NEARLY_TURNED * new_last[i]) * new_last[i]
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
    acceptance = state.summed_acceptance / state.num_leaves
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
        unwhiten(address, position, chain.draws[state.iteration])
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
