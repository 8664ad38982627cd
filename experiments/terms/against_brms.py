"""Our log density against that of brms's program, on generated models with the newer terms and priors.

    python -m experiments.terms.against_brms [--rscript PATH] [--count 75] [--only NUMBER ...]

It works as `experiments/families/against_brms.py` does. Default priors are part of the density, so they are checked
too. A basis may differ from brms's by a rotation, so each term's weights are carried over by least squares. Left out
are the terms for which brms has other parameters: car(), `dist = "student"` and gp() without k.
"""

import argparse
import hashlib
import re
import subprocess
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from experiments.families import against_brms as families
from experiments.terms.generator import WithTerms, generate
from torchbayes.model import Program
from torchbayes.terms import GaussianProcess, Penalised, Shrunk, Unpenalised

_LEFT_OUT = re.compile(r"car\(|dist =|gp\(\w\)")


def request(model: WithTerms) -> Path:
    priors = []
    for key, prior in model.priors.items():
        text, _, bounds = str(prior).partition(" T")
        priors.append(f"set_prior('{text}', coef = '{key[2:]}'{', lb = 0' * bool(bounds)})")
    call = (
        f"brm(bf({', '.join(model.formulas)}), data, brmsfamily('{model.family}'), c({', '.join(priors)}), "
        "empty = TRUE, data2 = list(A = as.matrix(read.csv('A.csv', row.names = 1))), backend = 'mock')\n"
    )
    files = {"call.R": call, "data.csv": model.data.to_csv(index=False), "A.csv": model.matrices["A"].to_csv()}
    folder = families.FOLDER / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def _carried(columns: object, part: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(np.array(columns, float), part, rcond=None)[0]


def of_terms(program: Program, values: dict[str, np.ndarray], data: dict) -> dict[str, object]:
    named: dict[str, object] = {}
    for rows, predictor in zip(program.design.predictors, program.sites.predictors, strict=True):
        suffix = f"_{predictor.label}" * (predictor.label != "mu")
        parts = {term: term.columns(rows) @ term.weights(values) for term in predictor.linear_terms}
        if lines := [part for term, part in parts.items() if isinstance(term, Unpenalised)]:
            named[f"bs{suffix}"] = _carried(data[f"Xs{suffix}"], sum(lines))
        bases = sorted(key[2:] for key in data if re.fullmatch(rf"Zs{suffix}_\d_\d", key))
        for key, term in zip(bases, (each for each in predictor.terms if isinstance(each, Penalised)), strict=True):
            named[f"zs{key}"] = _carried(data[f"Zs{key}"], parts[term]) / values[term.sd.name]
            named.setdefault(f"sds{key[:-2]}", []).append(values[term.sd.name])
        bases = sorted(key[3:] for key in data if re.fullmatch(rf"Xgp{suffix}(_\d)+", key))
        for key, term in zip(
            bases, (each for each in predictor.terms if isinstance(each, GaussianProcess)), strict=True
        ):
            named[f"zgp{key}"], whole = values[term.standard.name], key[: len(suffix) + 2]
            named.setdefault(f"sdgp{whole}", []).append(values[term.sd.name])
            named.setdefault(f"lscale{whole}", []).append([values[block.name] for block in term.lscales])
        for term in (each for each in predictor.terms if isinstance(each, Shrunk)):
            named |= {block.name: values[block.name] for block in term.blocks}
            if term.derived_names:
                named[f"hs_global{suffix}"] = values[f"zhs_global{suffix}"] * values.get(term.sigma, 1)
    return named


def _of_groups(program: Program, values: dict[str, np.ndarray], named: dict, answer: dict) -> None:
    for group, number in zip(program.sites.groups, _numbers(program, answer), strict=True):
        if group.mixing is not None:
            mixed = group.mixing @ values[group.standard_site]
            named[f"z_{number}"] = np.linalg.solve(answer["data"][f"Lcov_{number}"], mixed).T
        elif (by := answer["data"].get(f"Jby_{number}")) is not None:
            # Here each level has an effect for every value of `by`, and those of the other values meet no row.
            standard = values[group.standard_site]
            standard *= np.eye(len(group.sds))[np.array(by) - 1]
            named |= {f"sd_{number}": [named[f"sd_{number}"]], f"z_{number}": [standard.sum(axis=1)]}


def _numbers(program: Program, answer: dict) -> list[int]:
    numbers = {row["group"]: row["id"] for row in answer["groups"]}
    return [numbers[group.label] for group in program.sites.groups]


def stan_parameters(program: Program, values: dict[str, np.ndarray], answer: dict) -> tuple[dict, float]:
    """And the log Jacobian from our parameters to those. Values that brms's model lacks are set to zero."""
    answer["groups"] = [
        row | {"group": re.sub(r"^mm(\w)other$", r"mm(\1,other)", row["group"])} for row in answer["groups"]
    ]
    named = families.stan_parameters(program, values, answer)[0] | of_terms(program, values, answer["data"])
    _of_groups(program, values, named, answer)
    slopes = program.sites.predictors[0].population.slopes
    if not all(block.size for block in slopes):
        named |= {f"par_b_{number}": values[block.name] for number, block in enumerate(slopes, start=1)}
    declared = re.search(r"(?ms)^parameters \{.*?^\}", answer["code"])[0]
    kept = {name: np.asarray(value).tolist() for name, value in named.items() if f" {name};" in declared}
    return kept, np.log(values.get("sigma", 1)) * ("hs_global" in named)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--count", type=int, default=75)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    options, tally = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    models = {number: generate(number) for number in options.only or range(options.count)}
    paths = {number: request(model) for number, model in models.items() if not _LEFT_OUT.search(model.formulas[0])}
    if not all((path / "model.stan").exists() or (path / "error.txt").exists() for path in paths.values()):
        subprocess.run([options.rscript, Path(families.__file__).with_name("programs.R"), families.FOLDER], check=True)
    for number, path in paths.items():
        model, regression = models[number], models[number].build()
        try:
            answer = families.read_answer(path)
            spread = families.spread_of_differences(model, regression, answer, stan_parameters)
        except RuntimeError as error:  # From R or Stan.
            verdict, note = "cannot be run by brms", " ".join(str(error).split())[:200]
        else:
            is_widened = any(block.source == "widened default" for block in regression.program.sites)
            verdict = "agree" if spread < families.TOLERANCE else "have a widened default" if is_widened else "DIFFER"
            note = f"the densities differ by {spread:.2g}"
        tally[verdict] += 1
        if verdict != "agree":
            print(f"{number:3} {verdict}: {model}\n    {note}", flush=True)
    print(f"Of {len(paths)} models,", ", ".join(f"{count} {what}" for what, count in sorted(tally.items())) + ".")
    raise SystemExit(bool(tally["DIFFER"]))


if __name__ == "__main__":
    main()
