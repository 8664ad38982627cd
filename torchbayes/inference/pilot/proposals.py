"""Starts for the search of a regression's modes. Each kind answers one way in which a second mode comes about."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
import torch

from torchbayes.coordinates.inputs import positions
from torchbayes.coordinates.maps import GlobalCoordinates
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.triangles import distances_from_zero
from torchbayes.engines.density import Density
from torchbayes.inference.modes.search import Start
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.inference.pilot.start import guess_from_data, prior_conflicts, unconstrain, within_bounds
from torchbayes.numerics.arrays import Floats, Integers

# Group sds as multiples of the typical residual: effects that are all but fixed, and all but absent.
_LARGE, _SMALL = 100.0, 0.01
_MOST_CONFLICTS = 6
_SUBSETS, _ROWS_FOR_SCALE = 128, 500
# The share of the rows that a subset's fit is taken to explain, and the size of a normal error at its quantile.
_CLUSTER, _CLUSTER_QUANTILE = 0.25, 0.6
_SMALLEST_SCALE = 1e-3  # Of the typical residual. A subset fits its own rows exactly.


class Proposals:
    """Values of θ are as `guess_from_data` gives them. There are no starts where one mode is certain."""

    def __init__(self, first: Pilot) -> None:
        structure = self.structure = first.structure
        self.where, self.guess = positions(structure.program), guess_from_data(structure)
        self.rng, coordinates = np.random.default_rng(0), GlobalCoordinates(structure)
        self.at_mode = coordinates.vector(coordinates.constrain(torch.tensor(first.geometry.head().centre))[0]).numpy()
        self.sds = [int(at[0]) for site, at in self.where.items() if site.role == "sd"]
        is_concave = structure.program.family.is_log_concave and len(structure.design.predictors) == 1
        self.has_subsets = not is_concave and len(structure.inputs[0].basis) > 0

    def of_groups_and_priors(self) -> Iterator[Start]:
        return chain(self._of_groups(), self._of_priors())

    def _of_groups(self) -> Iterator[Start]:
        """A predictor can act in one way within groups and in another between them (Welham and Thompson 2009)."""
        if self.sds:
            yield from (self._start(self._with_sds(self.guess, factor), self.sds) for factor in (_LARGE, _SMALL))
        yield from self._of_distant_predictors()

    def of_single_sds(self) -> Iterator[Start]:
        for at in self.sds if len(self.sds) > 1 else ():
            for own, others in ((_LARGE, _SMALL), (_SMALL, _LARGE)):
                values = self._with_sds(self.guess, others)
                values[at] = own * self.guess[at]
                yield self._start(values, self.sds)

    def _of_distant_predictors(self) -> Iterator[Start]:
        """Slopes on a predictor far from zero can vary only if the intercepts at zero vary vastly more, to match."""
        values, held = self.guess.copy(), []
        for term, sites in self.structure.program.terms:
            if not distances_from_zero(term).any():
                continue
            # Effects that are independent for orthogonal columns of the design, each as large as the first guess's.
            sds, lengths = [int(self.where[sd][0]) for sd in sites.sds], np.linalg.norm(term.matrix, axis=0)
            # The ridge is for columns that are zero or collinear.
            columns = np.vstack([term.matrix / np.where(lengths > 0, lengths, 1), 1e-6 * np.eye(len(sds))])
            root = np.linalg.inv(np.linalg.qr(columns, mode="r"))
            lengths = np.linalg.norm(root, axis=1)
            values[sds], correlations = self.guess[sds] * lengths, root @ root.T / np.outer(lengths, lengths)
            held += sds
            for end, size, site in zip(np.cumsum(term.blocks), term.blocks, sites.correlations, strict=True):
                if site:
                    own = correlations[end - size : end, end - size : end]
                    values[self.where[site]] = own[np.tril_indices(size, -1)]
                    held += self.where[site].tolist()
        for factor in (1.0, 0.3) if held else ():
            scaled = values.copy()
            scaled[self.sds] *= factor
            yield self._start(scaled, held)

    def _of_priors(self) -> Iterator[Start]:
        """Where a prior and the data disagree either can win, while a dispersion or the groups take up the slack."""
        conflicts = prior_conflicts(self.structure, self.guess) | prior_conflicts(self.structure, self.at_mode)
        places = list(conflicts)
        if not places:
            return
        from_priors = self.guess.copy()
        from_priors[places] = list(conflicts.values())
        for values, other in ((self.guess, from_priors), (from_priors, self.guess)):
            if self.sds and values is from_priors:
                yield from (self._start(self._with_sds(values, by), [*places, *self.sds]) for by in (_LARGE, _SMALL))
            else:
                yield self._start(values, places)
            for at in self.rng.permutation(places)[:_MOST_CONFLICTS] if len(places) > 1 else ():
                mixed = values.copy()
                mixed[at] = other[at]
                yield self._start(mixed, places)

    def of_subsets(self, density: Density, count: int) -> Iterator[Start]:
        """Unless the log-likelihood is concave, a fit can follow some rows and give up on the rest.

        Fits to a few random rows find such modes (Rousseeuw and Van Driessen 2006). `count` of them are the highest of
        many, and as many again are taken as they come. The density's effects must be non-centred.
        """
        if not self.has_subsets:
            return
        structure, linear = self.structure, self.structure.inputs[0]
        family, response = structure.program.family, structure.design.response
        target, weights = family.working_response(response) - linear.offset, row_weights(response)
        coefficients = np.vstack(
            [
                _least_squares(linear.basis, target, self._rows(weights, (_SUBSETS // 2, size)))
                for size in (len(linear.basis), 2 * len(linear.basis) + 4)
            ]
        )[self.rng.permutation(_SUBSETS)]
        values = np.tile(self.guess, (_SUBSETS, 1))
        values[:, linear.columns] += coefficients @ np.linalg.pinv(linear.rotation, rcond=1e-14).T
        rows = self._rows(weights, _ROWS_FOR_SCALE)
        self._fit_dispersion(values, target[rows] - coefficients @ linear.basis[:, rows])
        points = unconstrain(structure, within_bounds(structure, values))
        heights = [density(self._with_effects(points[some]))[0] for some in np.array_split(range(_SUBSETS), 8)]
        ranks = np.argsort(-np.nan_to_num(np.concatenate(heights), nan=-np.inf))
        for number in dict.fromkeys([*ranks[:count], *range(count)]):
            yield Start(self._with_effects(points[number]), linear.columns.tolist(), frozen=self.sds)
        yield from self._of_majorities(values[ranks[0]], target - coefficients[ranks[0]] @ linear.basis)

    def _of_majorities(self, values: Floats, residuals: Floats) -> Iterator[Start]:
        """Each level of a factor follows the larger cluster of its own rows, and in a tie the lower or the higher."""
        structure = self.structure
        for (number, term), end in zip(structure.inputs[0].terms, structure.ends, strict=False):
            by_level = pd.Series(residuals).groupby(term.index)
            for tie in ("lower", "higher") if (term.matrix[:, 0] == 1).all() else ():
                medians = by_level.quantile(0.5, tie).reindex(range(len(term.levels)), fill_value=0).to_numpy()
                own, at = values.copy(), self.where[structure.program.sites.terms[number].sds[0]]
                own[at] = max(np.sqrt(np.mean(medians**2)), _SMALL * own[at][0])
                self._fit_dispersion(own, residuals - medians[term.index])
                point = self._start(own, []).point
                point[end - term.matrix.shape[1] * len(medians) :][: len(medians)] = medians / own[at]
                yield Start(point, frozen=self.sds)

    def _fit_dispersion(self, values: Floats, residuals: Floats) -> None:
        """To the cluster of rows with the smallest residuals, under tails heavy enough for the rest."""
        scales = np.quantile(np.abs(residuals), _CLUSTER, axis=-1) / _CLUSTER_QUANTILE
        for site, at in self.where.items() if self.structure.is_scaled_by_sigma else ():
            if site.name == "sigma":
                values[..., at[0]] = np.maximum(scales, _SMALLEST_SCALE * self.structure.inputs[0].unit)
            elif site.name == "nu":
                values[..., at[0]] = 1.5

    def _rows(self, weights: Floats, shape: int | tuple[int, int]) -> Integers:
        return self.rng.choice(len(weights), shape, p=weights / weights.sum())

    def _with_sds(self, values: Floats, factor: float) -> Floats:
        values = values.copy()
        values[self.sds] = factor * self.guess[self.sds]
        return values

    def _start(self, values: Floats, held: list[int]) -> Start:
        point = unconstrain(self.structure, within_bounds(self.structure, values))
        return Start(self._with_effects(point), sorted(set(held)))

    def _with_effects(self, points: Floats) -> Floats:
        padding = np.zeros((*points.shape[:-1], self.structure.num_sampled - points.shape[-1]))
        return np.concatenate([points, padding], axis=-1)


def _least_squares(basis: Floats, target: Floats, subsets: Integers) -> Floats:
    """γ for each subset of the rows. Where those do not fix it, the nearest to the fit of all rows."""
    return (np.linalg.pinv(basis.T[subsets], rcond=1e-10) @ target[subsets][..., None])[..., 0]
