"""Several responses of one table: an encoder for each, and a design that has them all on the same rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, listing
from torchbayes.formula.design import Design, Predictor, Response
from torchbayes.formula.dropped import Dropped
from torchbayes.formula.encoder import Encoder, check_rows_are_left, own_copy, warn_of_dropped_rows
from torchbayes.formula.functions import FUNCTIONS, columns_in
from torchbayes.formula.groups import learn_levels
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.joint import JointFormula
from torchbayes.formula.learned import Learned, State
from torchbayes.formula.reader import Formula
from torchbayes.formula.response import ResponseKind
from torchbayes.formula.tables import Table, as_table, missing_in, select_columns


class JointEncoder(Encoder):
    """A row is left out if any response that has it lacks a value. Under `subset()` a part learns from its own rows."""

    formula: JointFormula  # type: ignore[assignment]
    _parts: tuple[Encoder, ...]

    def __init__(
        self,
        formula: JointFormula,
        data: Table,
        kinds: Sequence[ResponseKind],
        *,
        dropped: Dropped | None = None,
        data2: Mapping[str, object] | None = None,
    ) -> None:
        table = as_table(data, "data")
        blanks = [Encoder.unfitted(part, kind, table) for part, kind in zip(formula.parts, kinds, strict=True)]
        subsets = [name for part in formula.parts for name in part.response.subset_columns]
        used = select_columns(table, [*(name for each in blanks for name in each.used_columns), *subsets])
        missing, columns = missing_in(used, subsets)
        for blank in blanks if not missing.all() else ():
            own = np.flatnonzero(~missing_in(used, subsets)[0])
            own = own[_is_in(blank.formula, used.iloc[own], allow_none=False)]
            gaps, names = missing_in(used.iloc[own], blank.required_columns)
            missing[own[gaps]], columns = True, tuple(dict.fromkeys(columns + names))
        check_rows_are_left(missing, columns)
        kept, dropped = used[~missing], (dropped or Dropped()).and_also(used, missing, columns)
        levels = _shared_levels(formula, kept) if subsets else {}
        parts = [
            Encoder(
                part,
                kept[_is_in(part, kept, allow_none=False)],
                response_kind=kind,
                dropped=None if part.response.subset else dropped,
                data2=data2,
                known=levels,
            )
            for part, kind in zip(formula.parts, kinds, strict=True)
        ]
        whole = own_copy(kept)
        if contrasts := {name: each for part in parts for name, each in part.data.attrs.get("contrasts", {}).items()}:
            whole.attrs["contrasts"] = contrasts
        counted = [name for part in parts if part.dropped.values is not None for name in part.dropped.values]
        values = (
            own_copy(dropped.values[list(dict.fromkeys(counted))]) if counted and dropped.values is not None else None
        )
        self._join(formula, whole, parts, replace(dropped, values=values))
        warn_of_dropped_rows(missing, columns)

    @classmethod
    def restored(  # type: ignore[override]
        cls,
        formula: JointFormula,
        kinds: Sequence[ResponseKind],
        data: pd.DataFrame,
        learned: Sequence[Learned],
        dropped: Dropped,
    ) -> Self:
        parts = [
            Encoder.restored(part, kind, data[_is_in(part, data)], own, Dropped() if part.response.subset else dropped)
            for part, kind, own in zip(formula.parts, kinds, learned, strict=True)
        ]
        encoder = object.__new__(cls)
        encoder._join(formula, data, parts, dropped)
        return encoder

    @property
    def parts(self) -> tuple[Encoder, ...]:
        return self._parts

    @property
    def data2(self) -> dict[str, pd.DataFrame]:
        return {name: matrix for part in self.parts for name, matrix in part.data2.items()}

    def relearned(self, change: Callable[[State], State]) -> Self:
        learned = [part.learned._replace(terms=change(part.learned.terms)) for part in self.parts]
        return self.restored(
            self.formula, [part.response_kind for part in self.parts], self.data, learned, self.dropped
        )

    def rejoined(self) -> Design:
        """The design, from those that the parts have now."""
        pairs = [(part.design, _is_in(part.formula, self.data)) for part in self.parts]
        self.design = _joined(pairs, self.data.index)
        return self.design

    def encode(
        self,
        newdata: Table,
        *,
        response: bool = False,
        groups: bool = True,
        new_levels: Literal["error", "sample"] = "error",
        as_measured: bool = False,
    ) -> Design:
        table, pairs = as_table(newdata, "newdata"), []
        for part in self.parts:
            is_in = _is_in(part.formula, table)
            own = table[is_in] if is_in.any() else part.data.iloc[:1]
            options: dict[str, Any] = {"groups": groups, "new_levels": new_levels, "as_measured": as_measured}
            pairs.append((part.encode(own, response=response, **options), is_in))
        return _joined(pairs, table.index)

    def __reduce__(self) -> tuple[Any, ...]:
        kinds, learned = zip(*((part.response_kind, part.learned) for part in self.parts), strict=True)
        return self.restored, (self.formula, kinds, self.data, learned, self.dropped)

    def _join(self, formula: JointFormula, data: pd.DataFrame, parts: Sequence[Encoder], dropped: Dropped) -> None:
        self.formula, self.data, self._parts, self.dropped = formula, data, tuple(parts), dropped

        def union(attribute: str, of: Iterable[Encoder] = parts) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for part in of for name in getattr(part, attribute)))

        self.predictor_columns, self.group_columns = union("predictor_columns"), union("group_columns")
        self.response_columns, self.used_columns = union("response_columns"), tuple(data.columns)
        self.measurement_columns, self.observed_columns = union("measurement_columns"), union("observed_columns")
        self.required_columns = union("required_columns", (part for part in parts if not part.formula.response.subset))
        self.optional_columns = tuple(name for name in self.used_columns if name not in self.required_columns)
        self.rejoined()


def _is_in(formula: Formula, table: pd.DataFrame, *, allow_none: bool = True) -> np.ndarray:
    if (node := formula.response.subset) is None:
        return np.ones(len(table), bool)
    scope = Interpreter(
        select_columns(table, [name for name in columns_in(node) if name != "pi" or name in table]), FUNCTIONS
    )
    flags = scope.numbers(node)
    scope.require((flags == 0) | (flags == 1), node.text, flags, "TRUE or FALSE, or 1 or 0")
    if not (allow_none or flags.any()):
        raise DataError(f"subset({node.text}) leaves no complete rows for {listing([formula.name])}. Check its column.")
    return flags == 1


def _shared_levels(formula: JointFormula, table: pd.DataFrame) -> State:
    """Effects that are correlated across responses need the same levels in all of them."""
    state: State = {}
    for group in (group for each in formula.predictors for group in each.groups if group.options.shared_as):
        names = [name for node in group.options.members or group.factors for name in columns_in(node)]
        learn_levels(group, scope := Interpreter(table[~missing_in(table, names)[0]], FUNCTIONS))
        state |= scope.state
    return state


def _joined(pairs: Sequence[tuple[Design, np.ndarray]], labels: pd.Index) -> Design:
    """Each design is of the rows that its mask picks. In the others, its first row stands in, with no weight."""
    responses, predictors = [], []
    latents: dict[str, Predictor] = {}
    for design, is_in in pairs:
        whole = design if is_in.all() else design.take(np.where(is_in, np.cumsum(is_in) - 1, 0))
        response = whole.response if is_in.all() else _outside(whole.response, is_in)
        responses.append(response)
        predictors += [replace(each, parameter=each.label) for each in whole.predictors if each.owner == response.label]
        latents |= {each.parameter: each for each in whole.predictors if each.is_latent}
    return Design(tuple(responses), (*predictors, *latents.values()), labels)


def _outside(response: Response, is_in: np.ndarray) -> Response:
    weights = is_in * (1.0 if response.weights is None else response.weights)
    response = replace(response, weights=weights, is_outside=1.0 - is_in)
    if response.series is None:
        return response
    # Each stand-in is a series of its own.
    return replace(response, series=np.where(is_in, response.series, -1.0 - np.arange(len(is_in))))
