"""The pilot fit reaches the mode directly, and its search spends few rounds on tops that lead nowhere."""

import pytest

import torchbayes as tb
from experiments.benchmark.cases import CASES, load
from experiments.random_models import generate
from experiments.terms import weak_slopes
from torchbayes.engines import Geometry
from torchbayes.inference.modes import search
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


def test_rounds_that_swing_to_and_fro_are_stopped(rounds, monkeypatch):
    monkeypatch.setattr("torchbayes.inference.pilot.search._search", lambda _, first, *rest: [first])
    run_pilots(weak_slopes.generate(5).build().program)
    assert len(rounds) < pilot.ROUNDS


def test_climbs_from_subsets_reach_the_one_top_of_a_model_with_many_slopes(monkeypatch):
    """Each that ended short of it would seem a top of its own, and cost a pilot fit."""
    steps, climb = [], search.climb

    def counted(density, geometry, **options):
        found = climb(density, geometry, **options)
        steps.append((type(geometry) is not Geometry, options["steps"], found[1]))
        return found

    monkeypatch.setattr(search, "climb", counted)
    run_pilots(weak_slopes.generate(15).build().program)
    arrivals = [has_arrived for is_of_subset, most, has_arrived in steps if is_of_subset and most > 100]
    assert len(arrivals) >= 10
    assert all(arrivals)
