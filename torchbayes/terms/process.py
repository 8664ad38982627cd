"""A Gaussian process, as a sum of sines whose sds follow its spectral density (Riutort-Mayol et al. 2023)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchbayes.formula.bases import ProcessColumns
from torchbayes.formula.bases.kernels import log_spectral_density
from torchbayes.formula.design import Special
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, like
from torchbayes.parameters import Block, Entries, PriorBook, Scalar, Values
from torchbayes.priors import Prior
from torchbayes.terms.scaled import ScaledTerm

# Of a length scale's prior. The data can be read as a slow trend in noise, or as quick turns.
_OTHER_SHARES = (0.02, 0.98)


@dataclass(frozen=True, eq=False)
class GaussianProcess(ScaledTerm):
    sd: Scalar
    lscales: tuple[Scalar, ...]  # One, or one for each variable.
    basis: ProcessColumns

    section = "Gaussian process parameters"

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "GaussianProcess":
        name, basis, positive = f"{suffix}_{special.label}", special.details, (0, math.inf)
        sd = book.block(Scalar, f"sdgp{name}", book.default_sd, classes=(f"sdgp{suffix}",), bounds=positive)
        several = len(basis.lscale_priors) > 1
        lscales = (
            book.block(
                Scalar,
                f"lscale{name}" + f"[{number}]" * several,
                Prior("inv_gamma", own) if own else Prior("normal", (0, 0.5)),
                classes=(*[f"lscale{name}"] * several, f"lscale{suffix}"),
                bounds=positive,
            )
            for number, own in enumerate(basis.lscale_priors, start=1)
        )
        return cls(special.label, Entries.of(f"zgp{name}", special.matrix.shape[1]), sd, tuple(lscales), basis)

    @property
    def scales(self) -> tuple[Block, ...]:
        return self.sd, *self.lscales

    @property
    def common_sd(self) -> Scalar:
        return self.sd

    def sds(self, values: Values) -> Value:
        sd, *lscales = (values[block.name][..., None] for block in self.scales)
        frequencies = [like(sd, each) for each in self._frequencies]
        return exp(0.5 * log_spectral_density(self.basis.kernel, frequencies, sd, lscales))

    def start_scales(self) -> dict[str, Floats]:
        return {self.sd.name: np.ones(())} | self._lscales_at(0.5)

    def other_starts(self, weights: Floats) -> Iterator[dict[str, Floats]]:
        return map(self._lscales_at, _OTHER_SHARES)

    def _lscales_at(self, share: float) -> dict[str, Floats]:
        return {each.name: np.asarray(each.prior.quantile(share) if each.is_proper else share) for each in self.lscales}

    @property
    def _frequencies(self) -> Floats:
        return self.basis.frequencies.T
