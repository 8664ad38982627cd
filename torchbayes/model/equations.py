"""The arithmetic of a regression on tensors, and the Pyro model made of it.

    each block of parameters ~ its prior
    r[level] = diag(sd) L z[level],  z ~ Normal(0, 1)
    eta_p = offset + the sum of p's terms
    y ~ family(eta_mu, its other parameters), for each response

Fitting, prediction and the pointwise log-likelihood all use these functions. Values follow Pyro's plates: a
scalar site has shape () or, for a batch of draws, (..., 1), and the last dimension of a result is the row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from torchbayes.families import Family, FamilyDistribution
from torchbayes.formula.design import Design, only_one
from torchbayes.model.completion import Completed, Completer
from torchbayes.model.dependence import Located, given_earlier_responses, given_past
from torchbayes.model.outcome import Outcome
from torchbayes.model.sites import Sites
from torchbayes.model.true_values import NoiseFree
from torchbayes.parameters import Block, Values
from torchbayes.terms.term import without_plate

_TINY = 1e-300


class Factor(NamedTuple):
    """One observed site, with an element for each row."""

    site: str
    distribution: FamilyDistribution
    value: Tensor | None
    weights: Tensor | None

    def log_likelihood(self) -> Tensor:
        """Times each row's weight, as in brms."""
        result = self.distribution.log_prob(cast(Tensor, self.value))
        return result if self.weights is None else torch.where(self.weights > 0, result * self.weights, 0.0)


class Equations:
    """A model's rows as tensors on one device. Calling it runs the Pyro model."""

    def __init__(self, sites: Sites, design: Design, device: torch.device | str) -> None:
        self.sites, self.design = sites, design
        self.zero = torch.zeros((), dtype=torch.float64, device=device)
        self.outcomes = [
            Outcome(each, design.of_response(each.label) if each.label else design, self.zero)
            for each in sites.likelihoods
        ]
        self.completer = Completer(sites, design, self.zero)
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

        with pyro.plate("rows", self.design.num_rows, device=str(self.zero.device)):
            for factor in self.factors(values, self.linear_predictors(values)):
                # Not poutine.scale, which refuses weights of zero and reads its tensor, so that it cannot be traced.
                with _Weights(factor.weights):
                    pyro.sample(factor.site, factor.distribution, obs=factor.value)

    @property
    def outcome(self) -> Outcome:
        return only_one(self.outcomes, (each.likelihood.label for each in self.outcomes))

    @property
    def family(self) -> Family:
        return self.outcome.family

    @property
    def y(self) -> Tensor | None:
        return self.outcome.y

    @property
    def weights(self) -> Tensor | None:
        return self.outcome.weights

    def linear_predictors(self, values: Values) -> dict[str, Tensor]:
        """By parameter, without what a `RecordedTerm` adds. The values include each group's effects."""
        etas = {}
        for predictor, offset, terms in zip(self.sites.predictors, self._offsets, self._terms, strict=True):
            parts = [term(values) for term in terms] + ([] if offset is None else [offset])
            etas[predictor.parameter] = sum(parts[1:], parts[0]) if parts else self.zero.expand(self.design.num_rows)
        return etas

    def completed(self, values: Values, etas: Values) -> Completed:
        return Completed(self.completer, values, etas)

    def marginals(self, completed: Completed) -> list[FamilyDistribution]:
        """Of each response in each row, given the parameters alone."""
        found = []
        for outcome in self.outcomes:
            label = outcome.likelihood.label
            found.append(own := outcome.distribution(completed.values, completed.of(label)))
            if (variance := completed.added_variance(label)) is not None:
                # Where se() leaves no sigma the sum can be zero, and its root would have no gradient.
                own.row = own.row._replace(auxiliary=((own.row.auxiliary[0] ** 2 + variance + _TINY).sqrt(),))
        return found

    def located(self, marginals: Sequence[FamilyDistribution]) -> list[Located]:
        pairs = zip(marginals, self.outcomes, strict=True)
        return [Located.of(each, has_se=outcome.response.se is not None) for each, outcome in pairs]

    def conditionals(self, completed: Completed) -> list[FamilyDistribution]:
        """Given also the responses before it in its row, and the rows before it in its series."""
        found, values = self.marginals(completed), completed.values
        ys = [cast(Tensor, each.y) for each in self.outcomes]
        if rescor := self.sites.rescor:
            seen = [each.is_seen for each in self.outcomes]
            chain = given_earlier_responses(self.located(found), ys, seen, values[rescor.name])
            return [each.distribution for each in chain]
        for k, outcome in enumerate(self.outcomes):
            if (series := outcome.likelihood.series) and outcome.order:
                found[k] = given_past(Located.of(found[k]), ys[k], series, values, outcome.order).distribution
        return found

    def response(self, values: Values, etas: Values) -> FamilyDistribution:
        """The distribution of the only response in each row, given the linear predictors. Weights are not applied."""
        return self.conditionals(self.completed(values, etas))[self.outcomes.index(self.outcome)]

    def factors(self, values: Values, etas: Values) -> list[Factor]:
        """The whole likelihood: one for each response, and then one for each variable that `me()` measures."""
        completed = self.completed(values, etas)
        pairs = zip(self.outcomes, self.conditionals(completed), strict=True)
        factors = [Factor(outcome.site, own, outcome.y, outcome.weights) for outcome, own in pairs]
        for term in (term for term in self.sites.terms if isinstance(term, NoiseFree)):
            steps = zip(term.latents, completed.steps(term), self.completer.measurements_of(term), strict=False)
            for k, (latent, before, own) in enumerate(steps):
                located = Located(before.means[k], (before.covariances[k][k] + own.noise).sqrt())
                shares = None if latent.by is None else own.share
                factors.append(Factor(f"measured {latent.label}", located.distribution, own.value, shares))
        return factors

    def log_likelihood(self, values: Values, etas: Values) -> Tensor:
        """Of all the factors, by row."""
        first, *others = (factor.log_likelihood() for factor in self.factors(values, etas))
        return sum(others, first)

    def _sample(self, block: Block) -> Tensor:
        if not block.size:
            return pyro.deterministic(block.name, block.constrain(self.zero.new_zeros(0))[0])
        # Guides and `poutine.condition` often supply single precision.
        value = pyro.sample(block.name, block.distribution(self.zero)).double()
        # `Predictive(parallel=True)` hands a vector site over without the dimension that it keeps for plates.
        return value.unsqueeze(1) if 0 < len(block.shape) == value.dim() - 1 else value

    def _tensor(self, array: np.ndarray) -> Tensor:
        return self.zero.new_tensor(np.ascontiguousarray(array))


class _Weights(Messenger):
    """Multiplies each row's log-likelihood by its weight."""

    def __init__(self, weights: Tensor | None) -> None:
        self.weights = weights

    def _pyro_sample(self, msg: Any) -> None:
        if self.weights is not None:
            msg["scale"] = msg["scale"] * self.weights
