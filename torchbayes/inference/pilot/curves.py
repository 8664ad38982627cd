"""Starts for a non-linear formula: draws from the priors, ranked by how near their curves lie to the data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from torchbayes.coordinates.inputs import Rough
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import PriorError, listing
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.terms import Nonlinear

_DRAWS, _ROWS = 512, 200
# Half the draws are moved towards the priors' medians by up to this power of ten, since a vague prior's are all wild.
_MOST_SHRINKING = 3


class Curves(NamedTuple):
    """Of one response, in the order of the draws."""

    coefficients: dict[str, Floats]
    errors: Floats  # The root mean square distance from the response, on the scale of the link.
    rough: dict[str, Rough]  # By predictor, at the nearest curve.

    def draw(self, number: int) -> dict[str, Floats]:
        return {name: each[number] for name, each in self.coefficients.items()}


def curves_from_priors(program: Program) -> Iterator[tuple[str, Curves]]:
    """For each response that has a non-linear formula, after its label."""
    for formula in program.encoder.formula.parts:
        if formula.expression:
            yield formula.name, _curves(program.of_response(formula.response.value.text), program)


def _curves(part: Program, whole: Program) -> Curves:
    rng, family, design = np.random.default_rng(0), part.family, part.design
    counts = row_weights(design.response)
    some = design.take(rng.permutation(np.flatnonzero(counts))[:_ROWS])
    own = [
        pair
        for pair in zip(part.sites.predictors, some.predictors, strict=True)
        if pair[1].owner == some.response.label
    ]
    parameters = [(predictor, rows) for predictor, rows in own if rows.is_nonlinear]
    shrinking = np.minimum(1, 10 ** rng.uniform(-_MOST_SHRINKING, _MOST_SHRINKING, _DRAWS)) * (np.arange(_DRAWS) > 0)
    coefficients = {
        block.name: (median := block.prior.quantile(0.5)) + shrinking * (block.draw(rng, (_DRAWS,)) - median)
        for predictor, _ in parameters
        for block in predictor.coefficients
    }
    by_predictor = {
        rows.role: np.reshape([coefficients[block.name] for block in predictor.coefficients], (-1, _DRAWS))
        for predictor, rows in parameters
    }
    etas = {
        rows.role: torch.tensor(rows.offset + by_predictor[rows.role].T @ predictor.column_of_each(rows).T)
        for predictor, rows in parameters
    }
    term = next(term for term in own[0][0].terms if isinstance(term, Nonlinear))
    expression = term.completion(own[0][1], torch.zeros((), dtype=torch.float64))
    with np.errstate(all="ignore"):
        curves = expression({}, etas).numpy()
        means, (low, high) = family.link.mean(curves), family.mu_range
        errors = np.sqrt(np.mean((curves - part.sites.likelihood.rough_eta("mu", some.response)) ** 2, axis=1))
    errors = np.where(((low <= means) & (means <= high)).all(axis=1) & np.isfinite(errors), errors, np.inf)
    if np.isinf(errors[best := int(errors.argmin())]):
        raise PriorError(
            f"In some rows, {term.expression.text!r} is undefined or outside the range of the {family.name} family, "
            f"at every draw from the priors of {listing(list(etas))}. Set priors on their plausible values, with "
            "bounds such as 'normal(1, 2) T[0, ]'."
        )

    with torch.enable_grad():
        at_best = {name: each[best].clone().requires_grad_() for name, each in etas.items()}
        slopes = torch.autograd.grad(expression({}, at_best).sum(), list(at_best.values()), materialize_grads=True)
    rough, all_rows = {}, {rows.label: rows for rows in whole.design.predictors}
    for (predictor, rows), slope in zip(parameters, slopes, strict=True):
        # The change in a parameter that moves the curve by a residual, unless its prior allows less.
        unit = errors[best] / max(float(slope.nan_to_num().square().mean().sqrt()), 1e-300)
        widest = float(np.subtract(*np.quantile(etas[rows.role].numpy()[shrinking == 1], [0.75, 0.25])))
        full = all_rows[rows.label]
        values = full.offset + predictor.column_of_each(full) @ by_predictor[rows.role][:, best]
        rough[full.parameter] = Rough(values, min(unit, widest or np.inf) if 0 < unit < 1e100 else widest or 1.0)
    return Curves(coefficients, errors, rough)
