"""Does pressing the space bar get slower over the trials? A lognormal regression."""

import sys

import numpy as np
import pandas as pd
from study import BOOK, SEED, Study, command_line

import torchbayes as tb


def median_step(times):
    return np.median(np.diff(times))


def median_lag_100(times):
    return np.median(times[100:] - times[:-100])


study = Study("spacebar", BOOK, command_line(__doc__).parse_args().output)
data = tb.datasets.load("spacebar")
data["c_trial"] = data["trial"] - data["trial"].mean()

# What each slope prior predicts for the difference between adjacent trials. The tails tell them apart.
priors = {"Intercept": "normal(6, 1.5)", "sigma": "normal(0, 1)", "b_c_trial": "normal(0, 0.01)"}
model = tb.LognormalRegression("t ~ 1 + c_trial", data, priors=priors)
steps = {}
for sd in (1, 0.01):
    prior = model.update(priors=priors | {"b_c_trial": f"normal(0, {sd})"}).sample_prior(seed=SEED)
    study.save(f"prior-check-sd-{sd}", tb.plots.pp_check(prior, stat=median_step, seed=SEED))
    steps[f"slope sd {sd}"] = [median_step(times) for times in prior.predict(summary=False, seed=SEED)]
print("Prior predictive median step, in ms", tb.describe(steps).round(1), sep="\n", end="\n\n")

first = data["c_trial"].min()
trials = pd.DataFrame({"c_trial": [first, first + 1, -1, 0, 100]})

for run in study.fit("spacebar", model, published_ess=1150):
    fit = run.fit
    run.compare("b_Intercept", mean="5.11834", sd="0.00643")
    run.compare("b_c_trial", mean="0.000524", sd="0.0000616")
    run.compare("sigma", mean="0.12336", sd="0.00468")

    # Effects in ms. The median time is exp(mu), and the mean time is exp(mu + sigma² / 2).
    one, two, before, middle, later = np.exp(fit.fitted(trials, scale="linear", summary=False)).T
    run.compare("median ms, one middle trial", middle - before, mean="0.0875", bounds="0.0668, 0.1075")
    run.compare("median ms, trial 1 to 2", two - one, mean="0.0796", bounds="0.0622, 0.0958")
    run.compare("median ms, 100 trials", later - middle, mean="8.99", bounds="6.81, 11.11")
    one, two = fit.fitted(trials.head(2), summary=False).T
    run.compare("mean ms, trial 1 to 2", two - one, mean="0.0802", bounds="0.0626, 0.0966")

    run.save("lag-100", tb.plots.pp_check(fit, stat=median_lag_100, seed=SEED))

sys.exit(study.finish())
