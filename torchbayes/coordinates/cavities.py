"""Standardises the weights of a wide shrinkage prior one by one, where a joint block would cost their number cubed.

Each weight w = sd · z has its own local scale. Leave its prior out, and integrate the other weights out under theirs.
The data then give w about the log-likelihood κ (b w - a w² / 2), its cavity, which expectation propagation finds
(Minka 2001). With the prior put back at any sd,

    z = (κ b sd / √s + ε) / √s,   s = 1 + κ a sd²,   log |dz/dε| = -log √s

So ε is z itself while the sd is small, and follows w once the data hold it. That removes the funnel of either form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from torchbayes.coordinates.conditional import Conditional, integrate_out
from torchbayes.coordinates.inputs import Input
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, like, log, sqrt, total
from torchbayes.parameters import Values
from torchbayes.terms import Shrunk

_SWEEPS, _NODES = 8, 64


@dataclass(frozen=True, eq=False)
class Cavities:
    term: Shrunk
    precisions: Floats  # a
    scores: Floats  # b
    sigma: str | None  # See `Input.sigma`.

    def place(self, values: Values) -> tuple[Value, Value]:
        """z and the log Jacobian, from values that have ε in z's place. In portable arithmetic."""
        mean, root = self._mean_and_root(values)
        return (mean + values[self.term.standard.name]) / root, -total(log(root))

    def whiten(self, values: Values) -> Value:
        """The inverse of `place`."""
        mean, root = self._mean_and_root(values)
        return values[self.term.standard.name] * root - mean

    def typical_scales(self, values: Values, shares: Floats) -> Floats:
        """For each weight, this quantile of its local scale, given the term's other scales."""
        nodes, chances, _ = self._local_posterior(values)
        return nodes[(chances.cumsum(axis=0)[:-1] < shares).sum(axis=0)]

    def typical_variances(self, values: Values) -> Floats:
        """For each weight, the κ sd² of a normal prior that shrinks it as much as its own does on average."""
        _, chances, variances = self._local_posterior(values)
        chances /= 1 + self.precisions * variances
        return (chances * variances).sum(axis=0) / chances.sum(axis=0)

    def _local_posterior(self, values: Values) -> tuple[Floats, Floats, Floats]:
        """A grid of local scales, their probabilities as (node, weight), and their κ sd² as (node, 1)."""
        prior, kappa = self.term.local_prior, _kappa(values, self.sigma)
        nodes = np.geomspace(prior.quantile(1e-3), min(0.99 * prior.upper, 1e6 * prior.quantile(0.5)), _NODES)
        variances = kappa * self.term.sds({**values, self.term.local.name: nodes[:, None]}) ** 2
        spread = 1 + self.precisions * variances
        log_likelihood = (kappa * self.scores**2 * variances / spread - np.log(spread)) / 2
        log_prior = prior.log_density(nodes) + np.log(nodes)
        return nodes, special.softmax(log_likelihood + log_prior[:, None], axis=0), variances

    def _mean_and_root(self, values: Values) -> tuple[Value, Value]:
        sds = self.term.sds(values)
        scaled = sds * (1 / (values[self.sigma] * values[self.sigma]))[..., None] if self.sigma else sds
        root = sqrt(1 + like(sds, self.precisions) * scaled * sds)
        return like(sds, self.scores) * scaled / root, root


def _kappa(values: Values, sigma: str | None) -> float:
    return float(values[sigma]) ** -2 if sigma else 1.0


def find_cavities(linear: Input, conditional: Conditional, values: Values, scales: Sequence[Floats]) -> Cavities:
    """Of a predictor's wide term. `values` are those at the pilot, and `scales` are each group term's √κ Λ there.

    With G and g the cross-products of the basis, R the scaled weights' columns in it and D = κ sd², integrating all
    those weights out leaves (I + G R D R')⁻¹ (G, g). Taking one weight's own share back gives its cavity (Tipping and
    Faul 2003). The system has the size of the basis, so with few rows it is small.
    """
    assert linear.wide
    terms, own = (linear.wide, *linear.scaled), slice(linear.wide.standard.size)
    products, columns = integrate_out(conditional, 0, scales), linear.rotation[:, linear.num_plain :]
    at_zero = linear.coefficients({**values, **{term.standard.name: np.zeros(term.standard.size) for term in terms}})
    weighted, score = products[:, :-1] @ columns, products[:, -1] - products[:, :-1] @ at_zero
    sds = np.concatenate([np.broadcast_to(term.sds(values), term.standard.size) for term in terms])
    variances = _kappa(values, linear.sigma) * sds**2
    # No cavity is more precise than its weight would be with all others known, though rounding could make it so.
    largest = np.vecdot(columns.T, weighted.T)[own].clip(min=1e-300)
    for _ in range(_SWEEPS):
        left = np.linalg.solve(np.eye(len(score)) + (columns * variances) @ weighted.T, columns[:, own])
        precisions = np.vecdot(left.T, weighted[:, own].T).clip(min=0)
        remaining = np.maximum(1 - variances[own] * precisions, precisions / largest)
        cavities = Cavities(linear.wide, precisions / remaining, score @ left / remaining, linear.sigma)
        # Damped, or else predictors that are alike would take turns.
        variances[own] = np.sqrt(variances[own] * cavities.typical_variances(values))
    return cavities
