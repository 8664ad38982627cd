import html
import json
import os
import shutil
import subprocess
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from bs4 import BeautifulSoup

import torchbayes as tb
from torchbayes.results import Diagnostics
from torchbayes.results.fit import SavedModel

HOSTILE = "<script>document.title = 'ran'</script> & $x$"
# Loads the report in frames of two widths, and writes what the browser made of it into its own title.
PROBE = """<iframe src="report.html" width="1200"></iframe><iframe src="report.html" width="360"></iframe>
<script>onload = () => document.title = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, root = page.documentElement;
  return {title: page.title, overflow: root.scrollWidth - root.clientWidth,
          images: [...page.images].map(image => image.naturalWidth)};
}))</script>"""


@pytest.fixture(scope="module")
def data():
    data = tb.datasets.simulated_reading()
    return data.assign(condition=data["condition"].map({"easy": "0", "hard": HOSTILE}))


@pytest.fixture(scope="module")
def small_fit(data):
    return tb.Regression("rt ~ 1", data).sample_prior(draws=50, seed=1)


@pytest.fixture(scope="module")
def both_ways(data, tmp_path_factory):
    model = tb.Regression("rt ~ condition + (1 | subject)", data)
    fits = {HOSTILE: model.fit_nuts(seed=1, progress=False), "quick": model.fit_svi(seed=1, progress=False)}
    open_before = plt.get_fignums()
    path = tb.report(fits, tmp_path_factory.mktemp("report") / "report.html", title=HOSTILE)
    assert plt.get_fignums() == open_before
    return path


def read(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def texts(page, selector):
    return [element.text for element in page.select(selector)]


def test_two_fits_of_one_model_are_compared_with_nuts_as_the_reference(both_ways):
    page = read(both_ways)
    assert texts(page, "h2") == [f"Comparison: quick against {HOSTILE}", HOSTILE, "quick"]
    assert texts(page, "#fit-1 h3") == ["Model", "Priors", "Diagnostics", "Summary", "Plots"]
    assert texts(page, "#comparison-1 .ok")[0].startswith("The fits agree")
    assert len(page.select("#fit-1 img")) == 7


def test_the_page_is_self_contained_and_users_text_stays_text(both_ways):
    page = read(both_ways)
    assert not page.select("script, link, iframe")
    assert all(image["src"].startswith("data:image/png") for image in page.select("[src]"))
    assert all(page.select(link["href"]) for link in page.select("[href]"))
    assert f"b_condition{HOSTILE}" in texts(page, "td")


def test_a_browser_shows_every_image_without_overflow_wide_and_narrow(both_ways, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("no Chromium or Chrome is on the PATH")
    probe = both_ways.with_name("probe.html")
    probe.write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--allow-file-access-from-files", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    frames = json.loads(html.unescape(dom.split("<title>")[1].split("</title>")[0]))
    assert len(frames) == 2
    for frame in frames:
        assert (frame["title"], frame["overflow"]) == (HOSTILE, 0)
        assert len(frame["images"]) == 9
        assert min(frame["images"]) > 0


def test_different_models_stand_side_by_side_and_problems_are_shown(data, small_fit, tmp_path):
    other = tb.Regression("length ~ 1", data).sample_prior(draws=50, seed=1)
    other = replace(other, diagnostics=Diagnostics(["Raise <draws>."]))
    page = read(tb.report([small_fit, other], tmp_path / "report.html"))
    assert texts(page, "h2") == ["Side by side", "prior fit 1", "prior fit 2"]
    assert texts(page, ".problem") == ["Raise <draws>."]


def test_a_saved_pyro_model_gets_what_applies(small_fit, tmp_path):
    saved = replace(small_fit, source=SavedModel(np.zeros(3), None))
    assert texts(read(tb.report(saved, tmp_path / "report.html")), "figcaption") == ["Parameters"]


def test_a_plot_that_cannot_be_drawn_does_not_cost_the_report(data, tmp_path):
    rows = data.assign(longer=data["length"] + np.arange(len(data)) % 2 + 1)
    model = tb.Regression("rt ~ log(longer - length)", rows, priors={"b": "normal(0, 1)"})
    page = read(tb.report(model.sample_prior(draws=50, seed=1), tmp_path / "report.html"))
    assert "log(longer - length)" in texts(page, "figure p")[0]


def test_bad_input_is_named(small_fit, tmp_path):
    for fits, message in [({}, "at least one"), ([small_fit, "fit"], "must be a fit")]:
        with pytest.raises(tb.InputError, match=message):
            tb.report(fits, tmp_path / "report.html")
    with pytest.raises(tb.InputError, match="folder that exists"):
        tb.report(small_fit, tmp_path / "absent" / "report.html")
