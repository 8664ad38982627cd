"""One normal conditional for a predictor's coefficients and its smaller grouping factors together.

The stages of q(u | θ) take the levels of a factor as independent, and freeze the links between factors at the
pilot's θ. That fails where a factor is nested in another, or has so few levels that its sd ranges widely: the data
then fix only a sum, and how the sum is shared out changes with the sds. So those effects u and the coefficients δ are
standardised as one vector g, by a Cholesky factor that is found anew at each θ, as in lme4 (Bates et al. 2015):

    L L' = κ S + Q,    g = L⁻ᵀ (L⁻¹ (κ b + q) + ε),    log |dg/dε| = -log |L|

S and b are the cross-products of the quadratic log-likelihood. Q is the prior precision: Σ⁻¹ for each level, and
that of a normal stand-in for each coefficient's prior, whose gradient is q. Forming Σ⁻¹ costs as many digits as a
correlation has nines, which matters only far out in a tail.

The weights sds ∘ z of scaled terms, such as smooths, are in g as well, with the prior precision 1 / sds².

The other factors are integrated out of S and b, and stay stages. That is done once, at the pilot's θ, since a factor
with many levels has a well known sd. A largest factor with few levels is eliminated at each θ instead: it gets the
first rows of L, and no ε.

The rows are in the postorder of the elimination tree (Liu 1990). Row i of L and of L⁻¹ is then zero before the first
of i's descendants, so that nested factors cost little more than their number of effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from torchbayes.coordinates.conditional import Conditional, Stage, integrate_out
from torchbayes.coordinates.global_map import GlobalCoordinates
from torchbayes.coordinates.inputs import Input
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, concatenate, like
from torchbayes.parameters import Values
from torchbayes.priors import Prior

_SMALLEST_SD = 1e-60
# Its tensor form is dense, whatever the nesting.
MOST_ROWS = 600


@dataclass(frozen=True, eq=False)
class JointTerm:
    term: int  # Its number in `Structure.groups`.
    rows: Integers  # (level,): the row of its first coefficient. The others follow it.
    size: int  # The number of those.
    coordinate: int  # Where its effects start in a point, or -1 if it is only eliminated.


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The coordinates of θ that can move freely, as centre + basis δ. The thresholds move as one.

    The weights of the scaled terms come before δ, and are whole: they have no centre.
    """

    linear: Input
    scaled_positions: Integers  # Of the scaled terms' z.
    positions: Integers
    centre: Floats
    basis: Floats
    precision: Floats  # Q's diagonal,
    gradient: Floats  # and q.
    directions: Floats  # The change in γ for each scaled weight, and each δ.
    # The numbers of the weights that depend on other coordinates, as a bounded coefficient does, and their values at
    # the pilot. They are always taken with the free coordinates at their centre.
    given: Integers
    given_centre: Floats

    @property
    def all_positions(self) -> Integers:
        return np.concatenate([self.scaled_positions, self.positions])

    def scaled_sds(self, values: Values) -> Value:
        """In portable arithmetic. Any sds give a valid change of variables, so they are kept from underflowing."""
        parts = [(sds := term.sds(values)) * like(sds, np.ones(term.standard.size)) for term in self.linear.scaled]
        return concatenate(parts) + _SMALLEST_SD if parts else np.zeros(0)

    @property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.basis)[1])


