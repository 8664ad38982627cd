"""The NUTS of `kernel`, for all chains at once as tensors on one device. Tests hold it to that, draw for draw.

A step has no branch and reads no value: every chain goes through every part, and masks say which parts count. So it can
be captured as one graph, and the host has nothing to do but launch it.

The stack of subtrees is kept by height, with the trajectory so far at the height `depth`. A new leaf then completes
those up to some height, and all their U-turn tests can be made at once.
"""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, where
from torch.linalg import vecdot

from torchbayes.engines import Geometry
from torchbayes.inference.nuts.integrator import LOG_LARGEST_STEP, MOST_HALVINGS, WIDEST_ENERGY_RANGE
from torchbayes.inference.nuts.kernel import DEEP, DIVERGENT_ENERGY, NEARLY_TURNED
from torchbayes.inference.nuts.state import STATE, STATISTICS
from torchbayes.numerics.arrays import Floats

_FLAGS = ("is_adapting", "has_gradient", "is_falling", "is_checking")
# Position, momentum and gradient: of the point that moves, at the end that is growing, and at the other. Then those of
# the draw so far, and of the subtree's candidate.
_VECTORS = (
    *(prefix + name for prefix in ("moving_", "", "far_") for name in "ypg"),
    *(prefix + name for prefix in ("current_", "candidate_") for name in "yg"),
)


