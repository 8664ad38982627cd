"""Marginal quantities with their labels: as a table of estimates, or as draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.result import CaptionedFrame
from torchbayes.formula.factors import label_of
from torchbayes.numerics.arrays import Floats
from torchbayes.results.summary import ESTIMATES, estimates


def labelled(
    expectation: Expectation, draws: Floats, labels: pd.DataFrame, clauses: Sequence[str], *, summary: bool, prob: float
) -> CaptionedFrame:
    """`draws` are (draw, cell), and then category. `labels` has a row for each cell. `clauses` make the caption."""
    if draws.ndim == 3:
        labels = crossed(labels, pd.DataFrame({expectation.category_kind: expectation.categories}))
    index = pd.MultiIndex.from_frame(labels) if labels.shape[1] > 1 else pd.Index(labels.iloc[:, 0])
    flat, caption = draws.reshape(len(draws), -1), "; ".join(clauses) + "."
    if summary:
        return CaptionedFrame.of(pd.DataFrame(estimates(flat.T, prob), index, ESTIMATES), caption)
    chains = map(range, expectation.fit.posterior.values.shape[:2])
    names = index if index.nlevels == 1 else [", ".join(map(label_of, each)) for each in index]
    return CaptionedFrame.of(
        pd.DataFrame(flat, pd.MultiIndex.from_product(chains, names=["chain", "draw"]), names), caption
    )


def crossed(slow: pd.DataFrame, fast: pd.DataFrame) -> pd.DataFrame:
    """Each row of the first table with each of the second. Either may have one row and no columns."""
    places = np.divmod(np.arange(len(slow) * len(fast)), len(fast))
    return pd.concat(
        [each.iloc[own].reset_index(drop=True) for each, own in zip((slow, fast), places, strict=True)], axis=1
    )


def level_name(column: str, value: Any) -> str:
    """A number alone could be taken for a quantity, so it follows its column's name, as in emmeans.

    >>> level_name("arm", "drug"), level_name("dose", 2.0)
    ('drug', 'dose2')
    """
    return value if isinstance(value, str) else f"{column}{label_of(value)}"
