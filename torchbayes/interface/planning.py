"""A model of a design that has no response yet. It can only simulate one, and be updated."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import DataError
from torchbayes.families import Family
from torchbayes.families.hazards import Cox
from torchbayes.families.intervals import inner_value
from torchbayes.formula import Encoder
from torchbayes.formula.learned import key_text
from torchbayes.formula.syntax import Name
from torchbayes.model import Program
from torchbayes.model.program import assemble
from torchbayes.model.specification import Specification
from torchbayes.parameters.entries import STANDARD_NORMAL
from torchbayes.priors import Prior

_OF_ITS_KIND = ("is factor(", "levels(", "contrasts(", "stand-in(", "unknown(")


def has_no_response(specification: Specification, data: pd.DataFrame) -> bool:
    """Whether the responses' columns are there, but empty. One that is not there is more likely to be misspelt."""
    names = [name for part in specification.formula.parts for name in part.response.value_columns]
    return all(name in data and data[name].isna().to_numpy().all() for name in names)


@dataclass(frozen=True, eq=False)
class Plan:
    """What the user gave, beside the data."""

    specification: Specification
    priors: Mapping[str, Prior]
    data2: Mapping[str, pd.DataFrame]

    @classmethod
    def of(cls, program: Program) -> "Plan":
        return cls(program.specification, program.user_priors, program.encoder.data2)

    def __str__(self) -> str:
        families = " and ".join(dict.fromkeys(each.name for each in self.specification.families))
        return f"A {families} model with no response yet: {'; '.join(self.specification.formula.texts)}"

    def refusal(self) -> DataError:
        return DataError(
            f"No rows are left: the response {self.specification.formula.parts[0].response.value.text!r} is missing in "
            "all of them. Fill it in, or draw one with model.simulate(values) and pass that to model.update(data=...)."
        )

    def stand_in(self, data: pd.DataFrame, values: Any) -> tuple[Program, pd.DataFrame]:
        """The model of made-up responses, and its table. A simulation reads neither those responses nor the priors."""
        specification, table = self.specification, data
        pairs = list(zip(specification.formula.parts, specification.families, strict=True))
        for formula, family in pairs:
            if isinstance(family, Cox):
                raise DataError(
                    f"The {family.name} family takes its knots from the response. Simulate from real times."
                )
            left = formula.response
            others = [name for name in left.observed_columns if name in data and data[name].isna().all()]
            table = table.assign(**dict.fromkeys(others, 0) | self._made_up(family, data, left.value_columns, values))
        for formula, family in pairs:
            if family.response_kind in ("numeric", "columns") and family.name != "dirichlet":
                encoder = Encoder(formula, table, response_kind=family.response_kind, data2=self.data2)
                kept = np.delete(np.arange(len(table)), encoder.dropped_positions)
                table.iloc[kept, table.columns.get_indexer(formula.response.value_columns)] = _allowed(encoder)
        # Flat priors would be checked against the made-up response.
        encoder = specification.encoder(table, data2=self.data2)
        _check_learned_nothing_made_up(encoder)
        owners = ["", *(f"_{each.label}" for each in encoder.design.predictors)]
        proper = {f"{key}{owner}": STANDARD_NORMAL for owner in owners for key in ("b", "Intercept")}
        return assemble(specification, encoder, proper | dict(self.priors), inherited=True), table

    def _made_up(self, family: Family, data: pd.DataFrame, names: list[str], values: Any) -> dict[str, Any]:
        column, turns = data[names[0]], np.arange(len(data))
        if isinstance(column.dtype, pd.CategoricalDtype) and len(column.cat.categories):
            return {names[0]: pd.Categorical.from_codes(turns % len(column.cat.categories), dtype=column.dtype)}
        if family.response_kind == "binary":
            return {names[0]: turns % 2}
        if family.response_kind == "ordinal":
            found = (
                re.fullmatch(r"(?:b_)?(?:\w+_)?Intercept(?:_\w+)?\[(?:.*,)?(\d+)\]", str(name))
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


def _check_learned_nothing_made_up(encoder: Encoder) -> None:
    """A response can be a predictor of another. Its kind and its levels are known, but not its mean or range."""
    names = [name for part in encoder.formula.parts for name in part.response.value_columns]
    learned = [key for part in encoder.parts for key in part.learned.terms if not key.startswith(_OF_ITS_KIND)]
    if used := [name for name in names if any(key_text(Name(name, name)) in key for key in learned)]:
        raise DataError(
            f"A term such as scale() or s() learns from {used[0]!r}, which has no values yet. Write the transformation "
            f"with fixed numbers, as in I(({used[0]} - 50) / 10)."
        )


def _allowed(encoder: Encoder) -> np.ndarray:
    """(row, column): the made-up response, within each row's trials and bounds."""
    response = encoder.design.response
    values = encoder.data[encoder.formula.response.value_columns].to_numpy(float)
    if values.shape[1] > 1:
        return np.diff(np.floor(np.linspace(0, response.known, values.shape[1] + 1, axis=1)))
    for bound, within in ((response.trials, np.minimum), (response.ub, np.minimum), (response.lb, np.maximum)):
        values = values if bound is None else within(values, bound[:, None])
    return values
