"""`y ~ .`: a dot among the terms stands for every column that the formulas' left sides do not read."""

import re
from collections.abc import Sequence

import pandas as pd

from torchbayes.errors import FormulaError
from torchbayes.formula.joint import parse_model
from torchbayes.formula.syntax import Name

# Text in quotes or backticks, which is kept, or a dot that is a whole name.
_DOT = re.compile(r"""(`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?<![\w.])\.(?![\w.])""")


def without_dots(formula: str | Sequence[str], data: object) -> str | Sequence[str]:
    """With the columns written out, as brms keeps it. So the model does not change with the table's other columns."""
    texts = [formula] if isinstance(formula, str) else formula
    if not (
        isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts) and isinstance(data, pd.DataFrame)
    ):
        return formula
    if not any(found[1] is None for text in texts for found in _DOT.finditer(text)):
        return formula
    sides = [f"{text.partition('~')[0]} ~ 1" for text in texts if "~" in text]
    lefts = [part.response for part in parse_model(sides, is_response=data.__contains__).parts]
    read = {
        name
        for left in lefts
        for name in (*left.value_columns, *left.observed_columns, *left.upper_columns, *left.predictor_columns)
    } | {name for left in lefts for name in (*left.optional_columns, *left.subset_columns)}
    if not (names := [Name(str(name), str(name)).source for name in data.columns if name not in read]):
        raise FormulaError("'.' stands for the other columns, and the data have none. Write 1 for an intercept alone.")
    return [_DOT.sub(lambda found: found[1] or f"({' + '.join(names)})", text) for text in texts]
