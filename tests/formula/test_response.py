import re

import numpy as np
import pandas as pd
import pytest

from torchbayes.errors import DataError


def test_a_transformed_response_keeps_its_name(encoder):
    response = encoder("log10(y) ~ 1", {"y": [1, 100]}).design.response
    assert (response.name, response.values.tolist()) == ("log10(y)", [0, 2])


@pytest.mark.parametrize(
    ("y", "levels"),
    [
        *((pd.Series([1, 0, 1]).astype(dtype), ()) for dtype in (int, float, bool, "boolean", "Int64", object, str)),
        (pd.Series([True, 0, 1.0], dtype=object), ()),
        (pd.Categorical([1, 0, 1], categories=[1, 0]), ()),
        (pd.Categorical([True, False, True], categories=[True, False]), ()),
        (["Yes", "no", "Yes"], ("no", "Yes")),
        (pd.Categorical(["hit", "miss", "hit"], categories=["miss", "unused", "hit"]), ("miss", "hit")),
    ],
)
def test_binary_responses(encoder, y, levels):
    fitted = encoder("y ~ 1", {"y": y}, "binary")
    assert (fitted.design.response.values.tolist(), fitted.design.response.levels) == ([1, 0, 1], levels)
    assert fitted.encode(fitted.data[:1], response=True).response.values.tolist() == [1]
    assert fitted.encode(fitted.data[:1]).response.levels == levels


@pytest.mark.parametrize("y", [[1, 1], [True, True], pd.Categorical(["yes"] * 2, categories=["no", "yes"])])
def test_all_ones_stay_ones(encoder, y):
    assert encoder("y ~ 1", {"y": y}, "binary").design.response.values.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("y", "values", "levels"),
    [
        ([4, 1, 2], [4, 1, 2], ("1", "2", "3", "4")),
        (pd.Categorical(["hi", "lo", "hi"], ["lo", "mid", "hi"], ordered=True), [2, 1, 2], ("lo", "hi")),
        (pd.Categorical([5, 0, 1], ordered=True), [3, 1, 2], ("0", "1", "5")),
    ],
)
def test_ordinal_responses(encoder, y, values, levels):
    fitted = encoder("y ~ 1", {"y": y}, "ordinal")
    assert (fitted.design.response.values.tolist(), fitted.design.response.levels) == (values, levels)
    again = fitted.encode(pd.DataFrame({"y": [y[0]]}), response=True).response
    assert (again.values.tolist(), again.levels) == (values[:1], levels)
    with pytest.raises(DataError, match="never saw: '9'"):
        fitted.encode(pd.DataFrame({"y": [9]}), response=True)


@pytest.mark.parametrize(
    ("kind", "y", "message"),
    [
        ("numeric", ["a", "b"], "'y' must be numbers"),
        ("binary", [1, 2], "is 2 in row 1"),
        ("binary", pd.Categorical([1, 2]), "is 2 in row 1"),
        ("binary", ["yes", "Yes", "no"], "'no', 'yes', 'Yes'"),
        ("binary", ["yes", "Yes"], "two different levels"),
        ("binary", ["yes", "yes"], "two different levels"),
        ("binary", ["1", "."], "'.' in row 1"),
        ("ordinal", ["low", "high"], "no order"),
        ("ordinal", pd.Categorical([1, 2]), "no order"),
        ("ordinal", [0, 1, 2], "is 0 in row 0"),
        ("ordinal", [1, 2.5], "is 2.5 in row 1"),
        ("ordinal", [1, 1e12], "from 1 to 1,000"),
        ("ordinal", [1, 1], "needs 2 to"),
    ],
)
def test_bad_responses(encoder, kind, y, message):
    with pytest.raises(DataError, match=re.escape(message)):
        encoder("y ~ 1", {"y": y}, kind)


def test_additions(encoder):
    data = {"y": [1, 2], "n": [0, 5], "v": [4, 9], "w": [0, 1.5]}
    response = encoder("y | se(sqrt(v), sigma = TRUE) + weights(2 * w) ~ 1", data).design.response
    assert [x.tolist() for x in (response.se, response.weights)] == [[2, 3], [0, 3]]
    assert response.se_with_sigma
    response = encoder("y | trials(10) ~ 1", data).design.response
    assert (response.trials.tolist(), response.se_with_sigma, response.weights) == ([10, 10], False, None)


@pytest.mark.parametrize("codes", [[-1, 0, 1, 2], ["left", "none", "right", "interval"], [-1.0, "none", "1", 2]])
def test_censoring_reads_upper_ends_only_for_intervals(encoder, codes):
    data = {"y": [1, 2, 3, 4], "c": codes, "up": [0, np.nan, np.inf, 6]}
    fitted = encoder("y | cens(c, up) ~ 1", data)
    for response in (fitted.design.response, fitted.encode(fitted.data, response=True).response):
        assert (response.censoring.tolist(), response.upper.tolist()) == ([-1, 0, 1, 2], [1, 2, 3, 6])


@pytest.mark.parametrize("code", ["c", "1 - event", "event == 0"])
def test_true_is_right_censored(encoder, code):
    response = encoder(f"y | cens({code}) ~ 1", {"y": [1, 2], "c": [True, False], "event": [0, 1]}).design.response
    assert (response.censoring.tolist(), response.upper.tolist()) == ([1, 0], [1, 2])


@pytest.mark.parametrize(
    ("addition", "v", "message"),
    [
        ("weights(v)", [1, -1], "'v' must be a weight .* -1 in row 'b'"),
        ("weights(v)", [0, 0], "Every weight in 'v' is 0"),
        ("trials(v)", [-1, 2.5], "'v' must be a whole number .* -1, 2.5 in rows 'a', 'b'"),
        ("se(v)", [0, 1], "'v' must be a standard error .* 0 in row 'a'"),
        ("cens(v)", [0, 3], "'v' must be a censoring code .* '3' in row 'b'"),
        ("cens(v)", ["dead", "none"], "'dead' in row 'a'"),
        ("cens(v)", [0, 2], "row 'b'.* need upper ends"),
        ("cens(2, v)", [5, 2], "'v' must be above 'y' .* 2 in row 'b'"),
        ("cens(2, v)", [5, np.nan], "'v' is missing .* row 'b'"),
    ],
)
def test_bad_additions_name_the_column_and_rows(encoder, addition, v, message):
    with pytest.raises(DataError, match=message):
        encoder(f"y | {addition} ~ 1", pd.DataFrame({"y": [1, 2], "v": v}, index=["a", "b"]))
