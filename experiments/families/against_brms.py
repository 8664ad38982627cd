"""Our default priors and log density against those of brms, on generated models.

    python -m experiments.families.against_brms [--rscript PATH] [--count 222] [--only NUMBER ...]

It needs R with brms and splines2, and the Python package stanli, which runs brms's Stan programs. These are
written by one R process, and kept in experiments/output/. At several points, the Pyro model's log density must differ
from the program's by one constant. Where a default prior differs on purpose, brms's is set for that comparison.
"""

import argparse
import hashlib
import json
import re
import subprocess
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import stanli
import torch
from pyro import poutine

import torchbayes as tb
from experiments.families.generator import Generated, generate
from torchbayes.families import get_family
from torchbayes.model import Program
from torchbayes.priors import Prior, parse_prior
from torchbayes.terms import CategorySpecific

FOLDER = Path(__file__).parents[1] / "output" / "brms_programs"
NUM_POINTS, TOLERANCE = 4, 1e-6


def request(model: Generated) -> Path:
    """Writes the model for R, in a folder that is named by a digest of it."""
    links = [f"link = '{get_family(model.family, model.links).link.name}'"]
    links += [f"link_{name} = '{link}'" for name, link in model.links.items() if name != "mu"]
    formulas, table = ", ".join(model.formulas).replace("cbind(y1, y2, y3)", "y"), model.data.to_csv(index=False)
    call = (
        f"brm(bf({formulas}), data, brmsfamily('{model.family}', {', '.join(links)}), empty = TRUE, backend = 'mock')"
    )
    folder = FOLDER / hashlib.sha256((call + table).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "call.R").write_text(call + "\n")
    (folder / "data.csv").write_text(table)
    return folder


def read_answer(folder: Path) -> dict:
    if (folder / "error.txt").exists():
        raise RuntimeError((folder / "error.txt").read_text())
    tables = {name: pd.read_csv(folder / f"{name}.csv").fillna("").to_dict("records") for name in ("priors", "groups")}
    return tables | {
        "code": (folder / "model.stan").read_text(),
        "data": json.loads((folder / "data.json").read_text()),
    }


def default_priors(program: Program, answer: dict) -> Iterator[tuple[str, Prior]]:
    """For each of our blocks, by name: brms's prior, from the most specific of its rows that has one."""
    rows = [row for row in answer["priors"] if row["prior"]]

    def look_up(kind: str, dpar: str = "") -> Prior:
        text = next((row["prior"] for row in rows if (row["class"], row["dpar"]) == (kind, dpar)), "flat")
        text = text.replace("min_Y", repr(float(program.design.response.values.min())))
        return parse_prior(text.replace("lkj_corr_cholesky", "lkj"))

    for predictor in program.sites.predictors:
        dpar = predictor.parameter.removeprefix("mu") and predictor.parameter
        yield from ((block.name, look_up("Intercept", dpar)) for block in predictor.population.intercepts)
        yield from ((block.name, look_up("b", dpar)) for block in predictor.coefficients)
    for group in program.sites.groups:
        yield from ((block.name, look_up("sd", group.label.partition("__")[2])) for block in group.sds)
        yield from ((block.name, look_up("L")) for block in group.correlations if block)
    yield from ((block.name, look_up(block.name)) for block in program.sites.likelihood.blocks)


def stan_parameters(program: Program, values: dict[str, np.ndarray], answer: dict) -> tuple[dict, float]:
    """Our values, under the names and in the shapes of brms's program; and the log Jacobian of that change."""
    named = {block.name: values[block.name] for block in program.sites.likelihood.blocks}
    for predictor in program.sites.predictors:
        suffix, intercepts = f"_{predictor.parameter}" * (predictor.parameter != "mu"), predictor.population.intercepts
        named[f"b{suffix}"] = [values[block.name] for block in predictor.population.slopes]
        for number, block in enumerate(intercepts, start=1):
            named[f"Intercept_{number}" if len(intercepts) > 1 else block.name] = values[block.name]
        for term in predictor.terms:
            if isinstance(term, CategorySpecific):
                named["bcs"] = [[values[block.name] for block in column] for column in term.slopes]
    numbers = {"__".join(filter(None, (row["group"], row["dpar"]))): row["id"] for row in answer["groups"]}
    for group in program.sites.groups:
        named[f"sd_{numbers[group.label]}"] = [values[block.name] for block in group.sds]
        named[f"z_{numbers[group.label]}"] = values[group.standard_site].T
        named |= {f"L_{numbers[group.label]}": values[block.name] for block in group.correlations if block}
    return {name: np.asarray(value).tolist() for name, value in named.items()}, 0.0