class DeviceKernel:
    """Before each step, its driver fills `answers` for the `queries`, and draws `uniforms` and `normals` afresh."""

    def __init__(
        self, shape: tuple[int, int], num_dense: int, max_depth: int, length: int, is_adapting: bool, device: Any
    ) -> None:
        """`shape` is (chain, coordinate), and `length` the iterations that there must be room to record."""
        count, size = shape
        self.is_adapting, self.num_dense = is_adapting, num_dense

        def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        kinds = {name: torch.int64 if STATE[name].kind == "i" else torch.float64 for name in STATE.names or ()}
        self.state = {name: zeros(count, dtype=torch.bool if name in _FLAGS else kind) for name, kind in kinds.items()}
        self.state |= {name: zeros(count, size) for name in _VECTORS}
        self.queries, self.answers = zeros(count, size), zeros(count, 1 + size)
        # To choose a leaf, a half of the trajectory, and a direction; and for a momentum.
        self.uniforms, self.normals = zeros(3, count), zeros(count, size)
        self.target_accept, self.centre = zeros(), zeros(size)
        self.dense_scale, self.scale = zeros(num_dense, num_dense), zeros(size - num_dense)
        # By height, each subtree's first momentum, its last, and their sum. Then the new leaf's momentum.
        self._momenta = zeros(count, 3 * max_depth + 1, size)
        self._to_turn_tests, self._to_merged = (each.to(device) for each in _merging_weights(max_depth))
        self._heights, self._chains = (torch.arange(each, device=device) for each in (max_depth, count))
        # With a spare row, for chains that have finished.
        self.statistics = zeros(count, length + 1, len(STATISTICS))
        self.positions = zeros(count, length + 1, num_dense if is_adapting else size)
        self.gradients = zeros(count, length + 1, num_dense * is_adapting)
        self.moments = zeros(count, 4, size - num_dense)

    def load(self, states: np.ndarray, geometry: Geometry, positions: Floats, target_accept: float) -> None:
        """At the start of a run, from `kernel`'s own records and the chains' whitened positions."""
        given = {name: states[name] for name in STATE.names or ()} | {"current_y": positions}
        pairs = [(self.state[name], value) for name, value in given.items()]
        pairs += [
            (self.centre, geometry.centre),
            (self.dense_scale, geometry.dense_scale),
            (self.scale, geometry.scale),
        ]
        for tensor, value in pairs:
            tensor.copy_(torch.from_numpy(np.array(value)))
        self.target_accept.fill_(target_accept)
        self.moments.zero_()
        self.queries.copy_(self.unwhiten(self.state["current_y"]))

    def advance(self) -> None:
        s = SimpleNamespace(**self.state)
        is_running = s.iteration < s.num_iterations
        starts, steps = is_running & ~s.has_gradient, is_running & s.has_gradient
        log_density, (head, tail) = self.answers[:, 0], self._split(self.answers[:, 1:])
        s.moving_g = torch.cat([head @ self.dense_scale, tail * self.scale], dim=1)
        _set(s, starts, has_gradient=starts, current_lp=log_density, current_g=s.moving_g)

        goes_further, is_made, has_failed, is_irreversible = self._follow(s, steps, log_density)
        is_over = is_made | has_failed | is_irreversible
        s.num_leaves = s.num_leaves + is_over
        is_sound = self._add_leaf(s, is_made)
        goes_on, has_doubled, subtree = self._grow(s, is_sound)
        ends = is_over & ~goes_on
        self._record(s, ends, has_failed | (is_made & ~is_sound))
        begins = starts | (ends & (s.iteration < s.num_iterations))
        self._begin_trajectory(s, begins)
        self._push(s, subtree, begins, begins | (has_doubled & goes_on), begins | goes_on)

        _set(s, begins | goes_on, halvings=0, is_checking=False)
        self._attempt(s, ~goes_further)
        s.moving_p = s.moving_p + s.kick[:, None] * s.moving_g
        s.moving_y = s.moving_y + s.drift[:, None] * s.moving_p
        # A chain that has finished asks only for its last draw, which is sure to be a valid point.
        self.queries.copy_(self.unwhiten(_choose(s.iteration < s.num_iterations, s.moving_y, s.current_y)))
        for name, tensor in self.state.items():
            if (value := getattr(s, name)) is not tensor:
                tensor.copy_(value)

    def unwhiten(self, positions: Tensor) -> Tensor:
        head, tail = self._split(positions)
        return torch.cat([head @ self.dense_scale.T, tail * self.scale], dim=-1) + self.centre

    def _split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return vectors[..., : self.num_dense], vectors[..., self.num_dense :]

    def _attempt(self, s: Any, chains: Tensor) -> None:
        """Set out from the growing end."""
        parts, leaps = 2**s.halvings, s.is_falling & self.is_adapting
        part = where(s.side == s.is_checking, -s.step, s.step) / parts
        s.kick, s.drift = where(leaps, part / 2, (part / 2).tan()), where(leaps, part, part.sin())
        _set(s, chains, parts_left=parts, lowest_energy=s.near_energy, highest_energy=s.near_energy)
        _set(s, chains, moving_y=s.y, moving_p=s.p, moving_g=s.g)

    def _follow(self, s: Any, steps: Tensor, log_density: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The chains whose attempt has parts left; and those whose step is made, has diverged, or is irreversible."""
        s.moving_p = s.moving_p + s.kick[:, None] * s.moving_g
        energy = 0.5 * vecdot(s.moving_p, s.moving_p) - log_density
        s.num_steps, s.parts_left = s.num_steps + steps, s.parts_left - 1
        s.lowest_energy, s.highest_energy = s.lowest_energy.minimum(energy), s.highest_energy.maximum(energy)
        is_steady = (s.highest_energy - s.lowest_energy <= WIDEST_ENERGY_RANGE) | self.is_adapting
        is_complete, is_unsteady = steps & is_steady & (s.parts_left == 0), steps & ~is_steady
        arrives, is_irreversible = is_complete & ~s.is_checking, is_complete & s.is_checking
        _set(s, arrives, y=s.moving_y, p=s.moving_p, g=s.moving_g, near_lp=log_density, near_energy=energy)
        divides, checks = is_unsteady & ~s.is_checking, arrives | (is_unsteady & s.is_checking)
        is_made, has_failed = checks & (s.halvings == 0), divides & (s.halvings == MOST_HALVINGS)
        _set(s, divides & ~has_failed, halvings=s.halvings + 1)
        _set(s, checks & ~is_made, halvings=s.halvings - 1, is_checking=True)
        return steps & is_steady & ~is_complete, is_made, has_failed, is_irreversible

    def _add_leaf(self, s: Any, steps: Tensor) -> Tensor:
        """Returns the chains that made a step, and whose trajectory has not diverged."""
        log_density, energy = s.near_lp, s.near_energy
        s.highest_lp = where(steps & (log_density > s.highest_lp), log_density, s.highest_lp)
        weight = s.first_energy - energy
        is_sound = steps & (weight > -DIVERGENT_ENERGY) & (weight < math.inf)
        s.summed_acceptance = s.summed_acceptance + where(is_sound, weight.clamp(max=0).exp(), 0)
        joined, share = _join(where(s.leaves > 0, s.subtree_weight, -math.inf), weight)
        _set(s, is_sound, subtree_weight=joined)
        is_chosen = is_sound & (self.uniforms[0] < share)
        _set(s, is_chosen, candidate_y=s.y, candidate_g=s.g, candidate_lp=log_density, candidate_energy=energy)
        s.leaves = s.leaves + is_sound
        return is_sound

    def _grow(self, s: Any, is_sound: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Whether the trajectory goes on, and has doubled; and the merged subtree's height, first momentum and sum."""
        self._momenta[:, -1] = s.p
        tests = (self._momenta @ self._momenta.mT).flatten(1) @ self._to_turn_tests
        turns = ~(tests.unflatten(1, (-1, len(self._heights))) > 0).all(dim=1) & (self._heights > 0)

        merges = s.leaves[:, None] % 2 ** (self._heights + 1) == 0
        height = merges.sum(dim=1).clamp(max=len(self._heights) - 1)
        is_whole = is_sound & ~(turns & merges).any(dim=1)
        has_doubled = is_whole & (s.leaves == 2**s.depth)
        weight, share = _join(s.weight, s.subtree_weight)
        _set(s, has_doubled, weight=weight, depth=s.depth + 1)
        is_taken = has_doubled & (self.uniforms[1] * (1 - share) < share)
        _set(s, is_taken, **{f"current_{each}": getattr(s, f"candidate_{each}") for each in ("y", "g", "lp", "energy")})
        goes_on = is_whole & ~(has_doubled & (turns[self._chains, height] | (s.depth == s.max_depth)))
        first, summed = (self._to_merged[has_doubled.long(), height] @ self._momenta).unbind(1)
        return goes_on, has_doubled, (height, first, summed)

    def _record(self, s: Any, ends: Tensor, has_diverged: Tensor) -> None:
        """Every chain writes its row. One whose trajectory goes on will write it again."""
        at, acceptance = (self._chains, s.iteration), s.summed_acceptance / s.num_leaves
        row = s.current_lp, s.current_energy, acceptance, s.step, s.depth, s.num_steps, has_diverged
        self.statistics[at] = torch.stack([each.double() for each in row], dim=1)
        self.positions[at] = s.current_y[:, : self.positions.shape[-1]]
        if self.is_adapting:
            (_, y), (head, g) = self._split(s.current_y), self._split(s.current_g)
            self.gradients[at] = head
            self.moments += _choose(ends, torch.stack([y, y * y, g, g * g], dim=1), 0)
            has_far_to_go = (s.highest_lp - s.first_lp > 10 + 5 * math.sqrt(s.y.shape[1])) | (s.depth >= DEEP)
            is_falling, count = has_far_to_go | (s.is_falling & has_diverged), (s.iteration + 1).double()
            shortfall = s.mean_shortfall + (self.target_accept - acceptance - s.mean_shortfall) / (count + 10)
            log_step = s.log_step_start - count.sqrt() * shortfall / s.damping
            log_step = where(is_falling, log_step, log_step.clamp(max=LOG_LARGEST_STEP))
            mean = s.log_step_mean + (log_step - s.log_step_mean) * count**-0.75
            _set(s, ends, is_falling=is_falling, mean_shortfall=shortfall, log_step=log_step, log_step_mean=mean)
        s.iteration = s.iteration + ends

    def _begin_trajectory(self, s: Any, begins: Tensor) -> None:
        y, p, g = s.current_y, self.normals, s.current_g
        energy, leaps = 0.5 * vecdot(p, p) - s.current_lp, s.is_falling & self.is_adapting
        step = where(leaps, s.log_step, s.log_step.clamp(max=LOG_LARGEST_STEP)).exp()
        _set(s, begins, y=y, p=p, g=g, far_y=y, far_p=p, far_g=g, step=step, near_energy=energy, far_energy=energy)
        _set(s, begins, first_energy=energy, current_energy=energy, first_lp=s.current_lp, highest_lp=s.current_lp)
        _set(s, begins, depth=0, num_steps=0, num_leaves=0, weight=0, summed_acceptance=0)

    def _push(
        self, s: Any, subtree: tuple[Tensor, Tensor, Tensor], begins: Tensor, is_new: Tensor, pushes: Tensor
    ) -> None:
        """Stack what was merged. Where that is the whole trajectory, a new subtree begins at either end of it."""
        height, first, summed = subtree
        side = (self.uniforms[2] < 0.5).long()
        near, far = ({name: getattr(s, prefix + name) for name in "ypg"} for prefix in ("", "far_"))
        turns = is_new & (side != s.side)
        _set(s, turns, **far, **{f"far_{name}": value for name, value in near.items()})
        _set(s, turns, near_energy=s.far_energy, far_energy=s.near_energy)
        _set(s, is_new, side=side, leaves=0)
        at = self._chains, where(is_new, s.depth, height)
        entries = _choose(is_new, s.far_p, first), s.p, _choose(begins, s.p, summed)
        for stack, entry in zip(self._momenta[:, :-1].chunk(3, dim=1), entries, strict=True):
            stack[at] = _choose(pushes, entry, stack[at])


def _merging_weights(max_depth: int) -> tuple[Tensor, Tensor]:
    """Every vector that a merge needs is a fixed sum of the stacked momenta, so a step need read them only twice.

    The first weights take their Gram matrix to the U-turn tests, as (pair of momenta, test and height). The second
    give the merged subtree's first momentum and its sum, as (whether it joins the trajectory, height, which, momentum).
    """
    first, last, summed, leaf = torch.eye(3 * max_depth + 1, dtype=torch.float64).split([*[max_depth] * 3, 1])
    # At each height, the subtree that ends in the new leaf, once all those below have been merged into it.
    new_first, new_sum = torch.cat([leaf, first[:-1]]), torch.cat([leaf, summed[:-1]]).cumsum(dim=0)
    whole, early, late = summed + new_sum, summed + new_first, last + new_sum
    pairs = [
        (whole - NEARLY_TURNED * first, first),
        (whole - NEARLY_TURNED * leaf, leaf),
        (early, first),
        (early, new_first),
        (late, last),
        (late, leaf),
    ]
    tests = torch.cat([left[:, :, None] * right[:, None] for left, right in pairs])
    return tests.flatten(1).T, torch.stack([torch.stack([new_first, each], dim=1) for each in (new_sum, whole)])


def _choose(chains: Tensor, chosen: Any, other: Any) -> Tensor:
    dims = (chosen if isinstance(chosen, Tensor) else other).dim()
    return where(chains[(..., *[None] * (dims - 1))], chosen, other)


def _set(s: Any, chains: Tensor, **values: Any) -> None:
    """In these chains only."""
    for name, value in values.items():
        setattr(s, name, _choose(chains, value, getattr(s, name)))


def _join(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """From the logarithms of two weights, that of their sum, and the new one's share of it."""
    return torch.logaddexp(old, new), (new - old).sigmoid()
