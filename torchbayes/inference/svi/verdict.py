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
from torchbayes.inference.svi.weighing import Weighing, weigh_guide
from torchbayes.inference.targets import RegressionTarget, Target

# Where Laplace's approximation gives the main mode more than this share, chains of so many draws weigh the modes.
_SURELY_SHARED, _DRAWS_TO_WEIGH = 0.9, 200


def check_and_draw(
    fitting: Fitting, targets: Sequence[Target], *, seed: np.random.SeedSequence, cores: int
) -> list[str]:
    """The guide's problems. The fit's draws are made here, after the weights, which may have the guide refined."""
    target, (for_modes, for_weights, for_chains) = targets[0], seed.spawn(3)
    if fitting.ascent.was_cut_short:
        steps = fitting.ascent.num_steps
        problems = [f"SVI was stopped at step {steps:,}, before its ELBO had settled. Raise max_steps."]
    else:
        problems = _other_modes(targets, seed=for_modes, cores=cores)
    weighing = None if problems else _weigh_and_refine(fitting, target, for_weights, cores)
    fitting.draw()
    if not problems and parts_that_may_strand(target.source):
        problems = stranded_effects(target.source, fitting.to_judge().first)
    if problems or (weighing and weighing.passes and np.isfinite(fitting.draws.values).all()):
        return problems

    def refined() -> GuideDraws:
        fitting.refine()
        fitting.draw()
        return fitting.to_judge()

    refine, suspects_tail = refined if fitting.can_refine else None, bool(weighing and weighing.suspects_tail)
    return judge(target, fitting.to_judge(), seed=for_chains, cores=cores, refine=refine, suspects_tail=suspects_tail)


def _weigh_and_refine(fitting: Fitting, target: Target, seed: np.random.SeedSequence, cores: int) -> Weighing | None:
    """Weights judge only a regression's automatic guide."""
    if not (fitting.shape and isinstance(target, RegressionTarget)):
        return None
    while True:
        weighing = weigh_guide(target, fitting.shape, can_refine=fitting.can_refine, seed=seed.spawn(1)[0], cores=cores)
        fitting.log_ratios = weighing.log_ratios
        if not weighing.wants_refining:
            return weighing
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
