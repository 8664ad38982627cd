"""Starts for the search of a regression's modes. Each kind answers one way in which a second mode comes about."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.triangles import distances_from_zero
from torchbayes.engines.density import Density
from torchbayes.inference.modes.search import Start
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.inference.pilot.start import guess_from_data, point_of
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.roots import triangular_root
from torchbayes.parameters import Values

# Group sds as multiples of the typical residual: effects that are all but fixed, and all but absent.
_LARGE, _SMALL = 100.0, 0.01
_MOST_CONFLICTS = 6
_SUBSETS, _ROWS_FOR_SCALE = 128, 500
# The share of the rows that a subset's fit is taken to explain, and the size of a normal error at its quantile.
_CLUSTER, _CLUSTER_QUANTILE = 0.25, 0.6
_SMALLEST_SCALE = 1e-3  # Of the typical residual. A subset fits its own rows exactly.


class Proposals:
    """There are no starts where one mode is certain."""

    def __init__(self, first: Pilot) -> None:
        structure = self.structure = first.structure
        self.guess, self.rng = guess_from_data(structure), np.random.default_rng(0)
        self.at_mode, _ = structure.coordinates.constrain(first.mode.geometry.centre)
        self.guess |= {
            each.term.local.name: self.at_mode[each.term.local.name] for each in structure.coordinates.cavities
        }
        self.sds = [sd.name for sd in structure.program.sites.sds]
        self.has_subsets = not structure.program.sites.likelihood.is_log_concave and structure.inputs[0].num_plain > 0

    def of_terms_and_priors(self) -> Iterator[Start]:
        return chain(
            self._of_groups(),
            self._of_distant_predictors(),
            self._of_linear_terms(),
            self._of_family(),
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

    def _of_family(self) -> Iterator[Start]:
        family, sites = self.structure.program.family, self.structure.program.sites
        intercepts = {each.parameter: each.population.intercept for each in sites.predictors}
        if of_mu := intercepts.get("mu"):
            others = family.other_intercepts(self.structure.design.response)
            yield from (self._start({of_mu.name: np.float64(eta)}) for eta in others)
        for name, value in ((each.name, value) for each in family.auxiliary for value in each.other_starts):
            if name in self.guess:
                yield self._start({name: np.float64(value)})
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
        """Unless the log-likelihood is concave, a fit can follow some rows and give up on the rest.

        Fits to a few random rows find such modes (Rousseeuw and Van Driessen 2006). `count` of them are the highest of
        many, as many again are taken as they come, and some more are the good fits that are least like those. The
        density's effects must be non-centred.
        """
        if not self.has_subsets:
            return
        structure, linear = self.structure, self.structure.inputs[0]
        likelihood, response = structure.program.sites.likelihood, structure.design.response
        target, counts = likelihood.rough_eta(likelihood.means[0], response) - linear.offset, row_weights(response)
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
            structure, self.guess | fitted | self._dispersion(target[rows] - coefficients @ basis[:, rows])
        )
        heights = [density(self._with_effects(points[some]))[0] for some in np.array_split(range(_SUBSETS), 8)]
        ranks = np.argsort(-np.nan_to_num(np.concatenate(heights), nan=-np.inf))
        unlike = _least_alike(coefficients, ranks[:count], ranks[: _SUBSETS // 2], count // 2 + 1)
        for number in dict.fromkeys([*ranks[:count], *range(count), *unlike]):
            yield Start(self._with_effects(points[number]), self._positions(fitted), self._positions(self.sds))
        yield from self._of_majorities(linear.start(weights[ranks[0]]), target - coefficients[ranks[0]] @ basis)

    def _of_majorities(self, fitted: Values, residuals: Floats) -> Iterator[Start]:
        """Each level of a factor follows the larger cluster of its own rows, and in a tie the lower or the higher."""
        structure = self.structure
        for (number, term), end in zip(structure.inputs[0].groups, structure.ends, strict=False):
            by_level, name = (
                pd.Series(residuals).groupby(term.index),
                structure.program.sites.groups[number].sds[0].name,
            )
            for tie in ("lower", "higher") if term.is_plain and (term.matrix[:, 0] == 1).all() else ():
                medians = by_level.quantile(0.5, tie).reindex(range(len(term.levels)), fill_value=0).to_numpy()
                sd = max(np.sqrt(np.mean(medians**2)), _SMALL * self.guess[name])
                point = self._start({**fitted, name: sd} | self._dispersion(residuals - medians[term.index])).point
                point[end - term.matrix.shape[1] * len(medians) :][: len(medians)] = medians / sd
                yield Start(point, frozen=self._positions(self.sds))

    def _dispersion(self, residuals: Floats) -> dict[str, Any]:
        """That of the cluster of rows with the smallest residuals, under tails heavy enough for the rest."""
        scales = np.quantile(np.abs(residuals), _CLUSTER, axis=-1) / _CLUSTER_QUANTILE
        values = {"sigma": np.maximum(scales, _SMALLEST_SCALE * self.structure.inputs[0].unit), "nu": 1.5}
        return values if self.structure.is_scaled_by_sigma else {}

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
