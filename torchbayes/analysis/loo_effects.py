"""Integrates a row's own group effects out, so that importance sampling need only move the other parameters.

Leaving a row out can move the effects u of a small level far, and everything else, θ, hardly at all (Vehtari,
Mononen, Tolvanen, Sivula and Winther 2016). With the row's weight set to t, the rows that share u have the likelihood

    I_t(θ) = ∫ p(y_i | u, θ)^t ∏_j p(y_j | u, θ)^w_j N(u | θ) du.

So the importance ratio from the weight w to t is I_t / I_w, and the row's predictive density there is I_t+1 / I_t.

Each integral is estimated from a few draws of a normal approximation, for any family and any number of effects. The
fit's own draw of u is one of those for I_w. That makes the ratio unbiased however poor the approximation is, by the
argument of Andrieu, Doucet and Holenstein (2010) for conditional importance sampling. A poor one shows in Pareto k.

N(u | θ) is the prior of u given all else. Where the levels have a known covariance with the inverse Q, θ holds the
other levels' effects, and level l has the mean u_l - (Q u)_l / Q_ll and its variance divided by Q_ll. Effects from a t
are normal given a scale for each level, which is drawn from its posterior and joins θ.

The unknown part of `me()` or `mi()` is an effect like any other. Where one of several responses is scored, I_t+1 has
the density of that response alone in place of the row's further observation.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from torchbayes.families import FamilyDistribution
from torchbayes.model import Program
from torchbayes.model.equations import Factor
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import Fit
from torchbayes.results.observations import Observations
from torchbayes.results.prediction import pieces
from torchbayes.results.summary import chunks
from torchbayes.results.work import with_progress
from torchbayes.terms import GroupBlock

# The work grows with the rows of a level, and one row of so many seldom moves its effects far.
MOST_ROWS_IN_A_LEVEL = 40
_NODES = 5


def level_sizes(program: Program) -> Integers:
    """(row, term): the number of rows in the row's level. One with several members counts as shared with all."""
    sizes = np.empty((program.design.num_rows, len(program.groups)), np.intp)
    for number, (term, _) in enumerate(program.groups):
        sizes[:, number] = MOST_ROWS_IN_A_LEVEL + len(sizes) if term.others else np.bincount(term.index)[term.index]
    return sizes


def integrate_out(
    fit: Fit, chosen: np.ndarray, kept: Floats, rng: np.random.Generator, label: str | None = None
) -> Iterator[tuple[Integers, Floats, Floats]]:
    """In batches: rows, their log importance ratios and their log predictive densities, both as (row, draw).

    `chosen` is (row, term), and true for the effects to integrate out. `kept` is the weight that each row is left with.
    """
    observations, fit = Observations(fit.program), fit.whole or fit
    members = [_members(term.index) for term, _ in fit.program.groups]
    alike = defaultdict(list)
    for row in np.flatnonzero(chosen.any(axis=1)):
        terms = tuple(np.flatnonzero(chosen[row]).tolist())
        sharing = (other for term in terms for other in members[term][fit.program.groups[term][0].index[row]])
        cell = [*dict.fromkeys([row, *sharing]), *[row] * (observations.number is not None)]
        alike[terms, len(cell)].append(cell)
    batches = []
    for (terms, size), cells in alike.items():
        width = sum(len(fit.program.groups[term][0].coefficients) for term in terms)
        # Far smaller than other chunks, since a dozen such arrays are at work together.
        batches += [(terms, np.array(cells[some])) for some in chunks(len(cells), 4 * fit.num_draws * size * width)]
    for terms, batch in with_progress(batches, label, len(batches)):
        yield batch[:, 0], *_Cells(fit, observations, terms, batch, rng).leave_out(torch.from_numpy(kept[batch[:, 0]]))


def _members(index: Integers) -> list[Integers]:
    """The rows of each level."""
    return np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])


