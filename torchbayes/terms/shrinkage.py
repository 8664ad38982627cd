"""Population-level coefficients under a prior that they share, and that shrinks most of them towards zero."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, like, sqrt
from torchbayes.parameters import Block, Entries, Scalar, Simplex, Values
from torchbayes.priors import Prior
from torchbayes.priors.kinds import KINDS
from torchbayes.terms.scaled import ScaledTerm

_MOST_JOINED = 100


@dataclass(frozen=True, eq=False)
class Shrunk(ScaledTerm):
    """(X - centre) b, where b = sds ∘ z. As in brms, the sds are in units of `sigma`, if that is one number."""

    names: tuple[str, ...]  # Of the coefficients.
    centre: Floats
    prior: Prior
    sigma: str | None  # The name of the block that it is in units of, if any.
    own_scales: tuple[Block, ...]

    section = "Shrinkage parameters"

    @staticmethod
    def build(prior: Prior, rows: Predictor, suffix: str, centre: Floats, *, sigma: str | None) -> "Shrunk":
        options = dict(zip(KINDS[prior.kind].arguments, prior.arguments, strict=True))
        kind, count = Horseshoe if prior.kind == "horseshoe" else R2D2, len(rows.coefficients)
        names = tuple(f"b{suffix}_{name}" for name in rows.coefficients)
        unit, scales = sigma if options["autoscale"] else None, kind.blocks_for(options, suffix, rows)
        return kind("", Entries.of(f"zb{suffix}", count), names, centre, prior, unit, scales)

    @property
    def scales(self) -> tuple[Block, ...]:
        return self.own_scales

    @property
    def is_wide(self) -> bool:
        """The prior keeps all but a few weights near zero, so that they hardly depend on each other."""
        return self.standard.size > _MOST_JOINED

    @property
    def local(self) -> Block:
        """The block with a scale for each weight."""
        return self.own_scales[-1]

    @property
    def local_prior(self) -> Prior:
        """Of one of those."""
        return self.local.prior

    def columns(self, rows: Predictor) -> Floats:
        return rows.matrix - self.centre

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        return rows.matrix.T

    def at_centre(self, values: Values) -> Value:
        weights = self.weights(values)
        return weights @ like(weights, self.centre)

    def derived(self, values: Values) -> dict[str, Tensor]:
        return dict(zip(self.names, self.weights(values).unbind(-1), strict=True))

    def equation(self, rows: Predictor) -> list[str]:
        return []  # They are written with the intercept.

    def _unit(self, values: Values) -> Value:
        return values[self.sigma] if self.sigma else 1.0


class Horseshoe(Shrunk):
    """The regularised horseshoe (Piironen and Vehtari 2017): 1 / sd² = 1 / (global · local)² + 1 / slab²."""

    @staticmethod
    def blocks_for(options: dict[str, float], suffix: str, rows: Predictor) -> tuple[Block, ...]:
        def half_t(df: float, scale: float) -> Prior:
            return Prior("student_t", (df, 0, scale), lower=0)

        scale = options["par_ratio"] / math.sqrt(len(rows.offset)) or options["scale_global"]
        return (
            _scalar(f"zhs_global{suffix}", half_t(options["df_global"], scale), is_detail=True),
            _scalar(f"hs_slab{suffix}", Prior("inv_gamma", (options["df_slab"] / 2,) * 2)),
            Entries.of(f"hs_local{suffix}", len(rows.coefficients), half_t(options["df"], 1)),
        )

    @property
    def derived_names(self) -> tuple[str, ...]:
        return (self.scales[0].name.removeprefix("z"),)

    def sds(self, values: Values) -> Value:
        _, slab, local = (values[block.name] for block in self.scales)
        spike = self._global(values)[..., None] * local
        slab_scale = self.prior.arguments[KINDS["horseshoe"].arguments.index("scale_slab")]
        return spike / sqrt(1 + spike * spike * (slab_scale**-2 / slab)[..., None])

    def start_scales(self) -> dict[str, Floats]:
        medians = {block.name: np.full(block.shape, block.prior.quantile(0.5)) for block in self.scales}
        # A large global scale lets many weights fit every row, and then nothing shows the way to sigma.
        name = self.scales[0].name
        return medians | {name: np.minimum(medians[name], 1 / self.standard.size if self.is_wide else np.inf)}

    def derived(self, values: Values) -> dict[str, Tensor]:
        return super().derived(values) | {self.derived_names[0]: self._global(values)}

    def _global(self, values: Values) -> Value:
        return values[self.scales[0].name] * self._unit(values)


class R2D2(Shrunk):
    """A beta prior on R², whose variance a Dirichlet shares out among the coefficients (Zhang et al. 2022)."""

    @staticmethod
    def blocks_for(options: dict[str, float], suffix: str, rows: Predictor) -> tuple[Block, ...]:
        mean, precision, name = options["mean_R2"], options["prec_R2"], f"R2D2_phi{suffix}"
        r2 = _scalar(f"R2D2_R2{suffix}", Prior("beta", (mean * precision, (1 - mean) * precision)))
        entries = tuple(f"{name}[{number}]" for number in range(1, len(rows.coefficients) + 1))
        shares = Simplex(name, entries, Prior("dirichlet", (options["cons_D2"],)), "default", is_detail=True)
        return (r2, shares) if len(entries) > 1 else (r2,)

    @property
    def local_prior(self) -> Prior:
        own = self.local.prior.arguments[0]
        return Prior("beta", (own, own * self.local.size))

    def sds(self, values: Values) -> Value:
        r2, *shares = (values[block.name] for block in self.scales)
        total = (self._unit(values) * sqrt(r2 / (1 - r2)))[..., None]
        return total * sqrt(shares[0]) if shares else total

    def start_scales(self) -> dict[str, Floats]:
        return {block.name: np.full(block.shape, 1 / (block.size + 1)) for block in self.scales}


def _scalar(name: str, prior: Prior, *, is_detail: bool = False) -> Scalar:
    return Scalar(name, (name,), prior, "default", bounds=(prior.lower, prior.upper), is_detail=is_detail)
