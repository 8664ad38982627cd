"""Each input of a row's likelihood as a linear map of some weights that θ gives, in an orthonormal basis.

    input = offset + basis' γ + group effects,   γ = rotation (weights(θ) - origin)

For a linear predictor, basis' rotation is the QR factorisation of its terms' columns and the origin is the
least-squares fit. So cross-products are formed from residuals and orthonormal columns, and neither a response far
from zero nor nearly collinear predictors cost them any digits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lstsq, solve_triangular

from torchbayes.coordinates.merging import row_weights
from torchbayes.families import Family
from torchbayes.formula.design import Design, GroupTerm, Predictor, Response
from torchbayes.model import Program
from torchbayes.model.assembly import in_family_order
from torchbayes.model.likelihood import RowInput
from torchbayes.model.sites import LinearPredictor, Sites
from torchbayes.model.true_values import TrueValues
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, concatenate
from torchbayes.numerics.orthogonal import thin_qr
from torchbayes.parameters import Block, Values
from torchbayes.terms import LinearTerm, ScaledTerm, Shrunk

_CLEARLY_INDEPENDENT = 1e-3
_NO_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Input:
    weights: Callable[[Values], Value]  # In portable arithmetic.
    origin: Floats
    rotation: Floats  # (basis vector, weight), upper triangular.
    basis: Floats  # (basis vector, row)
    offset: Floats  # (row,), the fit at the origin included.
    parameter: str | None = None  # The name of its linear predictor, if it is one,
    terms: tuple[LinearTerm, ...] = ()  # whose weights these are, end to end.
    # By their numbers in `Structure.groups`, from the fewest effects to the most.
    groups: tuple[tuple[int, GroupTerm], ...] = ()
    mixings: Mapping[int, Floats] = field(default_factory=dict)  # By the same numbers: see `GroupBlock.mixing`.
    unit: float = 1.0  # The typical size of a residual.
    is_scaled: bool = False  # Whether the information about it follows the family's dispersion alone.
    sigma: str | None = None  # The name of the block, if there is one, that makes κ = 1 / sigma² in its conditional.
    shift: str | None = None  # The name of the block that it is, if that is a constant such as `ndt`.
    place: int = 0  # Among those that a row kernel gets.

    @cached_property
    def movers(self) -> list[tuple[Block, float] | None]:
        """Those of `LinearTerm.movers` that can move freely."""
        return [each if each and each[0].is_movable else None for term in self.terms for each in term.movers]

    @cached_property
    def scaled(self) -> tuple[ScaledTerm, ...]:
        """The scaled terms that a joint block takes."""
        return tuple(term for term in self.terms if isinstance(term, ScaledTerm) and not term.is_wide)

    @cached_property
    def wide(self) -> Shrunk | None:
        """The term, if there is one, that gets `Cavities` instead."""
        return next((term for term in self.terms if isinstance(term, Shrunk) and term.is_wide), None)

    @property
    def num_unscaled(self) -> int:
        """The weights of the `scaled` terms follow this many others."""
        return len(self.origin) - sum(term.standard.size for term in self.scaled)

    @property
    def num_plain(self) -> int:
        """And those of the `wide` term follow this many."""
        return self.num_unscaled - (self.wide.standard.size if self.wide else 0)

    @property
    def free(self) -> list[Block]:
        return [each[0] for each in self.movers if each]

    @property
    def free_directions(self) -> Floats:
        """The change in γ as each of those moves by one."""
        return self.rotation[:, [bool(each) for each in self.movers]] * [each[1] for each in self.movers if each]

    @cached_property
    def is_uniform(self) -> bool:
        """Whether it is the same in every row. A linear predictor is not taken to be, so that fewer kernels do."""
        return not self.parameter and not np.ptp(self.basis, axis=1).any()

    @cached_property
    def square_rotation(self) -> Floats:
        square = np.zeros((len(self.origin),) * 2)
        square[: len(self.rotation)] = self.rotation
        return square

    def coefficients(self, values: Values) -> Floats:
        """γ, from arrays."""
        return self.rotation @ (self.weights(values) - self.origin)

    def root_kappa(self, values: Values) -> float:
        return 1 / float(values[self.sigma]) if self.sigma else 1.0

    def by_term(self, weights: Floats) -> Iterator[tuple[LinearTerm, Floats]]:
        ends = np.cumsum([len(term.movers) for term in self.terms], dtype=np.intp)
        return zip(self.terms, np.split(weights, ends, axis=-1), strict=False)

    def start(self, weights: Floats) -> dict[str, Floats]:
        """Values of its terms' blocks that give about these weights."""
        return {name: value for term, own in self.by_term(weights) for name, value in term.start(own).items()}

    def take(self, rows: Integers) -> "Input":
        groups = tuple((number, term.take(rows)) for number, term in self.groups)
        return replace(self, basis=self.basis.take(rows, axis=1), offset=self.offset[rows], groups=groups)


