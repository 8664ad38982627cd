"""A saved fit holds what its formula learned from the data, and learns nothing when it is opened."""

import json
import pickle
import shutil
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import torchbayes as tb
from torchbayes.formula import factors, functions
from torchbayes.formula.learned import Learned, key_text
from torchbayes.formula.syntax import parse
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.learned import write_learned

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DataWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
NORMAL = {"b": "normal(0, 1)"}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(3, 2, 24), "z": rng.gamma(2, 1, 24), "y": rng.normal(size=24)})
    table = table.assign(f=list("abc") * 8, g=list("pq") * 12, h=list("uuvv") * 6, said=["no", "yes", "yes"] * 8)
    table.loc[[2, 9], "y"] = np.nan
    return table


def saved(fit, folder):
    fit.save(folder / "fit.nc")
    return folder / "fit.nc"


def linear(fit, rows):
    return fit.fitted(rows, scale="linear", summary=False)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ scale(x) + I(z / sd(z) - mean(z)) + offset(z / sd(z))", "gaussian"),
        ("scale(y) ~ poly(x, 3)", "gaussian"),
        ("y ~ ns(x, 3) + bs(z, 4, Boundary.knots = c(0, 20))", "gaussian"),
        ("y ~ C(f, sdif) + C(g, c(-0.5, 0.5))", "gaussian"),
        ("y ~ f + C(g, sum) + relevel(h, 2)", "gaussian"),
        ("y ~ (scale(x) | f) + (1 | g:h)", "gaussian"),
        ("said ~ x", "bernoulli"),
        ("ordered(f) ~ x", "cumulative"),
    ],
)
def test_a_fit_predicts_the_same_where_learning_would_now_differ(formula, family, data, tmp_path, monkeypatch):
    model = tb.Regression(formula, data, family, priors=NORMAL if "|" not in formula else None)
    fit, rows = model.sample_prior(draws=4, seed=1), data[3:8]
    path, pickled = saved(fit, tmp_path), pickle.dumps(fit)
    expected = linear(fit, rows), fit.log_lik(), fit.log_lik(rows)

    monkeypatch.setattr(functions, "_root_mean_square", lambda x: 7.0)
    monkeypatch.setattr(functions, "_to_summarise", lambda scope, x: scope.numbers(x)[::2])
    monkeypatch.setattr(factors, "_alphabetical", lambda label: -ord(label[0]))
    relearned = model.update().sample_prior(draws=4, seed=1)
    assert not np.allclose(relearned.log_lik(), expected[1])
    for again in tb.load(path), pickle.loads(pickled):
        assert list(again.draws()) == list(fit.draws())
        assert_equal((linear(again, rows), again.log_lik(), again.log_lik(rows)), expected)


VALUES = {
    "numbers": (1, 2**70, 0.1, float("inf"), True, None, np.float32(0.1), np.int8(3), np.True_),
    "nested": ("a", ("b", ()), ["c", 1.0], {1: "one", ("a", 2): {"x": 2.5}}),
    "arrays": (np.eye(3)[:, ::2].T, np.array(2.5), np.empty((0, 2)), np.array([True, False]), np.arange(3, dtype="u1")),
    "texts": (np.array([["a", "\0"], ["日本", ""]], dtype=object),),
}


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_a_new_function_is_saved_with_no_further_code(values, data, tmp_path, monkeypatch):
    signs, seen = iter([1, -1]), []

    def rotated(scope, x):
        basis, extra = scope.learn(("rotated", x), lambda: (next(signs) * np.array([[0.6, 0.8]]), values))
        seen.append(extra)
        return np.sin(scope.numbers(x)[:, None] @ basis)

    monkeypatch.setitem(functions.FUNCTIONS, "rotated", rotated)
    fit = tb.Regression("y ~ rotated(x)", data, priors=NORMAL).sample_prior(draws=4, seed=1)
    assert_array_equal(linear(fit, data), linear(tb.load(saved(fit, tmp_path)), data))
    assert seen[-1] is not values
    assert repr(seen[-1]) == repr(values)


def test_a_value_that_a_file_cannot_hold_is_refused_and_not_kept_as_text():
    with pytest.raises(TypeError, match="Path, which a file cannot hold"):
        write_learned(ArrayStore(), Learned({}, {"key": (1, Path())}))


