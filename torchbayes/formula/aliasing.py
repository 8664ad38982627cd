"""Columns of an interaction that repeat earlier ones, as where a cell is empty. R's `lm` calls them aliased.

Once they are left out, a new row can be predicted only if it keeps the relation that the fitted rows had among the
columns: it must be estimable (Searle 1971, Linear Models, section 5.4).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchbayes.errors import DataWarning, listing, warn
from torchbayes.formula.design import Predictor
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.learned import State, key_text
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.orthogonal import gram_root

_TOLERANCE = 1e-9


class Aliases(NamedTuple):
    """Each of the columns with these names is a constant plus a weighted sum of the other columns."""

    names: tuple[str, ...]
    weights: Floats  # (1 + other column, name), the constant first.
    sizes: Floats  # Of each named column, and of what adds up to it, for judging rounding.

    def state(self, parameter: str) -> State:
        return {_key(parameter): tuple(self)}


def find_aliases(predictor: Predictor, free: Collection[str], *, has_intercept: bool) -> Aliases | None:
    """Among the `free` coefficients, which nothing but the data holds in place. As in R, the later column goes."""
    names, matrix = predictor.coefficients, predictor.matrix
    if not (candidates := [k for k, name in enumerate(names) if name in free and name in predictor.crossed]):
        return None
    order = [k for k, name in enumerate(names) if name in free and name not in predictor.crossed] + candidates
    means = matrix.mean(axis=0) * has_intercept
    columns = matrix[:, order] - means[order]
    # Centring a constant column leaves only its rounding error.
    shortest = 1e-5 * np.sqrt(len(matrix)) * np.abs(means[order])
    if (root := gram_root(columns)) is not None and (np.linalg.norm(root, axis=0) > shortest).all():
        return None
    root = np.asarray(np.linalg.qr(columns, mode="r"))
    lengths = np.maximum(np.linalg.norm(root, axis=0), shortest)
    scaled = root / np.where(lengths > 0, lengths, 1)
    is_new = _adds_to_span(scaled)
    if is_new.all() or not is_new[: len(order) - len(candidates)].all():
        return None
    kept, aliased = np.array(order)[is_new], np.array(order)[~is_new]
    weights = np.zeros((len(names), len(aliased)))
    weights[kept] = np.linalg.lstsq(scaled[:, is_new], root[:, ~is_new])[0] / lengths[is_new, None]
    constants, largest = means[aliased] - means @ weights, np.abs(matrix).max(axis=0)
    return Aliases(
        tuple(names[k] for k in aliased),
        np.vstack([constants, np.delete(weights, aliased, axis=0)]),
        largest[aliased] + largest @ np.abs(weights),
    )


def without_aliases(predictors: Sequence[Predictor], scope: Interpreter) -> tuple[Predictor, ...]:
    """Without the columns that the model has left out. A row that is not estimable gets NaN for its offset."""
    reduced = tuple(_reduced(each, scope.state.get(_key(each.label))) for each in predictors)
    if (unknown := np.isnan(sum(each.offset for each in reduced))).any():
        warn(
            f"{unknown.sum():,} of the {scope.num_rows:,} rows to predict lie in a cell of an interaction that the "
            f"fitted data lack ({scope.rows(unknown)}), so their predictions are NaN.",
            DataWarning,
        )
    return reduced


def has_aliases(state: State) -> bool:
    return any(key.startswith("aliased(") for key in state)


def warn_of_changed_meaning(aliases: Aliases, parameter: str) -> None:
    """An empty column goes unnoticed, but any other is absorbed by the coefficients that stay."""
    if absorbed := [name for name, size in zip(aliases.names, aliases.sizes, strict=True) if size]:
        warn(
            f"The data cannot tell {listing(absorbed)} apart from the earlier terms of {parameter}. As in R's lm, "
            "the later columns are left out, and the other coefficients take up their effect.",
            DataWarning,
        )


def _key(parameter: str) -> str:
    return key_text(("aliased", parameter))


def _adds_to_span(columns: Floats) -> np.ndarray:
    """Which of these unit columns are no combination of the earlier ones, by Gram-Schmidt."""
    basis, is_new, count = np.empty_like(columns.T), np.zeros(columns.shape[1], bool), 0
    for number, rest in enumerate(columns.T):
        for _ in range(2):  # The second pass removes the rounding of the first.
            rest = rest - (basis[:count] @ rest) @ basis[:count]
        if (length := np.linalg.norm(rest)) > _TOLERANCE:
            basis[count], is_new[number], count = rest / length, True, count + 1
    return is_new


def _reduced(predictor: Predictor, learned: tuple | None) -> Predictor:
    if learned is None:
        return predictor
    names, weights, sizes = learned
    is_aliased = np.isin(predictor.coefficients, names)
    matrix = predictor.matrix[:, ~is_aliased]
    gaps = np.abs(predictor.matrix[:, is_aliased] - weights[0] - matrix @ weights[1:])
    is_estimable = (gaps <= 1e-6 * (sizes + np.abs(matrix) @ np.abs(weights[1:]))).all(axis=1)
    return replace(
        predictor,
        coefficients=tuple(name for name in predictor.coefficients if name not in names),
        matrix=matrix,
        offset=np.where(is_estimable, predictor.offset, np.nan),
    )