class Squares(NamedTuple):
    """A log-likelihood that is exactly quadratic: constant + count log √κ - κ/2 Σ w (t - X γ - Z u)²."""

    weights: Floats
    target: Floats  # Measured from the least-squares fit.
    count: float  # type: ignore[assignment]
    constant: float
    is_orthonormal: bool  # Whether the basis is, under w. Standard errors change the rows' weights.

    @classmethod
    def of(cls, family: Family, response: Response, linear: Input) -> "Squares":
        assert family.to_gaussian is not None
        counts, means = row_weights(response), family.to_gaussian(response.values)
        se = None if response.se is None else torch.tensor(response.se)
        # The constant is what is left at a perfect fit with κ = 1: the normalisers and the Jacobian.
        at_data = family.distribution(torch.tensor(means), [torch.tensor(float(se is None)).double()], known=se)
        constant = float(counts @ at_data.log_prob(torch.tensor(response.values)).numpy())
        weights = counts if response.se is None else counts / response.se**2
        return cls(weights, means - linear.offset, counts.sum(), constant, se is None)


class Rough(NamedTuple):
    """Of a non-linear parameter, which no row of the response says anything of by itself."""

    values: Floats  # (row,)
    unit: float


def build_inputs(program: Program, design: Design, rough: Mapping[str, Rough] | None = None) -> tuple[Input, ...]:
    """In the order in which their effects are placed: each block's before those that are correlated with them.

    A row kernel gets the linear predictors of the mean, and then what the family gets beside them. A recorded
    likelihood reads its other blocks itself, and needs only the predictors that have anything in them.
    """
    sites, numbers, linear = program.sites, iter(range(len(program.groups))), {}
    outcomes = {
        response.label: (each, response) for each, response in zip(sites.likelihoods, design.responses, strict=True)
    }
    has_added_noise = any(isinstance(term, TrueValues) and not term.latents[0].is_sampled for term in sites.terms)
    for rows, predictor in zip(design.predictors, sites.predictors, strict=True):
        groups = [(next(numbers), term) for term in rows.groups]
        groups.sort(key=lambda pair: (pair[1].num_effects, pair[1].is_plain))
        mixings = {number: each for number, _ in groups if (each := sites.groups[number].mixing) is not None}
        if rows.is_latent:
            own = _linear(rows, predictor, rows.offset, np.ones(design.num_rows))
        else:
            likelihood, response = outcomes[rows.owner]
            start = (rough or {}).get(rows.parameter)
            target = (
                start.values
                if start
                else rows.offset
                if rows.is_nonlinear
                else likelihood.rough_eta(rows.role, response)
            )
            own = _linear(rows, predictor, target, row_weights(response))
            is_scaled = rows.is_of_location and response.se is None and not has_added_noise
            sigma = likelihood.sigma.name if likelihood.sigma and is_scaled else None
            own = replace(own, unit=start.unit if start else own.unit, is_scaled=is_scaled, sigma=sigma)
        linear[predictor.parameter] = replace(own, groups=tuple(groups), mixings=mixings)
    leading = {each.parameter for each in sites.predictors if each.leads}
    return tuple(sorted(_in_family_order(sites, design, linear), key=lambda each: each.parameter not in leading))


