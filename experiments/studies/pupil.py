"""Does attentional load change pupil size? A linear regression, on data of Wahn et al. (2016)."""

import math
import sys

from study import BOOK, SEED, Study, command_line

import torchbayes as tb
from torchbayes.priors import parse_prior

study = Study("pupil", BOOK, command_line(__doc__).parse_args().output)
data = tb.datasets.load("pupil")
data["c_load"] = data["load"] - data["load"].mean()

# What the priors say.
priors = {"Intercept": "normal(1000, 500)", "sigma": "normal(0, 1000)", "b_c_load": "normal(0, 100)"}
intercept, sigma = parse_prior(priors["Intercept"]), parse_prior(priors["sigma"]).truncated(0, math.inf)
study.exact("prior of Intercept, 95% ETI", "20, 1980", intercept.quantile([0.025, 0.975]))
study.exact("prior of sigma, 95% ETI", "31.3, 2241.4", sigma.quantile([0.025, 0.975]))
model = tb.LinearRegression("p_size ~ 1 + c_load", data, priors=priors)
study.save("priors", tb.plots.priors(model))

for run in study.fit("pupil", model, published_ess=2450):
    fit = run.fit
    run.compare("b_Intercept", mean="702.30", sd="19.92", bounds="664.39, 741.46")
    run.compare("b_c_load", mean="33.74", sd="11.40", bounds="11.74, 56.71")
    run.compare("sigma", mean="128.34", sd="14.75", bounds="103.13, 160.52")
    run.save("trace", tb.plots.trace(fit))

    # The slope is positive, so its probability of direction is that of the hypothesis.
    print(run.method, tb.hypothesis(fit, "b_c_load > 0"), sep="\n", end="\n\n")
    run.compare("b_c_load", p_direction="0.998")

    # Does the model describe the data at each load?
    run.save("densities", tb.plots.pp_check(fit, group=data["load"], draws=100, seed=SEED))
    run.save("means", tb.plots.pp_check(fit, stat="mean", group=data["load"], seed=SEED))

sys.exit(study.finish())
