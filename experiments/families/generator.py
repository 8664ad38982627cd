"""Models over all the families, their links, additions and formulas, with data that come from the model.

A model's number is its seed, and the families take turns. The first two rounds keep the default links.

To cover a new term, add a function to `TERMS`. If it has parameters of a new kind, tell `against_brms.py` what
brms's program calls them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

import torchbayes as tb
from torchbayes.families import FAMILIES, Family, Link, Ordinal, get_family

Rng = np.random.Generator

_USUAL = {"sigma": 0.6, "nu": 6.0, "shape": 3.0, "ndt": 0.3, "beta": 0.8, "phi": 12.0, "alpha": 2.5, "kappa": 4.0}
_USUAL |= {"quantile": 0.3, "bs": 1.6, "bias": 0.45, "zi": 0.25, "hu": 0.3, "zoi": 0.3, "coi": 0.55, "disc": 1.0}
_COX_BASELINE = (0.2, 0.2, 0.2, 0.2, 0.2, 0.0, 0.4, 1.0)


@dataclass
class Generated:
    family: str
    links: dict[str, str]
    data: pd.DataFrame
    formulas: list[str] = field(default_factory=list)
    # By name: the constant parameters, the intercepts at the predictors' means, and the slopes of x.
    truth: dict[str, float] = field(default_factory=dict)

    def build(self, priors: dict[str, object] | None = None) -> tb.Regression:
        return tb.Regression(self.formulas, self.data, self.family, self.links, priors)

    def __str__(self) -> str:
        return f"{self.family} {self.links or ''} {'; '.join(self.formulas)}"


def _group_effects(rng: Rng, levels: pd.Series) -> np.ndarray:
    return rng.normal(0, 0.5, levels.max() + 1).clip(-1, 1)[levels]


def _varying_slopes(rng: Rng, data: pd.DataFrame) -> tuple[str, np.ndarray]:
    effects = _group_effects(rng, data["g"]) + 0.6 * _group_effects(rng, data["g"]) * data["x"].to_numpy()
    return str(rng.choice(["(x | g)", "(x || g)"])), effects


# Each gives its text, and what it adds to the linear predictor, which is of about unit size. With its chance.
TERMS: dict[Callable[[Rng, pd.DataFrame], tuple[str, np.ndarray]], float] = {
    lambda rng, data: ("f", rng.uniform(-0.5, 0.5, 3)[pd.factorize(data["f"])[0]]): 0.4,
    lambda rng, data: ("x:z", rng.uniform(-0.3, 0.3) * (data["x"] * data["z"]).to_numpy()): 0.15,
    lambda rng, data: ("(1 | h)", _group_effects(rng, data["h"])): 0.3,
    _varying_slopes: 0.25,
}


def generate(number: int, scale: int = 1) -> Generated:
    """With so many times the rows and the levels of g, and its root times the levels of h."""
    rng, name = np.random.default_rng(number), list(FAMILIES)[number % len(FAMILIES)]
    plain, size = FAMILIES[name], scale * int(rng.integers(120, 400))
    data = pd.DataFrame({"x": rng.uniform(-1, 1.5, size), "z": rng.uniform(-1, 1, size)})
    data = data.assign(f=rng.choice(list("abc"), size), g=rng.integers(12 * scale, size=size))
    data["h"] = rng.integers(7 * math.isqrt(scale), size=size)
    additions = [each for each in sorted(plain.allowed_additions) if rng.random() < 0.3]
    additions = sorted({*additions, *plain.required_additions})
    has_sigma = "se" not in additions or rng.random() < 0.6
    free = [each for each in plain.auxiliary if has_sigma or each.name != "sigma"]
    modelled = [each.name for each in free if rng.random() < 0.4]

    choices = {"mu": plain.links} | {each: plain.definition(each).links for each in modelled}
    chance = 0.6 * (number >= 2 * len(FAMILIES))
    links = {each: str(rng.choice(own)) for each, own in choices.items() if rng.random() < chance}
    model, family = Generated(name, links, data), get_family(name, links)

    right, eta = _mean(rng, model, family, additions)
    parameters = [_parameter(rng, model, family, each.name, each.name in modelled) for each in plain.auxiliary]
    if not has_sigma:
        parameters[0] = 0.0
        del model.truth["sigma"]
    left = _draw_response(rng, model, family, eta, parameters, additions, has_sigma)
    model.formulas.insert(0, f"{left} ~ {right}")
    return model


def _predictor(
    rng: Rng, model: Generated, suffix: str, link: Link, usual: float, bounds: tuple[float, float], chance: float
) -> tuple[str, np.ndarray]:
    """A link that can leave the parameter's range gets effects too small for that."""
    centre, slope = float(link.forward(np.float64(usual))), rng.uniform(-0.8, 0.8)
    is_safe = link.limits is not None and bounds[0] <= link.limits[0] and link.limits[1] <= bounds[1]
    unit = 0.6 if is_safe else abs(float(link.forward(np.float64(1.12 * usual))) - centre)
    terms = [term(rng, model.data) for term, own in TERMS.items() if rng.random() < chance * own]
    total = slope * model.data["x"].to_numpy() + sum(effect for _, effect in terms)
    model.truth |= {f"Intercept{suffix}": centre, f"b{suffix}_x": unit * slope}
    return " + ".join(["x", *(text for text, _ in terms)]), centre + unit * (total - total.mean())


