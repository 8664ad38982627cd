"""Effects on the scale of the response."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.description import describe
from torchbayes.analysis.quantities import Quantities
from torchbayes.errors import DataError, InputError, check_probability, listing, suggestion
from torchbayes.fit import Fit
from torchbayes.fit.summary import chunks
from torchbayes.formula import Encoder
from torchbayes.formula.design import Floats

Setting: TypeAlias = Mapping[str, Any] | pd.DataFrame | str


def contrast(
    fit: Any,
    a: Setting,
    b: Setting,
    *,
    scale: Literal["response", "linear"] = "response",
    prob: float = 0.95,
    summary: bool = True,
) -> Any:
    """The expected response at `a` less that at `b`, such as `contrast(fit, {"dose": 2}, {"dose": 1})`.

    Several rows, as a DataFrame or a dict of lists, are paired in order; one row is paired with each of the
    other side's. The difference is averaged over the fitted rows' values of any predictor that is not given.
    Group effects are left out, which gives a typical group, unless a grouping column is given.

    `a` and `b` may instead be the names of two parameters, or of two derived quantities in place of `fit`.

    Returns:
        The table of `describe`, with a row for each pair (and category, if ordinal) or, with `summary=False`,
        an array (draw, pair).
    """
    check_probability("prob", prob)
    if isinstance(a, str) and isinstance(b, str):
        draws, index = _between_names(Quantities(fit), a, b, scale), pd.Index([f"{a} - {b}"])
    else:
        check_fit("With predictor values for a and b, the first argument", fit)
        draws, index = _between_settings(fit, a, b, scale)
    return describe(draws.reshape(len(draws), -1), prob=prob).set_axis(index) if summary else draws


def _between_names(quantities: Quantities, a: str, b: str, scale: str) -> Floats:
    if scale != "response":
        raise InputError("scale applies to predictor values, not to named quantities. Leave it out.")
    first, second = quantities[a], quantities[b]
    if len(first) != len(second):
        raise InputError(f"{a!r} and {b!r} differ in length. Derive them from the same draws.")
    return (first - second)[:, None]


def _between_settings(fit: Fit, a: Setting, b: Setting, scale: str) -> tuple[Floats, pd.Index]:
    encoder = fit.program.encoder
    first, second = _frame("a", a, encoder), _frame("b", b, encoder)
    if unshared := sorted(set(first.columns) ^ set(second.columns)):
        raise DataError(f"Only one of a and b sets {listing(unshared)}. Give both the same columns.")
    if len(first) != len(second) and min(len(first), len(second)) > 1:
        raise DataError(f"a has {len(first)} rows and b has {len(second)}. Give both as many, or one just one.")
    groups = any(name not in encoder.predictor_columns for name in first.columns)
    draws = _expected(fit, first, scale=scale, groups=groups) - _expected(fit, second, scale=scale, groups=groups)
    index = max(first.index, second.index, key=len)
    if draws.ndim == 3:
        index = pd.MultiIndex.from_product([index, fit.program.design.response.levels], names=[None, "category"])
    return draws, index


def _frame(role: str, setting: Any, encoder: Encoder) -> pd.DataFrame:
    """The columns that the model reads."""
    known = list(dict.fromkeys(encoder.predictor_columns + encoder.group_columns))
    form = f"{role} must give predictor values, as a DataFrame or a dict of values or equally long lists."
    if not isinstance(setting, Mapping | pd.DataFrame | pd.Series):
        raise InputError(form)
    try:
        is_one_row = not isinstance(setting, pd.DataFrame) and not any(map(np.ndim, dict(setting).values()))
        frame = pd.DataFrame([dict(setting)] if is_one_row else setting)
    except ValueError:
        raise InputError(form) from None
    # Rows cut from a table bring other columns along, but beside a missing predictor one may be misspelt.
    is_whole_row = not isinstance(setting, Mapping) and set(encoder.predictor_columns) <= set(frame.columns)
    if (unknown := [name for name in frame.columns if name not in known]) and not is_whole_row:
        raise DataError(
            f"{role} sets {unknown[0]!r}, which the model does not use.{suggestion(unknown[0], known)} "
            f"Choose from {listing(known, 20)}."
        )
    frame = frame.drop(columns=unknown)
    if frame.empty:
        raise InputError(form)
    return frame


def _expected(fit: Fit, frame: pd.DataFrame, **options: Any) -> Floats:
    """(draw, row, ...), averaged over the fitted values of the columns that the frame lacks."""
    encoder = fit.program.encoder
    needed = encoder.predictor_columns + (encoder.group_columns if options["groups"] else ())
    free = [name for name in dict.fromkeys(needed) if name not in frame.columns]
    if not free:
        return fit.fitted(frame, summary=False, **options)
    weights = fit.program.design.response.weights
    cells = encoder.data.groupby(free, observed=True, sort=False).ngroup().to_numpy()
    others = encoder.data[free].iloc[np.unique(cells, return_index=True)[1]]
    shares = np.bincount(cells, weights)
    shares = shares / shares.sum()

    def average(row: dict[str, Any]) -> Any:
        pieces = (
            np.tensordot(fit.fitted(others.iloc[some].assign(**row), summary=False, **options), shares[some], (1, 0))
            for some in chunks(len(others), fit.num_draws)
        )
        return sum(pieces)

    return np.stack([average(row) for row in frame.to_dict("records")], axis=1)
