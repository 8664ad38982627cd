"""NUTS draws in place of a fit's approximate ones, for figures in which small errors add up."""

import math
from dataclasses import replace

import numpy as np
import torch

from torchbayes.inference.nuts.fit import run_nuts
from torchbayes.inference.nuts.runs import CHAINS, NutsRequest
from torchbayes.inference.targets import PyroTarget, Target, regression_target
from torchbayes.model import Program, PyroProgram
from torchbayes.numerics.threads import serial_blas
from torchbayes.results import Fit

FEWEST_DRAWS = 1000  # In each chain.


def target_of(source: Program | PyroProgram) -> Target:
    if isinstance(source, Program):
        return regression_target(source, "auto", torch.device("cpu"))
    return PyroTarget(source)


@serial_blas()
def with_nuts_draws(fit: Fit, target: Target, seed: np.random.SeedSequence) -> Fit:
    """The fit with the draws and diagnostics of a default NUTS run, made at least as long as the fit."""
    request = NutsRequest.default(target, max(FEWEST_DRAWS, math.ceil(fit.num_draws / CHAINS)), cores=CHAINS)
    sample = run_nuts(target, request, seed)
    return replace(fit, posterior=sample.draws, method="nuts", diagnostics=sample.diagnostics)
