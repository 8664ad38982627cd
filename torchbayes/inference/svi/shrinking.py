"""How much of a noisy natural-gradient step to take."""

from torchbayes.numerics.arrays import Floats


def signal_share(squares: Floats, noise: Floats) -> Floats:
    """The share of a step's squared length that is not noise, which is the best rate for it (James and Stein 1961)."""
    return (1 - noise / squares.clip(min=1e-300)).clip(min=0)
