from dataclasses import replace

import pytest
from bs4 import BeautifulSoup

import torchbayes as tb
from torchbayes.results import Diagnostics


@pytest.fixture(scope="module")
def model():
    data = tb.datasets.simulated_reading().rename(columns={"rt": "<b>rt"})
    data["condition"] = data["condition"].map({"easy": "0", "hard": "<script>a & b"})
    return tb.Regression("`<b>rt` ~ condition + (1 | subject)", data, priors={"b": "normal(0, 50)"})


def rows_of(page):
    return [[cell.text for cell in row.find_all(["th", "td"])] for row in page.find_all("tr")]


def test_a_model_shows_its_equations_and_priors_as_text(model):
    page = BeautifulSoup(model._repr_html_(), "html.parser")
    assert not page.find_all(["script", "b"])
    assert page.pre.text in str(model)
    assert ["b_condition<script>a & b", "normal(0, 50)", "user"] in rows_of(page)


def test_a_fit_shows_the_printed_figures_and_its_problems_as_text(model):
    fit = replace(model.sample_prior(draws=100, seed=1), diagnostics=Diagnostics(["<i>Raise draws."]))
    page = BeautifulSoup(fit._repr_html_(), "html.parser")
    assert not page.find_all(["script", "b", "i"])
    assert "<i>Raise draws." in page.text
    (printed,) = (line.split() for line in str(fit).splitlines() if line.startswith("sigma"))
    assert printed in rows_of(page)
