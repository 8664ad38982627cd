import numpy as np
import pandas as pd
import pytest

from torchbayes.formula import Encoder, parse_formula


@pytest.fixture(scope="session")
def encoder():
    """Builds an encoder from a formula's text and a frame, or the columns of one."""

    def build(formula, data, kind="numeric"):
        frame = pd.DataFrame(data) if isinstance(data, dict) else data
        return Encoder(parse_formula(formula), frame, response_kind=kind)

    return build


@pytest.fixture(scope="session")
def columns(encoder):
    """The population-level columns of `y ~ terms`, by name."""

    def build(terms, data):
        predictor = encoder(f"y ~ {terms}", pd.DataFrame(data).assign(y=0.0)).design.predictors[0]
        return dict(zip(predictor.coefficients, predictor.matrix.T.tolist(), strict=True))

    return build


@pytest.fixture(scope="session")
def table():
    """24 rows with a column of each kind. Tests must not change it."""
    row = np.arange(24)
    return pd.DataFrame(
        {
            "y": np.cos(row),
            "x": 1 + (row * 7 % 11) / 4,
            "z": (row * 5 % 13) - 6.5,
            "n": row % 5 + 1,
            "a": np.array(["p", "q"])[row % 2],
            "b": np.array(["u", "v", "w"])[row % 3],
            "o": pd.Categorical.from_codes(row // 2 % 4, ["low", "mid", "high", "top"], ordered=True),
            "flag": row % 7 < 3,
            "g": 8 + row // 6,
        },
        index=pd.Index(100 + row),
    )


@pytest.fixture(scope="session")
def assert_same_design():
    def flatten(item):
        if isinstance(item, tuple):
            return [flatten(part) for part in item]
        if isinstance(item, pd.Index):
            return item.tolist()
        if hasattr(item, "__dataclass_fields__"):
            return {name: flatten(value) for name, value in vars(item).items()}
        return item

    return lambda actual, expected: np.testing.assert_equal(flatten(actual), flatten(expected))
