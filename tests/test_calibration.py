"""A quick run of the calibration study. Each check has a false-alarm rate of 1%, and fixed seeds."""

import pandas as pd
import pytest

from experiments.calibration.simulator import DESIGNS
from experiments.calibration.study import FALSE_ALARM_RATE, replicate, uniformity


def ranks(name, count=60, **options):
    return pd.concat(replicate(name, number, draws=150, with_svi=False, **options) for number in range(count))


@pytest.mark.parametrize("name", DESIGNS)
def test_ranks_are_uniform(name):
    assert uniformity(ranks(name), num_bins=5) > FALSE_ALARM_RATE


@pytest.mark.parametrize(
    "tamper",
    [
        lambda draws: draws + draws.std(),
        lambda draws: draws.mean() + 0.3 * (draws - draws.mean()),
        # Every marginal stays right, so only the log-likelihood can show this one.
        lambda draws: draws.assign(
            b_x=draws["b_x"].to_numpy()[::-1],
            b_Intercept=draws["b_Intercept"].sample(frac=1, random_state=0).to_numpy(),
        ),
    ],
    ids=["shifted", "narrow", "uncorrelated"],
)
def test_a_biased_sampler_fails(tamper):
    """The last fault is slight, and 60 data sets often miss it."""
    assert uniformity(ranks("linear", 200, tamper=tamper), num_bins=5) < FALSE_ALARM_RATE
