"""What the fitted rows say: how often each counts, and what kind of column a predictor is."""

import numpy as np
import pandas as pd

from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import DataError
from torchbayes.formula import Encoder, Floats, Integers


def counted_rows(encoder: Encoder) -> tuple[pd.DataFrame, Floats]:
    """The data and how many times each row counts. A row of weight 0 was never observed, and is left out."""
    weights = row_weights(encoder.design.response)
    return encoder.data[weights > 0], weights[weights > 0]


def whole_weights(weights: Floats) -> Integers | None:
    """The weights as counts, if they are. Counts that were worked out from shares are whole only to rounding."""
    is_whole = np.allclose(weights, weights.round(), rtol=1e-9, atol=0) and weights.sum() < 2**53
    return weights.round().astype(np.intp) if is_whole else None


def is_continuous(encoder: Encoder, column: str) -> bool:
    """Whether it is a number that takes more than two values, and could take those between them."""
    values = encoder.data[column]
    if values.dtype.kind not in "iuf" or values.nunique() <= 2:
        return False
    # Numbers that the formula makes categorical, as in `factor(period)`, have nothing between them.
    between = encoder.data.iloc[:1].assign(**{column: np.unique(values)[:2].mean()})
    try:
        encoder.encode(between, new_levels="sample")
    except DataError:
        return False
    return True
