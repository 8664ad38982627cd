"""Starts for a mixture. Each shares the rows out among the components, and fits every component to its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
from scipy.optimize import isotonic_regression

from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Structure
from torchbayes.families import Mixture
from torchbayes.formula.design import Response
from torchbayes.model.likelihood import Constant, Likelihood, Shares
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.terms import ComponentPopulation

_ROWS = 1000
_MOST_PERMUTED = 4  # With more components, only pairs are swapped.
# The weight that a component gives to the others' rows, which keeps its fit defined however few its own are.
_OTHERS = 1e-4
_SMALLEST_SCALE = 0.02  # Of the typical residual.


class Memberships:
    """A partition has each row's component, for a sample of the rows."""

    def __init__(self, structure: Structure, likelihood: Likelihood, response: Response) -> None:
        assert isinstance(likelihood.family, Mixture)
        self.likelihood, self.family, self.rng = likelihood, likelihood.family, np.random.default_rng(0)
        self.count, rows = (
            len(self.family.components),
            self.rng.permutation(np.flatnonzero(row_weights(response)))[:_ROWS],
        )
        self.response = response.take(rows)
        self.weights = row_weights(self.response)
        pairs = zip(structure.program.sites.predictors, structure.design.predictors, strict=True)
        self.predictors = {each.role: own for own, each in pairs if each.owner == response.label}
        inputs = {linear.parameter: linear for linear in structure.inputs}
        self.inputs = [inputs.get(self.predictors[name].parameter) for name in likelihood.means]
        self.bases = [each.basis[: each.num_plain, rows] if each else np.zeros((0, len(rows))) for each in self.inputs]
        self.targets = [
            likelihood.rough_eta(name, self.response) - (each.offset[rows] if each else 0)
            for name, each in zip(likelihood.means, self.inputs, strict=True)
        ]

    def even(self) -> Integers:
        return self._cut(self.targets[0], np.arange(1, self.count) / self.count)

    def partitions(self) -> Iterator[Integers]:
        """Without end. By turns, they differ in place, around random rows, in slope, and in spread."""
        residuals, basis, rng = self.targets[0], self.bases[0], self.rng
        while True:
            yield self._cut(residuals, np.sort(rng.beta(0.8, 0.8, self.count - 1)))
            # As in k-means++ (Arthur and Vassilvitskii 2007), far rows are likelier, so a small cluster is found.
            distances, centres = np.ones(len(residuals)), []
            for _ in range(self.count):
                chances = self.weights * distances + 1e-300
                centres.append(residuals[rng.choice(len(residuals), p=chances / chances.sum())])
                distances = (np.subtract.outer(residuals, centres) ** 2).min(axis=1)
            yield np.abs(np.subtract.outer(residuals, np.sort(centres))).argmin(axis=1)
            for _ in range(2 * (len(basis) > 1)):
                subsets = rng.integers(len(residuals), size=(self.count, len(basis) + 1))
                lines = (np.linalg.pinv(basis.T[subsets]) @ residuals[subsets][..., None])[..., 0] @ basis
                yield np.argsort(np.argsort(lines.mean(axis=1)))[np.abs(residuals - lines).argmin(axis=0)]
            yield self._cut(np.abs(residuals - np.median(residuals)), np.sort(rng.uniform(0.3, 0.95, self.count - 1)))

    def relabelled(self, partition: Integers) -> Iterator[Integers]:
        """The same clusters, under the other components."""
        if self.count <= _MOST_PERMUTED:
            orders = list(permutations(range(self.count)))[1:]
        else:
            pairs = combinations(range(self.count), 2)
            orders = [tuple({a: b, b: a}.get(k, k) for k in range(self.count)) for a, b in pairs]
        return (np.array(order)[partition] for order in orders)

    def values(self, partition: Integers) -> dict[str, Floats]:
        found: dict[str, Floats] = {}
        shares, intercepts = np.bincount(partition, self.weights, self.count) + 0.5, []
        for k, (linear, basis, target) in enumerate(zip(self.inputs, self.bases, self.targets, strict=True)):
            weights = self.weights * np.where(partition == k, 1, _OTHERS)
            coefficients = np.linalg.lstsq((basis * weights) @ basis.T, basis @ (weights * target), rcond=1e-10)[0]
            if linear:
                own, rotation = linear.origin.copy(), linear.rotation[: len(basis), : linear.num_plain]
                own[: linear.num_plain] += np.linalg.lstsq(rotation, coefficients, rcond=1e-14)[0]
                found |= linear.start(own)
                intercepts += list(own[:1])
            spread = np.sqrt(np.average((target - coefficients @ basis) ** 2, weights=weights))
            found |= self._others(k, weights, max(spread, _SMALLEST_SCALE * (linear.unit if linear else 1)))
        if isinstance(population := self.predictors["mu1"].population, ComponentPopulation):
            gaps = _SMALLEST_SCALE * self.inputs[0].unit * np.arange(self.count)  # type: ignore[union-attr]
            found[population.intercept.name] = isotonic_regression(intercepts - gaps, weights=shares).x + gaps
        for parameter in self.likelihood.parameters:
            if isinstance(parameter, Shares):
                return found | {parameter.block.name: shares / shares.sum()}
        reference = next(k for k, name in enumerate(self.family.share_names) if name not in self.predictors)
        for name, share in zip(self.family.share_names, shares, strict=True):
            found |= self._at_intercept(name, np.log(share / shares[reference]))
        return found

    def _others(self, number: int, weights: Floats, spread: float) -> dict[str, Floats]:
        """A component's parameters beside its mean."""
        component, found = self.family.components[number], {}
        for definition in component.auxiliary:
            name = f"{definition.name}{number + 1}"
            is_spread = definition.name == "sigma" and component.link.name == "identity"
            value = spread if is_spread else component.start(definition.name, replace(self.response, weights=weights))
            if isinstance(parameter := self.likelihood.named[name], Constant):
                found[parameter.block.name] = np.asarray(value)
            else:
                found |= self._at_intercept(name, self.family.link_of(name).forward(np.float64(value)))
        return found

    def _at_intercept(self, name: str, eta: float) -> dict[str, Floats]:
        intercept = self.predictors[name].population.intercept if name in self.predictors else None
        return {intercept.name: np.asarray(eta)} if intercept and np.isfinite(eta) else {}

    def _cut(self, values: Floats, shares: Floats) -> Integers:
        order = np.argsort(values)
        below = np.empty(len(values))
        below[order] = np.cumsum(self.weights[order]) - self.weights[order] / 2
        return np.searchsorted(shares * self.weights.sum(), below)
