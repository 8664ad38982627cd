import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import torchbayes as tb

NAMES = [
    "b_a",
    "b_a:b",
    "b_log(x)",
    "b_reaction time",
    "r_g[1,x]",
    "b_km",
    "b_km/h",
    "b_Größe",
    "b_I(x>=2)",
    "b_`",
]
DRAWS = dict(zip(NAMES, np.random.default_rng(1).normal(size=(len(NAMES), 200)), strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_any_name_bare_or_in_backticks(name):
    for written in (name, "`" + name.replace("`", "\\`") + "`"):
        found = tb.hypothesis(DRAWS, f"2*{written}-b_a>0.5")
        assert_array_equal(found.draws, 2 * DRAWS[name] - DRAWS["b_a"] - 0.5)
        assert found.probability == (found.draws > 0).mean()


@pytest.mark.parametrize(("text", "odds"), [("b > 1", 3), ("b < 1", 1 / 3), ("b > 9", 0), ("b < 9", np.inf)])
def test_the_evidence_ratio_is_the_posterior_odds(text, odds):
    assert tb.hypothesis({"b": np.tile([0.0, 2, 3, 4], 25)}, text).evidence_ratio == pytest.approx(odds)


def test_functions_and_the_interval():
    found = tb.hypothesis(DRAWS, "exp(b_log(x)) <= b_km / 2", prob=0.9)
    expected = np.exp(DRAWS["b_log(x)"]) - DRAWS["b_km"] / 2
    assert found.probability == (expected <= 0).mean()
    assert_allclose([found.lower, found.upper], np.quantile(expected, [0.05, 0.95]))
    assert found.bf01 is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b_a", "one comparison"),
        ("0 < b_a < 1", "one comparison"),
        ("b_a != 0", "one comparison"),
        ("1 > 0", "names no parameter"),
        ("b_A > 0", "Did you mean 'b_a'"),
        ("mean(b_a) > 0", "nor supported"),
        ("__import__('os') > b_a", "nor supported"),
        ("log(b_a) > 0", "not finite"),
        ("b_a + " * 1000 + "1 > 0", "limit"),
        ("(" * 500 + "b_a > 0" + ")" * 500, "nested"),
        ("b_a = 0", "prior="),
        (None, "must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text(text, cause):
    with pytest.raises(tb.InputError, match=cause):
        tb.hypothesis(DRAWS, text)


WORDS = [
    *NAMES,
    *"+-*/^()<>=,`'\\:[]!&|. ",
    "0",
    "1e999",
    "exp(",
    "pmin(",
    "log(",
    "base=",
    "TRUE",
    "eval(",
    "mean(",
]
SOUP = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
ARITHMETIC = st.recursive(
    st.sampled_from([*NAMES, "0", "2"]),
    lambda part: (
        st.builds("({} {} {})".format, part, st.sampled_from("+-*/^"), part)
        | st.builds("{}({})".format, st.sampled_from(["exp", "log", "abs", "pmin", "-"]), part)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.text() | st.builds("{} {} {}".format, ARITHMETIC | SOUP, st.sampled_from("<>="), ARITHMETIC | SOUP))
def test_any_text_gives_a_result_or_our_error(text):
    try:
        with warnings.catch_warnings(action="ignore"):
            found = tb.hypothesis(DRAWS, text, prior=DRAWS if " = " in text else None)
    except tb.InputError:
        return
    assert 0 <= found.probability <= 1


@given(
    st.sampled_from(["open({}, 'w')", "eval(\"open({}, 'w')\")", "b_a.tofile({})", "np.save({}, b_a)"]),
    st.sampled_from(["{} > b_a", "b_a = exp({})", "`{}` < b_a", "log(b_a, base = {}) > 0"]),
)
def test_python_is_never_run(tmp_path_factory, call, frame):
    folder = tmp_path_factory.mktemp("hypothesis")
    with pytest.raises(tb.InputError):
        tb.hypothesis(DRAWS, frame.format(call.format(repr(str(folder / "made")))))
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("text", "weights", "value"),
    [("b_x = 0", [0, 1, 0], 0), ("2 * b_z == 0.4", [0, 0, 1], 0.2), ("b_x = b_z", [0, 1, -1], 0)],
)
def test_savage_dickey_against_the_closed_form(known_noise, text, weights, value):
    posterior = stats.norm(weights @ known_noise.mean, np.sqrt(weights @ known_noise.covariance @ weights))
    exact = posterior.pdf(value) / stats.norm(0, np.linalg.norm(weights)).pdf(value)
    found = tb.hypothesis(known_noise.model.fit_nuts(draws=20_000, seed=1, progress=False), text)
    # At 2.6 sd from the mean, the furthest here, the error is 17% from 4,000 draws, and so 4% from these.
    assert_allclose(found.bf01, exact, rtol=0.15)
    assert_allclose(found.probability, found.bf01 / (1 + found.bf01))


@pytest.mark.parametrize("value", [0, 0.1])
def test_savage_dickey_at_and_near_a_bound(value):
    data = pd.DataFrame({"y": np.random.default_rng(1).normal(size=20), "g": np.arange(20), "s": 1.0})
    model = tb.Regression("y | se(s) ~ 0 + (1 | g)", data, priors={"sd": "normal(0, 1)"})

    def likelihood(sd):
        return stats.norm(0, np.hypot(1, sd)).pdf(data["y"]).prod()

    marginal = integrate.quad(lambda sd: likelihood(sd) * stats.halfnorm.pdf(sd), 0, 6, epsabs=0)[0]
    found = tb.hypothesis(model.fit_nuts(draws=3000, seed=1, progress=False), f"sd_g__Intercept = {value}")
    assert_allclose(found.bf01, likelihood(value) / marginal, rtol=0.15)


def test_derived_draws_with_their_prior():
    noise = stats.norm.ppf(np.linspace(0, 1, 4002)[1:-1])
    found = tb.hypothesis(1 + noise, "value = 0", prior=3 * noise)
    assert_allclose(found.bf01, stats.norm.pdf(1) / stats.norm.pdf(0, scale=3), rtol=0.01)
    with pytest.warns(tb.DiagnosticWarning, match="extrapolated"):
        assert tb.hypothesis(8 + noise, "value = 0", prior=3 * noise).bf01 < 1e-6


def test_only_the_priors_behind_the_hypothesis_must_be_proper(reading_fit):
    with pytest.raises(tb.PriorError, match="flat for 'b_c_cond'\\. Set"):
        tb.hypothesis(reading_fit, "b_c_cond = 0")
    with pytest.raises(tb.PriorError, match="'b_length'"):
        tb.hypothesis(reading_fit, "b_Intercept = 6")
    assert tb.hypothesis(reading_fit, "sigma = sd_subject__Intercept").bf01 > 1


def test_a_value_that_the_prior_excludes(reading_model):
    fit = reading_model.update(priors={"sd": "gamma(2, 1)"}).fit_nuts(seed=1, progress=False)
    for text in ("sd_subject__Intercept = 0", "sigma = -1", "sigma^2 = -1"):
        with pytest.raises(tb.PriorError, match="test a direction"):
            tb.hypothesis(fit, text)


def test_names_stay_text_in_a_notebook():
    shown = tb.hypothesis({"<script>": [1.0, 2.0]}, "<script> > 0")._repr_html_()
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown


def test_several_hypotheses_make_a_table(known_noise):
    texts = {"rises": "b_x > 0", "same": "b_x = b_z"}
    table, singles = tb.hypothesis(known_noise.fit, texts), [tb.hypothesis(known_noise.fit, x) for x in texts.values()]
    assert table.to_dict("index") == {
        label: {name: pytest.approx(getattr(one, name) or np.nan, nan_ok=True) for name in table}
        for label, one in zip(texts, singles, strict=True)
    }
    assert list(tb.hypothesis(known_noise.fit, list(texts.values())).index) == list(texts.values())
