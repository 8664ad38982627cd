"""A few jointly normal variables in each row, conditioned on one at a time, in portable arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

from torchbayes.numerics.ops import Value


class Normals(NamedTuple):
    """The entries broadcast, so that what is the same in every row is computed once."""

    means: Sequence[Value]
    covariances: Sequence[Sequence[Value]]

    @classmethod
    def of(cls, means: Sequence[Value], sds: Sequence[Value], factor: Value | None) -> "Normals":
        """`factor` is the Cholesky factor of their correlation matrix, if there are several."""
        if factor is None:
            return cls(means, [[sds[0] * sds[0]]])
        correlations = factor @ factor.swapaxes(-1, -2)
        return cls(means, [[a * b * correlations[..., i, j] for j, b in enumerate(sds)] for i, a in enumerate(sds)])

    def given(self, k: int, value: Value, noise: Value = 0.0, is_seen: Value = 1.0) -> "Normals":
        """Given that variable k, plus an error of variance `noise`, has this value: Kalman's update.

        Where `is_seen` is 0 nothing changes. What is left of k's own covariances is found as a product, since the
        usual difference would cancel under a tiny error.
        """
        own = self.covariances[k]
        total = own[k] + noise
        gains, rest = [each * (is_seen / total) for each in own], (noise + (1 - is_seen) * own[k]) / total
        residual, numbers = value - self.means[k], range(len(own))

        def entry(i: int, j: int) -> Value:
            return self.covariances[i][j] * rest if k in (i, j) else self.covariances[i][j] - gains[i] * own[j]

        lower = [[entry(i, j) for j in range(i + 1)] for i in numbers]
        return Normals(
            [mean + gain * residual for mean, gain in zip(self.means, gains, strict=True)],
            [[lower[max(i, j)][min(i, j)] for j in numbers] for i in numbers],
        )
