"""One response's rows as tensors, and its distribution given its parameters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbayes.families import FamilyDistribution
from torchbayes.families.intervals import Bounds
from torchbayes.formula.design import INTERVAL_CENSORED, Design
from torchbayes.model.likelihood import Likelihood
from torchbayes.model.sites import RESPONSE_SITE
from torchbayes.parameters import Values
from torchbayes.terms.series import Order


class Outcome:
    def __init__(self, likelihood: Likelihood, design: Design, zero: Tensor) -> None:
        """The design is that response's alone."""
        self.likelihood, self.zero, response = likelihood, zero, design.response
        self.response, self.family = response, likelihood.family.for_response(response)
        self.site = RESPONSE_SITE + f"_{likelihood.label}" * bool(likelihood.label)
        self.y, self.weights = self._optional(response.values), self._optional(response.weights)
        self.is_seen = 1.0 if response.is_missing is None else self._tensor(1 - response.is_missing)
        self.order = None if response.series is None else Order(response, zero)
        self._parameters = [parameter.on(design, zero) for parameter in likelihood.parameters]
        self._data: dict[str, Any] = {
            "known": self._tensor(response.known),
            "bounds": Bounds(*map(self._optional, self.family.bounds(response))),
        }
        if response.censoring is not None and response.censoring.any():
            self._data |= {
                "censoring": self._tensor(response.censoring),
                "censored_rows": torch.tensor(np.flatnonzero(response.censoring), device=zero.device),
                "upper": self._optional(response.upper) if INTERVAL_CENSORED in response.censoring else None,
            }

    def distribution(self, values: Values, etas: Values) -> FamilyDistribution:
        """The predictors are under the names that this response has for them. Weights are not applied."""
        means = tuple(etas[name] for name in self.likelihood.means)
        parameters = [each for read in self._parameters for each in read(values, etas)]
        return self.family.distribution(means if self.family.has_several_means else means[0], parameters, **self._data)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return self.zero.new_tensor(np.ascontiguousarray(array))

    def _optional(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self._tensor(array)
