"""Our log density against that of brms's program, on generated models that tie responses, rows or formulas together.

    python -m experiments.joint.against_brms [--rscript PATH] [--count 176] [--only NUMBER ...]

It works as `experiments/families/against_brms.py` does. Default priors are part of the density, so they are checked
too. A model may instead be refused by an `InputError`, and the refusals are listed.

brms samples every unknown value behind me() and mi(). Where we sample them too, they are carried over with their
Jacobian. Where we integrate them out, brms's density is normal in them, and is integrated in closed form.

These differences are meant, and the generator steps round them or expects a refusal:

- `rescor` is on by default where it can be, unless one response predicts another. Here it is always given.
- The names of responses keep only letters and digits.
- A plain class of prior, such as `b`, reaches every response, component and non-linear parameter.
- A non-linear parameter needs a proper prior.
- A mixture has 2 to 9 components, none ordinal, categorical, cox or wiener, and no trunc(), se() or curve. Each
  component has the default priors of its own family, and those of the sds are on the scale of the first component's
  link. Where brms has others, the same are set on both sides.
- A response that is missing under mi() counts for nothing, whatever its weight.
- A series is gaussian or student under the identity link, and has no cens(), se() or trunc().
- A predictor in mi() is imputed from a gaussian or lognormal response.
- subset() needs several responses.
"""

import argparse
import hashlib
import re
import subprocess
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import stanli
import torch

import torchbayes as tb
from experiments.families import against_brms as families
from experiments.joint.generator import Joint, Response, generate
from experiments.terms.against_brms import of_terms
from torchbayes.families import Mixture
from torchbayes.model import Program
from torchbayes.model.true_values import NoiseFree, TrueValues
from torchbayes.priors import parse_prior
from torchbayes.terms import Noisy
from torchbayes.terms.monotonic import Monotonic

Values = dict[str, np.ndarray]


def request(model: Joint) -> Path:
    is_joint, priors = len(model.responses) > 1, []
    for each in model.responses:
        for (kind, parameter), prior in each.priors.items():
            where = f"{'nlpar' if each.curve and kind == 'b' else 'dpar'} = '{parameter}'"
            priors.append(f"set_prior('{prior}', '{kind}', resp = '{each.name * is_joint}', {where})")
    formulas = [*map(_in_r, model.responses), *[f"set_rescor({str(model.rescor).upper()})"] * is_joint]
    call = f"brm({' + '.join(formulas)}, data, prior = c({', '.join(priors)}), empty = TRUE, backend = 'mock')\n"
    files = {"call.R": call, "data.csv": model.data.to_csv(index=False, na_rep="NA")}
    folder = families.FOLDER / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def _in_order_of_brms(model: Joint) -> Joint:
    """brms sorts the rows of a series. Ours stay shuffled, unless a basis or true values are carried over by row."""
    text = " ".join(model.formulas)
    if re.search(r"\(t, g|gr = g\)", text) and re.search(r"\b(s|gp|me|mi)\(", text):
        model.data = model.data.sort_values(["g", "t"])
    return model


def _in_r(response: Response) -> str:
    family = ", ".join(f"brmsfamily('{each}')" for each in response.families)
    family = f"mixture({family})" if len(response.families) > 1 else family
    return f"bf({', '.join(response.texts())}, family = {family}, nl = {str(bool(response.curve)).upper()})"


def _of_predictors(program: Program, values: Values) -> dict[str, object]:
    named: dict[str, object] = {}
    for predictor in program.sites.predictors:
        suffix = f"_{predictor.label}" * (predictor.label != "mu")
        named[f"b{suffix}"] = [values[block.name] for block in predictor.population.slopes]
        special = [term for kind in (Monotonic, Noisy) for term in predictor.terms if isinstance(term, kind)]
        named[f"bsp{suffix}"] = [values[block.name] for term in special for block in term.coefficients]
        if special and isinstance(special[0], Monotonic):
            named[f"simo{suffix}_1"] = values[special[0].blocks[-1].name]
    for block in program.sites:
        if lag := re.fullmatch(r"((?:ar|ma)\w*)\[\d+\]", block.name):
            named.setdefault(lag[1], []).append(values[block.name])
    return named


