"""The arithmetic of a regression on tensors, and the Pyro model made of it.

    each block of parameters ~ its prior
    r[level] = diag(sd) L z[level],  z ~ Normal(0, 1)
    eta_p = offset + the sum of p's terms
    y ~ family(eta_mu, its other parameters)

Fitting, prediction and the pointwise log-likelihood all use these functions. Values follow Pyro's plates: a
scalar site has shape () or, for a batch of draws, (..., 1), and the last dimension of a result is the row.
"""

from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from torchbayes.families.intervals import Bounds
from torchbayes.formula.design import INTERVAL_CENSORED, Design
from torchbayes.model.sites import RESPONSE_SITE, Sites
from torchbayes.parameters import Block, Values
from torchbayes.terms.term import without_plate


class Equations:
    """A model's rows as tensors on one device. Calling it runs the Pyro model."""

    def __init__(self, sites: Sites, design: Design, device: torch.device | str) -> None:
        self.sites, self.design, response = sites, design, design.response
        self.family = sites.likelihood.family.for_response(response)
        self.zero = torch.zeros((), dtype=torch.float64, device=device)
        self.y, self.weights = self._optional(response.values), self._optional(response.weights)
        self._parameters = [parameter.on(design, self.zero) for parameter in sites.likelihood.parameters]
        self._data: dict[str, Any] = {
            "known": self._tensor(response.known),
            "bounds": Bounds(*map(self._optional, self.family.bounds(response))),
        }
        if response.censoring is not None and response.censoring.any():
            self._data |= {
                "censoring": self._tensor(response.censoring),
                "censored_rows": torch.tensor(np.flatnonzero(response.censoring), device=device),
                "upper": self._optional(response.upper) if INTERVAL_CENSORED in response.censoring else None,
            }
        self._offsets = [self._tensor(rows.offset) if rows.offset.any() else None for rows in design.predictors]
        self._terms = [
            [part for term in predictor.terms if (part := term.on(rows, self.zero))]
            for predictor, rows in zip(sites.predictors, design.predictors, strict=True)
        ]

    def __call__(self) -> None:
        """The Pyro model."""
        values = {block.name: self._sample(block) for block in self.sites}
        for name, value in self.sites.derived(values).items():
            pyro.deterministic(name, value, event_dim=0)

        for group in self.sites.groups_in_order:
            with pyro.plate(f"levels of {group.label}", group.num_levels, device=str(self.zero.device)):
                standard = pyro.sample(group.standard_site, group.standard_distribution(values, self.zero))
                values[group.standard_site] = standard.double()
                effects = values[group.effects_site] = group.effects(values, without_plate(group.loadings(values), 2))
                pyro.deterministic(group.effects_site, effects, event_dim=1)

        # Not poutine.scale, which refuses weights of zero and reads its tensor, so that it cannot be traced.
        with pyro.plate("rows", self.design.num_rows, device=str(self.zero.device)), _Weights(self.weights):
            pyro.sample(RESPONSE_SITE, self.response(values, self.linear_predictors(values)), obs=self.y)

    def linear_predictors(self, values: Values) -> dict[str, Tensor]:
        """By parameter, those of the mean first. The values include each group's effects."""
        etas = {}
        for predictor, offset, terms in zip(self.sites.predictors, self._offsets, self._terms, strict=True):
            parts = [term(values) for term in terms] + ([] if offset is None else [offset])
            etas[predictor.parameter] = sum(parts[1:], parts[0]) if parts else self.zero.expand(self.design.num_rows)
        return etas

    def response(self, values: Values, etas: Values) -> dist.TorchDistribution:
        """The distribution of each row's response, given the linear predictors. Weights are not applied."""
        means = tuple(etas[name] for name in self.sites.likelihood.means)
        parameters = [each for read in self._parameters for each in read(values, etas)]
        return self.family.distribution(means if self.family.has_several_means else means[0], parameters, **self._data)

    def _sample(self, block: Block) -> Tensor:
        if not block.size:
            return pyro.deterministic(block.name, block.constrain(self.zero.new_zeros(0))[0])
        # Guides and `poutine.condition` often supply single precision.
        value = pyro.sample(block.name, block.distribution(self.zero)).double()
        # `Predictive(parallel=True)` hands a vector site over without the dimension that it keeps for plates.
        return value.unsqueeze(1) if 0 < len(block.shape) == value.dim() - 1 else value

    def _tensor(self, array: np.ndarray) -> Tensor:
        return self.zero.new_tensor(np.ascontiguousarray(array))

    def _optional(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self._tensor(array)


class _Weights(Messenger):
    """Multiplies each row's log-likelihood by its weight."""

    def __init__(self, weights: Tensor | None) -> None:
        self.weights = weights

    def _pyro_sample(self, msg: Any) -> None:
        if self.weights is not None:
            msg["scale"] = msg["scale"] * self.weights
