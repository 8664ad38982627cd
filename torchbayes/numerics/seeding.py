"""Sources of randomness: from a user's seed, and from torch's generator for distributions drawn in NumPy."""

import numpy as np
import torch

from torchbayes.errors import check_count


def generator_from_torch() -> np.random.Generator:
    """A NumPy generator seeded by, and so advancing, torch's global one."""
    return np.random.default_rng(torch.randint(2**62, (2,), device="cpu").tolist())


def seed_sequence(seed: int | None) -> np.random.SeedSequence:
    """With no seed, one from the system's entropy that is short enough to note down: `.entropy`."""
    if seed is None:
        seed = int(np.random.SeedSequence().generate_state(1)[0])
    check_count("seed", seed, minimum=0)
    return np.random.SeedSequence(int(seed))
