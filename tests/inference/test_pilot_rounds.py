"""The pilot fit reaches the mode directly, and its search spends few rounds on tops that lead nowhere."""

import pytest

import torchbayes as tb
from experiments.benchmark.cases import CASES, load
from experiments.random_models import generate
from torchbayes.inference.pilot import pilot
from torchbayes.inference.pilot.search import run_pilots


@pytest.fixture
def rounds(monkeypatch):
    found, at_mode = [], pilot.at_mode
    monkeypatch.setattr(pilot, "at_mode", lambda *given: found.append(at_mode(*given)) or found[-1])
    return found


def test_the_first_round_climbs_where_many_factors_overlap(rounds):
    case = CASES["survey"]
    (main,) = run_pilots(tb.Regression(case.formula, load(case, None), case.family, priors=case.priors).program)
    assert rounds[0].mode.log_mass == pytest.approx(main.mode.log_mass, abs=20)
    assert rounds[0].geometry.sds.min() > 0.01  # An unstable conditional makes a ridge of the density.


@pytest.mark.parametrize("number", [13, 49, 157], ids=["pairs", "slopes in pairs", "crossed pairs"])
def test_effects_that_can_fit_student_rows_exactly_lead_to_no_false_top(rounds, number):
    (main,) = run_pilots(generate(number).build().program)
    assert min(each.mode.log_mass for each in rounds) > main.mode.log_mass - 60
