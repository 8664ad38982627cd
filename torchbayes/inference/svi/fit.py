"""From a target to an SVI fit."""

from typing import Any

import numpy as np

from torchbayes.errors import InputError
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.svi.ascent import Ascent
from torchbayes.inference.svi.fitting import Fitting, SviRequest
from torchbayes.inference.svi.verdict import check_and_draw
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Diagnostics


def run_svi(
    target: Target, request: SviRequest, seed: np.random.SeedSequence
) -> tuple[Draws, Any, Floats, Diagnostics]:
    """The draws, the fitted guide, the ELBO at each step, and the diagnostics."""
    for_torch, for_ascent, for_verdict, for_draws = seed.spawn(4)
    if request.batch_size is not None and not isinstance(target, RegressionTarget):
        raise InputError("batch_size needs a regression whose terms are all linear. Leave it out for any other model.")
    targets = target.at_modes(CHAINS)
    target = targets[0]

    with progress_bar("SVI", total=None, unit="steps", show=request.progress) as bar:

        def on_step(elbo: float) -> None:
            bar.set_postfix_str(f"ELBO {elbo:.2f}", refresh=False)
            bar.update()

        ascent = Ascent(request.max_steps, on_step)
        ascent_rng, draw_rng = np.random.default_rng(for_ascent), np.random.default_rng(for_draws)
        fitting = Fitting(target, request, ascent, int(for_torch.generate_state(1)[0]), ascent_rng, draw_rng)
        bar.set_postfix_str("checking the guide")
        problems = check_and_draw(fitting, targets, seed=for_verdict, cores=request.cores)
        bar.set_postfix_str(f"ELBO {ascent.elbo[-1]:.2f}")
    return fitting.draws, fitting.guide, np.array(ascent.elbo), Diagnostics(problems, log_ratios=fitting.log_ratios)
