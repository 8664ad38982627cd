"""Does recall get worse as the list of words grows? A logistic regression, on data of Oberauer (2019)."""

import sys
from itertools import pairwise

import pandas as pd
from scipy.special import expit
from study import BOOK, SEED, Study, command_line

import torchbayes as tb

study = Study("recall", BOOK, command_line(__doc__).parse_args().output)
data = tb.datasets.load("recall")
mean_size = data["set_size"].mean()
data["c_set_size"] = data["set_size"] - mean_size


def at_size(size):
    return {"c_set_size": size - mean_size}


# On the probability scale, an intercept prior with sd 4 is far from vague.
candidates = ["normal(0, 4)", "normal(0, 1.5)"]
study.save("intercept-priors-log-odds", tb.plots.priors({"log-odds": candidates}))
figure = tb.plots.priors(candidates, transform=expit)
figure.axes[0].set_xlabel("accuracy")
study.save("intercept-priors-probability", figure)

# What each slope prior predicts for the accuracy at each set size, and for its changes.
priors = {"Intercept": "normal(0, 1.5)", "b_c_set_size": "normal(0, 0.1)"}
model = tb.LogisticRegression("correct ~ 1 + c_set_size", data, priors=priors)
changes = {}
for sd in (1, 0.5, 0.1, 0.01, 0.001):
    prior = model.update(priors=priors | {"b_c_set_size": f"normal(0, {sd})"}).sample_prior(seed=SEED)
    study.save(f"prior-check-sd-{sd}", tb.plots.pp_check(prior, stat="mean", group=data["set_size"], seed=SEED))
    for smaller, larger in pairwise([2, 4, 6, 8]):
        change = tb.contrast(prior, at_size(larger), at_size(smaller), summary=False)
        changes[f"sd {sd}: size {smaller} to {larger}"] = change.ravel()
figure = tb.plots.intervals(changes, prob=(0.5, 0.8, 0.95), same_axis=True)
figure.axes[0].set_xlabel("change in expected accuracy")
study.save("prior-changes", figure)

# These rows have no response, so the check shows only predictions for them.
untested = pd.DataFrame({"set_size": [3, 5, 7] * 23})
extended = pd.concat([data, untested.assign(**at_size(untested["set_size"]))], ignore_index=True)

for run in study.fit("recall", model, published_ess=1950):
    fit = run.fit
    run.compare("b_Intercept", mean="1.934", sd="0.3145", bounds="1.345, 2.581")
    run.compare("b_c_set_size", mean="-0.188", sd="0.0852", bounds="-0.353, -0.0205")

    at_mean = fit.fitted(pd.DataFrame({"c_set_size": [0]}), summary=False)
    to_mean = tb.contrast(fit, at_size(5), at_size(4), summary=False)
    to_four = tb.contrast(fit, at_size(4), at_size(2), summary=False)
    run.compare("accuracy at size 5", at_mean, mean="0.870", bounds="0.793, 0.930")
    run.compare("change from size 4 to 5", to_mean, mean="-0.0191", bounds="-0.0375, -0.0024")
    run.compare("change from size 2 to 4", to_four, mean="-0.0296", bounds="-0.0543, -0.0046")

    run.save("accuracy", tb.plots.pp_check(fit, stat="mean", group="set_size", newdata=extended, seed=SEED))

sys.exit(study.finish())
