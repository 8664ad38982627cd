"""Effects of areas that resemble their neighbours': conditional autoregressions (Besag 1974).

With W the adjacency matrix and D its row sums, the effects have the covariance sdcar² times

    escar           (D - car W)⁻¹
    icar, esicar    (D - W)⁺, so that they add up to zero
    bym2            (1 - rhocar) I + rhocar (D - W)⁺ / scale   (Riebler et al. 2016)

Each is diagonal in a basis that does not depend on the parameters, and those are the term's columns.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.areas import AreaBasis
from torchbayes.formula.design import Special
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, like, sqrt
from torchbayes.parameters import Block, Entries, PriorBook, Scalar, Values
from torchbayes.priors import Prior
from torchbayes.terms.scaled import ScaledTerm

_SHARES = {"escar": "car", "bym2": "rhocar"}


@dataclass(frozen=True, eq=False)
class Areas(ScaledTerm):
    sd: Scalar
    share: Scalar | None
    basis: AreaBasis
    effect_names: tuple[str, ...]

    section = "Spatial parameters"

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Areas":
        basis: AreaBasis = special.details
        sd = book.block(Scalar, f"sdcar{suffix}", book.default_sd, bounds=(0, math.inf))
        name = _SHARES.get(basis.kind)
        share = book.block(Scalar, name + suffix, Prior("beta", (1, 1)), bounds=(0, 1)) if name else None
        effects = tuple(f"rcar{suffix}[{area}]" for area in basis.areas)
        return cls(special.label, Entries.of(f"zcar{suffix}", special.matrix.shape[1]), sd, share, basis, effects)

    @property
    def scales(self) -> tuple[Block, ...]:
        return (self.sd, self.share) if self.share else (self.sd,)

    @property
    def common_sd(self) -> Scalar:
        return self.sd

    @property
    def detail_names(self) -> tuple[str, ...]:
        return self.effect_names

    def sds(self, values: Values) -> Value:
        sd = values[self.sd.name][..., None]
        if self.share is None:
            return sd * like(sd, np.sqrt(self.basis.spectrum))
        share, spectrum = values[self.share.name][..., None], like(sd, self.basis.spectrum)
        return sd / sqrt(1 - share * spectrum) if self.basis.kind == "escar" else sd * sqrt(1 + share * (spectrum - 1))

    def start_scales(self) -> dict[str, Floats]:
        return {self.sd.name: np.ones(())} | ({self.share.name: np.full((), 0.5)} if self.share else {})

    def derived(self, values: Values) -> dict[str, Tensor]:
        weights = self.weights(values)
        return dict(zip(self.effect_names, (weights @ like(weights, self.basis.vectors.T)).unbind(-1), strict=True))
