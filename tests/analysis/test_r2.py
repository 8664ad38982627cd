import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb


@pytest.mark.parametrize("groups", [True, False])
def test_the_definition_in_chunks(reading_fit, groups, monkeypatch):
    expected = reading_fit.fitted(summary=False, groups=groups)
    explained, residual = expected.var(axis=1), (reading_fit.observed - expected).var(axis=1)
    monkeypatch.setattr("torchbayes.results.summary.CHUNK_SIZE", 100_000)
    assert_allclose(tb.bayes_r2(reading_fit, groups=groups, summary=False), explained / (explained + residual))


def test_a_response_far_from_zero():
    expected, y = np.array([[0.0, 1, 2]]), np.array([0.0, 2, 4])
    assert_allclose(tb.bayes_r2(1e8 + expected, observed=1e8 + y).loc["R2", "mean"], 0.5)


def test_weights_count_as_repeated_rows():
    data = pd.DataFrame({"y": [1.0, 3, 2, 7], "x": [0, 1, 2, 3], "w": [1, 3, 0, 2]})
    fit = tb.Regression("y | weights(w) ~ x", data, priors={"b": "normal(0, 1)"}).sample_prior(draws=9, seed=1)
    repeated = data.loc[data.index.repeat(data["w"])]
    expected = tb.bayes_r2(fit.fitted(repeated, summary=False), observed=repeated["y"])
    assert_allclose(tb.bayes_r2(fit), expected)


def test_what_has_no_r2(pyro_fit):
    ordinal = tb.Regression("y ~ 1", pd.DataFrame({"y": [1, 2, 3]}), family="cumulative").sample_prior(seed=1)
    for fit, cause in [(ordinal, "no variance"), (pyro_fit, "observed=y"), (np.ones((3, 2)), "observed=")]:
        with pytest.raises(tb.InputError, match=cause):
            tb.bayes_r2(fit)


def test_a_series_of_responses_is_matched_to_labelled_columns():
    expected, y = pd.DataFrame([[0.0, 1, 2]], columns=list("abc")), pd.Series([4.0, 0, 2], list("cab"))
    assert tb.bayes_r2(expected, observed=y, summary=False) == pytest.approx(0.5)
