"""Valid rows for any family and link, built from what the family says of itself."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from torchbayes.families import FAMILIES, Family, get_family
from torchbayes.formula.design import Response

EVERY_LINK = [get_family(name, link) for name, family in FAMILIES.items() for link in family.links]
DEFAULT_LINK = list(FAMILIES.values())
THRESHOLDS = np.array([-0.8, 0.1, 0.4, 1.5])


def each(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: f"{family.name}-{family.link.name}")


def censorable(families):
    return [family for family in families if "cens" in family.additions]


@dataclass
class Case:
    family: Family
    eta: np.ndarray
    parameters: list[np.ndarray]
    known: np.ndarray
    y: np.ndarray | None = None
    censoring: np.ndarray | None = None
    upper: np.ndarray | None = None

    def tensors(self, device="cpu"):
        return [torch.tensor(x, device=device, requires_grad=True) for x in (self.eta, *self.parameters)]

    def distribution(self, *inputs, **options):
        eta, *parameters = inputs or self.tensors()
        data = {"known": self.known, "censoring": self.censoring, "upper": self.upper}
        data = {key: torch.tensor(x, device=eta.device) for key, x in data.items() if x is not None}
        return self.family.distribution(eta, parameters, **data, **options)

    def log_prob(self, *inputs, **options):
        distribution = self.distribution(*inputs, **options)
        return distribution.log_prob(torch.tensor(self.y, device=distribution.row.eta.device))

    def response(self):
        ordinal = self.family.response_kind == "ordinal"
        return Response(
            "outcome",
            self.y,
            levels=tuple("abcde") if ordinal else (),
            trials=self.known if "trials" in self.family.additions else None,
            censoring=self.censoring,
            upper=self.upper,
        )


def make_case(family, rows=13, *, censored=False):
    rng = np.random.default_rng(7)
    is_probability = (0, 1) in (family.mu_range, family.link.limits)
    eta = family.link.forward(rng.uniform(0.15, 0.85, rows) if is_probability else rng.uniform(0.5, 4, rows))
    # Above 4, so that a Student's t has a variance whose estimate has one too.
    parameters = [5 * each.lower + rng.uniform(0.4, 0.9, rows) for each in family.auxiliary]
    known = rng.uniform(0, 1, rows) * ("se" in family.additions)
    if "trials" in family.additions:
        known = rng.integers(20, 40, rows).astype(float)
    if family.response_kind == "ordinal":
        parameters, known = [np.tile(THRESHOLDS, (rows, 1))], np.full(rows, len(THRESHOLDS) + 1.0)
    case = Case(family, eta, parameters, known)
    case.y, other = case.distribution().expand((2, rows)).draw(rng)
    if censored:
        case.censoring = rng.permutation(np.resize([-1.0, 0, 1, 2, 0], rows))
        case.y, upper = np.minimum(case.y, other), np.maximum(case.y, other) + family.discrete
        case.upper = np.where(case.censoring == 2, upper, case.y)
    return case
