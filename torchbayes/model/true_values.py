"""The true values behind `me()` and `mi()`.

In each row they are jointly normal, and each is measured with a normal error, or exactly, or not at all. So the
measurements have a normal likelihood of their own, and given them

    true values = means + (Cholesky factor of what covariance is left) z,   z ~ Normal(0, 1)

The z are the effects of a hidden group term. They are standard normal given the measurements, which leaves no funnel
as an error shrinks, and a new row's are drawn as a new level's effects are.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchbayes.families import moments
from torchbayes.formula.design import Predictor
from torchbayes.formula.latent import MEASUREMENTS, Latent
from torchbayes.model.likelihood import Likelihood
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.normals import Normals
from torchbayes.parameters import Block, Correlation, PriorBook, Scalar, Values
from torchbayes.priors import flat, parse_prior
from torchbayes.terms.term import RecordedTerm

Predictors = Callable[[str], Mapping[str, Tensor]]  # From a response's name to its completed linear predictors.


class Measurement(NamedTuple):
    """By row."""

    value: Tensor
    noise: Tensor  # The variance of its error.
    is_seen: Tensor
    share: Tensor  # Of one measurement, which several rows can repeat.

    @classmethod
    def of(cls, rows: Predictor, zero: Tensor) -> "Measurement":
        return cls(*zero.new_tensor(np.ascontiguousarray(rows.special(MEASUREMENTS).matrix.T)))


@dataclass(frozen=True, eq=False)
class TrueValues(RecordedTerm):
    """Variables that are correlated with each other, and with no others."""

    latents: tuple[Latent, ...]

    @abstractmethod
    def prior(self, values: Values, predictors: Predictors) -> Normals:
        """Before the measurements, on the scale on which they are normal."""

    def given_measurements(self, normals: Normals, measurements: Sequence[Measurement]) -> list[Normals]:
        """Given none of them, the first, and so on up to all."""
        steps = [normals]
        for k, each in enumerate(measurements):
            steps.append(steps[-1].given(k, self.to_normal(each.value), each.noise, each.is_seen))
        return steps

    def placed(self, normals: Normals, measurements: Sequence[Measurement], standard: Sequence[Tensor]) -> list[Tensor]:
        """From their distribution given the measurements, and their z."""
        found = []
        for k, (each, z) in enumerate(zip(measurements, standard, strict=True)):
            # An exact value has no variance, whose root would have no gradient.
            is_exact = each.is_seen * (each.noise == 0)
            found.append(normals.means[k] + (normals.covariances[k][k] + is_exact).sqrt() * z * (1 - is_exact))
            normals = normals.given(k, found[-1], is_exact) if k + 1 < len(standard) else normals
        return list(map(self.from_normal, found))

    def to_normal(self, value: Tensor) -> Tensor:
        return value

    def from_normal(self, value: Tensor) -> Tensor:
        return value

    def equation(self, rows: Predictor) -> list[str]:
        return []


@dataclass(frozen=True, eq=False)
class NoiseFree(TrueValues):
    """Under `me()`: Normal(meanme, sdme), with the correlations corme."""

    means: tuple[Scalar, ...]
    sds: tuple[Scalar, ...]
    correlation: Correlation | None
    first_guess: dict[str, Floats]

    section = "Noise-free variables"

    @classmethod
    def build(cls, latents: Sequence[Latent], rows: Sequence[Predictor], book: PriorBook) -> "NoiseFree":
        names, guess = [each.value.text for each in latents], {}
        means = [book.block(Scalar, f"meanme_{name}", flat(), classes=("meanme",)) for name in names]
        sds = [book.block(Scalar, f"sdme_{name}", flat(), classes=("sdme",), bounds=(0, math.inf)) for name in names]
        for mean, sd, own in zip(means, sds, rows, strict=True):
            value, noise, _, shares = own.special(MEASUREMENTS).matrix.T
            spread = moments.variance(value, shares) or 1.0
            guess[mean.name] = np.asarray(moments.mean(value, shares))
            guess[sd.name] = np.sqrt(max(spread - moments.median(noise, shares), spread / 10))
        correlation = None
        if pairs := tuple(f"corme__{names[j]}__{names[i]}" for i in range(len(names)) for j in range(i)):
            lkj = parse_prior("lkj(1)")
            correlation = book.block(Correlation, f"Lme_{names[0]}", lkj, classes=("corme",), parameter_names=pairs)
            guess[correlation.name] = np.eye(len(names))
        return cls(tuple(latents), tuple(means), tuple(sds), correlation, guess)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return *self.means, *self.scales

    @property
    def scales(self) -> tuple[Block, ...]:
        return (*self.sds, self.correlation) if self.correlation else self.sds

    def guesses(self) -> Iterator[dict[str, Floats]]:
        yield self.first_guess

    def prior(self, values: Values, predictors: Predictors) -> Normals:
        means, sds = ([values[block.name] for block in own] for own in (self.means, self.sds))
        return Normals.of(means, sds, self.correlation and values[self.correlation.name])


@dataclass(frozen=True, eq=False)
class Imputed(TrueValues):
    """Under `mi()`: as its own formula has it. That response's likelihood is the one of the measurements."""

    source: Likelihood

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def prior(self, values: Values, predictors: Predictors) -> Normals:
        etas = predictors(self.source.label)
        sigma = self.source.named["sigma"].value(values, etas)
        return Normals.of([self.source.family.link.mean(etas["mu"])], [sigma], None)

    def to_normal(self, value: Tensor) -> Tensor:
        return value.log() if self.source.family.on_log_scale else value

    def from_normal(self, value: Tensor) -> Tensor:
        return value.exp() if self.source.family.on_log_scale else value
