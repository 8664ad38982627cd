"""The published analyses are reproduced, by a judge that can tell when they are not."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchbayes as tb

STUDIES = Path(__file__).parents[1] / "experiments" / "studies"


@pytest.fixture
def study_module(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    plt.switch_backend("Agg")
    return import_module("study")


@pytest.mark.usefixtures("study_module")
@pytest.mark.parametrize(("name", "num_plots"), [("pupil", 8), ("spacebar", 5), ("recall", 11), ("running", 4)])
def test_published_figures_are_matched(name, num_plots, shared, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHBAYES_DATA", str(shared / "data" / "upstream"))
    times = [str(shared / "data" / "running.csv")] if name == "running" else []
    monkeypatch.setattr(sys, "argv", [name, *times, "--output", str(tmp_path)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(STUDIES / f"{name}.py"), run_name="__main__")
    assert stop.value.code == 0, capsys.readouterr().out
    assert len(list((tmp_path / name).glob("*.png"))) == num_plots


@pytest.fixture(scope="module")
def fits():
    model = tb.LinearRegression("y ~ 1", pd.DataFrame({"y": np.arange(10.0)}))
    return [model.fit_nuts(seed=1, progress=False), model.fit_svi(seed=1, progress=False)]


@pytest.mark.parametrize(
    ("published", "by_nuts", "by_svi"),
    [
        ({"mean": "0.020"}, True, True),
        ({"mean": "0.120"}, False, True),
        ({"mean": "0.170"}, False, False),
        ({"mean": "0.1"}, True, True),  # Rounding accounts for half of the gap.
        ({"sd": "1.100"}, False, True),
        ({"sd": "1.200"}, False, False),
        ({"bounds": "-1.950, 1.980"}, True, True),
        ({"bounds": "-1.700, 2.220"}, False, False),
        ({"bounds": "-2.300, 2.300"}, False, False),
    ],
)
def test_the_judge_on_standard_normal_draws(study_module, fits, tmp_path, published, by_nuts, by_svi):
    draws = np.random.default_rng(1).permutation(stats.norm.ppf((np.arange(4000) + 0.5) / 4000))
    for fit, matches in zip(fits, [by_nuts, by_svi], strict=True):
        study = study_module.Study("normal", "the normal distribution", tmp_path)
        study_module.Run(study, "normal", fit, published_ess=4000).compare("x", draws, **published)
        assert study.finish() == (0 if matches else 1)
