"""Lets a distribution that is drawn in NumPy obey `torch.manual_seed`."""

import numpy as np
import torch


def generator_from_torch() -> np.random.Generator:
    """A NumPy generator seeded by, and so advancing, torch's global one."""
    return np.random.default_rng(torch.randint(2**62, (2,), device="cpu").tolist())
