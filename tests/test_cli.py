import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import torchbayes as tb
from torchbayes import reporting
from torchbayes.cli import commands, main
from torchbayes.cli.arguments import parse
from torchbayes.results import work


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tb.datasets.simulated_reading()
    data.to_csv("study.csv", index=False)
    return data


@pytest.fixture
def run(data, capsys):
    def call(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_the_demo_fits_both_ways_and_says_where_its_report_is(run):
    status, out, err = run("demo")
    assert status == 0
    assert all(part in out for part in ("simulated", "Method:  SVI", "Method:  NUTS", "The fits agree"))
    assert str(Path("torchbayes-demo.html").absolute()) in err
    assert "The fits agree" in Path("torchbayes-demo.html").read_text(encoding="utf-8")
    assert "Warning" not in err


def test_the_saved_fit_is_the_one_that_python_gives(run, data):
    data.to_csv("study.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    status, out, _ = run(
        "fit study.csv 'rt ~ c_cond' 'sigma ~ c_cond' --family lognormal --prior 'b = normal(0, 0.01)' "
        "--prior 'b_sigma=normal(0, 1)' --seed 3 --draws 600 --save fit.nc --separator ';' --decimal ,"
    )
    priors = {"b": "normal(0, 0.01)", "b_sigma": "normal(0, 1)"}
    model = tb.Regression(["rt ~ c_cond", "sigma ~ c_cond"], data, "lognormal", priors=priors)
    assert status == 0
    assert_frame_equal(tb.load("fit.nc").draws(), model.fit_nuts(seed=3, draws=600, progress=False).draws())
    assert out == f"{tb.load('fit.nc')}\n"


def test_both_methods_are_compared(run):
    status, out, _ = run("fit study.csv 'rt ~ 1' --method both --seed 1 --report fit.html")
    assert (status, "The fits agree" in out, Path("fit.html").is_file()) == (0, True, True)


def test_under_an_ascii_locale_the_streams_are_kept_apart_and_warnings_are_sentences(data):
    data["condition"] = data["condition"].map({"easy": "Größe", "hard": "Über"}).mask(data.index == 0)
    data.to_csv("study.csv", index=False)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "torchbayes", "fit", "study.csv", "rt ~ condition", "--seed", "1"]
    result = subprocess.run(command, env=ascii_only, capture_output=True, encoding="ascii", check=True)
    assert result.stdout.startswith("Family:")
    assert r"b_condition\xdcber" in result.stdout
    assert "Warning: Dropped 1 of 384 rows for missing values in 'condition'." in result.stderr.splitlines()
    assert "NUTS" not in result.stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_progress_bars(run, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(work, "SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(reporting, "report", lambda fits, *_, **__: fits["NUTS"].fitted())
    _, _, err = run("fit study.csv 'rt ~ 1' --method both --seed 1 --report fit.html")
    assert {"SVI:" in err, "NUTS: 100%" in err, "Fitted values:" in err} == {is_terminal}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("b", "horseshoe(df = 3, autoscale=FALSE)"),
        ("b_I(x == 1)TRUE", "normal(mu = 0, sigma = 1) T[0, ]"),
        ("b_age>=65", "flat"),
        ("b_band(0,1]", "constant(2)"),
    ],
)
def test_a_key_and_a_prior_may_both_hold_equals_signs(key, value):
    assert parse(["fit", "study.csv", "y ~ 1", "--prior", f"{key}={value}"]).priors == {key: value}


@pytest.mark.parametrize("labels", [{}, {"index": False}, {"index_label": "id"}, {"index_label": False}])
def test_a_matrix_is_matched_by_its_labels(run, data, labels):
    data.assign(g=data.index % 4 + 1).to_csv("study.csv", index=False)
    matrix = pd.DataFrame(0.5 ** abs(np.arange(4) - np.arange(4)[:, None]), [3, 1, 4, 2], [3, 1, 4, 2])
    matrix.to_csv("A.csv", **labels)
    run("fit study.csv 'rt ~ (1 | gr(g, cov = A))' --data2 A=A.csv --draws 10 --save fit.nc")
    assert_array_equal(tb.load("fit.nc").program.groups[0][0].covariance, matrix.loc[[1, 2, 3, 4], [1, 2, 3, 4]])


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "torchbayes", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert imported & {"argparse", "torch", "pandas", "numba", "scipy"} == {"argparse"}


@pytest.mark.parametrize(
    ("flags", "link"),
    [
        ("", None),
        ("--link log", "log"),
        ("--link zi=identity", {"zi": "identity"}),
        ("--link 'zi = identity' --link log", {"mu": "log", "zi": "identity"}),
    ],
)
def test_links(flags, link):
    assert parse(shlex.split(f"fit study.csv 'y ~ 1' {flags}")).link == link


@pytest.mark.parametrize(
    ("line", "expected", "absent"),
    [
        ("'mvbind(log(rt), length) ~ 1' --rescor", "rescor__", "mu1"),
        ("'mvbind(log(rt), length) ~ 1' --no-rescor", "sigma_length", "rescor__"),
        ("'rt ~ 1' 'condition ~ 1' --family rt=lognormal --family condition=bernoulli", "b_condition_", "sigma_cond"),
        ("'log(rt) ~ exp(a)' 'a ~ 1' --nl --prior 'b_a=normal(2, 1)'", "b_a_Intercept", "b_Intercept"),
        ("'log(rt) ~ 1' --family 'mixture(gaussian, nmix = 2)'", "theta2", "theta3"),
    ],
)
def test_options_reach_the_model(run, monkeypatch, line, expected, absent):
    models = []
    monkeypatch.setattr(tb.Regression, "fit_nuts", lambda model, **_: models.append(model))
    monkeypatch.setattr(commands, "_print_results", lambda fits: None)
    assert run(f"fit study.csv {line}") == (0, "", "")
    names = " ".join(models[0].program.parameter_names)
    assert (expected in names, absent in names) == (True, False)


