import re

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import torchbayes as tb


@pytest.fixture(scope="module")
def awkward():
    levels = ["!", "<script>", "a_b & 5%", "x|y\nz"]
    data = pd.DataFrame({"y": np.arange(8.0), "f": pd.Categorical(levels * 2, levels)})
    fit = tb.LinearRegression("y ~ f", data, priors={"b": "normal(0, 1)"}).sample_prior(draws=20, seed=1)
    return tb.table({"<b>$1\\</b>": fit})


def test_models_share_rows(known_noise, reading_fit):
    found = tb.table({"small": known_noise.without_x, "full": known_noise.fit, "mixed": reading_fit}, prob=0.8)
    cells = found.frame.droplevel("section")
    expected = known_noise.fit.summary(prob=0.8).loc["b_x"]
    assert cells.loc["b_x"].tolist() == ["", "{mean:.2f} [{lower:.2f}, {upper:.2f}]".format(**expected), ""]
    assert cells.loc["Levels of subject"].tolist() == ["", "", "24"]
    assert cells.loc["b_x", "full"] in str(found)
    assert "80% interval" in str(found)


def test_a_special_terms_section_follows_the_coefficients():
    data = pd.DataFrame({"y": np.arange(6.0), "k": [1, 2, 3] * 2, "g": [1, 2] * 3})
    fits = {
        formula: tb.Regression(formula, data, priors={"b": "normal(0, 1)"}).sample_prior(draws=20, seed=1)
        for formula in ("y ~ k + (1 | g)", "y ~ mo(k)")
    }
    frame = tb.table(fits).frame
    titles = [title.split()[0] for title in frame.index.unique("section")]
    assert titles == ["Population-level", "Monotonic", "Group-level", "Family", "Model"]
    assert (frame.loc["Monotonic simplex parameters"] != "").to_numpy().tolist() == [[False, True]] * 2


def test_html_keeps_text_as_text(awkward):
    page = BeautifulSoup(awkward._repr_html_(), "html.parser")
    assert not page.find_all(["script", "b"])
    assert {"b_f<script>", "b_fa_b & 5%", "<b>$1\\</b>"} <= {cell.text for cell in page.find_all(["td", "th"])}


def test_markdown_keeps_text_as_text(awkward):
    text = awkward.to_markdown()
    assert "<" not in text
    assert r"b\_fa\_b &amp; 5%" in text
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines()[:-2]} == {3}


def test_latex_keeps_text_as_text(awkward):
    text = awkward.to_latex()
    assert r"b\_fa\_b \& 5\%" in text
    assert r"\textless{}b\textgreater{}\$1\textbackslash{}" in text
    assert not re.search(r"(?<!\\)[_%$#]|[<>|]", text)


def test_text_stays_on_its_line(awkward):
    assert "  b_fx|y z  " in awkward.to_text()


def test_fits_need_names(known_noise):
    with pytest.raises(tb.InputError, match="dict of fits"):
        tb.table([known_noise.fit])


def test_a_column_has_one_precision(reading_fit):
    def decimals(**options):
        cells = tb.table({"m": reading_fit}, **options).frame.drop("Model", level="section")["m"]
        return {len(each) for each in re.findall(r"\.(\d+)", " ".join(cells))}

    assert decimals() == {1 - np.floor(np.log10(reading_fit.summary()["sd"].min()))}
    assert decimals(digits=1) == {1}


def test_rows_are_chosen_labelled_and_exponentiated(reading_fit):
    labels = {"b_length": "$ <i>", "Family parameters": "Noise"}
    options = {"parameters": ["b_length", "b_c*", "sigma"], "labels": labels, "digits": 3}
    frame = tb.table({"m": reading_fit}, exponentiate=True, **options).frame.drop("Model", level="section")
    assert [name for _, name in frame.index] == ["$ <i>", "b_c_cond", "sigma"]
    form, summary = "{mean:.3f} [{lower:.3f}, {upper:.3f}]", reading_fit.summary()
    assert frame.iloc[0, 0] == form.format(**np.exp(summary.loc["b_length", :"upper"]))
    assert frame.loc[("Noise", "sigma"), "m"] == form.format(**summary.loc["sigma"])
    with pytest.raises(tb.InputError, match="Did you mean 'b_length'"):
        tb.table({"m": reading_fit}, labels={"b_lenght": "Length"})


def test_draws_make_a_column_too():
    draws = pd.DataFrame({"gain": np.linspace(0, 1, 41)})
    assert tb.table({"m": draws}, prob=0.5).frame.to_numpy().tolist() == [["0.50 [0.25, 0.75]"]]
    with pytest.raises(tb.InputError, match="summary=False"):
        tb.table({"m": tb.describe(draws)})


def test_rich_text_keeps_text_as_text():
    text = tb.table({r"{\b µ𝛽}": pd.DataFrame({"a": [0.0, 1.0]})}).to_rtf()
    assert r"\u123 ?\u92 ?b \u181 ?\u-10187 ?\u-8451 ?\u125 ?\cell" in text
    assert text.isascii()
    assert (text.count(r"\row"), text.count(r"\cellx")) == (3, 5)
