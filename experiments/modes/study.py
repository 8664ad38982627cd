"""Whether a fit is ever wrong while it says that it is ok, on data sets that are aimed at several modes.

    python -m experiments.modes.study [--method nuts svi] [--kind KIND ...] [--first 0] [--count 600] [--only N ...]

`cases` makes the data, `judge` finds each posterior with no code of torchbayes's, and `verdict` defines "wrong".
The judge's answers are kept in the output folder, by data and priors. After changing the judge, delete them and this
folder's __pycache__. The exit status is 1 if any fit is wrong while ok, if NUTS is ok on under 95%, or if the judge
does not know an answer.
"""

import argparse
import hashlib
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import torchbayes as tb
from experiments.modes.cases import KINDS, STUDY_SIZE, generate, kind_of
from experiments.modes.judge import Answer, judge
from experiments.modes.posterior import Problem
from experiments.modes.verdict import worst_check
from experiments.random_models import fit

METHODS, MIN_NUTS_OK = ("nuts", "svi"), 0.95
# The share of the mass from which the table counts a second mode.
SECOND_MODE = 0.01


def model_of(problem: Problem) -> tb.Regression:
    # A correlation's prior is set for its whole term.
    priors = {"cor" if name.startswith("cor_") else name: text for name, text in problem.priors.items()}
    return tb.Regression(problem.formula, problem.data, family=problem.family, priors=priors or None)


def answer_to(problem: Problem, folder: Path) -> Answer:
    """The judge gets the user's priors as they were typed, and the defaults as torchbayes prints them."""
    problem = replace(problem, priors=model_of(problem).prior_summary()["prior"].to_dict() | problem.priors)
    content = [problem.formula, problem.family, sorted(problem.priors.items()), problem.data.round(9).to_csv()]
    path = folder / f"{hashlib.sha256(repr(content).encode()).hexdigest()[:20]}.npz"
    if not path.exists():
        np.savez(path, **judge(problem)._asdict())
    with np.load(path) as stored:
        return Answer(**stored)


def outcome(problem: Problem, answer: Answer, method: str, seed: int) -> dict[str, object]:
    start = time.process_time()
    try:
        result = fit(model_of(problem), method, seed)
    except Exception as error:  # One fit that breaks must not hide the rest.
        note = f"{type(error).__name__}: {error}"
        return {"ok": False, "wrong": False, "excess": np.nan, "seconds": time.process_time() - start, "note": note}
    seconds, draws = time.process_time() - start, result.draws(groups=False)[answer.names]
    by_chain = draws.to_numpy().reshape(*draws.index.levshape, -1)
    check = worst_check(by_chain, answer, method, problem.family)
    is_wrong = answer.is_known and bool(check.excess > 1)
    note = ". ".join([check.text] * is_wrong + result.diagnostics.problems[:1])
    return {"ok": result.diagnostics.ok, "wrong": is_wrong, "excess": check.excess, "seconds": seconds, "note": note}


def run(number: int, methods: list[str], folder: Path, *, show_modes: bool) -> list[dict[str, object]]:
    case = generate(number)
    problem, answer = case.problem, answer_to(case.problem, folder)
    shares = " ".join(f"{share:.3f}" for share in answer.mode_shares if share >= 0.0005)
    print(f"{number} {kind_of(number)}: {problem.family}, {problem.formula}, {len(problem.data)} rows;", end=" ")
    print(f"{case.description};", f"modes {shares}" if answer.is_known else "THE JUDGE DOES NOT KNOW", flush=True)
    if show_modes:
        index = ["mean", "sd", *(f"mode of {share:.3g}" for share in answer.mode_shares)]
        print(problem.priors, pd.DataFrame([answer.mean, answer.sd, *answer.modes], index, answer.names), sep="\n")
    about = {"number": number, "kind": kind_of(number), "known": answer.is_known}
    about["several modes"] = answer.mode_shares[0] <= 1 - SECOND_MODE
    rows = [about | {"method": method} | outcome(problem, answer, method, number) for method in methods]
    for row in rows:
        verdict = "not ok" if not row["ok"] else "WRONG WHILE OK" if row["wrong"] else "ok"
        print(f"    {row['method']:4} {row['seconds']:5.1f} CPU s  {verdict}  {row['note']}".rstrip(), flush=True)
    return rows


def tally(rows: pd.DataFrame) -> pd.DataFrame:
    """Of one method's rows, by kind."""
    columns = {
        "data sets": 1,
        "several modes": rows["several modes"],
        "judge unsure": ~rows["known"],
        "ok": rows["ok"],
        "wrong while ok": rows["ok"] & rows["wrong"],
        "CPU seconds": rows["seconds"],
    }
    table = pd.DataFrame(columns).groupby(rows["kind"], sort=False).sum()
    return pd.concat([table, table.sum().to_frame("all").T]).round().astype(int)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=STUDY_SIZE)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="these data sets, with their modes")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "output" / "modes")
    options = parser.parse_args()
    numbers = options.only or range(options.first, options.first + options.count)
    if not (numbers := [number for number in numbers if kind_of(number) in options.kind]):
        parser.error("None of these data sets is of that kind.")
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    pd.set_option("display.width", 200, "display.max_columns", None)
    options.output.mkdir(parents=True, exist_ok=True)
    for method in options.method:  # So that the first data set is not charged for loading the sampler.
        fit(tb.Regression("rt ~ 1", tb.datasets.simulated_reading(), family="student"), method, seed=0)

    rows = [run(number, options.method, options.output, show_modes=bool(options.only)) for number in numbers]
    results = pd.DataFrame([row for of_one in rows for row in of_one])
    results.to_csv(options.output / f"{'_'.join(options.method)}.csv", index=False)
    holds = results["known"].all()
    for method, own in results.groupby("method"):
        wrong = own.loc[own["ok"] & own["wrong"], "number"]
        print(f"\n{method}\n{tally(own)}")
        print("Wrong while ok:", *wrong.tolist() or ["none"])
        print("Not ok:", *own.loc[~own["ok"], "number"].tolist() or ["none"])
        holds &= wrong.empty and (method != "nuts" or own["ok"].mean() >= MIN_NUTS_OK)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
