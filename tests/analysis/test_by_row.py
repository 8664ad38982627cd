import numpy as np
import pandas as pd
import pytest

import torchbayes as tb
from torchbayes.analysis.by_row import values_by_row

STACKED = pd.Series(list("abcdef"), [0, 1, 2, 0, 1, 2])  # As `pd.concat` leaves a table.
PAIRS = pd.MultiIndex.from_product([[1, 2], ["p", "q"]])


@pytest.mark.parametrize(
    ("given", "labels", "dropped", "expected"),
    [
        (pd.Series(list("abc"), [2, 0, 1]), [0, 1, 2], [], "bca"),
        (pd.Series(["a", None, "c", "d"], [3, 1, 0, 2]), [0, 2, 3], [1], "cda"),
        (pd.Series(list("abcd"), [0, 9, 9, 1]), [1, 0], [], "da"),
        (pd.Series(list("abcd"), PAIRS), PAIRS[::-1], [], "dcba"),
        (STACKED, STACKED.index, [], "abcdef"),
        (STACKED, [0, 2, 0, 1], [1, 5], "acde"),
        (pd.Series(list("ab"), ["t", "s"]), list("sstt"), [], "bbaa"),
        (pd.Series(list("abab"), list("tsts")), list("sstt"), [], "bbaa"),
        (list("abc"), [7, 5, 6], [1], "abc"),
        (np.array(["a", None, "c", "d"]), [7, 5, 6], [1], "acd"),
    ],
)
def test_each_row_gets_its_own_value(given, labels, dropped, expected):
    labels = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    found = values_by_row("folds", given, labels, dropped=dropped)
    assert "".join(found) == expected
    assert found.index.equals(labels)


@pytest.mark.parametrize(
    ("given", "labels", "message"),
    [
        (pd.Series(list("abc")), pd.Index([1, 2, 3]), "lacks 3.*to_numpy"),
        (STACKED.iloc[::-1], STACKED.index, "several rows"),
        (STACKED.reset_index(drop=True), STACKED.index, "several rows"),
        (pd.Series(list("abcd")), PAIRS, "other levels"),
        (pd.Series(["a", None], [1, 0]), pd.RangeIndex(2), "missing value.*rows 0"),
        (["a"], pd.RangeIndex(2), "each of the 2 rows.*it has 1"),
        (np.ones((2, 1)), pd.RangeIndex(2), "flat array"),
        ("ab", pd.RangeIndex(2), "as a list"),
    ],
)
def test_what_cannot_be_matched_is_refused(given, labels, message):
    with pytest.raises(tb.InputError, match=message):
        values_by_row("folds", given, labels)
