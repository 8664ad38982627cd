"""How often SVI's whole verdict, by weights and then by chains, passes a guide that is wrong by a known amount.

    python -m experiments.svi.power [--first 0] [--count 32] [--output FILE]

A model's fitted guide is spoilt in one of several ways, by more and more. One coordinate of θ is shifted, narrowed or
widened, or has a tail cut; one term's effects are shifted or narrowed; or all effects lose their corrections where θ is
far out, which hides the posterior's tails from importance weights. The error of the spoilt guide is the worst over all
parameters and effects, from 40,000 of its draws against 60,000 of NUTS. It is then judged as it is, with no refining.
"""

import copy
import time
from collections.abc import Iterator

import numpy as np
import torch

from experiments.svi.power_of_chains import error, main, model_of
from torchbayes.inference.svi.ascent import Ascent
from torchbayes.inference.svi.fitting import Fitting, SviRequest
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.verdict import check_and_draw
from torchbayes.inference.svi.warp import Warp
from torchbayes.inference.targets import regression_target
from torchbayes.model import Draws
from torchbayes.results.agreement import Limits, limits_for

# Roughly the errors that they add, as shares of a limit.
AMOUNTS = (0.1, 0.25, 0.6, 1.0, 1.6, 2.2)
OF_THETA, OF_EFFECTS = ("shift", "narrow", "widen", "tail"), ("shift effects", "narrow effects", "hidden tail")
_DRAWS_PER_CHAIN, _DRAWS, _BATCHES = 15_000, 4000, 10


@torch.no_grad()
def spoil(shape: Shape, kind: str, amount: float, limits: Limits, rng: np.random.Generator) -> None:
    flow, log_factor = shape.flow, amount * np.log(limits.width)
    # The first coordinates are the scales, whose tails are the longest.
    at, sign = rng.integers(min(flow.size, 2) if "tail" in kind else flow.size), rng.choice([-1.0, 1.0])
    if kind == "shift":
        flow.location[at] += sign * amount * limits.shift
    elif kind in ("narrow", "widen"):
        flow.log_scale[at] += log_factor if kind == "widen" else -log_factor
    elif "tail" in kind:
        # Above 1 sd the upper tail rises more slowly, and the rest stays as it is.
        flow.warp = flow.warp or Warp(flow.size, flow.num_linked)
        flow.warp.log_slopes[flow.warp.knots.ravel().lt(1).sum() + 1 :, 0, at] -= 4 * log_factor
    if kind == "hidden tail":
        for column in shape.corrections:
            column.shapes[:, 1:] *= max(0.0, 1 - amount)
    elif kind in OF_EFFECTS:
        shapes = shape.corrections.columns[rng.integers(len(shape.corrections.columns))].shapes
        if kind == "shift effects":
            shapes[0, 0] += amount * limits.shift * torch.from_numpy(rng.choice([-1.0, 1.0], shapes.shape[-1]))
        else:
            shapes[1:, 0] -= log_factor


def table(draws: Draws) -> np.ndarray:
    """(draw, parameter or effect)"""
    return np.hstack([each.reshape(draws.values[..., 0].size, -1) for each in (draws.values, *draws.effects)])


def trials(number: int) -> Iterator[dict]:
    model, rng = model_of(number), np.random.default_rng(number)
    if not model.fit_nuts(seed=number, cores=1, progress=False).diagnostics.ok:
        print(f"{number}: left out, since NUTS is not ok")
        return
    exact = table(model.fit_nuts(draws=_DRAWS_PER_CHAIN, seed=number, cores=1, progress=False).posterior)
    target, limits = regression_target(model.program, "auto", torch.device("cpu")), limits_for(model.program)
    request = SviRequest(_DRAWS, "auto", max_steps=None, batch_size=None, cores=1, progress=False)
    fitting = Fitting(target, request, Ascent(None, lambda elbo: None), number, rng, rng)
    while fitting.can_refine:
        fitting.refine()
    shape = fitting.shape
    fitted = copy.deepcopy(shape.state_dict())

    def fresh_draws() -> np.ndarray:
        fitting.draw()
        return table(fitting.draws)

    for kind in OF_THETA + OF_EFFECTS * bool(shape.corrections):
        for amount in AMOUNTS:
            shape.load_state_dict(fitted)
            spoil(shape, kind, amount, limits, rng)
            size = error(np.vstack([fresh_draws() for _ in range(_BATCHES)]), exact, limits)
            start, seed = time.process_time(), np.random.SeedSequence(int(rng.integers(2**62)))
            problems = check_and_draw(fitting, [target], seed=seed, cores=1)
            yield {
                "model": number,
                "family": model.program.family.name,
                "kind": kind,
                "error": round(size, 3),
                "passed": not problems,
                "seconds": round(time.process_time() - start, 3),
            }


if __name__ == "__main__":
    main(trials, __doc__)
