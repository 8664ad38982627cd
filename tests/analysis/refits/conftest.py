import numpy as np
import pandas as pd
import pytest

import torchbayes as tb


@pytest.fixture(scope="session")
def data():
    rng = np.random.default_rng(1)
    x, g = rng.normal(3, 1, size=24), np.arange(24) // 4
    y = 0.5 * x + rng.normal(size=6)[g] + rng.normal(size=24)
    return pd.DataFrame({"y": y, "x": x, "g": g, "s": 1.0}, index=list("abc") * 8)


@pytest.fixture(scope="session")
def conjugate(data):
    """A known noise and normal priors, so everything has a closed form."""
    return tb.LinearRegression("y | se(s) ~ x", data, priors={"Intercept": "normal(0, 2)", "b": "normal(0, 1)"})
