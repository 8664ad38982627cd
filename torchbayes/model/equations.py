"""The arithmetic of a regression on tensors, and the Pyro model made of it.

    eta_p = offset + Intercept + (X - centre) b + sum over groups of Z r[index]
    r[level] = diag(sd) L z[level],  z ~ Normal(0, 1)
    y ~ family(eta_mu, auxiliary parameters)

Fitting, prediction and the pointwise log-likelihood all use these functions. Values follow Pyro's plates: a
scalar site has shape () or, for a batch of draws, (..., 1), and the last dimension of a result is the row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from torchbayes.families import Family
from torchbayes.formula.design import INTERVAL_CENSORED, Design, GroupTerm
from torchbayes.model.ordered import OrderedDraws
from torchbayes.model.sites import RESPONSE_SITE, PredictorSites, Site, Sites, TermSites
from torchbayes.priors import LKJCholesky

Values = Mapping[str, Tensor]


class Equations:
    """A model's rows as tensors on one device. Calling it runs the Pyro model."""

    def __init__(self, family: Family, sites: Sites, design: Design, device: torch.device | str) -> None:
        self.family, self.sites, self.design = family, sites, design
        self.zero = torch.zeros((), dtype=torch.float64, device=device)
        response = design.response
        self.y, self.weights = self._optional(response.values), self._optional(response.weights)
        known = family.known(response)
        self._data = {"known": self._tensor(known) if known.any() or response.trials is not None else None}
        if response.censoring is not None and response.censoring.any():
            self._data |= {
                "censoring": self._tensor(response.censoring),
                "censored_rows": torch.tensor(np.flatnonzero(response.censoring), device=device),
                "upper": self._optional(response.upper) if INTERVAL_CENSORED in response.censoring else None,
            }
        pairs = list(zip(design.predictors, sites.predictors, strict=True))
        self._matrices = [self._tensor((each.matrix - own.centre).T) for each, own in pairs]
        self._offsets = [self._tensor(each.offset) if each.offset.any() else None for each, _ in pairs]
        self._groups = [[self._group_tensors(term) for term in each.groups] for each, _ in pairs]

    def __call__(self) -> None:
        """The Pyro model."""
        values = {site.name: self._sample(site) for site in self.sites}
        for name, value in self.derived(self.sites, values).items():
            pyro.deterministic(name, value, event_dim=0)

        effects = []
        terms = (term for predictor in self.design.predictors for term in predictor.groups)
        for term, sites in zip(terms, self.sites.terms, strict=True):
            standard_normal = dist.Normal(self.zero, self.zero + 1).expand([len(sites.sds)]).to_event(1)
            with pyro.plate(f"levels of {sites.label}", len(term.levels), device=str(self.zero.device)):
                standard = pyro.sample(sites.standard_site, standard_normal).double()
                effects.append(standard @ _without_plate(scale_factor(sites, values), 2).mT)
                pyro.deterministic(f"r_{sites.label}", effects[-1], event_dim=1)

        # Not poutine.scale, which refuses weights of zero and reads its tensor, so that it cannot be traced.
        with pyro.plate("rows", self.design.num_rows, device=str(self.zero.device)), _Weights(self.weights):
            response = self.response(values, self.linear_predictors(values, effects))
            pyro.sample(RESPONSE_SITE, response, obs=self.y)

    def linear_predictors(self, values: Values, effects: Sequence[Tensor]) -> dict[str, Tensor]:
        """By parameter, "mu" first. `effects` are (..., level, coefficient), for each of the design's terms."""
        remaining = iter(effects)
        result = {}
        for number, sites in enumerate(self.sites.predictors):
            eta = self.zero.expand(self.design.num_rows)
            if sites.coefficients:
                eta = _without_plate(stack(sites.coefficients, values), 1) @ self._matrices[number]
            if sites.intercept and sites.intercept.role == "intercept":
                eta = eta + values[sites.intercept.name]
            if (offset := self._offsets[number]) is not None:
                eta = eta + offset
            for index, columns in self._groups[number]:
                for effect, column in zip(next(remaining).unbind(-1), columns, strict=True):
                    by_row = effect.gather(-1, index.expand(*effect.shape[:-1], -1))
                    eta = eta + by_row if column is None else torch.addcmul(eta, by_row, column)
            result[self.design.predictors[number].parameter] = eta
        return result

    def response(self, values: Values, etas: Values) -> dist.TorchDistribution:
        """The distribution of each row's response, given the linear predictors. Weights are not applied.

        In an ordinal model, the thresholds and the linear predictor are both measured from the centre.
        """
        parameters = [
            # A parameter with neither a formula nor a site is the sigma that se() switches off.
            each.lower + etas[each.name].exp() if each.name in etas else values.get(each.name, self.zero)
            for each in self.family.auxiliary
        ]
        if self.family.response_kind == "ordinal":
            parameters = [values["Intercept"]]
        return self.family.distribution(etas["mu"], parameters, **self._data)

    @staticmethod
    def derived(sites: Sites, values: Values) -> dict[str, Tensor]:
        """The parameters that brms reports but does not sample: intercepts at zero, and correlations."""
        derived: dict[str, Tensor] = {}
        for predictor in sites.predictors:
            if predictor.intercept:
                intercept, shift = values[predictor.intercept.name], _centre_effect(predictor, values)
                # Thresholds are compared with the linear predictor, not added to it, so the sign turns.
                is_ordinal = predictor.intercept.role == "thresholds"
                at_zero = (intercept + shift[..., None]).unbind(-1) if is_ordinal else [intercept - shift]
                derived.update(zip(predictor.uncentred_names, at_zero, strict=True))
        for site in sites:
            if site.role == "correlation":
                matrix = values[site.name] @ values[site.name].mT
                pairs = (matrix[..., i, j] for i in range(matrix.shape[-1]) for j in range(i))
                derived.update(zip(site.parameter_names, pairs, strict=True))
        return derived

    def _sample(self, site: Site) -> Tensor:
        # Guides and `poutine.condition` often supply single precision.
        value = pyro.sample(site.name, prior := prior_distribution(site, self.zero)).double()
        # `Predictive(parallel=True)` hands a vector site over without the dimension that it keeps for plates.
        return value.unsqueeze(1) if 0 < prior.event_dim == value.dim() - 1 else value

    def _group_tensors(self, term: GroupTerm) -> tuple[Tensor, list[Tensor | None]]:
        columns = [None if (column == 1).all() else self._tensor(column) for column in term.matrix.T]
        return torch.tensor(term.index, device=self.zero.device), columns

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


