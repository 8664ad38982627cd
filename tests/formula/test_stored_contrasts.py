"""Contrasts from an R file. R wrote the fixture, and FROM_R holds the columns of its `model.matrix`."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from torchbayes.errors import DataError, DataWarning
from torchbayes.readers import read_table

FROM_R = {
    "plain": {"plainmid": [0, 1, 0], "plainhi": [0, 0, 1]},
    "sum": {"sum1": [1, 0, -1], "sum2": [0, 1, -1]},
    "named": {"namedup": [-0.5, 0.5, 0], "namedtop": [-0.5, 0, 0.5]},
    "fewer": {"fewer1": [-1, 0, 1]},
    "helmert": {"helmert1": [-1, 1, 0], "helmert2": [-1, -1, 2]},
    "sas": {"saslo": [1, 0, 0], "sasmid": [0, 1, 0]},
    "base": {"base1": [1, 0, 0], "base3": [0, 0, 1]},
    "half": {"half1": [-0.5, 0.5, -0.5]},
    "ord": {"ordmid": [0, 1, 0], "ordhi": [0, 0, 1]},
    "poly": {"poly.L": [-0.7071068, 0, 0.7071068], "poly.Q": [0.4082483, -0.8164966, 0.4082483]},
    "blank": {"blanka": [-1, 1, 0], "blank": [-1, 0, 1]},
    "other": {"othermid-lo": [-2 / 3, 1 / 3, 1 / 3], "otherhi-mid": [-1 / 3, -1 / 3, 2 / 3]},
    "as.factor(sum)": {"as.factor(sum)1": [1, 0, -1], "as.factor(sum)2": [0, 1, -1]},
    "factor(sum)": {"factor(sum)mid": [0, 1, 0], "factor(sum)hi": [0, 0, 1]},
    "relevel(sum, 'mid')": {"relevel(sum, 'mid')lo": [1, 0, 0], "relevel(sum, 'mid')hi": [0, 0, 1]},
    "0 + sum": {"sumlo": [1, 0, 0], "summid": [0, 1, 0], "sumhi": [0, 0, 1]},
    "half * fewer": {"half1": [-0.5, 0.5, -0.5], "fewer1": [-1, 0, 1], "half1:fewer1": [0.5, 0, -0.5]},
}


@pytest.fixture
def data():
    return read_table(Path(__file__).parents[1] / "fixtures" / "contrasts.rds")


@pytest.mark.parametrize("terms", FROM_R)
def test_the_columns_are_those_of_r_also_for_new_data_as_plain_text(encoder, data, terms):
    fitted = encoder(f"y ~ {terms}", data)
    new = pd.DataFrame(data[:3].to_dict("list"))
    for design in fitted.design, fitted.encode(new), pickle.loads(pickle.dumps(fitted)).design:
        mu = design.predictors[0]
        assert mu.coefficients == tuple(FROM_R[terms])
        assert_allclose(mu.matrix[:3].T, list(FROM_R[terms].values()), atol=1e-7)


def test_they_reach_group_slopes_and_outlive_filters(encoder, data):
    subset = data.query("y < 7").assign(g=[1, 1, 2, 2, 2])
    term = encoder("y ~ (half | g)", subset).design.predictors[0].groups[0]
    assert (term.coefficients, term.matrix[:2, 1].tolist()) == (("Intercept", "half1"), [-0.5, 0.5])


@pytest.mark.parametrize("name", ["sum", "helmert"])
def test_they_lapse_with_a_warning_when_a_level_has_no_rows(encoder, data, name):
    with pytest.warns(DataWarning, match=f"contrasts stored for '{name}' are not used"):
        design = encoder(f"y ~ {name}", data[data[name] != "hi"]).design
    assert design.predictors[0].coefficients == (f"{name}mid",)


def test_an_unknown_r_function_is_an_error_that_the_formula_can_mend(encoder, data):
    data.attrs["contrasts"]["other"]["coding"] = "equalprior"
    with pytest.raises(DataError, match=r"'equalprior'.*C\(f, sum\)"):
        encoder("y ~ other", data)
    assert encoder("y ~ C(other, sum)", data).design.predictors[0].matrix[2].tolist() == [-1, -1]


@pytest.mark.parametrize("entry", [None, {"levels": ["a", "b"]}, {"levels": ["a", "b"], "coding": {"d": [1, 2, 3]}}])
def test_malformed_contrasts_are_an_error(encoder, data, entry):
    data.attrs["contrasts"]["half"] = entry
    with pytest.raises(DataError, match="Cannot read the contrasts of 'half'"):
        encoder("y ~ half", data)


@pytest.mark.parametrize(
    ("coding", "names"),
    [
        ([[-1, 2], [1, 0], [0, 3]], ("plain1", "plain2")),
        (pd.DataFrame({"u": [0, -1, 1], "v": [3, 2, 0]}, index=["hi", "lo", "mid"]), ("plainu", "plainv")),
    ],
)
def test_a_matrix_can_be_stored_by_rows_or_by_labels(encoder, data, coding, names):
    data.attrs["contrasts"]["plain"] = {"levels": ["lo", "mid", "hi"], "coding": coding}
    mu = encoder("y ~ plain", data).design.predictors[0]
    assert (mu.coefficients, mu.matrix[:3].tolist()) == (names, [[-1, 2], [1, 0], [0, 3]])
