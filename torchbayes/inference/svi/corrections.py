"""Corrections to q(u | θ), the normal conditional of the group effects, which follow θ.

An effect that rests on a few binary or count rows is skewed, and a conditional that was built at the pilot's θ is off
at any other. Each costs the ELBO a little for each level. That cost varies with θ, so it pulls θ aside by a multiple
of √J posterior sds with J levels, and cuts its tails. Here each effect's noise ε becomes

    x = m + Σ exp(t_k) H_k(ε)

The three H_k rise, in the left tail, the middle and the right tail, and add up to ε. So x has a location, a scale, a
skew and tails, and rises with ε whatever they are. Each effect's m and t_k are its own linear functions of some
features of θ, the *context*. An earlier coefficient b of the same level adds a link and a bend to m, in ε_b and
r_b = √(4 + ε_b²), and a funnel to every t_k, in ε_b / r_b. That holds across linear predictors too: a group's sigma
depends on how far its mean has strayed from its rows.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.inference.svi.held import in_precision_of, reader
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate, exp, log, maximum, minimum, sqrt

# From ε, r - 2 and ε / r to the H_k. The middle one has nearly the largest share with which the others still rise.
MIXTURE = np.array([[0.5, -0.5, -0.75], [0.0, 0.0, 1.5], [0.5, 0.5, -0.75]])
MEAN_RADIUS = 2.216
# In sds of θ. Nothing is known of the effects further out.
_REACH = 5.0
_MOST_EARLIER = 6


class Context(nn.Module):
    """1, the first coordinates w of θ, whitened, and √(1 + (a w)²) for some directions a; all made orthonormal."""

    centre: Tensor
    whitening: Tensor
    directions: Tensor
    offset: Tensor
    mixing: Tensor

    def __init__(self, num_linear: int, num_curved: int = 0, pairs: Sequence[tuple[int, int]] = ()) -> None:
        """The directions are the first `num_curved` axes, and the diagonals between these pairs of axes."""
        super().__init__()
        axes = np.eye(num_linear)
        directions = np.vstack([axes[:num_curved], *((axes[i] + axes[j]) / np.sqrt(2) for i, j in pairs)])
        self.num_linear, self.size = num_linear, 1 + num_linear + len(directions)
        self.register_buffer("directions", torch.tensor(directions))
        shapes = {
            "centre": (num_linear,),
            "whitening": (num_linear, num_linear),
            "offset": (self.size,),
            "mixing": (self.size - 1, self.size),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def forward(self, theta: Value) -> tuple[Value, Callable[[Floats], Floats]]:
        """The features as (particle, feature), and the way back from a gradient by them to one by θ."""
        read = reader(theta)
        whitened, radius = self._raw(theta)

        def adjoint(gradient: Floats) -> Floats:
            by_raw, by_theta = gradient @ read(self.mixing).T, np.zeros(theta.shape)
            by_whitened, directions = by_raw[:, : self.num_linear], read(self.directions)
            by_whitened += (by_raw[:, self.num_linear :] * (whitened @ directions.T) / radius) @ directions
            by_theta[:, : self.num_linear] = (by_whitened * (np.abs(whitened) < _REACH)) @ read(self.whitening).T
            return by_theta

        return read(self.offset) + concatenate([whitened, radius]) @ read(self.mixing), adjoint

    def focus(self, sample: Floats) -> Floats:
        """Suit these draws of θ. Gives their features."""
        first = sample[:, : self.num_linear]
        self.centre.copy_(torch.from_numpy(centre := first.mean(axis=0)))
        self.whitening.copy_(torch.from_numpy(_orthonormalising(first - centre)))
        inverse = _orthonormalising(raw := np.column_stack([np.ones(len(sample)), *self._raw(sample)]))
        self.offset.copy_(torch.from_numpy(inverse[0]))
        self.mixing.copy_(torch.from_numpy(inverse[1:]))
        return raw @ inverse

    def _raw(self, theta: Value) -> tuple[Value, Value]:
        read = reader(theta)
        whitened = (theta[:, : self.num_linear] - read(self.centre)) @ read(self.whitening)
        whitened = minimum(maximum(whitened, -_REACH), _REACH)
        return whitened, sqrt(1 + (whitened @ read(self.directions).T) ** 2)


def _orthonormalising(columns: Floats) -> Floats:
    """The upper triangular matrix, with a positive diagonal, that gives the columns a mean square of I."""
    triangle = np.linalg.qr(columns, mode="r")
    return np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None]) * np.sqrt(len(columns))


class Column(nn.Module):
    """The corrections of one coefficient of a stage."""

    shapes: Tensor  # (m or t_k, feature of the context, level)
    links: Tensor  # (earlier coefficient, link or bend or funnel, level)

    def __init__(self, num_features: int, earlier: Sequence[int], num_levels: int) -> None:
        """`earlier` are the numbers of the columns that it follows, which have the same levels."""
        super().__init__()
        self.earlier, self.num_levels = tuple(earlier), num_levels
        self.register_buffer("shapes", torch.zeros(4, num_features, num_levels, dtype=torch.float64))
        self.register_buffer("links", torch.zeros(len(earlier), 3, num_levels, dtype=torch.float64))

    def by_earlier_noise(self, shaped: Sequence["Shaped"], own: "Shaped", by_x: Floats) -> Iterator[tuple[int, Floats]]:
        """For each column that it follows: its number, and the gradient by its ε of `by_x` · x + log dx/dε."""
        for number, (link, bend, funnel) in zip(self.earlier, reader(by_x)(self.links), strict=True):
            widening = funnel * shaped[number].turn
            yield number, widening + by_x * (link + bend * shaped[number].sine + widening * own.spread)


class Shaped(NamedTuple):
    """One column at some particles. All but `weights` and `multiples` are (particle, level)."""

    noise: Value  # ε
    radius: Value  # r
    sine: Value  # ε / r
    weights: Value  # exp(t_k), by k.
    multiples: Value  # Of ε, r - 2 and ε / r in x.
    spread: Value  # x - m
    value: Value  # x
    turn: Value  # The derivative of ε / r.
    slope: Value  # dx/dε

    def log_slope_by_noise(self) -> Floats:
        return self.turn * (self.multiples[1] - 3 * self.multiples[2] * self.sine / self.radius) / self.slope

    def by_log_weights(self, by_multiples: Sequence[Floats]) -> Floats:
        stacked = np.stack(by_multiples)
        return (MIXTURE.astype(stacked.dtype) @ stacked.reshape(3, -1)).reshape(stacked.shape) * self.weights


class Corrected(NamedTuple):
    """The last two go from a function's gradient by x to one of that function plus log |dx/dε|, for arrays."""

    value: Value  # x
    log_stretch: Value  # log |dx/dε|
    by_theta: Callable[[Floats], Floats]
    by_noise: Callable[[Floats], Floats]