class _Cells:
    """Each cell is a row to leave out, followed by the rows that share its effects u = L z in some terms. Where one
    response is scored, the row comes again at the end, for that response alone.

    Tensors are (draw, cell, row), and then (effect) where they have that. By parameter, eta = rest + loadings · z.
    """

    def __init__(
        self, fit: Fit, observations: Observations, terms: tuple[int, ...], rows: Integers, rng: np.random.Generator
    ) -> None:
        program, design = fit.program, observations.design().take(rows.ravel())
        self.rng, self.shape, self.number = rng, (fit.num_draws, *rows.shape), observations.number
        self.weights = torch.tensor(observations.counts[rows])
        if self.number is not None:
            self.weights[:, -1] = 0
        self.equations = program.equations(design.without_groups())
        parts = list(
            pieces(program, fit.posterior, design, chosen=np.arange(fit.num_draws), seed=np.random.SeedSequence(0))
        )
        self.values = parts[0].values
        etas = {
            name: torch.cat([part.etas[name].expand(fit.num_draws, -1) for part in parts], 1).reshape(self.shape)
            for name in parts[0].etas
        }
        self.own, self.loadings = self._effects(fit, terms, rows)
        self.rest = etas | {name: etas[name] - _dot(each, self.own) for name, each in self.loadings.items()}
        self.parabolas = self._parabolas(etas)
        is_normal = not program.sites.is_recorded and program.sites.likelihood.is_normal(design.response)
        self.is_exact = is_normal and list(self.loadings) == ["mu"]

    def leave_out(self, kept: Tensor) -> tuple[Floats, Floats]:
        without = torch.cat([kept[:, None], self.weights[:, 1:]], 1)
        with_one = without.clone()
        with_one[:, 0 if self.number is None else -1] += 1
        whole, reduced = self._log_integral(self.weights, has_own=True), self._log_integral(without)
        restored = whole if torch.allclose(with_one, self.weights) else self._log_integral(with_one)
        return (reduced - whole).T.contiguous().numpy(), (restored - reduced).T.contiguous().numpy()

    def _effects(self, fit: Fit, terms: tuple[int, ...], rows: Integers) -> tuple[Tensor, dict[str, Tensor]]:
        """The fit's own draws of z, as (draw, cell, effect), and the loadings.

        Blocks that share their correlations have the same levels, so they are all among the terms, or none is.
        """
        parameters = [each.parameter for each in fit.program.design.predictors for _ in each.groups]
        standard: dict[GroupBlock, Tensor] = {}
        parts: dict[tuple[str, GroupBlock], Tensor] = {}
        for number in sorted(terms, key=lambda number: len(fit.program.groups[number][1].earlier)):
            term, block = fit.program.groups[number]
            levels, owners = term.index[rows[:, 0]], (*block.earlier, block)
            *earlier, own = scales = block.loadings(self.values)[:, 0].split([len(each.sds) for each in owners], -1)
            rest, spread = _given_other_levels(block, fit.posterior.effects[number], levels)
            for owner, scale in zip(block.earlier, earlier, strict=True):
                rest = rest - standard[owner] @ scale.mT
            standard[block] = torch.linalg.solve_triangular(own, rest.mT, upper=False).mT
            if block.df:
                df, squares = self.values[block.df.name], standard[block].square().sum(-1)
                chi_square = self.rng.chisquare(df.numpy() + len(block.sds), squares.shape)
                spread = ((df + squares) / torch.from_numpy(chi_square)).sqrt()
                standard[block] = standard[block] / spread[..., None]
            columns = torch.from_numpy(term.matrix[rows] * (term.index[rows] == levels[:, None])[..., None])
            for owner, scale in zip(owners, scales, strict=True):
                parts[parameters[number], owner] = (
                    torch.einsum("cri,dij->dcrj", columns, scale) * spread[..., None, None]
                )
        absent = {block: z.new_zeros((*self.shape, z.shape[-1])) for block, z in standard.items()}
        loadings = {
            name: torch.cat([parts.get((name, block), absent[block]) for block in standard], -1)
            for name in dict.fromkeys(parameters[number] for number in terms)
        }
        return torch.cat(list(standard.values()), -1), loadings

    def _parabolas(self, etas: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each row's log-likelihood as slope · x - curvature · x² / 2, in x = eta - rest.

        It is fitted a posterior sd to either side of eta's posterior mean, and so is free of the draw's own effects.
        """
        centres = {name: etas[name].mean(0).expand(self.shape) for name in self.loadings}
        middle, parabolas = self._log_likelihood(centres), {}
        for name, centre in centres.items():
            step = etas[name].std(0)
            below, above = (self._log_likelihood(centres | {name: centre + side * step}) for side in (-1, 1))
            curvature = ((2 * middle - below - above) / step**2).clamp(min=0)
            slope = (above - below) / (2 * step) + curvature * (centre - self.rest[name])
            is_finite = slope.isfinite()
            parabolas[name] = slope.where(is_finite, 0), curvature.where(is_finite, 0)
        return parabolas

    def _log_integral(self, weights: Tensor, *, has_own: bool = False) -> Tensor:
        """An estimate of log I as (draw, cell). One node is the fit's own draw, or else is drawn from the prior.

        A prior draw keeps the weights bounded, where the likelihood is flatter far out than its parabola.
        """
        if not weights.any():
            return torch.zeros(self.shape[:2], dtype=torch.float64)
        proposal = self._proposal(weights)
        if self.is_exact:  # Every node would give the same answer.
            return self._log_sum(weights, proposal.mean) - proposal.log_over_prior(proposal.mean)
        first = self.own if has_own else self._noise()
        log_weights = []
        for z in (first, *(proposal.place(self._noise()) for _ in range(_NODES - 1))):
            over_prior = proposal.log_over_prior(z)
            if not has_own:  # All the nodes together are then a sample of this mixture.
                over_prior = torch.logaddexp(over_prior + math.log(_NODES - 1), z.new_zeros(())) - math.log(_NODES)
            log_weights.append(self._log_sum(weights, z) - over_prior)
        return torch.stack(log_weights).logsumexp(0) - math.log(_NODES)

    def _log_sum(self, weights: Tensor, z: Tensor) -> Tensor:
        """Each cell's weighted log-likelihood at these effects."""
        by_row = self._log_likelihood({name: self.rest[name] + _dot(each, z) for name, each in self.loadings.items()})
        return torch.where(weights > 0, weights * by_row, 0).sum(-1)

    def _proposal(self, weights: Tensor) -> "_Normal":
        """The posterior of z, if the parabolas were the log-likelihood."""
        precision, shift = torch.eye(self.own.shape[-1], dtype=torch.float64), self.own.new_zeros(())
        for name, (slope, curvature) in self.parabolas.items():
            loadings = self.loadings[name]
            precision = precision + (loadings * (weights * curvature)[..., None]).mT @ loadings
            shift = shift + (loadings * (weights * slope)[..., None]).sum(-2)
        return _Normal(precision, shift)

    def _log_likelihood(self, etas: Mapping[str, Tensor]) -> Tensor:
        """Without the weights. A mean outside the family's range gives a row no density."""
        flat = {name: eta.flatten(1) for name, eta in {**self.rest, **etas}.items()}
        equations, completed = self.equations, self.equations.completed(self.values, flat)

        def of(number: int, distribution: FamilyDistribution) -> Tensor:
            own = equations.outcomes[number]
            return Factor(own.site, distribution, own.y, own.weights).log_likelihood().expand(self.shape[0], -1)

        first, *others = starmap(of, enumerate(equations.conditionals(completed)))
        result = sum(others, first).reshape(self.shape)
        if self.number is not None:
            result[..., -1] = of(self.number, equations.marginals(completed)[self.number]).reshape(self.shape)[..., -1]
        return result.nan_to_num(-math.inf, neginf=-math.inf)

    def _noise(self) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(self.own.shape))