def some_point(rng: np.random.Generator, model: Generated, program: Program, spread: float) -> dict[str, np.ndarray]:
    """Near the truth, and with small effects, so that every link gives a valid value."""
    values, small = {}, {*program.sites.sds, *(b for each in program.sites.predictors for b in each.coefficients)}
    for block in program.sites:
        value = block.constrain(rng.normal(0, 0.3, block.size))[0]
        if block in small and block.size:
            value = value * spread + model.truth.get(block.name, 0)
        elif block.name in model.truth:
            value = block.nearest_allowed(model.truth[block.name] * (1 + spread * rng.normal(0, 0.3)))
        values[block.name] = np.asarray(value)
    return values | {
        group.standard_site: rng.normal(size=(group.num_levels, len(group.sds))) for group in program.sites.groups
    }


def spread_of_differences(
    model: Generated, regression: tb.Regression, answer: dict, translate: Callable = stan_parameters
) -> float:
    """Stan's log density includes its Jacobians, which are all that is left of the program without its model."""
    whole = stanli.Model(stan_code=answer["code"], data=answer["data"])
    declarations = re.sub(r"(?s)^transformed parameters \{.*", "", answer["code"], flags=re.MULTILINE)
    jacobians = stanli.Model(stan_code=declarations, data=answer["data"])
    rng, differences, program = np.random.default_rng(0), [], regression.program
    for spread in 0.2 * 0.7 ** np.arange(30):
        values = some_point(rng, model, program, spread)
        theirs, log_jacobian = translate(program, values, answer)
        given = {name: torch.tensor(value) for name, value in values.items()}
        ours = float(poutine.trace(poutine.condition(regression.pyro_model, given)).get_trace().log_prob_sum())
        if np.isfinite(ours):
            point = whole.unconstrain(theirs)
            differences.append(ours - log_jacobian - whole.log_prob_grad(point)[0] + jacobians.log_prob_grad(point)[0])
        if len(differences) == NUM_POINTS:
            return float(np.ptp(differences))
    raise ValueError("Too few points have a finite density.")


def compare(model: Generated, answer: dict) -> tuple[list[str], list[str], float]:
    """The differences that are meant, those that are not, and how much the gap between the densities varies."""
    regression, meant, faults, theirs = model.build(), [], [], {}
    blocks = {block.name: block for block in regression.program.sites}
    for name, prior in default_priors(regression.program, answer):
        own = blocks[name].prior
        if own.kind != prior.kind or not np.allclose(own.arguments, prior.arguments, rtol=1e-9):
            theirs[name] = prior
            if blocks[name].source == "widened default":
                meant.append("a widened default")
            elif name == "Intercept_ndt":
                meant.append("the prior of Intercept_ndt")
            else:
                faults.append(f"{name} has {own}, and in brms {prior}")
    spread = spread_of_differences(model, model.build(theirs) if theirs else regression, answer)
    if not spread < TOLERANCE and (reason := known_difference(regression.program)):
        return [*meant, reason], faults, 0.0
    return meant, faults + [f"the densities differ by {spread:.2g}"] * (not spread < TOLERANCE), spread


def known_difference(program: Program) -> str | None:
    """Where brms's program is not the likelihood of the model. docs/from-brms.md explains each."""
    additions = program.encoder.formula.additions
    if program.family.name == "cox" and "trunc" in additions:
        return "another density, as cox is cut at the bounds of trunc()"
    if {"weights", "cens", "trunc"} <= additions:
        return "another density, as weights() reach the whole of a censored and truncated row"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--count", type=int, default=222)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    models = {number: generate(number) for number in options.only or range(options.count)}
    paths = {number: request(model) for number, model in models.items()}
    if not all((path / "model.stan").exists() or (path / "error.txt").exists() for path in paths.values()):
        subprocess.run([options.rscript, Path(__file__).with_name("programs.R"), FOLDER], check=True)

    tally, largest = Counter(), 0.0
    for number, model in models.items():
        try:
            meant, faults, spread = compare(model, read_answer(paths[number]))
        except RuntimeError as error:  # From R or Stan.
            tally["cannot be run by brms"] += 1
            print(f"{number:3} {model}\n    brms: {' '.join(str(error).split())[:200]}", flush=True)
            continue
        verdict = "DIFFER" if faults else "differ only on purpose" if meant else "agree in full"
        tally.update([verdict, *(f"have {each}" for each in set(meant))])
        largest = largest if faults else max(largest, spread)
        if faults:
            print(f"{number:3} {model}\n    {'; '.join(faults)}", flush=True)
    print(f"Of {len(models)} models,", ", ".join(f"{count} {what}" for what, count in sorted(tally.items())) + ".")
    print(f"Where they agree, the difference of the log densities varies by at most {largest:.1g}.")
    raise SystemExit(bool(tally["DIFFER"]))


if __name__ == "__main__":
    main()