@dataclass(frozen=True, eq=False)
class JointBlock:
    """The rows of δ come last, so that the coefficients do not depend on the effects' ε."""

    terms: tuple[JointTerm, ...]
    coefficients: Coefficients
    firsts: Integers  # The column at which each row of L starts.
    gram: Floats  # S
    shift: Floats  # b = shift - coupling (weights[given] - given_centre)
    coupling: Floats

    @cached_property
    def cost(self) -> int:
        """In the units of `Structure.cost`. Each entry of L takes a loop as long as the row of its column."""
        lengths = np.arange(len(self.firsts)) - self.firsts
        earlier = np.concatenate([[0], np.cumsum(lengths)])
        return int(40 * len(lengths) + 10 * lengths.sum() + (earlier[:-1] - earlier[self.firsts]).sum() // 3)


def free_coefficients(
    linear: Input, coordinates: GlobalCoordinates, point: Floats, *, only_scaled: bool = False
) -> Coefficients:
    """`point` is the pilot's θ. With `only_scaled`, there is no δ, and the other coefficients are given."""
    (values, _), free = coordinates.constrain(point), [] if only_scaled else linear.free
    stand_ins = [
        np.sum(
            [_normal_stand_in(*pair) for pair in zip(block.priors, np.ravel(values[block.name]), strict=True)], axis=0
        )
        for block in free
    ]
    precision, gradient = np.reshape(stand_ins, (len(free), 2)).T

    # δ is whitened, so that collinear predictors cost no digits, and then turned to make Q diagonal.
    prior_root, directions = np.diag(np.sqrt(precision)), linear.free_directions[:, : len(free)]
    root = np.linalg.qr(np.vstack([directions / linear.unit, prior_root]), mode="r")
    whitening = solve_triangular(root, np.eye(len(free)))
    _, singular_values, turn = np.linalg.svd(prior_root @ whitening)
    basis = whitening @ turn.T

    positions = np.array([coordinates.positions[block.name][0] for block in free], np.intp)
    scaled = [at for term in linear.scaled for at in coordinates.positions[term.standard.name]]
    given = np.flatnonzero(
        [only_scaled or not mover or mover[0].size > 1 for mover in linear.movers[: linear.num_unscaled]]
    )
    return Coefficients(
        linear,
        np.array(scaled, np.intp),
        positions,
        point[positions],
        basis,
        singular_values**2,
        gradient @ basis,
        np.hstack([linear.rotation[:, linear.num_unscaled :], directions @ basis]),
        given,
        linear.weights(values)[given],
    )


def _normal_stand_in(prior: Prior, x: float) -> tuple[float, float]:
    """The precision and the gradient at x. Far out in a heavy tail, they are those of a normal about its location."""
    if not (prior.proper and prior.is_unbounded):
        return 0.0, 0.0
    location, scale = prior.location_and_scale
    below, above = prior.log_density([x - 1e-3 * scale, x + 1e-3 * scale])
    gradient = (above - below) / (2e-3 * scale)
    return min(scale**-2, gradient / (location - x)) if abs(x - location) > scale else scale**-2, gradient


def build_block(
    conditional: Conditional,
    coefficients: Coefficients,
    values: Values,
    scales: Sequence[Floats],
    *,
    num_members: int = 0,
    eliminates_last: bool = False,
    start: int = 0,
) -> JointBlock:
    """Join the first `num_members` stages, whose coordinates begin at `start`.

    `values` are those at the pilot, and `scales` are each term's √κ Λ there.
    """
    linear = coefficients.linear
    at_pilot = linear.coefficients(
        {**values, **{term.standard.name: np.zeros(term.standard.size) for term in linear.scaled}}
    )
    stages = conditional.stages[: num_members + eliminates_last]
    products = integrate_out(conditional, len(stages), scales)
    num_effects, num_free = sum(len(stage.shift) for stage in stages), len(coefficients.all_positions)
    fixed = slice(num_effects, len(products))
    rows = np.vstack([products[:num_effects], coefficients.directions.T @ products[fixed]])
    gram = np.hstack([rows[:, :num_effects], rows[:, fixed] @ coefficients.directions])

    places, firsts = _postorder(gram[:num_effects, :num_effects] != 0, stages)
    order = np.argsort(np.concatenate([places, num_effects + np.arange(num_free)]))
    terms = tuple(
        JointTerm(
            stage.term,
            places[stage.effects][: stage.shape[1]],
            stage.shape[0],
            start + stage.start if number < num_members else -1,
        )
        for number, stage in enumerate(stages)
    )
    return JointBlock(
        terms,
        coefficients,
        np.concatenate([firsts, np.zeros(num_free, np.intp)]),
        gram[np.ix_(order, order)],
        (rows[:, -1] - rows[:, fixed] @ at_pilot)[order],
        (rows[:, fixed] @ linear.rotation[:, coefficients.given])[order],
    )


def _postorder(is_linked: np.ndarray, stages: Sequence[Stage]) -> tuple[Integers, Integers]:
    """Each effect's row, and each row's first column. A node of the tree is a level, and larger factors go first."""
    nodes = [
        stage.start + level + stage.shape[1] * np.arange(stage.shape[0])
        for stage in reversed(stages)
        for level in range(stage.shape[1])
    ]
    places, firsts = np.zeros((2, len(is_linked)), np.intp)
    if not nodes:
        return places, firsts
    sizes = np.array([len(node) for node in nodes])
    order, starts = np.concatenate(nodes), np.cumsum(sizes) - sizes
    links = np.logical_or.reduceat(np.logical_or.reduceat(is_linked[np.ix_(order, order)], starts), starts, axis=1)

    # Eliminating a node links its neighbours, the earliest of which is its parent. The roots share one past the end.
    links = np.pad(links, (0, 1), constant_values=True)
    parents, spans = np.zeros(len(nodes), np.intp), np.append(sizes, 0)
    for node in range(len(nodes)):
        parent = parents[node] = node + 1 + links[node, node + 1 :].argmax()
        links[parent] |= links[node]
        spans[parent] += spans[node]

    next_free = np.zeros(len(nodes) + 1, np.intp)
    for node in reversed(range(len(nodes))):
        first = next_free[node] = next_free[parents[node]]
        next_free[parents[node]] += spans[node]
        places[nodes[node]] = own = first + spans[node] - sizes[node] + np.arange(sizes[node])
        firsts[own] = first
    return places, firsts
