"""Data sets aimed at several modes. A data set's number is its seed, and gives its kind.

Each kind has a dial, such as the distance of a prior from the data, that moves the mass from one explanation of the
data to another. For three data sets in five it is set at random. For the others it is set near the tipping point, by
Laplace's approximation, so that two modes may both matter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from experiments.modes.posterior import Problem, parameters, posterior_of
from experiments.modes.search import find_modes

Rng = np.random.Generator
PREDICTORS = ("x", "x2", "x3")
SETS_PER_KIND = 60


@dataclass(frozen=True)
class Case:
    problem: Problem  # With only the priors that a user would set.
    description: str
    # Whether a mode, by parameter, is the explanation that wins where the dial is at 1.
    wins_at_one: Callable[[dict[str, float]], bool]


def _between(low: float, high: float, dial: float) -> float:
    return float(f"{low * (high / low) ** dial:.4g}")


def _rows(rng: Rng, num_predictors: int, *, has_groups: bool, num_rows: tuple[int, int]) -> pd.DataFrame:
    """Standard normal predictors, and a `y` that is noise of sd 1 plus any group effects."""
    if has_groups:
        g = np.repeat(np.arange(num_groups := rng.integers(6, 21)), rng.integers(3, 10, num_groups))
        data = pd.DataFrame({"g": g, "y": rng.normal(0, _between(0.2, 2, rng.random()), num_groups)[g]})
    else:
        data = pd.DataFrame({"y": np.zeros(round(_between(*num_rows, rng.random())))})
    data["y"] += rng.normal(size=len(data))
    return data.assign(**{name: rng.normal(size=len(data)) for name in PREDICTORS[:num_predictors]})


def _problem(data: pd.DataFrame, family: str, priors: dict[str, str], group_term: str = "(1 | g)") -> Problem:
    predictors = tuple(name for name in PREDICTORS if name in data)
    return Problem(data, family, predictors, group_term if "g" in data else "", priors)


def leverage(rng: Rng, dial: float, *, has_groups: bool) -> Case:
    """Either the slope is near zero and fits the miscoded rows, or they are outliers. The dial is the true slope."""
    num_predictors = rng.integers(1, 4)
    data = _rows(rng, num_predictors, has_groups=has_groups, num_rows=(30, 400))
    slopes = np.r_[_between(0.3, 6, dial), rng.normal(0, 1.5, num_predictors - 1)]
    data["y"] += data[list(PREDICTORS[:num_predictors])].to_numpy() @ slopes
    rows, faults = iter(rng.permutation(len(data))), []
    for name in PREDICTORS[: rng.integers(1, num_predictors + 1)]:
        data[name] += rng.choice([0, 0, 5, 40])
        fault, count = rng.choice(["=99", "=999", "=-99", "*10", "*100", "+15"]), rng.choice([1, 1, 2, 3])
        wrong = data.index.isin([next(rows) for _ in range(count)])
        amount = float(fault[1:])
        data[name] = data[name].mask(wrong, {"=": amount, "+": data[name] + amount, "*": data[name] * amount}[fault[0]])
        faults.append(f"{name}{fault} in {count}")
    priors = {f"b_{name}": "normal(0, 5)" for name in PREDICTORS[:num_predictors]} if rng.random() < 0.3 else {}
    description = f"slope {slopes[0]:.2g}, {', '.join(faults)}"
    return Case(_problem(data, "student", priors), description, lambda mode: mode["b_x"] > slopes[0] / 2)


def clusters(rng: Rng, dial: float, *, has_groups: bool) -> Case:
    """Either a wide scale covers all the clusters, or all but one are outliers. The dial is the gap between them."""
    shape = rng.choice(["two levels", "three levels", "two lines", "whole groups" if has_groups else "even halves"])
    data = _rows(rng, rng.integers(shape == "two lines", 3), has_groups=has_groups, num_rows=(30, 400))
    gap, priors = _between(4, 150, dial), {}
    is_apart = rng.permutation(len(data)) < rng.uniform(0.25, 0.42) * len(data)
    offsets = np.ones(len(data))
    if shape == "three levels":
        offsets = rng.choice([1, rng.uniform(-1, 2)], len(data))
    elif shape == "two lines":
        offsets = data["x"]
    elif shape == "even halves":
        # A user who knows the scale of the noise leaves a mode at each cluster.
        is_apart, priors = np.arange(len(data)) % 2 == 0, {"sigma": "gamma(400, 400)"}
    elif shape == "whole groups":
        is_apart = data["g"] < rng.integers(1, 3)
    data["y"] += gap * is_apart * offsets + data.get("x", 0)
    if rng.random() < 0.25:
        priors["nu"] = "gamma(4, 1)"
    scale = "sd_g__Intercept" if shape == "whole groups" else "sigma"
    return Case(_problem(data, "student", priors), f"{shape}, gap {gap:.3g}", lambda mode: mode[scale] < gap / 5)


def far_prior(rng: Rng, dial: float, *, on: tuple[str, ...], has_groups: bool) -> Case:
    """Either a coefficient follows the data, or it follows its prior and a scale grows. The dial is their distance."""
    name, family = str(rng.choice(on)), str(rng.choice(["gaussian", "student"]))
    tails = rng.choice(["normal(", "normal(", "student_t(3, ", "student_t(7, ", "cauchy("])
    data = _rows(rng, rng.integers(name == "b_x", 3), has_groups=has_groups, num_rows=(20, 400))
    if tails == "normal(":
        scale = _between(0.3, 3, rng.random())
        distance = scale * _between(4, 100, dial)
    else:
        # A heavy tail gives way to the data unless they are few, or the prior is narrow and near.
        data = data if has_groups else data.head(rng.integers(6, 25)).copy()
        scale, distance = _between(0.01, 0.2, rng.random()), _between(20, 0.5, dial)
    if has_groups and name == "b_x" and rng.random() < 0.5:
        data["x"] = rng.normal(size=data["g"].nunique())[data["g"]]
    centre = rng.choice([0, 0, 10])
    truth = centre + rng.choice([-1, 1]) * distance
    data["y"] += truth * (data["x"] if name == "b_x" else 1)
    prior = f"{tails}{centre}, {scale:g})"
    means = {f"b_{each}": data[each].mean() for each in PREDICTORS if each in data}

    def follows_prior(mode: dict[str, float]) -> bool:
        value = mode[name] + (sum(mode[each] * mean for each, mean in means.items()) if name == "Intercept" else 0)
        return abs(value - centre) < abs(value - truth)

    return Case(_problem(data, family, {name: prior}), f"{name} {truth:.3g} under {prior}", follows_prior)


def far_predictor(rng: Rng, dial: float, *, group_term: str) -> Case:
    """Either the groups' slopes hardly differ, or their lines are far apart at x = 0. The dial is the slopes' sd."""
    num_groups, waves = round(_between(8, 80, rng.random())), rng.integers(3, 11)
    unit = rng.choice(["years", "years", "ages"])
    g = np.repeat(np.arange(num_groups), waves)
    first = rng.integers(1950, 2020) if unit == "years" else rng.integers(12, 70)
    entry = rng.integers(0, rng.choice([1, 6]), num_groups)
    x = (first + entry[g] + np.tile(np.arange(waves), num_groups)).astype(float)
    sigma, slope_sd = rng.choice([0.5, 3, 25]), _between(0.2, 30, dial) / x.std()
    correlation, (levels, own) = rng.uniform(-0.6, 0.6), rng.normal(size=(2, num_groups))
    slopes = rng.normal(0, 0.4) + slope_sd * (correlation * levels + np.sqrt(1 - correlation**2) * own)
    y = 12 + _between(0.5, 3, rng.random()) * levels[g] + slopes[g] * (x - x.mean()) + rng.normal(size=len(g))
    priors = {}
    if rng.random() < 0.3:
        priors = dict.fromkeys(["sd_g__Intercept", "sd_g__x"], f"{rng.choice(['normal', 'cauchy'])}(0, {10 * sigma:g})")
        priors |= {"cor_g__Intercept__x": "lkj(2)"} if group_term == "(x | g)" else {}
    return Case(
        _problem(pd.DataFrame({"y": sigma * y, "x": x, "g": g}), "gaussian", priors, group_term),
        f"{unit} from {first}, {num_groups} groups of {waves}, slope sd {sigma * slope_sd:.2g}",
        lambda mode: mode["sd_g__x"] > sigma * slope_sd / 2,
    )


def opposed_slopes(rng: Rng, dial: float) -> Case:
    """Either the slope is the one between groups and they hardly differ, or it is the opposite one within them and
    they are far apart. The dial is the sd of x within groups."""
    g = np.repeat(np.arange(num_groups := rng.integers(6, 11)), rows := rng.integers(8, 31))
    within_sd = _between(0.04, 0.2, dial)
    between, within = rng.normal(0, 3, num_groups)[g], rng.normal(0, within_sd, len(g))
    y = 2 * between - 2 * within + rng.normal(0, 0.4, len(g))
    return Case(
        _problem(pd.DataFrame({"y": y, "x": between + within, "g": g}), "gaussian", {}),
        f"{num_groups} groups of {rows}, sd of x within them {within_sd:.2g}",
        lambda mode: mode["sd_g__Intercept"] > 1,
    )


KINDS: dict[str, Callable[[Rng, float], Case]] = {
    "leverage": partial(leverage, has_groups=False),
    "leverage_groups": partial(leverage, has_groups=True),
    "clusters": partial(clusters, has_groups=False),
    "clusters_groups": partial(clusters, has_groups=True),
    "prior_intercept": partial(far_prior, on=("Intercept",), has_groups=False),
    "prior_slope": partial(far_prior, on=("b_x",), has_groups=False),
    "prior_groups": partial(far_prior, on=("Intercept", "b_x"), has_groups=True),
    "far_correlated": partial(far_predictor, group_term="(x | g)"),
    "far_uncorrelated": partial(far_predictor, group_term="(x || g)"),
    "opposed_slopes": opposed_slopes,
}
STUDY_SIZE = SETS_PER_KIND * len(KINDS)
# These kinds take turns. Each later one has a run of numbers to itself, so that adding one changes no data set.
_KINDS_IN_TURN = 9


def _place(number: int) -> tuple[int, int]:
    """Which kind it is, and which of that kind's data sets. The pattern repeats after each whole study."""
    number %= STUDY_SIZE
    if number < _KINDS_IN_TURN * SETS_PER_KIND:
        return number % _KINDS_IN_TURN, number // _KINDS_IN_TURN
    return divmod(number, SETS_PER_KIND)


