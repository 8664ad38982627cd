"""Models that tie responses, rows or formulas together, combined with each other and with the other terms.

A model's number is its seed. The `FEATURES` take turns, and most models have up to three more. Pairs that are
known to be refused are made rare, but not left out. The data come from the model, or from one near it.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special, stats

import torchbayes as tb
from experiments.families.generator import Generated, Rng

FEATURES = ("rescor", "families", "subset", "shared", "curve", "mixture", "series", "me", "mi", "series", "mixture")
_CLASHES = [{"mixture", each} for each in ("rescor", "curve", "series")]
_CLASHES += [{"series", "rescor"}, {"series", "curve"}, {"rescor", "mi"}]
_CLASHES += [{"subset", each} for each in ("rescor", "me", "mi")]
_LEVELS, _TIMES = 18, 5

# From a linear predictor and a uniform number, so that any family's noise can be correlated.
_QUANTILES = {
    "gaussian": lambda eta, u: eta + 0.6 * stats.norm.ppf(u),
    "student": lambda eta, u: eta + 0.5 * stats.t.ppf(u, 5),
    "skew_normal": lambda eta, u: eta + stats.skewnorm.ppf(u, 3, -0.6, 0.8),
    "lognormal": lambda eta, u: np.exp(eta + 0.4 * stats.norm.ppf(u)),
    "gamma": lambda eta, u: np.exp(eta) * stats.gamma.ppf(u, 6) / 6,
    "weibull": lambda eta, u: np.exp(eta) * stats.weibull_min.ppf(u, 3),
    "beta": lambda eta, u: stats.beta.ppf(u, 30 * special.expit(eta / 2), 30 * special.expit(-eta / 2)),
    "bernoulli": lambda eta, u: (special.logit(u) + eta > 0.5).astype(int),
    "poisson": lambda eta, u: stats.poisson.ppf(u, np.exp(eta)),
    "negbinomial": lambda eta, u: stats.nbinom.ppf(u, 5, 5 / (5 + np.exp(eta))),
    "zero_inflated_poisson": lambda eta, u: stats.poisson.ppf(((u - 0.25) / 0.75).clip(1e-300), np.exp(eta)),
    "cumulative": lambda eta, u: 1 + np.digitize(special.logit(u) + eta, [-0.5, 0.7, 2]),
    "categorical": lambda eta, u: 1 + np.digitize(special.logit(u) + eta / 2, [-0.4, 1]),
}
_OTHER_PARAMETER = {"gaussian": "sigma", "student": "sigma", "skew_normal": "sigma", "lognormal": "sigma"}
_OTHER_PARAMETER |= {"gamma": "shape", "weibull": "shape", "beta": "phi", "zero_inflated_poisson": "zi"}
_MIXTURES = [
    *[("gaussian", "gaussian")] * 3,
    ("gaussian", "gaussian", "gaussian"),
    ("gaussian", "student"),
    ("skew_normal", "gaussian"),
    ("lognormal", "lognormal"),
    ("gamma", "lognormal"),
    ("poisson", "poisson"),
    ("poisson", "negbinomial"),
    ("beta", "beta"),
]
_SERIES = [
    *("ar(t, g)", "ar(t, g, p = 2)", "ma(t, g)", "ma(t, g, q = 2)", "arma(t, g)", "arma(t, g, p = 2, q = 1)"),
    *(f"{kind}(t, g, cov = TRUE)" for kind in ("ar", "ma", "arma")),
    *("cosy(t, g)", "cosy(gr = g)", "unstr(t, g)", "unstr(t, g)"),
]
# Each has the parameters `first` and `second`, and its value where they are 1 and 0.
_CURVES = {
    "first * exp(-exp(second) * dose)": lambda data: np.exp(-data["dose"]),
    "first * dose / (exp(second) + dose)": lambda data: data["dose"] / (1 + data["dose"]),
    "2 * inv_logit(first * (x - second))": lambda data: 2 * special.expit(data["x"]),
    "second + (dose + 0.5)^first / 2": lambda data: (data["dose"] + 0.5) / 2,
}
_NOISY = ["me(xs, s)", "me(xs, s) * f", "me(xs, s) + me(zs, s)", "me(xs, s) * me(zs, s)", "me(xg, sg, gr = g)"]
# With its chance, and what it adds to the linear predictor.
_TERMS = {
    "f": (0.25, lambda data: 0.4 * (data["f"] == "b")),
    "mo(rank)": (0.15, lambda data: 0.3 * np.sqrt(data["rank"])),
    "s(u, k = 5)": (0.15, lambda data: 0.5 * np.sin(5 * data["u"])),
    "gp(u2, k = 6, c = 1.5)": (0.08, lambda data: 0.5 * np.cos(4 * data["u2"])),
    "offset(o)": (0.1, lambda data: data["o"]),
    "(1 | h)": (0.25, lambda data: 0.4 * np.sin(2.0 * data["h"])),
}


@dataclass
class Response:
    name: str
    families: tuple[str, ...]  # Several make a mixture.
    eta: np.ndarray
    terms: list[str] = field(default_factory=list)
    additions: list[str] = field(default_factory=list)
    formulas: dict[str, list[str]] = field(default_factory=dict)  # Of its other parameters.
    curve: str | None = None
    priors: dict[tuple[str, str], str] = field(default_factory=dict)  # By class, and the parameter whose it is.

    @property
    def family(self) -> str:
        return f"mixture({', '.join(self.families)})" if len(self.families) > 1 else self.families[0]

    @property
    def sides(self) -> tuple[str, str]:
        """What follows the name, and the right side."""
        return f" | {' + '.join(self.additions)}" * bool(self.additions), self.curve or " + ".join(self.terms or "1")

    def texts(self, ending: str = "") -> list[str]:
        """The parameters of a curve take no `ending`."""
        others = (
            f"{name}{ending * (name not in ('first', 'second'))} ~ {' + '.join(terms)}"
            for name, terms in self.formulas.items()
        )
        return ["{}{} ~ {}".format(self.name, *self.sides), *others]


@dataclass
class Joint(Generated):
    responses: list[Response] = field(default_factory=list)
    rescor: bool | None = None

    @property
    def priors(self) -> dict[str, str]:
        is_joint = len(self.responses) > 1
        return {
            "_".join(filter(None, [kind, *[each.name * is_joint, parameter][:: 1 if each.curve else -1]])): prior
            for each in self.responses
            for (kind, parameter), prior in each.priors.items()
        }

    def build(self, priors: dict[str, object] | None = None) -> tb.Regression:
        families = {each.name: each.family for each in self.responses}
        family = families if len(families) > 1 else self.family
        given, nl = self.priors | (priors or {}), bool(self.responses[0].curve)
        return tb.Regression(self.formulas, self.data, family, priors=given, nl=nl, rescor=self.rescor)

    def __str__(self) -> str:
        return f"{super().__str__()}{', rescor' * bool(self.rescor)}{', horseshoe' * ('horse' in str(self.priors))}"


def generate(number: int) -> Joint:
    rng = np.random.default_rng(number)
    features = {FEATURES[number % len(FEATURES)]}
    for other in rng.choice(FEATURES, rng.choice(4, p=[0.2, 0.4, 0.25, 0.15])):
        if rng.random() < 0.15 or not any({other, each} in _CLASHES for each in features):
            features.add(str(other))
    data, is_joint = _table(rng), bool(features & {"rescor", "families", "subset"})
    responses = _responses(rng, data, features, int(rng.choice([2, 2, 3])) if is_joint else 1)
    first = responses[0]
    if "curve" in features:
        _add_curve(rng, first, data)
    terms = first.formulas["first"] if first.curve else first.terms
    if "shared" in features:
        _add_shared_effects(rng, responses, data)
    if "me" in features:
        terms[terms.index("x") : terms.index("x") + 1] = []
        terms.append(noisy := str(rng.choice(_NOISY)))
        first.eta += 0.5 * data["xg"].to_numpy() * ("xg" in noisy)
    if "series" in features:
        terms.append(str(rng.choice(_SERIES)))
    if "subset" in features:
        responses[rng.integers(2)].additions.append("subset(half)")
    if "mixture" in features:
        _add_component_formulas(rng, first)
    if "rescor" in features and rng.random() < 0.3:
        for each in responses:
            each.additions.append("weights(w)")

    common = rng.normal(size=len(data))
    for each in responses:
        noise = _correlated_in_time(rng, data) if each is first and "series" in features else rng.normal(size=len(data))
        _draw(rng, each, data, 0.8 * noise + 0.6 * common if "rescor" in features else noise)
        _add_addition(rng, each, data, 0.3 if features.isdisjoint({"rescor", "series"}) else 0.12)
    if "mi" in features:
        responses += _imputed(rng, terms, first, data)
    rescor = "rescor" in features if len(responses) > 1 else None
    family = ", ".join(each.family for each in responses)
    return Joint(family, {}, data, _formulas(responses), {}, responses, rescor)


def _table(rng: Rng) -> pd.DataFrame:
    """In no order, and with some times left out."""
    data = pd.DataFrame({"g": np.repeat(np.arange(_LEVELS), _TIMES), "t": np.tile(np.arange(_TIMES) + 1, _LEVELS)})
    size = len(data := data.iloc[rng.permutation(len(data))[: rng.integers(75, 91)]].reset_index(drop=True))
    for name in ("x", "z", "p", "q"):
        data[name] = rng.normal(size=size)
    for name in ("u", "u2"):
        data[name] = rng.random(size)
    data["s"], data["o"] = rng.uniform(0.2, 0.5, size), rng.uniform(-0.3, 0.3, size)
    return data.assign(
        f=rng.choice(["a", "b"], size),
        h=rng.permutation(size) % 7,
        rank=rng.permutation(size) % 4,
        dose=rng.choice([0, 0.3, 0.7, 1.5, 3], size),
        w=rng.choice([0.5, 1, 2], size),
        half=(rng.random(size) < 0.7).astype(int),
        xs=data["x"] + data["s"] * rng.normal(size=size),
        zs=data["z"] + data["s"] * rng.normal(size=size),
        xg=rng.normal(size=_LEVELS)[data["g"]],
        sg=rng.uniform(0.2, 0.4, _LEVELS)[data["g"]],
    )


def _responses(rng: Rng, data: pd.DataFrame, features: set[str], count: int) -> list[Response]:
    normal, responses = str(rng.choice(["gaussian", "gaussian", "student"])), []
    are_alike = "rescor" in features and rng.random() < 0.5
    chosen = [text for text, (chance, _) in _TERMS.items() if rng.random() < chance]
    for name in ("y", "v", "k")[:count]:
        is_normal = "rescor" in features or (name == "y" and "series" in features) or rng.random() < 0.3
        families = (normal if is_normal and rng.random() < 0.97 else str(rng.choice(list(_QUANTILES))),)
        if name == "y" and "mixture" in features:
            families = _MIXTURES[rng.integers(len(_MIXTURES))]
        eta = 0.7 + 0.5 * data["x"].to_numpy() + sum(np.asarray(_TERMS[text][1](data)) for text in chosen)
        responses.append(own := Response(name, families, eta, ["x", *chosen]))
        if own.family in _OTHER_PARAMETER and rng.random() < 0.25:
            own.formulas[_OTHER_PARAMETER[own.family]] = [str(rng.choice(["z", "f", "z + (1 | h)", "s(u, k = 4)"]))]
        if len(families) == 1 and own.family != "categorical" and "curve" not in features and rng.random() < 0.1:
            own.terms += ["p", "q"]
            own.priors["b", ""] = "horseshoe(1)"
        if not are_alike:
            chosen = [text for text, (chance, _) in _TERMS.items() if rng.random() < chance / 2]
    return responses


def _add_curve(rng: Rng, response: Response, data: pd.DataFrame) -> None:
    response.curve = str(rng.choice(list(_CURVES)))
    response.eta = 0.3 * (response.eta - 0.7) + np.asarray(_CURVES[response.curve](data))
    response.formulas |= {"first": response.terms, "second": [str(rng.choice(["1", "1", "f", "1 + (1 | h)"]))]}
    response.priors |= {("b", "first"): "normal(0.5, 1)", ("b", "second"): "normal(0, 0.5)"}


def _add_shared_effects(rng: Rng, responses: list[Response], data: pd.DataFrame) -> None:
    first = responses[0]
    if first.family in _OTHER_PARAMETER and (len(responses) == 1 or rng.random() < 0.3):
        first.formulas.setdefault(_OTHER_PARAMETER[first.family], ["1"])
    for each in responses:
        each.eta += rng.normal(0, 0.4, _LEVELS)[data["g"]]
        each.terms.append(str(rng.choice(["(1 | i | g)", "(z | i | g)"], p=[0.7, 0.3])))
        for terms in (terms for terms in each.formulas.values() if terms is not each.terms):
            terms.append("(1 | i | g)")


def _add_component_formulas(rng: Rng, response: Response) -> None:
    count, other = len(response.families), _OTHER_PARAMETER.get(response.families[0])
    if rng.random() < 0.3:
        response.formulas["mu2"] = ["x", str(rng.choice(["z", "(1 | h)"]))]
    if rng.random() < 0.35:
        response.formulas |= {f"theta{k}": ["z"] for k in rng.permutation(count)[1:] + 1}
    if other and rng.random() < 0.25:
        response.formulas[f"{other}1"] = ["f"]
    # brms gives all components the default intercept prior of one scale.
    if len(set(response.families)) > 1:
        response.priors |= {("Intercept", f"mu{k + 1}"): f"normal({3 * k}, 1)" for k in range(count)}


def _correlated_in_time(rng: Rng, data: pd.DataFrame) -> np.ndarray:
    lags = np.abs(np.subtract.outer(range(_TIMES), range(_TIMES)))
    return (rng.normal(size=(_LEVELS, _TIMES)) @ np.linalg.cholesky(0.5**lags).T)[data["g"], data["t"] - 1]


def _draw(rng: Rng, response: Response, data: pd.DataFrame, noise: np.ndarray) -> None:
    centred = response.eta - 2 * (response.families == ("beta", "beta"))
    draws = [_QUANTILES[each](centred + 2.5 * k, special.ndtr(noise)) for k, each in enumerate(response.families)]
    data[response.name] = np.choose(rng.integers(len(draws), size=len(data)), draws)


def _add_addition(rng: Rng, response: Response, data: pd.DataFrame, chance: float) -> None:
    y, family, choices = data[response.name], response.families[0], ["weights(w)"]
    choices += ["cens", "trunc"] * (family in ("gaussian", "student", "lognormal", "gamma", "weibull", "poisson"))
    choices += ["se(s, sigma = TRUE)"] * (family in ("gaussian", "student"))
    if rng.random() >= chance or (text := str(rng.choice(choices))) in response.additions:
        return
    if text == "cens":
        top, text = y.quantile(0.9, "nearest"), f"cens(c{response.name})"
        data[response.name], data[f"c{response.name}"] = y.clip(upper=top), (y > top).astype(int)
    response.additions.append(f"trunc(ub = {np.ceil(y.max()) + 1:g})" if text == "trunc" else text)


def _imputed(rng: Rng, terms: list[str], first: Response, data: pd.DataFrame) -> list[Response]:
    """The formula of a predictor that has gaps. A normal response may have some too, or be alone in that."""
    if first.family in ("gaussian", "lognormal") and rng.random() < 0.4:
        first.additions.append("mi()")
        # brms raises a missing value's density to its row's weight too, so that it no longer integrates to one.
        data.loc[rng.random(len(data)) < 0.15, [first.name, "w"]] = np.nan, 1
        if rng.random() < 0.5:
            return []
    family, has_error = str(rng.choice(["gaussian", "lognormal"], p=[0.75, 0.25])), rng.random() < 0.3
    values = _QUANTILES[family](0.4 * data["z"], rng.random(len(data)))
    data["m"] = values.where(rng.random(len(data)) < 0.8)
    terms.append(str(rng.choice(["mi(m)", "mi(m)", "mi(m):z"])))
    source = Response("m", (family,), np.zeros(0), ["z", *["(1 | h)"] * (rng.random() < 0.3)])
    source.additions.append("mi(s)" if has_error else "mi()")
    source.formulas |= {"sigma": ["f"]} if rng.random() < 0.2 else {}
    return [source]


def _formulas(responses: list[Response]) -> list[str]:
    if len(responses) == 1:
        return responses[0].texts()
    texts = [each.texts(f"_{each.name}") for each in responses]
    if len({each.sides for each in responses}) > 1:
        return [text for own in texts for text in own]
    together = "mvbind({}){} ~ {}".format(", ".join(each.name for each in responses), *responses[0].sides)
    return [together, *(text for own in texts for text in own[1:])]
