"""One step along a trajectory.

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

No one step size suits a posterior with a steep wall or a narrow neck. So after the warm-up, a step along which the
energy ranges too widely is made again in 2, 4, 8, … parts. That is reversible if the way back would be divided alike,
which is checked, and otherwise the trajectory ends (Bou-Rabee, Carpenter, Kleppe and Liu 2025, "The within-orbit
adaptive leapfrog no-U-turn sampler"). A step that needs no dividing costs nothing more, and one for which the finest
division fails is a divergence.
"""

import math
from typing import Any

from torchbayes.inference.nuts.state import Chain
from torchbayes.numerics import triangular
from torchbayes.numerics.native import Vector, compiled, inlined, load
from torchbayes.numerics.vectors import dot

# Three such steps pass the half turn at which a trajectory ends. Larger ones save nothing, and near π go nowhere.
LOG_LARGEST_STEP = math.log(1.25)
WIDEST_ENERGY_RANGE, MOST_HALVINGS = 6.0, 5
# What has become of a step.
UNDER_WAY, MADE, IRREVERSIBLE, DIVERGED = range(4)


@inlined
def _moving(state: Any) -> int:
    return 3 - state.near - state.far


@compiled
def attempt(address: int, halvings: int, is_checking: bool) -> None:
    """Set out from the growing end."""
    state = load(Chain, address).state[0]
    state.halvings, state.is_checking, state.parts_left = halvings, is_checking, 1 << halvings
    state.lowest_energy = state.highest_energy = state.near_energy
    part = (-state.step if state.side == state.is_checking else state.step) / state.parts_left
    if state.is_adapting and state.is_falling:
        state.kick, state.drift = part / 2, part
    else:
        state.kick = math.tan(part / 2)
        state.drift = 2 * state.kick / (1 + state.kick * state.kick)  # sin(part)
    _begin_part(address, state.near)


@compiled
def _begin_part(address: int, source: int) -> None:
    """The first two moves, from this row, and the query for the third."""
    chain = load(Chain, address)
    state = chain.state[0]
    kick, drift, position, momentum = (
        state.kick,
        state.drift,
        chain.positions[_moving(state)],
        chain.momenta[_moving(state)],
    )
    old_position, old_momentum, gradient = chain.positions[source], chain.momenta[source], chain.gradients[source]
    for i in range(len(position)):
        momentum[i] = old_momentum[i] + kick * gradient[i]
    for i in range(len(position)):
        position[i] = old_position[i] + drift * momentum[i]
    unwhiten(address, position, chain.query)


@compiled
def follow(address: int, log_density: float) -> int:
    """Take the answer to the last query. While the step is under way, make the next."""
    chain = load(Chain, address)
    state = chain.state[0]
    momentum, gradient, kick = chain.momenta[_moving(state)], chain.gradients[_moving(state)], state.kick
    whiten_gradient(address, gradient)
    for i in range(len(momentum)):
        momentum[i] += kick * gradient[i]
    energy = 0.5 * dot(momentum, momentum) - log_density
    state.num_steps += 1
    state.parts_left -= 1
    state.lowest_energy, state.highest_energy = min(state.lowest_energy, energy), max(state.highest_energy, energy)
    is_steady = abs(energy) < math.inf and state.highest_energy - state.lowest_energy <= WIDEST_ENERGY_RANGE

    if is_steady or state.is_adapting:
        if state.parts_left:
            _begin_part(address, _moving(state))
            return UNDER_WAY
        if state.is_checking:
            return IRREVERSIBLE
        state.near, state.near_lp, state.near_energy = _moving(state), log_density, energy
    elif not state.is_checking:
        if state.halvings == MOST_HALVINGS:
            return DIVERGED
        attempt(address, state.halvings + 1, False)
        return UNDER_WAY
    # Each coarser division must fail on the way back, as it did on the way there.
    if not state.halvings:
        return MADE
    attempt(address, state.halvings - 1, True)
    return UNDER_WAY


@compiled
def unwhiten(address: int, position: Vector, point: Vector) -> None:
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
def whiten_gradient(address: int, gradient: Vector) -> None:
    """d/dy = T' d/dx"""
    chain = load(Chain, address)
    num_dense = len(chain.dense_scale)
    triangular.multiply(chain.dense_scale, chain.strip_ends, chain.answer, gradient)
    gradient_tail, answer_tail = gradient[num_dense:], chain.answer[num_dense:]
    for i in range(len(gradient_tail)):
        gradient_tail[i] = chain.scale[i] * answer_tail[i]