def test_keys_tell_expressions_apart_but_not_their_spacing():
    texts = ["a + b", "`a + b`", "'a + b'", "(a + b)", "a + (b)", "-a^2", "(-a)^2", "1", "TRUE", "`TRUE`", "'1'"]
    texts += ["f(a, b)", "f(a, b = b)", r"f(`a\`, \`b`)", "0.1", "0.1000000001"]
    assert len({key_text(parse(text)) for text in texts}) == len(texts)
    assert key_text(parse("f(`a`+1.0,b='c')")) == key_text(parse('f(a + 1, b = "c")'))


def test_a_binary_response_of_dates_comes_back(tmp_path):
    data = pd.DataFrame({"y": pd.Categorical(pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01"]))})
    fit = tb.Regression("y ~ 1", data, "bernoulli").sample_prior(draws=3)
    assert tb.load(saved(fit, tmp_path)).observed.tolist() == [0, 1, 0]


def test_a_file_of_format_2_has_the_priors_coding_and_predictions_that_it_had():
    """Its weights and dropped rows also hold the centring to the plain mean of the kept rows."""
    fit, expected = tb.load(FIXTURES / "format2_regression.nc"), json.loads((FIXTURES / "format2.json").read_text())
    assert fit.draws().iloc[-1].to_dict() == expected["last_draw"]
    assert tb.Regression.from_program(fit.program).prior_summary().to_dict("index") == expected["priors"]
    assert fit.program.encoder.dropped_positions.tolist() == [3, 17]
    assert_allclose(linear(fit, pd.DataFrame(expected["new"]))[-1], expected["linear"], rtol=1e-10)
    assert_allclose(fit.log_lik()[-1], expected["log_lik"], rtol=1e-10)


SCALE, LEVELS, GROUP = "scale(`x`, TRUE, TRUE)", "levels(`named`)", "group(`g`, `h`)"
DAMAGE = {
    "a lost entry": lambda terms: terms.pop(SCALE),
    "nothing learned": lambda terms: terms.clear(),
    "another centre": lambda terms: terms.update({SCALE: [0.5, terms[SCALE][1]]}),
    "no spread": lambda terms: terms.update({SCALE: [0.5, 0]}),
    "not a number": lambda terms: terms.update({SCALE: [float("nan"), 1]}),
    "text for numbers": lambda terms: terms.update({SCALE: ["a", "b"]}),
    "an unknown type": lambda terms: terms.update({SCALE: {"pickle": "gARLAS4="}}),
    "a scalar object": lambda terms: terms.update({SCALE: [{"scalar": 1, "dtype": "O"}, 1]}),
    "deep nesting": lambda terms: terms.update({SCALE: json.loads("[" * 400 + "]" * 400)}),
    "levels in another order": lambda terms: terms[LEVELS]["factor"]["levels"].reverse(),
    "a level too many": lambda terms: terms[LEVELS]["factor"]["levels"].append("more"),
    "a level twice": lambda terms: terms[GROUP][1][0]["factor"]["levels"].append("p"),
    "unknown contrasts": lambda terms: terms[GROUP][1][0]["factor"].update(contrasts="eval"),
    "an unknown field": lambda terms: terms[LEVELS]["factor"].update({"__class__": "dict"}),
    "a lost label": lambda terms: terms[GROUP][0].pop(),
    "swapped labels": lambda terms: terms[GROUP][0].reverse(),
    "a huge shape": lambda terms: terms[GROUP][2].update(shape=[10**9, 10**9]),
    "an array of objects": lambda terms: terms[GROUP][2]["array"].update(dtype="object"),
    "an absent array": lambda terms: terms[GROUP][2]["array"].update(path="learned/absent"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_state_is_refused(damage, tmp_path):
    path = shutil.copy(FIXTURES / "format2_regression.nc", tmp_path)
    with h5netcdf.File(path, "r+") as file:
        manifest = json.loads(file.attrs["manifest"])
        damage(manifest["regression"]["learned"]["terms"])
        file.attrs["manifest"] = json.dumps(manifest)
    with pytest.raises(tb.FitFileError, match="Cannot load"):
        tb.load(path)


def test_a_file_of_format_1_is_refused_where_its_learning_cannot_be_repeated(tmp_path, monkeypatch):
    old = FIXTURES / "format1_regression.nc"
    fit = tb.load(old)
    path = saved(fit, tmp_path)
    monkeypatch.setattr(functions, "_root_mean_square", lambda x: 7.0)
    with pytest.raises(tb.FitFileError, match="design matrix"):
        tb.load(old)
    assert_array_equal(tb.load(path).log_lik(), fit.log_lik())
