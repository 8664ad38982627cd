"""Effects on the scale of the response."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from torchbayes.analysis.averaging import Averaging, Pair
from torchbayes.analysis.cells import Values, in_words
from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.description import describe
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.marginal.population import in_known_rows
from torchbayes.analysis.marginal.settings import SumsBySetting
from torchbayes.analysis.quantities import Quantities
from torchbayes.analysis.result import CaptionedFrame
from torchbayes.errors import (
    DataError,
    DiagnosticWarning,
    InputError,
    check_flag,
    check_probability,
    listing,
    suggestion,
    warn,
)
from torchbayes.formula import Encoder
from torchbayes.formula.design import only_one
from torchbayes.formula.tables import Table, as_table, is_frame
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.group_choice import Groups
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.prediction import Scale
from torchbayes.results.work import with_progress

Setting: TypeAlias = Table | str


def contrast(
    fit: Any,
    a: Setting,
    b: Setting,
    *,
    groups: Groups | None = None,
    scale: Scale = "response",
    prob: float = 0.95,
    summary: bool = True,
    response: str | None = None,
) -> Any:
    """The expected response at `a` less that at `b`, such as `contrast(fit, {"dose": 2}, {"dose": 1})`.

    Several rows, as a DataFrame or a dict of lists, are paired in order; one row is paired with each of the
    other side's. The difference is averaged over the fitted rows' values of any predictor that is not given:
    over a group's own rows, where a grouping column is given. It warns of combinations that the data never had.

    `a` and `b` may instead be the names of two parameters, or of two derived quantities in place of `fit`.

    Args:
        groups: As in `fitted`. By default group effects are left out, which gives a typical group, unless a
            grouping column is given.
        response: One of several.

    Returns:
        The table of `describe`, with a row for each pair (and category, if it has them), which prints what it
        estimates or, with `summary=False`, an array (draw, pair).
    """
    check_probability("prob", prob)
    check_flag("summary", summary)
    if isinstance(a, str) and isinstance(b, str):
        if scale != "response" or groups is not None:
            raise InputError("scale and groups apply to predictor values, not to named quantities. Leave them out.")
        draws = _between_names(Quantities(fit, response), a, b)
        return describe(draws, prob=prob).set_axis([f"{a} - {b}"]) if summary else draws
    check_fit("With predictor values for a and b, the first argument", fit)
    draws, index, caption = _between_settings(fit.of_response(response), a, b, groups, scale)
    if not summary:
        return draws
    return CaptionedFrame.of(describe(draws.reshape(len(draws), -1), prob=prob).set_axis(index), caption)


def _between_names(quantities: Quantities, a: str, b: str) -> Floats:
    first, second = quantities[a], quantities[b]
    if len(first) != len(second):
        raise InputError(f"{a!r} and {b!r} differ in length. Derive them from the same draws.")
    return (first - second)[:, None]


def _between_settings(
    fit: Fit, a: Setting, b: Setting, groups: Groups | None, scale: Any
) -> tuple[Floats, pd.Index, str]:
    encoder = only_one(fit.program.encoder.parts, fit.program.response_names)
    first, second = _frame("a", a, encoder), _frame("b", b, encoder)
    if unshared := sorted(set(first.columns) ^ set(second.columns)):
        raise DataError(f"Only one of a and b sets {listing(unshared)}. Give both the same columns.")
    if len(first) != len(second) and min(len(first), len(second)) > 1:
        raise DataError(f"a has {len(first)} rows and b has {len(second)}. Give both as many, or one just one.")
    given, index = list(first.columns), max(first.index, second.index, key=len)
    names_a_group = any(name not in encoder.predictor_columns for name in given)
    asked = Expectation.of(fit, groups=names_a_group if groups is None else groups, scale=scale)
    averaging = Averaging(encoder, given, [name for name in asked.columns if name not in given])
    if averaging.free:
        check_has_rows(fit, "Averaging over the other predictors", f"Set {listing(averaging.free)} too")
    sides = [each.to_dict("records") * (len(index) // len(each)) for each in (first, second)]
    pairs = list(zip(*sides, strict=True))

    draws = _averaged(asked, averaging, pairs) if averaging.free else asked.of_rows(first) - asked.of_rows(second)
    caption = _estimand(asked, averaging, pairs)
    unseen = averaging.unseen_cells(pairs)
    if unseen and np.isnan(draws).all(axis=0).any():
        raise DataError(
            f"The data have no rows with {listing(unseen, 3)}, and the model has no coefficient for that. "
            "Set the other predictors to values that both sides had."
        )
    if unseen:
        objection = (
            f"The data have no rows with {listing(unseen, 3)}, so the contrast rests there on the model's form and "
            "its priors alone."
        )
        warn(f"{objection} Set the other predictors to values that both sides had.", DiagnosticWarning)
        caption += f" {objection}"
    if draws.ndim == 3:
        index = pd.MultiIndex.from_product([index, asked.categories], names=[None, asked.category_kind])
    return draws, index, caption


def _frame(role: str, setting: Any, encoder: Encoder) -> pd.DataFrame:
    """The columns that the model reads."""
    known = list(dict.fromkeys(encoder.predictor_columns + encoder.group_columns))
    form = f"{role} must give predictor values, as a DataFrame or a dict of values or equally long lists."
    if is_frame(setting):
        setting = as_table(setting, role)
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
    if len(gaps := frame.columns[frame.isna().any()]):
        raise DataError(f"{role} has missing values in {listing(gaps)}. Fill them in, or leave those columns out.")
    return frame


def _averaged(asked: Expectation, averaging: Averaging, pairs: list[Pair]) -> Floats:
    """The differences, as (draw, pair, ...). A side that recurs in many pairs is worked out once."""
    found: dict[tuple[str, str], Floats] = {}
    sums: dict[tuple[str, str], SumsBySetting] = {}

    def expected(side: Values, other: Values) -> Floats:
        if (key := (repr(side), averaging.group_of(other))) not in found:
            mixture = averaging.mixture(side, other)
            own = sums.setdefault((averaging.group_of(side), key[1]), SumsBySetting(asked, mixture.shares[None]))
            found[key] = own(averaging.table(side, mixture))
        return found[key]

    shown = with_progress(pairs, "Contrasts", len(pairs))
    return np.concatenate([expected(one, other) - expected(other, one) for one, other in shown], axis=1)


def _estimand(asked: Expectation, averaging: Averaging, pairs: list[Pair]) -> str:
    """What the contrast estimates, in words."""
    if len(pairs) == 1:
        text = "The {} at {}, less that at {}".format(asked.subject(), *map(in_words, pairs[0]))
    else:
        text = f"The {asked.subject()} at each of a's values of {', '.join(averaging.given)}, less that at b's"
    if averaging.free:
        text += f", averaged over {', '.join(averaging.free)} in {averaging.rows_in_words(pairs)}"
        text += in_known_rows(averaging.encoder, averaging.encoder.data)
        text += ", by their weights" * (averaging.encoder.formula.response.weights is not None)
    return "; ".join([text, *asked.groups_in_words()]) + "."
