"""Whether a fitted guide is ok. The checks go from the cheapest to the dearest.

Pareto k-hat is not among them: light tails make it large for accurate guides.
"""

from collections.abc import Sequence

import numpy as np

from torchbayes.inference.modes.stranded_effects import parts_that_may_strand, stranded_effects
from torchbayes.inference.nuts.several_modes import (
    LEAST_SHARE,
    can_mix,
    describe_roughly,
    has_one_mode,
    laplace_shares,
    weigh,
)
from torchbayes.inference.svi.fitting import Fitting
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.short_chains import judge
from torchbayes.inference.svi.weighing import weigh_guide
from torchbayes.inference.targets import RegressionTarget, Target

# Where Laplace's approximation gives the main mode more than this share, chains of so many draws weigh the modes.
_SURELY_SHARED, _DRAWS_TO_WEIGH = 0.9, 200


def check_and_draw(
    fitting: Fitting, targets: Sequence[Target], *, seed: np.random.SeedSequence, cores: int
) -> list[str]:
    """The guide's problems. The fit's draws are made here, after the weights, which may have the guide refined."""
    target, (for_modes, for_weights, for_chains) = targets[0], seed.spawn(3)
    problems = [] if fitting.ascent.was_cut_short else _other_modes(targets, seed=for_modes, cores=cores)
    has_passed = not (problems or fitting.ascent.was_cut_short) and _passes_by_weights(
        fitting, target, for_weights, cores
    )
    fitting.draw()
    if problems or fitting.ascent.was_cut_short:
        return problems
    if parts_that_may_strand(target.source) and (problems := stranded_effects(target.source, fitting.to_judge().first)):
        return problems
    if has_passed and np.isfinite(fitting.draws.values).all():
        return []

    def refined() -> GuideDraws:
        fitting.refine()
        fitting.draw()
        return fitting.to_judge()

    return judge(
        target, fitting.to_judge(), seed=for_chains, cores=cores, refine=refined if fitting.can_refine else None
    )


def _passes_by_weights(fitting: Fitting, target: Target, seed: np.random.SeedSequence, cores: int) -> bool:
    if not (fitting.shape and isinstance(target, RegressionTarget)):
        return False
    while True:
        weighing = weigh_guide(target, fitting.shape, can_refine=fitting.can_refine, seed=seed.spawn(1)[0], cores=cores)
        fitting.log_ratios = weighing.log_ratios
        if not weighing.wants_refining:
            return weighing.passes
        fitting.refine()


def _other_modes(targets: Sequence[Target], *, seed: np.random.SeedSequence, cores: int) -> list[str]:
    """A problem, if modes beside the main one have mass. A guide covers only one."""
    if has_one_mode(targets):
        return []
    if can_mix(targets) and laplace_shares(targets)[0] > _SURELY_SHARED:
        mixture = weigh(targets, _DRAWS_TO_WEIGH, seed=seed, cores=cores)
        if mixture.shares[0] > 1 - LEAST_SHARE:
            return []
        description = mixture.description
    else:
        description = describe_roughly(targets)
    return [
        f"The posterior has several modes, and a guide covers only one. They hold about {description}. Use fit_nuts."
    ]
