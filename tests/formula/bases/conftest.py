import json

import pandas as pd
import pytest

from torchbayes.formula.bases import read_basis
from torchbayes.formula.functions import FUNCTIONS
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.learned import Learned
from torchbayes.formula.syntax import parse
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.learned import read_learned, write_learned


@pytest.fixture(scope="session")
def small():
    """The table that the numbers from brms are for."""
    x = [each / 3 for each in (1, 2, 4, 7, 11, 12, 15, 19, 20, 26, 27, 33)]
    return pd.DataFrame({"x": x, "z": [5, 1, 8, 2, 9, 4, 7, 3, 12, 6, 10, 11], "f": list("abb") * 4})


@pytest.fixture(scope="session")
def learn():
    """A term's columns on a table, and a function that codes other rows from what a saved fit would hold."""

    def build(term, data):
        call, scope, arrays = read_basis(parse(term)), Interpreter(pd.DataFrame(data), FUNCTIONS), ArrayStore()
        fitted = call.encode(scope)
        saved = json.loads(json.dumps(write_learned(arrays, Learned({}, scope.state))))
        state = read_learned(arrays, saved).terms
        return fitted, lambda rows: call.encode(Interpreter(pd.DataFrame(rows), FUNCTIONS, state))

    return build
