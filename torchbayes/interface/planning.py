"""A model of a design that has no response yet. It can only simulate one, and be updated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import DataError
from torchbayes.families import Family
from torchbayes.families.intervals import inner_value
from torchbayes.formula import Encoder, parse_formula
from torchbayes.model import Program, build_program


def has_no_response(formula: str | Sequence[str], data: pd.DataFrame) -> bool:
    """Whether the response's columns are there, but empty. One that is not there is more likely to be misspelt."""
    names = parse_formula(formula).response.value_columns
    return all(name in data for name in names) and bool(data[names].isna().all(axis=None))


@dataclass(frozen=True, eq=False)
class Plan:
    """What the user gave, beside the data."""

    formula: str | Sequence[str]
    family: Family
    priors: Mapping[str, object]
    data2: Mapping[str, pd.DataFrame]

    @classmethod
    def of(cls, program: Program) -> "Plan":
        return cls(program.encoder.formula.texts, program.family, program.user_priors, program.encoder.data2)

    def __str__(self) -> str:
        return f"A {self.family.name} model with no response yet: {'; '.join(parse_formula(self.formula).texts)}"

    def refusal(self) -> DataError:
        return DataError(
            f"No rows are left: the response {parse_formula(self.formula).response.value.text!r} is missing in all of "
            "them. Fill it in, or draw one with model.simulate(values) and pass that to model.update(data=...)."
        )

    def stand_in(self, data: pd.DataFrame, values: Any) -> tuple[Program, pd.DataFrame]:
        """The model of a made-up response, and its table. A simulation reads neither that response nor the priors."""
        family, formula = self.family, parse_formula(self.formula)
        if family.shares:
            raise DataError(f"The {family.name} family takes its knots from the response. Simulate from real times.")
        left = formula.response
        others = [name for name in left.observed_columns if name in data and data[name].isna().all()]
        table = data.assign(**dict.fromkeys(others, 0) | self._made_up(data, left.value_columns, values))
        if family.response_kind in ("numeric", "columns") and family.name != "dirichlet":
            encoder = Encoder(formula, table, response_kind=family.response_kind, data2=self.data2)
            kept = np.delete(np.arange(len(table)), encoder.dropped_positions)
            table.iloc[kept, table.columns.get_indexer(left.value_columns)] = _allowed(encoder)
        # Flat priors would be checked against the made-up response.
        owners = ["", *(f"_{each.parameter}" for each in formula.predictors)]
        proper = {f"{key}{owner}": "normal(0, 1)" for owner in owners for key in ("b", "Intercept")}
        return build_program(
            self.formula, table, family=family, priors=proper | dict(self.priors), inherited=True, data2=self.data2
        ), table

    def _made_up(self, data: pd.DataFrame, names: list[str], values: Any) -> dict[str, Any]:
        family, column, turns = self.family, data[names[0]], np.arange(len(data))
        if isinstance(column.dtype, pd.CategoricalDtype) and len(column.cat.categories):
            return {names[0]: pd.Categorical.from_codes(turns % len(column.cat.categories), dtype=column.dtype)}
        if family.response_kind == "binary":
            return {names[0]: turns % 2}
        if family.response_kind == "ordinal":
            found = (
                re.fullmatch(r"(?:b_)?Intercept\[(?:.*,)?(\d+)\]", str(name))
                for name in getattr(values, "keys", list)()
            )
            return {names[0]: 1 + turns % (1 + max((int(each[1]) for each in found if each), default=1))}
        if family.response_kind == "categorical":
            raise DataError(
                f"{names[0]!r} has no categories. Fill it with pd.Categorical([None] * len(data), categories)."
            )
        if family.has_columns:
            return dict.fromkeys(names, 1 / len(names))
        return {
            names[0]: turns % 3.0 if family.discrete else 2.0 * (inner_value(family) or 1) * (0.4 + 0.1 * (turns % 3))
        }


def _allowed(encoder: Encoder) -> np.ndarray:
    """(row, column): the made-up response, within each row's trials and bounds."""
    response = encoder.design.response
    values = encoder.data[encoder.formula.response.value_columns].to_numpy(float)
    if values.shape[1] > 1:
        return np.diff(np.floor(np.linspace(0, response.known, values.shape[1] + 1, axis=1)))
    for bound, within in ((response.trials, np.minimum), (response.ub, np.minimum), (response.lb, np.maximum)):
        values = values if bound is None else within(values, bound[:, None])
    return values