def prior_distribution(site: Site, zero: Tensor) -> dist.TorchDistribution:
    """A site's prior, on the device of `zero`."""
    if site.role == "correlation":
        return LKJCholesky(site.dimension, zero + site.prior.arguments[0])
    prior = site.prior.distribution(zero)
    return OrderedDraws(prior, site.size) if site.role == "thresholds" else prior


def stack(sites: Sequence[Site], values: Values) -> Tensor:
    """The values of scalar sites, along a new last dimension."""
    return torch.stack(torch.broadcast_tensors(*(values[site.name] for site in sites)), dim=-1)


def scale_factor(term: TermSites, values: Values) -> Tensor:
    """diag(sd) L, the Cholesky factor of the covariance of one level's effects: (..., coef, coef)."""
    sds = stack(term.sds, values)
    size = sds.shape[-1]
    factor, start = sds.new_zeros(()), 0
    for site in term.correlations:
        block = values[site.name] if site else sds.new_ones(1, 1)
        after = size - start - block.shape[-1]
        factor = factor + torch.nn.functional.pad(block, (start, after, start, after))
        start = size - after
    return sds[..., None] * factor


def _centre_effect(predictor: PredictorSites, values: Values) -> Tensor:
    terms = (values[site.name] * mean for site, mean in zip(predictor.coefficients, predictor.centre, strict=True))
    return sum(terms, next(iter(values.values())).new_zeros(()))


def _without_plate(value: Tensor, event_dims: int) -> Tensor:
    """Drop the dimension of size 1 that Pyro keeps free for plates in a batch of draws."""
    return value.squeeze(-event_dims - 1) if value.dim() > event_dims else value
