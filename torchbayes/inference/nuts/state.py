"""What a chain remembers between two gradients, as compiled code reads it."""

from typing import Annotated, Any, NamedTuple

import numba
import numpy as np

from torchbayes.numerics.native import Matrix, Vector, Words

STATISTICS = ("lp", "energy", "acceptance_rate", "step_size", "tree_depth", "n_steps", "diverging")

STATE = np.dtype(
    [
        ("iteration", "i8"),  # Within the current run.
        ("num_iterations", "i8"),
        ("max_depth", "i8"),
        ("fixed_length", "i8"),  # If not 0, every trajectory has this many steps, and is no tree.
        ("is_adapting", "i8"),
        ("has_gradient", "i8"),  # Whether `current` has one; it does not when a run begins.
        ("log_step", "f8"),
        ("log_step_start", "f8"),
        ("log_step_mean", "f8"),
        ("mean_shortfall", "f8"),
        ("damping", "f8"),  # γ, of dual averaging.
        ("is_falling", "i8"),  # By its last trajectory.
        ("step", "f8"),  # h, in this trajectory.
        ("halvings", "i8"),  # Of h, in this attempt at a step,
        ("is_checking", "i8"),  # which may be the way back from a step that was made.
        ("parts_left", "i8"),
        ("kick", "f8"),  # The weights of a part's moves, with the sign of its direction.
        ("drift", "f8"),
        ("lowest_energy", "f8"),  # In this attempt.
        ("highest_energy", "f8"),
        ("near", "i8"),  # The rows of the end that is growing, and of the other.
        ("far", "i8"),
        ("near_lp", "f8"),
        ("near_energy", "f8"),
        ("far_energy", "f8"),
        ("side", "i8"),  # The end of the trajectory that is growing: 0 backwards, 1 forwards.
        ("depth", "i8"),
        ("leaves", "i8"),  # Of the subtree being built.
        ("top", "i8"),  # Of the stack of subtrees.
        ("num_steps", "i8"),  # Gradients.
        ("num_leaves", "i8"),  # Of the whole trajectory, with any that failed.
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

# The first three rows of `positions`, `gradients` and `momenta` take turns as the two ends, and the point that moves.
# Then come the draw so far, and the subtree's candidate for it.
CURRENT, CANDIDATE = 3, 4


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