def _mean(rng: Rng, model: Generated, family: Family, additions: list[str]) -> tuple[str, object]:
    is_probability = (0, 1) in (family.mu_range, family.link.limits)
    usual = rng.uniform(0.3, 0.6) if is_probability else rng.uniform(0.8, 2) * (1 + family.discrete)
    if family.has_several_means:
        seed, names = rng.integers(2**32), ("y2", "y3") if family.has_columns else ("2", "3")
        # The same stream gives the same terms. The intercepts and the signs differ.
        (right, first), (_, second) = (
            _predictor(np.random.default_rng(seed), model, f"_mu{each}", family.link, 0.5, (0, 1), 1) for each in names
        )
        model.truth[f"b_mu{names[1]}_x"] *= -1
        return right, (first, -second)
    right, eta = _predictor(rng, model, "", family.link, usual, family.mu_range, 1)
    if isinstance(family, Ordinal):
        eta = eta - model.truth.pop("Intercept")
        right += " + cs(z)" * ("thres" not in additions and rng.random() < 0.5)
    elif family.link.name == "log" and rng.random() < 0.25:
        model.data["o"] = rng.uniform(-0.2, 0.1, len(eta))
        right, eta = f"{right} + offset(o)", eta + model.data["o"].to_numpy()
    return right, eta


def _parameter(rng: Rng, model: Generated, family: Family, name: str, is_modelled: bool) -> np.ndarray | float:
    definition, usual = family.definition(name), _USUAL[name]
    usual *= 0.15 if name == "sigma" and family.link.limits == (0, 1) else 1
    if not is_modelled:
        model.truth |= {name: usual} if definition.fixed is None else {}
        return definition.as_input(usual)
    link = family.link_of(name)
    # The smallest response bounds ndt, so that gets small effects under any link.
    bounds = (definition.lower, 0 if callable(definition.upper) else definition.upper)
    right, eta = _predictor(rng, model, f"_{name}", link, usual, bounds, 0.5)
    model.formulas.append(f"{name} ~ {right}")
    return definition.input_from_eta(link, eta)


