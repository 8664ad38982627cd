"""Valid rows for any family whose response is one number, built from what the family says of itself."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from torchbayes.families import FAMILIES, Family, get_family
from torchbayes.families.intervals import Bounds
from torchbayes.formula.design import Response

DEFAULT_LINK = [family for family in FAMILIES.values() if not family.has_categories]
EVERY_LINK = [get_family(family.name, link) for family in DEFAULT_LINK for link in family.links]
BASELINE = [0.1, 0.3, 0.15, 0.25, 0.2, 0.01, 0.8, 2.5]  # A Cox model's shares, and its knots.


def each(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: f"{family.name}-{family.link.name}")


def with_tails(families):
    return [family for family in families if family.has_tails]


@dataclass
class Case:
    family: Family
    eta: np.ndarray
    parameters: list[np.ndarray]
    known: np.ndarray
    y: np.ndarray | None = None
    censoring: np.ndarray | None = None
    upper: np.ndarray | None = None
    bounds: Bounds = field(default_factory=Bounds)

    def tensors(self, device="cpu"):
        return [torch.tensor(x, device=device, requires_grad=True) for x in (self.eta, *self.parameters)]

    def distribution(self, *inputs, **options):
        eta, *parameters = inputs or self.tensors()
        data = {"known": self.known, "censoring": self.censoring, "upper": self.upper}
        data = {key: torch.tensor(x, device=eta.device) for key, x in data.items() if x is not None}
        bounds = Bounds(*(None if x is None else torch.tensor(x, device=eta.device) for x in self.bounds))
        return self.family.distribution(eta, parameters, **data, **options, bounds=bounds)

    def log_prob(self, *inputs, **options):
        distribution = self.distribution(*inputs, **options)
        return distribution.log_prob(torch.tensor(self.y, device=distribution.row.eta.device))

    def response(self):
        return Response(
            "outcome",
            self.y,
            trials=self.known if "trials" in self.family.additions else None,
            decision=self.known if "dec" in self.family.additions else None,
            censoring=self.censoring,
            upper=self.upper,
        )


def make_case(family, rows=13, *, censored=False, truncated=False):
    rng = np.random.default_rng(7)
    is_probability = (0, 1) in (family.mu_range, family.link.limits)
    eta = family.link.forward(rng.uniform(0.15, 0.85, rows) if is_probability else rng.uniform(0.5, 3, rows))
    # Above 4, so that a Student's t has a variance whose estimate has one too.
    parameters = [5 * max(each.lower, 0) + rng.uniform(0.4, 0.9, rows) for each in family.auxiliary]
    for number, each in enumerate(family.auxiliary):
        if each.as_log_odds or each.lower < 0:
            parameters[number] = rng.uniform(-2, 0.5, rows) * (1 if each.as_log_odds else rng.choice([-2, 2], rows))
    parameters += [np.full(rows, each) for each in BASELINE if family.shares]
    known = rng.uniform(0, 1, rows) * ("se" in family.additions)
    if "trials" in family.additions:
        known = rng.integers(*((5, 12) if "zero" in family.name else (20, 32)), rows).astype(float)
        family = family.for_response(Response("", None, trials=known, lb=known))
    if "dec" in family.additions:
        known = rng.integers(0, 2, rows).astype(float)
    case = Case(family, eta, parameters, known)
    case.y, other = case.distribution().expand((2, rows)).draw(rng)
    if censored:
        case.censoring = rng.permutation(np.resize([-1.0, 0, 1, 2, 0], rows))
        case.y, upper = np.minimum(case.y, other), np.maximum(case.y, other)
        if "trials" in family.additions:
            case.y = np.minimum(case.y, known - 1)
        upper = np.where(upper > case.y, upper, case.y + (1 if family.discrete else 0.3))
        case.upper = np.where(case.censoring == 2, upper, case.y)
    if truncated:
        low, high = family.support
        top = case.y if case.upper is None else case.upper
        gaps = rng.integers(1, 4, (2, rows)) if family.discrete else rng.uniform(0.05, 0.4, (2, rows))
        start, end = case.y - gaps[0], top + gaps[1]
        has_start, has_end = np.resize(
            [[True, True, False, True, False], [True, False, True, True, False]], (2, 5)
        ).take(np.arange(rows) % 5, 1)
        has_start &= start >= (0 if family.discrete else low + 1e-3)
        has_end &= end < (known if "trials" in family.additions else high)
        case.bounds = Bounds(np.where(has_start, start, -np.inf), np.where(has_end, end, np.inf))
    return case
