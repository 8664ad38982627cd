"""Starts for the search of a regression's modes. Each kind answers one way in which a second mode comes about."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, starmap
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.coordinates.inputs import Input
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.triangles import distances_from_zero
from torchbayes.engines.density import Density
from torchbayes.families import Mixture
from torchbayes.formula.design import Response
from torchbayes.inference.modes.search import Start
from torchbayes.inference.pilot.curves import Curves
from torchbayes.inference.pilot.memberships import Memberships
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.inference.pilot.start import guess_from_data, point_of
from torchbayes.model.likelihood import Constant, Likelihood
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.roots import triangular_root
from torchbayes.parameters import Values
from torchbayes.terms import RecordedTerm

# Group sds as multiples of the typical residual: effects that are all but fixed, and all but absent.
_LARGE, _SMALL = 100.0, 0.01
_MOST_CONFLICTS = 6
_SUBSETS, _ROWS_FOR_SCALE = 128, 500
# The share of the rows that a subset's fit is taken to explain, and the size of a normal error at its quantile.
_CLUSTER, _CLUSTER_QUANTILE = 0.25, 0.6
# Partitions to try for each start and further component; and the share of rows in which two are the same partition.
_PARTITIONS, _SAME_PARTITION = 3, 0.98
_FAR_BELOW = 100.0  # In nats.
_SMALLEST_SCALE = 1e-3  # Of the typical residual. A subset fits its own rows exactly.


class Proposals:
    """There are no starts where one mode is certain."""

    def __init__(self, first: Pilot, curves: Mapping[str, Curves]) -> None:
        structure = self.structure = first.structure
        self.guess, self.rng = guess_from_data(structure), np.random.default_rng(0)
        self.at_mode, _ = structure.coordinates.constrain(first.mode.geometry.centre)
        self.guess |= {
            each.term.local.name: self.at_mode[each.term.local.name] for each in structure.coordinates.cavities
        }
        self.sds = [sd.name for sd in structure.program.sites.sds]
        self.curves, sites = curves, structure.program.sites
        # In non-centred coordinates, a climb that moved these would have no end but the top of their funnel.
        self.covariances = [*self.sds, *(block.name for block in sites.correlated_sds)]
        self.outcomes = list(zip(sites.likelihoods, structure.design.responses, strict=True))
        self.has_subsets = bool(curves) or not sites.is_log_concave
        # While one of several responses is moved, the others stay where they fit.
        self.base = self.at_mode if len(self.outcomes) > 1 and not structure.blocks else self.guess

    def of_terms_and_priors(self) -> Iterator[Start]:
        return chain(
            self._of_groups(),
            self._of_distant_predictors(),
            self._of_linear_terms(),
            *starmap(self._of_family, self.outcomes),
            self._of_priors(),
        )

    def of_single_sds(self) -> Iterator[Start]:
        for name in self.sds if len(self.sds) > 1 else ():
            for own, others in ((_LARGE, _SMALL), (_SMALL, _LARGE)):
                yield self._start(self._sds_times(others) | {name: own * self.guess[name]})

    def _of_groups(self) -> Iterator[Start]:
        """A predictor can act in one way within groups and in another between them (Welham and Thompson 2009)."""
        return (self._start(self._sds_times(factor)) for factor in (_LARGE, _SMALL) if self.sds)

    def _of_distant_predictors(self) -> Iterator[Start]:
        """Slopes on a predictor far from zero can vary only if the intercepts at zero vary vastly more, to match."""
        sds: dict[str, Floats] = {}
        correlations: dict[str, Floats] = {}
        for term, group in self.structure.program.groups:
            if group.shared or not distances_from_zero(term).any():
                continue
            # Effects that are independent for orthogonal columns of the design, each as large as the first guess's.
            # The ridge is for columns that are zero or collinear.
            lengths = np.linalg.norm(term.matrix, axis=0)
            columns = np.vstack([term.matrix / np.where(lengths > 0, lengths, 1), 1e-6 * np.eye(len(lengths))])
            root = np.linalg.inv(np.linalg.qr(columns, mode="r"))
            stretches = np.linalg.norm(root, axis=1)
            sds |= {sd.name: by * self.guess[sd.name] for sd, by in zip(group.sds, stretches, strict=True)}
            runs = np.split(root / stretches[:, None], np.cumsum(term.blocks))
            correlations |= {
                block.name: triangular_root(run) for block, run in zip(group.correlations, runs, strict=False) if block
            }
        for factor in (1.0, 0.3) if sds else ():
            yield self._start({name: factor * sd for name, sd in sds.items()} | correlations)

    def _of_linear_terms(self) -> Iterator[Start]:
        for linear in self.structure.inputs:
            for term, weights in linear.by_term(linear.origin):
                yield from map(self._start, term.other_starts(weights))
        for recorded in (term for term in self.structure.program.sites.terms if isinstance(term, RecordedTerm)):
            yield from map(self._start, islice(recorded.guesses(), 1, None))

    def _of_family(self, likelihood: Likelihood, response: Response) -> Iterator[Start]:
        family, pairs = (
            likelihood.family,
            zip(self.structure.program.sites.predictors, self.structure.design.predictors, strict=True),
        )
        intercepts = {rows.role: own.population.intercept for own, rows in pairs if rows.owner == response.label}
        if of_mu := intercepts.get("mu"):
            yield from (self._start({of_mu.name: np.float64(eta)}) for eta in family.other_intercepts(response))
        for name, value in ((each.name, value) for each in family.auxiliary for value in each.other_starts):
            if isinstance(parameter := likelihood.named[name], Constant):
                yield self._start({parameter.block.name: np.float64(value)})
            elif intercept := intercepts.get(name):
                with np.errstate(all="ignore"):
                    eta = family.link_of(name).forward(np.float64(value))
                yield from [self._start({intercept.name: eta})] if np.isfinite(eta) else ()

    def _of_priors(self) -> Iterator[Start]:
        """Where a prior and the data disagree either can win, while a dispersion or the groups take up the slack."""
        by_priors = {
            block.name: side
            for block in self.structure.coordinates.blocks
            for values in (self.guess, self.at_mode)
            if (side := block.prior_side(values[block.name])) is not None
        }
        if not by_priors:
            return
        by_data = {name: self.guess[name] for name in by_priors}
        yield self._start(by_data)
        for factor in (_LARGE, _SMALL) if self.sds else (1.0,):
            yield self._start(self._sds_times(factor) | by_priors)
        for name in self.rng.permutation(list(by_priors))[:_MOST_CONFLICTS] if len(by_priors) > 1 else ():
            yield self._start(by_data | {name: by_priors[name]})
            yield self._start(by_priors | {name: by_data[name]})

    def of_subsets(self, density: Density, count: int) -> Iterator[Start]:
        """About twice `count` starts for each response that can follow some rows and not others."""
        for likelihood, response in self.outcomes:
            means = (each for each in self.structure.inputs if each.parameter and each.num_plain)
            linear = next((each for each in means if self._is_mean_of(each, likelihood)), None)
            if curves := self.curves.get(likelihood.label):
                yield from self._of_curves(curves, likelihood, count)
            elif isinstance(likelihood.family, Mixture):
                yield from self._of_memberships(Memberships(self.structure, likelihood, response), density, count)
            elif linear and not likelihood.is_log_concave:
                yield from self._of_few_rows(linear, density, count)

    def _is_mean_of(self, linear: Input, likelihood: Likelihood) -> bool:
        rows = self.structure.outcome_of(linear)[0]
        return rows.is_mean and rows.owner == likelihood.label

    def _of_curves(self, curves: Curves, likelihood: Likelihood, count: int) -> Iterator[Start]:
        """The nearest of the priors' curves, and as many again as they come."""
        usable = np.flatnonzero(np.isfinite(curves.errors))
        for number in dict.fromkeys([*usable[np.argsort(curves.errors[usable])][1 : count + 1], *usable[:count]]):
            is_plain = likelihood.sigma and likelihood.family.link.name == "identity"
            sigma = {likelihood.sigma.name: curves.errors[number]} if likelihood.sigma and is_plain else {}
            point = point_of(self.structure, {**self.base, **curves.draw(number), **sigma})
            yield Start(self._with_effects(point), frozen=self._positions(self.covariances))

    def _of_memberships(self, memberships: Memberships, density: Density, count: int) -> Iterator[Start]:
        """The highest of many partitions, some as they come, and the best ones under the components' other labels."""

        def placed(partitions: Iterable[Integers]) -> tuple[Floats, Floats]:
            values = ({**self.base, **memberships.values(each)} for each in partitions)
            points = self._with_effects(np.array([point_of(self.structure, each) for each in values]))
            return points, np.nan_to_num(density(points)[0], nan=-np.inf)

        tried = [memberships.even()]
        for partition in islice(memberships.partitions(), _PARTITIONS * count * (memberships.count - 1)):
            if all(np.mean(partition == each) < _SAME_PARTITION for each in tried):
                tried.append(partition)
        points, heights = placed(tried)
        ranks = np.argsort(-heights)
        others, their_heights = placed(each for best in ranks[:2] for each in memberships.relabelled(tried[best]))
        chosen = points[list(dict.fromkeys([*ranks[:count], *range(1, min(count, len(tried)))]))]
        for point in (*chosen, *others[their_heights > heights[ranks[0]] - _FAR_BELOW]):
            yield Start(point, frozen=self._positions(self.covariances))

    def _of_few_rows(self, linear: Input, density: Density, count: int) -> Iterator[Start]:
        """Unless the log-likelihood is concave, a fit can follow some rows and give up on the rest.

        Fits to a few random rows find such modes (Rousseeuw and Van Driessen 2006). `count` of them are the highest of
        many, as many again are taken as they come, and some more are the good fits that are least like those. The
        density's effects must be non-centred.
        """
        structure = self.structure
        _, likelihood, response = structure.outcome_of(linear)
        target, counts = likelihood.apparent_eta(response) - linear.offset, row_weights(response)
        # A few rows cannot fit the scaled terms, whose columns come last.
        basis, rotation = linear.basis[: linear.num_plain], linear.rotation[: linear.num_plain]
        rotation = rotation * (np.arange(len(linear.origin)) < linear.num_plain)
        coefficients = np.vstack(
            [
                _least_squares(basis, target, self._rows(counts, (_SUBSETS // 2, size)))
                for size in (len(basis), 2 * len(basis) + 4)
            ]
        )[self.rng.permutation(_SUBSETS)]
        weights = linear.origin + coefficients @ np.linalg.pinv(rotation, rcond=1e-14).T
        rows, fitted = self._rows(counts, _ROWS_FOR_SCALE), linear.start(weights)
        points = point_of(
            structure, {**self.base, **fitted, **self._dispersion(linear, target[rows] - coefficients @ basis[:, rows])}
        )
        heights = [density(self._with_effects(points[some]))[0] for some in np.array_split(range(_SUBSETS), 8)]
        ranks = np.argsort(-np.nan_to_num(np.concatenate(heights), nan=-np.inf))
        unlike = _least_alike(coefficients, ranks[:count], ranks[: _SUBSETS // 2], count // 2 + 1)
        for number in dict.fromkeys([*ranks[:count], *range(count), *unlike]):
            yield Start(self._with_effects(points[number]), self._positions(fitted), self._frozen(linear))
        if not likelihood.family.is_log_concave:
            best = ranks[0]
            yield from self._of_majorities(linear, linear.start(weights[best]), target - coefficients[best] @ basis)

    def _of_majorities(self, linear: Input, fitted: Values, residuals: Floats) -> Iterator[Start]:
        """Each level of a factor follows the larger cluster of its own rows, and in a tie the lower or the higher."""
        structure = self.structure
        ends = {stage.term: end for stage, end in zip(structure.stages, structure.ends, strict=True)}
        for number, term in linear.groups:
            by_level, name = (
                pd.Series(residuals).groupby(term.index),
                structure.program.sites.groups[number].sds[0].name,
            )
            for tie in ("lower", "higher") if term.is_plain and (term.matrix[:, 0] == 1).all() else ():
                medians = by_level.quantile(0.5, tie).reindex(range(len(term.levels)), fill_value=0).to_numpy()
                sd = max(np.sqrt(np.mean(medians**2)), _SMALL * self.guess[name])
                # Each level fits one of its rows exactly, which says nothing of the dispersion.
                others = np.sort(np.abs(residuals - medians[term.index]))[min(len(medians), len(residuals) - 1) :]
                point = self._start({**fitted, name: sd} | self._dispersion(linear, others)).point
                point[ends[number] - term.matrix.shape[1] * len(medians) :][: len(medians)] = medians / sd
                yield Start(point, frozen=self._frozen(linear))

    def _frozen(self, linear: Input) -> list[int]:
        """The covariances; and the family's own, if the effects can fit so many rows that sigma would vanish."""
        _, likelihood, response = self.structure.outcome_of(linear)
        num_effects = sum(term.num_effects for _, term in linear.groups)
        own = [each.block.name for each in likelihood.named.values() if isinstance(each, Constant)]
        return self._positions(self.covariances + own * bool(num_effects > _CLUSTER * row_weights(response).sum()))

    def _dispersion(self, linear: Input, residuals: Floats) -> dict[str, Any]:
        """That of the cluster of rows with the smallest residuals, under tails heavy enough for the rest."""
        scales = np.quantile(np.abs(residuals), _CLUSTER, axis=-1) / _CLUSTER_QUANTILE
        if not linear.sigma:
            return {}
        nu = self.structure.outcome_of(linear)[1].named.get("nu")
        tails = {nu.block.name: 1.5} if isinstance(nu, Constant) else {}
        return {linear.sigma: np.maximum(scales, _SMALLEST_SCALE * linear.unit)} | tails

    def _rows(self, counts: Floats, shape: int | tuple[int, int]) -> Integers:
        return self.rng.choice(len(counts), shape, p=counts / counts.sum())

    def _sds_times(self, factor: float) -> dict[str, Any]:
        return {name: factor * self.guess[name] for name in self.sds}

    def _start(self, held: Values) -> Start:
        """The first guess, but for these values."""
        return Start(self._with_effects(point_of(self.structure, {**self.guess, **held})), self._positions(held))

    def _positions(self, names: Iterable[str]) -> list[int]:
        where, end = self.structure.coordinates.positions, self.structure.num_dense
        return [int(at) for name in names for at in where.get(name, ()) if at < end]

    def _with_effects(self, points: Floats) -> Floats:
        padding = np.zeros((*points.shape[:-1], self.structure.num_sampled - points.shape[-1]))
        return np.concatenate([points, padding], axis=-1)


def _least_alike(coefficients: Floats, chosen: Integers, candidates: Integers, count: int) -> list[int]:
    """Each is the candidate farthest from all before it (Gonzalez 1985). The highest fits tend to share a mode."""
    taken = list(chosen)
    for _ in range(count):
        gaps = np.linalg.norm(coefficients[candidates, None] - coefficients[taken], axis=-1).min(axis=1)
        taken.append(candidates[gaps.argmax()])
    return taken[len(chosen) :]


def _least_squares(basis: Floats, target: Floats, subsets: Integers) -> Floats:
    """γ for each subset of the rows. Where those do not fix it, the nearest to the fit of all rows."""
    return (np.linalg.pinv(basis.T[subsets], rcond=1e-10) @ target[subsets][..., None])[..., 0]