def _given_other_levels(block: GroupBlock, effects: Floats, levels: Integers) -> tuple[Tensor, Tensor]:
    """These levels' effects less their conditional prior mean, over the factor on their prior sds; and that factor."""
    if block.unmixing is None:
        return torch.from_numpy(effects[:, :, levels]).flatten(0, 1), torch.ones(len(levels), dtype=torch.float64)
    precision = block.unmixing[:, levels].T @ block.unmixing
    spread = precision[np.arange(len(levels)), levels] ** -0.5
    departures = np.einsum("cl,hdlk->hdck", spread[:, None] * precision, effects, optimize=True)
    return torch.from_numpy(departures).flatten(0, 1), torch.from_numpy(spread)


class _Normal:
    """A batch of normal distributions, each with density ∝ exp(shift · z - z · precision · z / 2)."""

    def __init__(self, precision: Tensor, shift: Tensor) -> None:
        if precision.shape[-1] == 1:  # The usual case, in which LAPACK would take most of the time.
            self.whiten, self.colour = precision.sqrt(), precision.rsqrt()
        else:
            self.whiten = torch.linalg.cholesky_ex(precision, upper=True).L
            identity = torch.eye(precision.shape[-1], dtype=precision.dtype)
            self.colour = torch.linalg.solve_triangular(self.whiten, identity, upper=True)
        self.mean = _dot(self.colour, _dot(self.colour.mT, shift))
        self.log_determinant = self.whiten.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def place(self, noise: Tensor) -> Tensor:
        return self.mean + _dot(self.colour, noise)

    def log_over_prior(self, z: Tensor) -> Tensor:
        """The log density, less that of a standard normal."""
        return self.log_determinant + 0.5 * (z.square() - _dot(self.whiten, z - self.mean).square()).sum(-1)


def _dot(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Column by column, which for millions of tiny matrices is far quicker than `matmul`."""
    result = matrices[..., 0] * vectors[..., :1]
    for column in range(1, vectors.shape[-1]):
        result.addcmul_(matrices[..., column], vectors[..., column, None])
    return result