def _of_groups(program: Program, values: Values, answer: dict) -> dict[str, object]:
    """By the names of the sds and correlations, which must be brms's and in its order."""
    standard = {
        block.name: values[group.standard_site][:, column]
        for group in program.sites.groups
        for column, block in enumerate(group.sds)
    }
    factors = {block.parameter_names[0]: values[block.name] for block in program.sites}
    by_number, named = defaultdict(list), {}
    for row in answer["groups"]:
        coefficient = "_".join(filter(None, (row[key] for key in ("dpar", "resp", "nlpar", "coef"))))
        by_number[row["id"], row["group"]].append(coefficient)
    for (number, group), own in by_number.items():
        named[f"sd_{number}"] = [values[f"sd_{group}__{each}"] for each in own]
        named[f"z_{number}"] = [standard[f"sd_{group}__{each}"] for each in own]
        named |= {f"L_{number}": factors[f"cor_{group}__{own[0]}__{own[1]}"]} if own[1:] else {}
    return named


def _of_true_values(program: Program, values: Values, answer: dict) -> tuple[dict[str, object], float]:
    """Those that we sample, as brms has them, with the log Jacobian; and the parameters of their distribution."""
    terms, named = [term for term in program.sites.terms if isinstance(term, TrueValues)], {}
    for term in (term for term in terms if isinstance(term, NoiseFree)):
        named |= {"meanme_1": [values[each.name] for each in term.means]}
        named |= {"sdme_1": [values[each.name] for each in term.sds]}
        named |= {"Lme_1": values[term.correlation.name]} if term.correlation else {}
    latents = [latent for term in terms for latent in term.latents if latent.is_sampled]
    if not latents:
        return named, 0.0
    equations, tensors = program.equations(), {name: torch.tensor(value) for name, value in values.items()}
    sites = [group.standard_site for each in latents for group in program.sites.groups if group.label == each.label]

    def theirs(flat: torch.Tensor) -> dict[str, torch.Tensor]:
        own = tensors | dict(zip(sites, flat[:, None].split([len(values[each]) for each in sites]), strict=True))
        for group in program.sites.groups_in_order:
            own[group.effects_site] = group.effects(own, group.loadings(own))
        completed, found = equations.completed(own, equations.linear_predictors(own)), {}
        for term in terms:
            true = torch.stack([completed.whole(each.label) for each in term.latents])
            if isinstance(term, NoiseFree):
                rows = np.unique(answer["data"].get("Jme_1", range(true.shape[1])), return_index=True)[1]
                means, sds = (torch.tensor(np.array(named[name]))[:, None] for name in ("meanme_1", "sdme_1"))
                factor = torch.tensor(named.get("Lme_1", np.eye(1)))
                found["zme_1"] = torch.linalg.solve(factor, (true[:, rows] - means) / sds).squeeze(0)
            elif (gaps := answer["data"].get(f"Jmi_{term.source.label}")) is not None:
                found[f"Ymi_{term.source.label}"] = true[0, np.array(gaps) - 1]
            else:
                found[f"Yl_{term.source.label}"] = true[0]
        return found

    start = torch.cat([tensors[each][:, 0] for each in sites])
    jacobian = torch.autograd.functional.jacobian(
        lambda flat: torch.cat([each.flatten() for each in theirs(flat).values()]), start, vectorize=True
    )
    return named | {name: each.numpy() for name, each in theirs(start).items()}, float(jacobian.slogdet()[1])


def _log_integral(whole: stanli.Model, point: np.ndarray, places: np.ndarray) -> float:
    """Over these coordinates, less the log density at the point and a constant. It is quadratic in them."""
    gradient = whole.log_prob_grad(point)[1][places]
    precision = gradient - np.array(
        [whole.log_prob_grad(point + step)[1][places] for step in np.eye(len(point))[places]]
    )
    return (gradient @ np.linalg.solve(precision, gradient) - np.linalg.slogdet(precision)[1]) / 2


