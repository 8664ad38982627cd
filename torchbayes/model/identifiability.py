"""Refuses a model whose data leave a coefficient with a flat prior free to be anything."""

import numpy as np
from scipy.optimize import linprog

from torchbayes.errors import PriorError, listing
from torchbayes.families import Family
from torchbayes.families.family import observed
from torchbayes.formula.design import Design
from torchbayes.model.sites import Sites
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.orthogonal import gram_root
from torchbayes.parameters import Block, Ordered, Scalar

_ROWS_PER_ROUND = 200
_TOLERANCE = 1e-9


def check_flat_priors_are_safe(design: Design, family: Family, sites: Sites) -> None:
    counts = [each > 0 for each in (design.response.weights, design.response.trials) if each is not None]
    rows = np.logical_and.reduce(counts) if counts else slice(None)
    for predictor, own in zip(design.predictors, sites.predictors, strict=True):
        intercept = own.population.intercept
        numbers = [k for k, block in enumerate(own.coefficients) if not block.prior.proper]
        flat = [own.coefficients[k] for k in numbers]
        columns = own.column_of_each(predictor)[rows].take(numbers, axis=1)
        means = columns.mean(axis=0)
        columns -= means if intercept else 0
        sizes = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
        # Centring a constant column leaves only its rounding error.
        columns /= np.where(sizes > 1e-14 * np.abs(means), sizes, np.inf)
        if flat:
            _check_rank(columns, flat, "b" if predictor.parameter == "mu" else f"b_{predictor.parameter}")
        if predictor.parameter == "mu":
            _check_separation(columns, flat, intercept, design, family, rows)


def _check_rank(columns: Floats, flat: list[Scalar], class_key: str) -> None:
    if gram_root(columns) is not None:
        return
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(columns, mode="r"))
    rank = int((singular_values > _TOLERANCE * np.sqrt(len(columns))).sum())
    if rank < len(flat):
        is_involved = np.abs(directions[rank:]).max(axis=0) > 1e-6
        names = [site.name for site, involved in zip(flat, is_involved, strict=True) if involved]
        if len(names) == 1:
            cause, key = f"The column of {names[0]!r} is constant", names[0]
        else:
            cause, key = f"The columns of {listing(names, 10)} are constant or collinear", class_key
        raise PriorError(
            f"{cause}, so under a flat prior no posterior exists. "
            f"Drop a redundant term, or set a proper prior, such as priors={{{key!r}: 'normal(0, 1)'}}."
        )


def _check_separation(
    columns: Floats,
    flat: list[Scalar],
    intercept: Block | None,
    design: Design,
    family: Family,
    rows: slice | np.ndarray,
) -> None:
    """Look for a direction in which no row's likelihood ever falls (Albert and Anderson 1984)."""
    ends: np.ndarray
    if isinstance(intercept, Ordered):
        # Thresholds around an empty category are held in order, and so split the rows as one would.
        categories, ranks = np.unique(observed(design.response)[rows], return_inverse=True)
        if not intercept.prior.proper and (categories[0] > 1 or categories[-1] <= intercept.size):
            raise PriorError(
                f"No row of {design.response.name!r} is in its first or its last category, so under a flat prior "
                "nothing bounds that threshold. Set a proper prior, such as priors={'Intercept': 'normal(0, 5)'}."
            )
        if len(categories) == 1:
            # Coefficients can only make the one category likelier by bringing the rows' predictors together.
            return
        columns, ends = _binary_splits(columns, ranks, len(categories) - 1)
    else:
        ends = family.separable_ends(design.response)[rows]
        if not ends.any():
            return
        # Where every response is at one end, only the intercept's own prior can say how far it goes.
        is_one_sided = abs(ends.mean()) == 1
        if intercept and is_one_sided and not intercept.prior.proper:
            _refuse([intercept.name], design.response.name)
        if intercept and not is_one_sided:
            columns = np.column_stack([columns, np.ones(len(columns))])
    if flat:
        direction = _separating_direction(columns, ends)
        if names := [site.name for site, step in zip(flat, direction, strict=False) if abs(step) > 1e-6]:
            _refuse(names, design.response.name)


def _refuse(names: list[str], response: str) -> None:
    key = names[0] if len(names) == 1 else "b"
    raise PriorError(
        f"The data show separation: {listing(names, 10)} can predict {response!r} perfectly in some or all "
        "rows, so under a flat prior nothing bounds the estimate. Set a proper prior, such as "
        f"priors={{{key!r}: 'normal(0, 2.5)'}}, or drop the term."
    )


def _binary_splits(columns: Floats, number: Integers, num_thresholds: int) -> tuple[Floats, Floats]:
    """An ordinal row lies above the threshold below its category, and below the one above it. `number` is from 0."""
    thresholds = np.eye(num_thresholds)
    has_lower, has_upper = number > 0, number < num_thresholds
    above = np.hstack([columns[has_lower], -thresholds[number[has_lower] - 1]])
    below = np.hstack([columns[has_upper], -thresholds[number[has_upper]]])
    return np.vstack([above, below]), np.repeat([1.0, -1.0], [len(above), len(below)])


def _separating_direction(columns: Floats, ends: np.ndarray) -> Floats:
    """The d in [-1, 1] that maximises sum(ends * X d), with ends * X d >= 0, and X d = 0 where ends is 0.

    This is the linear programme of Konis (2007). It is solved on a few rows, and then again with the rows
    that the solution violates, since a few hundred nearly always rule out every direction.
    """
    objective = -(ends @ columns) / len(ends)
    active = np.unique(np.linspace(0, len(ends) - 1, _ROWS_PER_ROUND).astype(int))
    while True:
        at_end, inside = active[ends[active] != 0], active[ends[active] == 0]
        limits = np.vstack([-ends[at_end, None] * columns[at_end], columns[inside], -columns[inside]])
        solution = linprog(objective, A_ub=limits, b_ub=np.zeros(len(limits)), bounds=(-1, 1))
        if not solution.success or solution.fun > -_TOLERANCE:
            return np.zeros(columns.shape[1])
        change = columns @ solution.x
        violation = np.where(ends == 0, np.abs(change), -ends * change)
        violation[active] = 0
        if violation.max() <= 1e-7:
            return solution.x
        active = np.union1d(active, np.argsort(violation)[-_ROWS_PER_ROUND:])
