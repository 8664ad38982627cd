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
from torchbayes.inference.svi.short_chains import judge, judge_shape
from torchbayes.inference.svi.weighing import weigh_guide
from torchbayes.inference.targets import RegressionTarget, Target

# Where Laplace's approximation gives the main mode more than this share, chains of so many draws weigh the modes.
_SURELY_SHARED, _DRAWS_TO_WEIGH = 0.9, 200
# A refinement mends the part of a tail that weights can see, and leaves the rest, which can be as large again. So only
# chains can pass a guide that it has widened by the first share of a limit, and only long ones from the second.
_MUCH_WIDER, _FAR_WIDER = 0.65, 1.5


def check_and_draw(
    fitting: Fitting, targets: Sequence[Target], *, seed: np.random.SeedSequence, cores: int
) -> list[str]:
    """The guide's problems. The fit's draws are made here, after the checks that may have the guide refined."""
    target, (for_modes, for_checks) = targets[0], seed.spawn(2)
    if fitting.ascent.was_cut_short:
        steps = fitting.ascent.num_steps
        problems = [f"SVI was stopped at step {steps:,}, before its ELBO had settled. Raise max_steps."]
    else:
        problems = _other_modes(targets, seed=for_modes, cores=cores)
    of_shape = _judge_and_refine(fitting, target, for_checks, cores) if fitting.shape and not problems else []
    fitting.draw()
    if problems:
        return problems
    if not np.isfinite(fitting.draws.values).all():
        return ["Some of the guide's draws are not finite. Use fit_nuts."]
    if parts_that_may_strand(target.source) and (problems := stranded_effects(target.source, fitting.to_judge().first)):
        return problems
    return of_shape if fitting.shape else judge(target, fitting.to_judge(), seed=for_checks, cores=cores)


def _judge_and_refine(fitting: Fitting, target: Target, seed: np.random.SeedSequence, cores: int) -> list[str]:
    """Of a regression's automatic guide: by weights, and then by chains. Each refinement is judged afresh."""
    assert isinstance(target, RegressionTarget)
    assert fitting.shape
    while True:
        shape, can_refine, (for_weights, for_chains) = fitting.shape, fitting.can_refine, seed.spawn(2)
        can_pass = fitting.widened < _MUCH_WIDER
        weighing = weigh_guide(target, shape, can_refine=can_refine, can_pass=can_pass, seed=for_weights, cores=cores)
        fitting.log_ratios, suspects_tail = weighing.log_ratios, weighing.suspects_tail or fitting.widened > _FAR_WIDER
        if weighing.passes:
            return []
        if not weighing.wants_refining:
            decision = judge_shape(
                target, shape, can_refine=can_refine, suspects_tail=suspects_tail, seed=for_chains, cores=cores
            )
            if not (can_refine and decision.wants_refining):
                return decision.problems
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
