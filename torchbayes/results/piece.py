"""A few rows under many draws, and all that can be asked of them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from torchbayes.engines.native.formula_kernel import CompiledFormulas
from torchbayes.engines.native.quick_generator import QuickGenerator
from torchbayes.families import Family, Mixture
from torchbayes.families.distribution import FamilyDistribution
from torchbayes.families.intervals import Bounds
from torchbayes.families.row import Formulas
from torchbayes.model.completion import Completed
from torchbayes.model.dependence import Located, draw_correlated
from torchbayes.model.equations import Equations, Factor
from torchbayes.model.outcome import Outcome
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import pad
from torchbayes.results.summary import estimates
from torchbayes.results.tail_filter import quick_estimates
from torchbayes.results.whole_series import WholeSeries
from torchbayes.terms import ByThreshold

Scale = Literal["response", "parameter", "linear"]


@dataclass(frozen=True, eq=False)
class Piece:
    """Tensors are (draw, row). With several responses, expected values and draws have a last axis for them."""

    equations: Equations
    values: dict[str, Tensor]
    etas: dict[str, Tensor]  # See `Equations.linear_predictors`.
    num_draws: int
    rows: slice  # Of the whole design.
    is_compiled: bool
    seed: np.random.SeedSequence  # For true values that the fit integrated out.
    series: Mapping[int, WholeSeries] = field(default_factory=dict)  # By the number of the response.
    given_all: bool = False  # Whether a row of a series is taken given all its others, and not only the earlier ones.

    @property
    def response(self) -> FamilyDistribution:
        """Of the only one."""
        return self._conditionals[self.equations.outcomes.index(self.equations.outcome)]

    def alone(self, number: int) -> FamilyDistribution:
        """One response, given others of its series but not the other responses of its row."""
        return self._conditionals[number] if number in self.series else self._ready(self._marginals[number])

    @property
    def given_true_values(self) -> FamilyDistribution:
        """The only response, without the variance that the unknown part of `me()` or `mi()` adds."""
        outcome = self.equations.outcome
        return self._ready(outcome.distribution(self.values, self._completed.of(outcome.likelihood.label)))

    def expected(self, scale: Scale = "response", parameter: str = "mu") -> Floats:
        """What `Fit.fitted` gives."""
        if parameter in self.equations.completer.sets:
            return self._true_values(parameter).expand(self._shape).numpy()
        return self._side_by_side([self._expected(k, scale, parameter).numpy() for k in self._numbers])

    def draw(self, seed: np.random.SeedSequence) -> Floats:
        """Responses, coded as the design's are. Each piece has a stream of its own, whichever thread takes it."""
        rng = (QuickGenerator if self.is_compiled else np.random.Generator)(self._stream(seed))
        if rescor := self.equations.sites.rescor:
            located = self.equations.located(self._marginals)
            return draw_correlated(located, self.values[rescor.name], rng, self._shape).numpy()
        return self._side_by_side([self._draw(k, rng, seed) for k in self._numbers])

    def log_likelihood(self, number: int | None = None) -> Tensor:
        """Of all the responses together, or of one alone; times each row's weight, as in brms."""
        pairs = list(zip(self.equations.outcomes, self._conditionals, strict=True))
        if number is not None:
            pairs = [(self.equations.outcomes[number], self.alone(number))]
        first, *others = (Factor(each.site, own, each.y, each.weights).log_likelihood() for each, own in pairs)
        return sum(others, first)

    def memberships(self) -> Floats:
        """(draw, row, component): the probability of each component of a mixture, given the row's response."""
        whole, joints = self._marginals[0], []
        for family, row, log_weight in cast(Mixture, whole.family).split(whole.row):
            own = copy.copy(whole)
            own.family, own.row = family, row
            joints.append(log_weight + own.log_prob(cast(Tensor, self.equations.y)))
        return torch.stack(joints, dim=-1).softmax(-1).numpy()

    def estimates(self, values: Floats, prob: float) -> Floats:
        """From its (draw, row, ...) to (row, ..., 4), in the order of `ESTIMATES`."""
        is_whole = all(each.response.is_outside is None for each in self.equations.outcomes)
        return (quick_estimates if self.is_compiled and is_whole else estimates)(np.moveaxis(values, 0, -1), prob)

    def linear(self, name: str, number: int = 0) -> Tensor:
        """A parameter on the scale of its link. That of mu can have a last axis, for categories or components."""
        outcome, sites = self.equations.outcomes[number], self.equations.sites
        if name == "mu" and outcome.family.has_several_means:
            return torch.stack([self.linear(each, number) for each in outcome.likelihood.means], dim=-1)
        if (key := self.equations.completer.keys.get((outcome.likelihood.label, name))) is None:
            return torch.from_numpy(outcome.family.link_of(name).forward(self.parameter(name, number).numpy()))
        pairs = zip(sites.predictors, self.equations.design.predictors, strict=True)
        predictor, rows = next(pair for pair in pairs if pair[1].parameter == key)
        eta = predictor.population.as_reported(self._completed.whole(key), self.values, rows).expand(self._shape)
        for term in predictor.others:
            if isinstance(term, ByThreshold):
                eta = eta[..., None] - eta.new_tensor(term.loadings(rows)) @ torch.cat(term.departures(self.values), -2)
        return eta

    def parameter(self, name: str, number: int = 0) -> Tensor:
        """On its natural scale, whether it has a formula or not."""
        likelihood = self.equations.outcomes[number].likelihood
        family, means = likelihood.family, likelihood.means
        if isinstance(family, Mixture) and name in family.share_names:
            parts = list(family.split(self._marginals[number].row))
            return parts[family.share_names.index(name)][2].exp().expand(self._shape)
        if name in likelihood.named:
            return likelihood.named[name].value(self.values, self._completed.of(likelihood.label)).expand(self._shape)
        if name == "mu" and isinstance(family, Mixture):
            return torch.stack([self.parameter(each, number) for each in means], dim=-1)
        if name == "mu" and family.has_several_means:
            return pad(self.linear(name, number), before=1).softmax(-1)
        # As in brms, one category's predictor has no inverse link of its own, nor has a non-linear parameter.
        has_link = name in means and not (family.has_several_means and family.has_categories)
        eta = self.linear(name, number)
        return family.of_mean(means.index(name)).link.mean(eta) if has_link else eta

    def located(self, number: int) -> Located:
        """A gaussian or student response, with each row taken alone."""
        own = Located.of(self._marginals[number])
        return own._replace(mean=own.mean.expand(self._shape))

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_draws, self.equations.design.num_rows

    @property
    def _numbers(self) -> range:
        return range(len(self.equations.outcomes))

    @cached_property
    def _completed(self) -> Completed:
        return self.equations.completed(self.values, self.etas)

    @cached_property
    def _marginals(self) -> list[FamilyDistribution]:
        return self.equations.marginals(self._completed)

    @property
    def _conditionals(self) -> list[FamilyDistribution]:
        found = self.equations.conditionals(self._completed) if self.equations.sites.rescor else list(self._marginals)
        for number, series in self.series.items():
            found[number] = series.conditional(self.rows, given_all=self.given_all).distribution
        return list(map(self._ready, found))

    def _ready(self, distribution: FamilyDistribution) -> FamilyDistribution:
        ready = distribution.expand(self._shape)
        if self.is_compiled:
            ready.family = cast(Formulas, CompiledFormulas(cast(Family, ready.family)))
        return ready

    def _expected(self, number: int, scale: Scale, parameter: str) -> Tensor:
        if (series := self.series.get(number)) and parameter == "mu" and not series.series.is_covariance:
            return series.conditional(self.rows, given_all=self.given_all).mean
        if scale == "linear":
            return self.linear(parameter, number)
        is_mean = scale == "response" and parameter == "mu"
        return self._ready(self._marginals[number]).mean if is_mean else self.parameter(parameter, number)

    def _draw(self, number: int, rng: np.random.Generator, seed: np.random.SeedSequence) -> Floats:
        if (series := self.series.get(number)) and not self.given_all:
            return series.drawn(self.rows, seed, number).numpy()
        own = self.alone(number)
        # NumPy goes through its arguments in the order of their dimensions, which must be that of the memory.
        turned = own.expand(self._shape[::-1])
        turned.row = turned.row.map(_turned)
        turned.bounds = Bounds(*(None if each is None else _turned(each) for each in turned.bounds))
        return turned.draw(rng).swapaxes(0, 1)

    def _true_values(self, label: str) -> Tensor:
        """Where they were integrated out they are drawn now, given any response that they went into."""
        completed, term = self._completed, self.equations.completer.sets[label]
        mean, k = completed.whole(label), [each.label for each in term.latents].index(label)
        if term.latents[k].is_sampled:
            return mean
        variance = completed.steps(term)[-1].covariances[k][k]
        for outcome, own in zip(self.equations.outcomes, self._marginals, strict=True):
            covariance = completed.covariances_with_mean(outcome.likelihood.label).get(label)
            if covariance is not None and outcome.y is not None:
                gain = outcome.is_seen * covariance / (own.row.auxiliary[0] ** 2 + own.row.known**2)
                mean = mean + gain * (_on_normal_scale(outcome) - own.row.eta)
                variance = variance - gain * covariance
        noise = np.random.Generator(self._stream(self.seed)).standard_normal(self._shape)
        return mean + variance.clamp(min=0).sqrt() * torch.from_numpy(noise)

    def _side_by_side(self, parts: list[Floats]) -> Floats:
        """A response has NaN in the rows that are outside its subset."""
        if len(parts) == 1:
            return parts[0]
        whole = np.stack(parts, axis=-1)
        for number, outcome in enumerate(self.equations.outcomes):
            if outcome.response.is_outside is not None:
                whole[:, outcome.response.is_outside == 1, number] = np.nan
        return whole

    def _stream(self, seed: np.random.SeedSequence) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, self.rows.start)))


def _on_normal_scale(outcome: Outcome) -> Tensor:
    y = cast(Tensor, outcome.y)
    return y.log() if outcome.family.on_log_scale else y


def _turned(value: Tensor) -> Tensor:
    return torch.atleast_2d(value).T
