"""Each input of a row's likelihood as a linear map of the global parameters θ, in an orthonormal basis.

    input = offset + basis' γ + group effects,   γ = rotation (θ[columns] - origin)

For a linear predictor, basis' rotation is the QR factorisation of the centred design matrix and the origin
is the least-squares fit. So cross-products are formed from residuals and orthonormal columns, and neither a
response far from zero nor nearly collinear predictors cost them any digits.
"""

from dataclasses import dataclass, replace

import numpy as np

from torchbayes.coordinates.merging import row_weights
from torchbayes.families.family import observed
from torchbayes.formula.design import Design, GroupTerm, Predictor
from torchbayes.model import Program
from torchbayes.model.sites import PredictorSites, Site
from torchbayes.numerics.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class Input:
    columns: Integers
    origin: Floats
    rotation: Floats  # (basis vector, column)
    basis: Floats  # (basis vector, row)
    offset: Floats  # (row,), the fit at the origin included.
    parameter: str | None = None  # The name of its linear predictor, if it is one.
    # By their numbers in `Program.terms`, from the fewest effects to the most.
    terms: tuple[tuple[int, GroupTerm], ...] = ()
    floor: float | None = None  # If given, the likelihood gets floor + exp(input).
    unit: float = 1.0  # The typical size of a residual.

    def coefficients(self, parameters: Floats) -> Floats:
        """γ"""
        return self.rotation @ (parameters[self.columns] - self.origin)

    def take(self, rows: Integers) -> "Input":
        terms = tuple((number, term.take(rows)) for number, term in self.terms)
        return replace(self, basis=self.basis.take(rows, axis=1), offset=self.offset[rows], terms=terms)


def positions(program: Program) -> dict[Site, Integers]:
    """Where each site's coordinates lie in θ."""
    ends = np.cumsum([site.size for site in program.sites])
    return {site: np.arange(end - site.size, end) for site, end in zip(program.sites, ends, strict=True)}


def build_inputs(program: Program, design: Design) -> tuple[Input, ...]:
    """mu's linear predictor, and then the family's other parameters or the thresholds on either side."""
    family, response, where = program.family, design.response, positions(program)
    weights = row_weights(response)
    term_numbers = iter(range(len(program.terms)))
    linear = {}
    for predictor, sites in zip(design.predictors, program.sites.predictors, strict=True):
        floor, target = None, family.working_response(response)
        for parameter in family.auxiliary:
            if parameter.name == predictor.parameter:
                floor = parameter.lower
                target = np.full(design.num_rows, np.log(parameter.initial(family, response) - floor))
        terms = [(next(term_numbers), term) for term in predictor.groups]
        terms.sort(key=lambda pair: len(pair[1].levels) * len(pair[1].coefficients))
        linear[predictor.parameter] = _linear(predictor, sites, where, target, weights, tuple(terms), floor)

    inputs = [linear["mu"]]
    scalars = {site.name: where[site] for site in program.sites.auxiliary}
    for parameter in family.auxiliary:
        columns = scalars.get(parameter.name, np.zeros(0, np.intp))
        inputs.append(linear.get(parameter.name) or _plain(columns, np.ones((len(columns), design.num_rows))))
    if (thresholds := program.sites.predictors[0].intercept) and thresholds.role == "thresholds":
        size = thresholds.size
        for number in (observed(response) - 2, observed(response) - 1):
            choice = np.arange(size)[:, None] == np.clip(number, 0, size - 1)
            inputs.append(_plain(where[thresholds], choice.astype(float), np.eye(size) - 1 / size))
    return tuple(inputs)


def _plain(columns: Integers, basis: Floats, rotation: Floats | None = None) -> Input:
    rotation = np.eye(len(columns)) if rotation is None else rotation
    return Input(columns, np.zeros(len(columns)), rotation, basis, np.zeros(basis.shape[1]))


def _linear(
    predictor: Predictor,
    sites: PredictorSites,
    where: dict[Site, Integers],
    target: Floats,
    weights: Floats,
    terms: tuple[tuple[int, GroupTerm], ...],
    floor: float | None,
) -> Input:
    matrix = predictor.matrix - sites.centre
    if sites.intercept:
        matrix = np.column_stack([np.ones(len(matrix)), matrix])
    roots = np.sqrt(weights)
    basis, rotation = np.linalg.qr(matrix * roots[:, None])
    lengths = np.linalg.norm(rotation, axis=0)
    lengths[lengths == 0] = 1
    origin = np.zeros(matrix.shape[1])
    # The second pass mends the rounding of the first, which matters where the response is far from zero.
    for _ in range(2):
        projection = (roots * (target - predictor.offset - matrix @ origin)) @ basis
        origin = origin + np.linalg.lstsq(rotation / lengths, projection, rcond=1e-9)[0] / lengths
    offset = predictor.offset + matrix @ origin
    unit = float(np.sqrt(np.average((target - offset) ** 2, weights=weights)))
    if floor is not None or not unit > 1e-13 * np.abs(target).max():
        unit = 1.0

    if sites.intercept and sites.intercept.role == "thresholds":
        # Only thresholds minus eta matters, so minus their mean acts as the intercept, and they are centred.
        size = sites.intercept.size
        rotation = np.hstack([np.repeat(-rotation[:, :1] / size, size, axis=1), rotation[:, 1:]])
        origin = np.concatenate([np.full(size, -origin[0]), origin[1:]])
    own = [where[site] for site in (sites.intercept, *sites.coefficients) if site]
    columns = np.concatenate([np.zeros(0, np.intp), *own])
    basis = np.ascontiguousarray(basis.T / roots)
    return Input(columns, origin, rotation, basis, offset, predictor.parameter, terms, floor, unit)