def _draw_response(
    rng: Rng, model: Generated, family: Family, eta: object, parameters: list, additions: list[str], has_sigma: bool
) -> str:
    """Adds the response and the additions' columns to the data. Gives the left side of the formula."""
    data, size, known, texts = model.data, len(model.data), None, []
    if "trials" in additions:
        known = data["n"] = rng.integers(6, 25, size)
        texts.append("trials(n)")
    if "se" in additions:
        known = data["s"] = rng.uniform(0.3, 1, size) * (0.1 if family.link.limits == (0, 1) else 0.6)
        texts.append(f"se(s{', sigma = TRUE' * has_sigma})")
    if "weights" in additions:
        data["w"] = rng.choice([0.5, 1, 1.5], size)
        texts.append("weights(w)")
    if isinstance(family, Ordinal):
        count = int(rng.integers(3, 7))
        parameters = [*parameters, family.initial_thresholds(np.ones(count))]
        if "thres" in additions:
            data["set"] = rng.choice(["p", "q"], size)
            by_sets = rng.random() < 0.6
            known = np.where(data["set"] == "p", count, count - 1) if by_sets else None
            texts.append("thres(gr = set)" if by_sets else f"thres({count})")
    parameters = [*parameters, *_COX_BASELINE * bool(family.shares)]
    family = replace(family, is_signed=True) if "dec" in additions else family

    def tensor(values: object) -> torch.Tensor:
        return torch.tensor(np.asarray(values, float))

    def draw() -> np.ndarray:
        means = tuple(map(tensor, eta)) if isinstance(eta, tuple) else tensor(eta)
        given = None if known is None else tensor(known)
        return family.distribution(means, list(map(tensor, parameters)), known=given).draw(rng)

    y, sides = draw(), ["lb", "ub"]
    if "trunc" in additions:
        sides = [["lb"], ["ub"], sides][rng.integers(2 if "cens" in additions else 3)]
        # A lower bound would cut off all the zeros, and leave their parameter without data.
        sides = ["ub"] if {"zi", "hu"} & {each.name for each in family.auxiliary} else sides
        y = _truncated(data, y, sides, draw, texts)
    if family.has_columns:
        data[["y1", "y2", "y3"]] = y
    elif "dec" in additions:
        data["y"], data["choice"] = np.abs(y), (y > 0).astype(int)
        texts.append("dec(choice)")
    else:
        data["y"] = y
    if "cens" in additions:
        texts.append(_censored(rng, data, family, sides))
    return " | ".join(filter(None, ["cbind(y1, y2, y3)" if family.has_columns else "y", " + ".join(texts)]))


def _truncated(data: pd.DataFrame, y: np.ndarray, sides: list[str], draw: Callable, texts: list[str]) -> np.ndarray:
    """Each row is drawn again until it lies within the bounds."""
    low, high = np.quantile(y[y != 0], [0.1, 0.9], method="nearest").round(3)
    if "n" in data:
        low = 1
    ends = {"lb": low if "lb" in sides else -math.inf, "ub": high if "ub" in sides else math.inf}
    texts.append(f"trunc({', '.join(f'{side} = {ends[side]:g}' for side in sides)})")
    while (is_outside := (y < ends["lb"]) | (y > ends["ub"])).any():
        y = np.where(is_outside, draw(), y)
    return y


def _censored(rng: Rng, data: pd.DataFrame, family: Family, sides: list[str]) -> str:
    """Where a bound of trunc() is on one side, rows are censored only on the other, so that brms agrees."""
    y = data["y"].to_numpy()
    low, middle, high = np.quantile(y[y != 0], [0.15, 0.5, 0.8], method="nearest")
    is_open = rng.random(len(y)) < 0.7
    codes = {
        -1: is_open & (y <= low) & ("ub" in sides),
        1: is_open & (y > high) & ("lb" in sides),
        2: is_open & (y > low) & (y <= middle) & (rng.random() < 0.4) & ("trials" not in family.additions),
    }
    if "trials" in family.additions:
        codes[-1] &= low <= data["n"].to_numpy()
    data["c"] = np.select(list(codes.values()), list(codes))
    data["y"], data["top"] = np.select(list(codes.values()), [low, high, low], y), middle
    return "cens(c, top)" if codes[2].any() else "cens(c)"
