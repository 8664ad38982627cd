"""Effects on the scale of the response."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from torchbayes.analysis.averaging import Averaging, Pair
from torchbayes.analysis.cells import Values, in_words
from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.description import describe
from torchbayes.analysis.quantities import Quantities
from torchbayes.analysis.result import CaptionedFrame
from torchbayes.errors import (
    DataError,
    DiagnosticWarning,
    InputError,
    check_choice,
    check_flag,
    check_probability,
    listing,
    suggestion,
    warn,
)
from torchbayes.formula import Encoder
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.categories import categories_of
from torchbayes.results.group_choice import Groups, chosen_factors, columns_read, grouping_factors
from torchbayes.results.summary import chunks

Setting: TypeAlias = Mapping[str, Any] | pd.DataFrame | str
_SUBJECTS = {
    "response": "The expected {}",
    "parameter": "The inverse link of the linear predictor of {}",
    "linear": "The linear predictor of {}",
}


def contrast(
    fit: Any,
    a: Setting,
    b: Setting,
    *,
    groups: Groups | None = None,
    scale: Literal["response", "parameter", "linear"] = "response",
    prob: float = 0.95,
    summary: bool = True,
) -> Any:
    """The expected response at `a` less that at `b`, such as `contrast(fit, {"dose": 2}, {"dose": 1})`.

    Several rows, as a DataFrame or a dict of lists, are paired in order; one row is paired with each of the
    other side's. The difference is averaged over the fitted rows' values of any predictor that is not given:
    over a group's own rows, where a grouping column is given. It warns of combinations that the data never had.

    `a` and `b` may instead be the names of two parameters, or of two derived quantities in place of `fit`.

    Args:
        groups: As in `fitted`. By default group effects are left out, which gives a typical group, unless a
            grouping column is given.

    Returns:
        The table of `describe`, with a row for each pair (and category, if it has them), which prints what it
        estimates or, with `summary=False`, an array (draw, pair).
    """
    check_probability("prob", prob)
    check_flag("summary", summary)
    if isinstance(a, str) and isinstance(b, str):
        if scale != "response" or groups is not None:
            raise InputError("scale and groups apply to predictor values, not to named quantities. Leave them out.")
        draws = _between_names(Quantities(fit), a, b)
        return describe(draws, prob=prob).set_axis([f"{a} - {b}"]) if summary else draws
    check_fit("With predictor values for a and b, the first argument", fit)
    draws, index, caption = _between_settings(fit, a, b, groups, scale)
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
    check_choice("scale", scale, _SUBJECTS)
    encoder = fit.program.encoder
    first, second = _frame("a", a, encoder), _frame("b", b, encoder)
    if unshared := sorted(set(first.columns) ^ set(second.columns)):
        raise DataError(f"Only one of a and b sets {listing(unshared)}. Give both the same columns.")
    if len(first) != len(second) and min(len(first), len(second)) > 1:
        raise DataError(f"a has {len(first)} rows and b has {len(second)}. Give both as many, or one just one.")
    given, index = list(first.columns), max(first.index, second.index, key=len)
    names_a_group = any(name not in encoder.predictor_columns for name in given)
    kept = chosen_factors(names_a_group if groups is None else groups, grouping_factors(encoder.design))
    averaging = Averaging(encoder, given, [name for name in columns_read(encoder, kept) if name not in given])
    sides = [each.to_dict("records") * (len(index) // len(each)) for each in (first, second)]
    pairs = list(zip(*sides, strict=True))

    if averaging.free:
        draws = _averaged(fit, averaging, pairs, groups=kept, scale=scale)
    else:
        draws = np.subtract(*(fit.fitted(each, summary=False, groups=kept, scale=scale) for each in (first, second)))
    caption = _estimand(fit, averaging, pairs, kept, scale)
    if unseen := averaging.unseen_cells(pairs):
        objection = (
            f"The data have no rows with {listing(unseen, 3)}, so the contrast rests there on the model's form and "
            "its priors alone."
        )
        warn(f"{objection} Set the other predictors to values that both sides had.", DiagnosticWarning)
        caption += f" {objection}"
    if draws.ndim == 3:
        index = pd.MultiIndex.from_product([index, categories_of(fit.program, scale)], names=[None, "category"])
    return draws, index, caption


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
    if len(gaps := frame.columns[frame.isna().any()]):
        raise DataError(f"{role} has missing values in {listing(gaps)}. Fill them in, or leave those columns out.")
    return frame


def _averaged(fit: Fit, averaging: Averaging, pairs: list[Pair], **options: Any) -> Floats:
    """The differences, as (draw, pair, ...). A side that recurs in many pairs is worked out once."""
    found: dict[tuple[str, str], Any] = {}

    def expected(side: Values, other: Values) -> Floats:
        if (key := (repr(side), averaging.group_of(other))) not in found:
            mixture = averaging.mixture(side, other)
            rows = averaging.table(side, mixture)
            found[key] = sum(
                np.tensordot(fit.fitted(rows.iloc[some], summary=False, **options), mixture.shares[some], (1, 0))
                for some in chunks(len(rows), fit.num_draws)
            )
        return found[key]

    return np.stack([expected(one, other) - expected(other, one) for one, other in pairs], axis=1)


def _estimand(fit: Fit, averaging: Averaging, pairs: list[Pair], kept: list[str], scale: str) -> str:
    """What the contrast estimates, in words."""
    response = fit.program.design.response
    subject = _SUBJECTS[scale].format(response.name)
    if scale == "response" and fit.program.family.has_categories and not fit.program.family.has_columns:
        subject = f"The probability of each category of {response.name}"
    if len(pairs) == 1:
        text = "{} at {}, less that at {}".format(subject, *map(in_words, pairs[0]))
    else:
        text = f"{subject} at each of a's values of {', '.join(averaging.given)}, less that at b's"
    if averaging.free:
        text += f", averaged over {', '.join(averaging.free)} in {averaging.rows_in_words(pairs)}"
        text += ", by their weights" * (response.weights is not None)
    left_out = [name for name in grouping_factors(fit.program.design) if name not in kept]
    effects = [f"with the effects of {', '.join(kept)}"] * bool(kept)
    effects += [f"for a typical {', '.join(left_out)} (effects of 0)"] * bool(left_out)
    return "; ".join([text, *effects]) + "."