def test_following_the_advice_on_a_stray_cell_gives_the_clean_fit(run, data):
    data.assign(rt=data.rt.mask(data.index == 5)).to_csv("clean.csv", index=False)
    data.assign(rt=data.rt.mask(data.index == 5)).to_csv("study.csv", index=False, na_rep=".")
    _, _, err = run("fit study.csv 'rt ~ 1'")
    assert ("'.'" in err, "--missing" in err, "pandas" in err) == (True, True, False)
    run("fit study.csv 'rt ~ 1' --seed 1 --missing . --missing -99 --save marked.nc")
    run("fit clean.csv 'rt ~ 1' --seed 1 --save clean.nc")
    assert_frame_equal(tb.load("marked.nc").draws(), tb.load("clean.nc").draws())


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("'rt ~ length + I(2 * length)'", "--prior 'b=normal(0, 1)'"),
        ("'rt ~ (1 | gr(item, cov = A))'", "--data2 A=FILE"),
        ("'rt ~ length' 'a ~ 1'", "pass --nl"),
        ("'condition ~ 1' --family cumulative", "ordered(NAME, levels = c("),
        ("'rt ~ 1' --seed 1 --draws 10", "Raise --draws"),
        ("'rt ~ 1' --draws 10000000000000", "--draws 10,000,000,000,000 with 4 chains"),
        ("'rt ~ length' --seed 1 --draws 50 --max-treedepth 1", "Raise --max-treedepth"),
        ("'rt ~ (c_cond | subject) + (c_cond | item)' --seed 1 --method svi --max-steps 1", "Raise --max-steps"),
    ],
)
def test_advice_names_options(run, line, advice):
    _, out, err = run(f"fit study.csv {line}")
    assert advice in err
    assert not out or advice in out
    assert not re.search(r"pandas|fit_nuts|priors=|draws=|max_|plots\.", out + err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("fit study.csv", "FORMULA"),
        ("fit studi.csv 'rt ~ 1'", "Did you mean 'study.csv'"),
        ("fit study.csv 'rt ~ lenght'", "Did you mean 'length'"),
        ("fit study.csv 'rt ~ 1' --family gausian", "Did you mean 'gaussian'"),
        ("fit study.csv 'rt ~ 1' --link logti", "logti"),
        ("fit study.csv 'rt ~ 1' --sheet one", "--sheet does not apply"),
        ("fit study.csv 'rt ~ 1' --method hmc", "invalid choice"),
        ("fit study.csv 'rt ~ 1' --seed -1", "seed"),
        ("fit study.csv 'rt ~ 1' --prior 'normal(0, 1)'", "KEY=VALUE"),
        ("fit study.csv 'rt ~ 1' --prior sigma=flat --prior sigma=flat", "twice"),
        ("fit study.csv 'rt ~ 1' --link log --link mu=identity", "'mu' twice"),
        ("fit study.csv 'rt ~ 1' --family gamma --family rt=gamma", "once for each response"),
        ("fit study.csv 'rt ~ 1' --link zi=", "PARAMETER=LINK"),
        ("fit study.csv 'rt ~ 1' --max-steps 5", "--max-steps is for SVI"),
        ("fit study.csv 'rt ~ 1' --method svi --warmup 5", "--warmup is for NUTS"),
    ],
)
def test_an_error_is_one_line_on_standard_error(run, line, message):
    status, out, err = run(line)
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert err.startswith("Error: ")
    assert message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save absent/fit.nc", "No such file"),
        ("--report .", "Cannot write"),
        ("--report study.csv/fit.html", "Cannot write"),
        ("--save ./study.csv", "the data file"),
        ("--report link.csv", "the data file"),
        ("--save out --report out", "the path of --save"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(run, monkeypatch, flags, message):
    os.link("study.csv", "link.csv")
    before = Path("study.csv").read_bytes()
    monkeypatch.setattr(commands, "fit", lambda options: pytest.fail("The command ran."))
    status, _, err = run(f"fit study.csv 'rt ~ 1' {flags}")
    assert (status, message in err) == (1, True)
    assert sorted(os.listdir()) == ["link.csv", "study.csv"]
    assert Path("study.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("error", "expected"),
    [(KeyboardInterrupt(), (130, "Interrupted.")), (RuntimeError("Odd."), (1, "Error: RuntimeError: Odd."))],
)
def test_ctrl_c_and_faults_give_no_traceback(run, monkeypatch, error, expected):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(tb.Regression, "fit_nuts", fail)
    status, _, err = run("fit study.csv 'rt ~ 1'")
    assert (status, err.strip()) == expected


def test_every_option_is_in_the_manual(run):
    status, out, _ = run("fit --help")
    manual = (Path(__file__).parents[1] / "docs" / "command-line.md").read_text(encoding="utf-8")
    flags = {word.strip("[],") for word in out.split() if word.lstrip("[").startswith("--")}
    assert (status, {flag for flag in flags if flag not in manual}) == (0, set())
    assert "--header-row" in flags