def stan_parameters(program: Program, values: Values, answer: dict) -> tuple[dict, float]:
    """And what must be added to brms's log density there to give ours."""
    latent, change = _of_true_values(program, values, answer)
    named = values | _of_predictors(program, values) | _of_groups(program, values, answer) | latent
    for part in program.encoder.formula.parts:
        named |= of_terms(program.of_response(part.response.value.text), values, answer["data"])
    change += sum(np.log(named[name] / values[f"z{name}"]) for name in named if name.startswith("hs_global"))
    declarations = re.sub(r"//.*", "", re.search(r"(?ms)^parameters \{.*?^\}", answer["code"])[0])
    sizes = {name: size for size, name in re.findall(r"(?:\[([^][]*)\])? (\w+);", declarations)}
    kept = {name: np.asarray(named[name]).tolist() for name in sizes if name in named}
    shapes = {name: [answer["data"][each] for each in sizes[name].split(", ")] for name in sizes if name not in named}
    if strangers := [name for name in shapes if not name.startswith(("zme", "Ymi", "Yl"))]:
        raise KeyError(f"We have no {strangers}.")
    ones, twos = ({name: np.full(shape, each).tolist() for name, shape in shapes.items()} for each in (1.0, 2.0))
    if shapes:
        whole = answer.get("model") or answer.setdefault(
            "model", stanli.Model(stan_code=answer["code"], data=answer["data"])
        )
        point = np.array(whole.unconstrain(kept | ones))
        change += _log_integral(whole, point, np.flatnonzero(point != whole.unconstrain(kept | twos)))
    return kept | ones, change


def _defaults_of_mixture(program: Program, answer: dict) -> dict[str, object]:
    """brms's priors for a mixture's sds and shapes, where they are not those of the components' own families."""
    rows, found = [row for row in answer["priors"] if row["prior"] and row["resp"] in ("", "y")], {}
    for block in program.sites if isinstance(program.specification.families[0], Mixture) else ():
        if match := re.match(r"(sd)(?:s|gp|_.*_)_[a-z]+\d_|(shape\d)", block.name):
            prior = parse_prior(next(row["prior"] for row in rows if row["class"].startswith(match[1] or match[2])))
            found |= {block.name: prior} if block.prior.arguments != prior.arguments else {}
    return found


def compare(model: Joint, regression: tb.Regression, path: Path) -> tuple[str, str, float]:
    try:
        answer = families.read_answer(path)
        if theirs := _defaults_of_mixture(regression.program, answer):
            regression = model.build(theirs)
        spread = families.spread_of_differences(model, regression, answer, stan_parameters)
    except RuntimeError as error:  # From R or Stan.
        return "cannot be run by brms", " ".join(str(error).split())[:200], 0.0
    if spread < families.TOLERANCE:
        return "agree but for a mixture's default priors" if theirs else "agree", "", spread
    is_widened = any(block.source == "widened default" for block in regression.program.sites)
    return "have a widened default" if is_widened else "DIFFER", f"the densities differ by {spread:.2g}", 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--count", type=int, default=176)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    options, tally, refusals, built, largest = parser.parse_args(), Counter(), defaultdict(list), {}, 0.0
    warnings.simplefilter("ignore")
    for number in options.only or range(options.count):
        try:
            built[number] = (model := _in_order_of_brms(generate(number))), model.build(), request(model)
        except tb.InputError as error:
            refusals[str(error).partition(". ")[0]].append(number)
            tally["are refused"] += 1
    if not all((path / "model.stan").exists() or (path / "error.txt").exists() for *_, path in built.values()):
        subprocess.run([options.rscript, Path(families.__file__).with_name("programs.R"), families.FOLDER], check=True)
    for number, (model, regression, path) in built.items():
        try:
            verdict, note, spread = compare(model, regression, path)
        except Exception as error:  # One model that breaks must not hide the rest.
            verdict, note, spread = "DIFFER", f"{type(error).__name__}: {error}", 0.0
        tally[verdict], largest = tally[verdict] + 1, max(largest, spread)
        if note:
            print(f"{number:3} {verdict}: {model}\n    {note}", flush=True)
    for message, numbers in sorted(refusals.items()):
        print(f"Refused {numbers}: {message}")
    print(f"Of {tally.total()} models,", ", ".join(f"{count} {what}" for what, count in sorted(tally.items())) + ".")
    print(f"Where they agree, the difference of the log densities varies by at most {largest:.1g}.")
    raise SystemExit(bool(tally["DIFFER"]))


if __name__ == "__main__":
    main()