def _in_family_order(sites: Sites, design: Design, linear: Mapping[str, Input]) -> list[Input]:
    if sites.is_recorded:
        own_rows = [
            [rows for rows in design.predictors if rows.owner == response.label and not rows.is_latent]
            for response in design.responses
        ]
        order = [
            rows
            for own, each in zip(own_rows, sites.likelihoods, strict=True)
            for rows in in_family_order(own, each.family)
        ]
        inputs = (linear[rows.parameter] for rows in (*order, *(rows for rows in design.predictors if rows.is_latent)))
        return [each for each in inputs if each.terms or each.groups] or [linear[order[0].parameter]]
    likelihood = sites.likelihood
    given = [*likelihood.means, *(each for parameter in likelihood.parameters for each in parameter.row_inputs(design))]
    return [replace(linear[each] if isinstance(each, str) else _plain(each), place=k) for k, each in enumerate(given)]


def _plain(given: RowInput) -> Input:
    count, num_rows = given.columns.shape
    return Input(
        given.weights, np.zeros(count), np.eye(count), given.columns, np.full(num_rows, given.offset), shift=given.shift
    )


def _linear(rows: Predictor, predictor: LinearPredictor, target: Floats, counts: Floats) -> Input:
    terms = predictor.linear_terms
    matrix = columns_of(terms, rows)
    # Merging drops the rows of no weight. Where they stay, they need a basis as much as the others.
    counts = np.where(counts > 0, counts, _NO_WEIGHT * counts.max())
    roots, is_weighted = np.sqrt(counts), (counts != 1).any()
    basis, rotation = thin_qr(matrix * roots[:, None] if is_weighted else matrix)
    lengths = np.linalg.norm(rotation, axis=0)
    lengths[lengths == 0] = 1
    origin = np.zeros(matrix.shape[1])
    # The second pass mends the rounding of the first, which matters where the response is far from zero.
    # Scaled terms are left at zero, since nothing but their priors keeps their weights in bounds.
    own = slice(sum(len(term.movers) for term in terms if not isinstance(term, ScaledTerm)))
    for _ in range(2 if own.stop else 0):
        projection = basis[own] @ (roots * (target - rows.offset - matrix @ origin))
        origin[own] += _solve(rotation[own, own] / lengths[own], projection) / lengths[own]
    offset = rows.offset + matrix @ origin
    unit = float(np.sqrt(np.average((target - offset) ** 2, weights=counts)))
    if not (rows.is_mean and unit > 1e-13 * np.abs(target).max()):
        unit = 1.0
    basis = np.ascontiguousarray(basis / roots if is_weighted else basis)
    return Input(
        partial(_weights, terms), origin, rotation, basis, offset, predictor.parameter, tuple(terms), unit=unit
    )


def _solve(triangle: Floats, right_side: Floats) -> Floats:
    """The shortest solution, where columns of length one are collinear."""
    if len(triangle) == triangle.shape[1] and np.abs(triangle.diagonal()).min() > _CLEARLY_INDEPENDENT:
        return solve_triangular(triangle, right_side, check_finite=False)
    return lstsq(triangle, right_side, cond=1e-9)[0]


def columns_of(terms: Sequence[LinearTerm], rows: Predictor) -> Floats:
    """(row, weight). A lone term's are not copied, which a wide model would notice."""
    parts = [term.columns(rows) for term in terms]
    return parts[0] if len(parts) == 1 else np.hstack([np.zeros((len(rows.offset), 0)), *parts])


def _weights(terms: Sequence[LinearTerm], values: Values) -> Value:
    return concatenate([term.weights(values) for term in terms]) if terms else np.zeros(0)