def kind_of(number: int) -> str:
    return list(KINDS)[_place(number)[0]]


def generate(number: int) -> Case:
    def at(dial: float) -> Case:
        return KINDS[kind_of(number)](np.random.default_rng([number, 0]), dial)

    rng = np.random.default_rng([number, 1])
    if _place(number)[1] % 5 < 3:
        return at(rng.random())
    wanted, low, high = rng.uniform(-3, 3), 0.0, 1.0
    for _ in range(10):
        case = at(dial := (low + high) / 2)
        excess = _log_odds(case, rng) - wanted
        if abs(excess) < 1:
            break
        low, high = (low, dial) if excess > 0 else (dial, high)
    return case


def _log_odds(case: Case, rng: Rng) -> float:
    """Of the explanation that wins where the dial is at 1."""
    problem = replace(case.problem, priors=brms_priors(case.problem) | case.problem.priors)
    posterior, log_masses = posterior_of(problem), {True: -np.inf, False: -np.inf}
    for mode in find_modes(posterior, rng, starts=24):
        values = dict(zip(problem.names, parameters(posterior, mode.point[None])[0], strict=True))
        side = bool(case.wins_at_one(values))
        log_masses[side] = np.logaddexp(log_masses[side], mode.log_mass)
    return log_masses[True] - log_masses[False]


def brms_priors(problem: Problem) -> dict[str, str]:
    """The defaults that the dial is set by, so that the data stay the same whatever becomes of torchbayes's."""
    y = problem.data["y"]
    scale = max(2.5, round(stats.median_abs_deviation(y, scale="normal"), 1))
    of_class = {"Intercept": f"student_t(3, {y.median():.1f}, {scale})", "b": "flat", "nu": "gamma(2, 0.1)"}
    of_class |= {"sigma": f"student_t(3, 0, {scale})", "sd": f"student_t(3, 0, {scale})", "cor": "lkj(1)"}
    return {name: of_class[name.split("_")[0]] for name in problem.names}
