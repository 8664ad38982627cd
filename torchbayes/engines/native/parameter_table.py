"""The global parameters' maps and priors, as `kernels.parameters` reads them."""

import math

import numpy as np
from scipy import special

from torchbayes.coordinates.inputs import positions
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.kernels import parameters as kinds
from torchbayes.engines.native.kernels.scale import ScaleFactor
from torchbayes.model.sites import Site
from torchbayes.numerics.native import Packed, zeros


class ParameterTable:
    def __init__(self, structure: Structure) -> None:
        rows = [row for site in structure.program.sites for row in _rows(site, structure)]
        kind, code, bounds, arguments, constants = map(np.array, zip(*rows, strict=True))
        triangles = [(each.intercept, each.slope, each.correlation) for each in structure.triangles]
        corners, means = np.array(triangles, np.int64).reshape(-1, 3), [each.mean for each in structure.triangles]
        self._fields = (kind, code, bounds.astype(float), arguments.astype(float), corners, np.array(means, float))
        self._terms, self._positions = structure.program.terms, positions(structure.program)
        self.sigma = next((int(at[0]) for site, at in self._positions.items() if site.name == "sigma"), -1)
        self.log_constant = float(constants.sum())  # The priors' normalisers, which the kernel leaves out.

    def workspace(self) -> Packed:
        """One thread's `Parameters`."""
        size, sides = len(self._fields[0]), zeros(*self._fields[4].shape)
        return Packed(kinds.Parameters(*self._fields, sides, *(zeros(size) for _ in range(4))))

    def scale_workspace(self, term_number: int, parameters: Packed) -> Packed:
        """One thread's `ScaleFactor`."""
        term, sites = self._terms[term_number]
        size = len(sites.sds)
        partials = np.full((size, size), -1)
        for site, end, block in zip(sites.correlations, np.cumsum(term.blocks), term.blocks, strict=True):
            if site:
                partials[end - block : end, end - block : end][np.tril_indices(block, -1)] = self._positions[site]
        sds = np.concatenate([self._positions[site] for site in sites.sds])
        return Packed(ScaleFactor(parameters.address, sds, partials.ravel(), *(zeros(size, size) for _ in range(3))))


def _rows(site: Site, structure: Structure) -> list[tuple]:
    """Kind, prior code, bounds, arguments and normalising constant of each of a site's coordinates."""
    prior = site.prior
    if site.role == "correlation":
        shapes = prior.arguments[0] + (site.dimension - 2 - np.tril_indices(site.dimension, -1)[1]) / 2
        return [
            (
                kinds.PARTIAL_CORRELATION,
                0,
                (-1, 1),
                (b, 0, 0),
                -special.betaln(b, b) - (2 * b - 1) * math.log(2),
            )
            for b in shapes
        ]
    by_bounds = [[kinds.UNBOUNDED, kinds.BELOW], [kinds.ABOVE, kinds.BETWEEN]]
    kind = by_bounds[math.isfinite(prior.lower)][math.isfinite(prior.upper)]
    bounds = (prior.lower, prior.upper)
    if knees := structure.knees.get(site.name):
        kind, bounds = kinds.KNEES, (knees.low, knees.high)
    elif (shear := structure.shear) and site.name == shear.intercept:
        shift = next(at[0] for other, at in positions(structure.program).items() if other.name == shear.shift)
        kind, bounds = kinds.SHEARED, (shift, shear.typical)
    elif site.role == "thresholds":
        kind, bounds = kinds.ANCHORED, (structure.anchor, 0)
    shared = (prior.code, bounds, (*prior.arguments, 0, 0, 0)[:3])
    # Sorted draws are size! times as dense as unsorted ones.
    return [
        (kinds.ORDERED if number else kind, *shared, prior.log_constant + math.log(number + 1))
        for number in range(site.size)
    ]
