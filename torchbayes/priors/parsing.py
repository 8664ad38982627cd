"""Read a prior from text in Stan's spelling, or from a Pyro or torch distribution."""

import math
import re
import reprlib

import numpy as np
import pyro.distributions
import torch
from torch import distributions

from torchbayes.errors import PriorError, listing
from torchbayes.priors.distribution import PriorDistribution
from torchbayes.priors.kinds import KINDS
from torchbayes.priors.prior import Prior, check_kind

# A name, its arguments, and Stan's bounds, as in "normal(0, 1) T[0, ]".
_CALL = re.compile(r"(\w{1,40})\s*(?:\(([^()]*)\))?(?:\s*T\s*\[([^,\]]*),([^,\]]*)\])?")
_SYNONYMS = {"lkj_corr": "lkj", "lkj_corr_cholesky": "lkj"}
_TRUTH = {"TRUE": "1", "True": "1", "FALSE": "0", "False": "0"}
_HALVES = (distributions.HalfNormal, distributions.HalfCauchy)
# Each class's kind, and its attributes in the order of Stan's arguments.
_CLASSES: dict[type, tuple[str, ...]] = {
    distributions.Normal: ("normal", "loc", "scale"),
    distributions.StudentT: ("student_t", "df", "loc", "scale"),
    distributions.Cauchy: ("cauchy", "loc", "scale"),
    distributions.Laplace: ("double_exponential", "loc", "scale"),
    pyro.distributions.Logistic: ("logistic", "loc", "scale"),
    distributions.Exponential: ("exponential", "rate"),
    distributions.Gamma: ("gamma", "concentration", "rate"),
    distributions.InverseGamma: ("inv_gamma", "concentration", "rate"),
    pyro.distributions.InverseGamma: ("inv_gamma", "concentration", "rate"),
    distributions.LogNormal: ("lognormal", "loc", "scale"),
    distributions.Uniform: ("uniform", "low", "high"),
    distributions.Beta: ("beta", "concentration1", "concentration0"),
    distributions.LKJCholesky: ("lkj", "concentration"),
    pyro.distributions.LKJ: ("lkj", "concentration"),
}


def parse_prior(value: object) -> Prior:
    """The prior that text or a distribution describes. Text is matched against a pattern, never evaluated.

    >>> print(parse_prior("student_t(3, 0, 2.50)"), parse_prior(distributions.Normal(0, 0.1)))
    student_t(3, 0, 2.5) normal(0, 0.1)
    """
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, Prior):
        return value
    if isinstance(value, PriorDistribution):
        return value.prior
    if isinstance(value, _HALVES):
        return parse_prior(value.base_dist).truncated(0, math.inf)
    for known_class, (kind, *attributes) in _CLASSES.items():
        if isinstance(value, known_class):
            return Prior(kind, tuple(_number(getattr(value, name), kind) for name in attributes))
    names = ", ".join(dict.fromkeys(known_class.__name__ for known_class in (*_CLASSES, *_HALVES)))
    raise PriorError(
        f"Cannot use {reprlib.repr(value)} as a prior. Give text such as 'normal(0, 1)', or one of these "
        f"Pyro distributions: {names}."
    )


def _from_text(text: str) -> Prior:
    match = _CALL.fullmatch(text.strip())
    advice = "Write a name and plain numbers, such as 'normal(0, 1)'."
    if match is None:
        raise PriorError(f"Cannot read the prior {text[:80]!r}. {advice}")
    kind, inside = _SYNONYMS.get(match[1], match[1]), (match[2] or "").strip()
    check_kind(kind)
    parts = [part.rpartition("=") for part in inside.split(",")] if inside else []
    try:
        given = [(name.strip(), float(_TRUTH.get(value.strip(), value))) for name, _, value in parts]
        lower, upper = (
            float(bound) if bound and bound.strip() else side * math.inf
            for side, bound in ((-1, match[3]), (1, match[4]))
        )
    except ValueError:
        raise PriorError(f"An argument of the prior {text[:80]!r} is not a number. {advice}") from None
    if not lower < upper:
        raise PriorError(f"In the prior {text[:80]!r}, the lower bound must be less than the upper one.")
    prior = Prior(kind, _in_order(kind, given))
    if match[3] is not None and prior.block_class:
        raise PriorError(f"The prior {prior} takes no bounds. Leave out T[ , ].")
    return prior.truncated(lower, upper)


def _in_order(kind: str, given: list[tuple[str, float]]) -> tuple[float, ...]:
    """As R matches arguments: those with names first, and then the others to the places that are left."""
    names, defaults = KINDS[kind].arguments, KINDS[kind].defaults
    named, unnamed = {name: value for name, value in given if name}, [value for name, value in given if not name]
    if not named and not defaults:
        return tuple(unnamed)
    values = defaults | dict(zip((name for name in names if name not in named), unnamed, strict=False)) | named
    if values.keys() != set(names) or len(given) > len(names) or len(named) + len(unnamed) < len(given):
        raise PriorError(f"The arguments of the prior {kind} are {listing(names, 10)}. Give each of them once.")
    return tuple(values[name] for name in names)


def _number(tensor: torch.Tensor, kind: str) -> float:
    if tensor.numel() != 1:
        raise PriorError(
            f"The {kind} prior has arguments of shape {tuple(tensor.shape)}, but each must be one number. "
            "Give each parameter its own prior, by name."
        )
    # Torch stores a typed 0.1 in float32. The shortest decimal that rounds to it is what was meant.
    return tensor.item() if tensor.dtype == torch.float64 else float(str(np.float32(tensor.item())))