class Corrections(nn.Module):
    mixture: Tensor

    def __init__(self, context: Context, factors: Sequence[tuple[Hashable, int]]) -> None:
        """For each coefficient of each stage in turn: its grouping factor, and the number of that factor's levels."""
        super().__init__()
        self.context, self.size, self.columns = context, sum(levels for _, levels in factors), nn.ModuleList()
        for number, factor in enumerate(factors):
            earlier = [other for other in range(number) if factors[other] == factor]
            self.columns.append(Column(context.size, earlier[-_MOST_EARLIER:], factor[1]))
        self.register_buffer("mixture", torch.tensor(MIXTURE.T))

    def __iter__(self) -> Iterator[Column]:
        return iter(cast(Sequence[Column], self.columns))

    def forward(self, theta: Value, noise: Value) -> Corrected:
        features, of_context = self.context(theta)
        shaped = self.shape(features, noise)

        def by_theta(gradient: Floats) -> Floats:
            by_features = np.zeros(features.shape)
            for column, own, by_x in zip(self, shaped, self.split(gradient), strict=True):
                shapes, inverse = reader(noise)(column.shapes), 1 / own.slope
                by_multiples = (
                    by_x * own.noise + inverse,
                    by_x * (own.radius - 2) + own.sine * inverse,
                    by_x * own.sine + own.turn * inverse,
                )
                by_features += by_x @ shapes[0].T + (own.by_log_weights(by_multiples) @ shapes[1:].mT).sum(0)
            return of_context(by_features)

        def by_noise(gradient: Floats) -> Floats:
            pairs = list(zip(shaped, self.split(gradient), strict=True))
            found = [by_x * own.slope + own.log_slope_by_noise() for own, by_x in pairs]
            for column, (own, by_x) in zip(self, pairs, strict=True):
                for number, term in column.by_earlier_noise(shaped, own, by_x):
                    found[number] += term
            return concatenate(found)

        log_stretch = sum(log(each.slope).sum(-1, dtype=features.dtype) for each in shaped)
        return Corrected(concatenate([each.value for each in shaped]), log_stretch, by_theta, by_noise)

    def shape(self, features: Value, noise: Value) -> list[Shaped]:
        """In the precision of the noise."""
        read, shaped = reader(noise), cast(list[Shaped], [])
        features = in_precision_of(noise, features)
        for column, own in zip(self, self.split(noise), strict=True):
            linear = features @ read(column.shapes)
            shift, log_weights = linear[0], linear[1:]
            for place, number in enumerate(column.earlier):
                other, (link, bend, funnel) = shaped[number], read(column.links)[place]
                shift = shift + link * other.noise + bend * (other.radius - MEAN_RADIUS)
                log_weights = log_weights + funnel * other.sine
            weights, radius = exp(log_weights), sqrt(4 + own * own)
            multiples, sine = (read(self.mixture) @ weights.reshape(3, -1)).reshape(weights.shape), own / radius
            spread = multiples[0] * own + multiples[1] * (radius - 2) + multiples[2] * sine
            turn = (1 - sine * sine) / radius
            slope = multiples[0] + multiples[1] * sine + multiples[2] * turn
            shaped.append(Shaped(own, radius, sine, weights, multiples, spread, shift + spread, turn, slope))
        return shaped

    def split(self, values: Value) -> Iterator[Value]:
        """From (particle, effect) to each column's (particle, level)."""
        start = 0
        for column in self:
            yield values[:, start : (start := start + column.num_levels)]

    def focus(self, sample: Floats, context: Context | None = None) -> None:
        """Suit the context, or a new one, to these draws of θ, and keep the corrections as near as it allows."""
        old, self.context = self.context(sample)[0], context or self.context
        change = self.context.focus(sample).T @ old / len(sample)
        for column in self:
            column.shapes = torch.from_numpy(change @ column.shapes.numpy())
