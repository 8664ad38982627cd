"""How long do judges look at each of two texts? From a mean to crossed group effects, on De Maeyer's data."""

import sys

import numpy as np
import pandas as pd
from study import MAX_ERRORS, SEED, WORKSHOP, Study, command_line

import torchbayes as tb

PUBLISHED_LOO = {
    "model 4": {"elpd": "-693.8", "se": "17.7", "p_loo": "33.5"},
    "model 3": {"elpd": "-694.3", "se": "17.8", "p_loo": "25.7", "elpd_diff": "-0.4", "se_diff": "1.5"},
    "model 2": {"elpd": "-760.8", "se": "15.7", "p_loo": "4.1", "elpd_diff": "-67.0", "se_diff": "11.2"},
}
LOO_RUNS = 8
SVI_LOO_LIMIT = 1.5


def loo_figures(fits):
    """With differences from model 4, as published: it ties with model 3, so either may come out best."""
    # An SVI fit's own draws are scored, since a refit would only test NUTS again.
    results = {name: tb.loo(fit, refit=False) for name, fit in fits.items()}
    return tb.loo_compare(results, reference="model 4")


study = Study("judging", WORKSHOP, command_line(__doc__).parse_args().output)
data = tb.datasets.load("judging")

# Model 1: only a mean.
model1 = tb.LinearRegression("Dur_Log ~ 1", data)
for run in study.fit("model1", model1, published_ess=2700):
    run.compare("b_Intercept", mean="7.65", sd="0.06")
    run.compare("sigma", mean="1.23", sd="0.04")
    run.save("intervals", tb.plots.intervals(run.fit, prob=(0.5, 0.8, 0.89, 0.95)))
    run.save("halfeye", tb.plots.halfeye(run.fit))
    run.save("duration", tb.plots.halfeye({"exp(b_Intercept)": np.exp(run.fit.draws()["b_Intercept"])}))

# Model 2: the text's length and side, and whether their effects are large enough to matter.
fixed, slopes = "Dur_Log ~ 1 + Text_Length + Right_Text", ["b_Text_Length", "b_Right_Text"]
model2 = model1.update(formula=fixed)
runs2 = study.fit("model2", model2, published_ess=4000)
for run in runs2:
    run.compare("b_Intercept", mean="6.34", sd="0.16")
    run.compare("b_Text_Length", mean="0.50", sd="0.05")
    run.compare("b_Right_Text", mean="-0.33", sd="0.10")
    run.compare("sigma", mean="1.11", sd="0.04")
    for plot in (tb.plots.areas, tb.plots.ridges, tb.plots.intervals):
        run.save(plot.__name__, plot(run.fit, slopes))

    test = tb.equivalence_test(run.fit)
    rope = tuple(test.loc["b_Right_Text", ["rope_lower", "rope_upper"]])
    run.exact("ROPE", "-0.12, 0.12", np.array(rope))
    for name in ["b_Intercept", *slopes]:
        run.exact(f"{name}, equivalence", "rejected", test.loc[name, "decision"])
    run.compare("b_Right_Text", interval="hdi", bounds="-0.52, -0.14")
    run.save("rope", tb.plots.rope(run.fit, slopes))
    run.compare("b_Right_Text", median="-0.34", prob=0.89, bounds="-0.49, -0.17")
    run.compare("b_Right_Text", p_direction="0.9995", rope=rope, inside_rope="0.0143")

# Model 3: judges differ.
model3 = model1.update(formula=f"{fixed} + (1 | Partic)")
runs3 = study.fit("model3", model3, published_ess=1050)
for run, simpler in zip(runs3, runs2, strict=True):
    run.compare("sd_Partic__Intercept", mean="0.62", sd="0.11")
    run.compare("b_Intercept", mean="6.63", sd="0.19")
    run.compare("b_Text_Length", mean="0.39", sd="0.04")
    run.compare("b_Right_Text", mean="-0.35", sd="0.08")
    run.compare("sigma", mean="0.95", sd="0.03")
    run.save("judges", tb.plots.group_effects(run.fit, "Partic"))
    run.save("judges-intercepts", tb.plots.group_effects(run.fit, "Partic", add_population=True))
    run.save("judges-durations", tb.plots.group_effects(run.fit, "Partic", add_population=True, transform=np.exp))
    print(run.method, tb.table({"model 2": simpler.fit, "model 3": run.fit}), sep="\n", end="\n\n")

# Model 4: so do the pairs of texts.
model4 = model1.update(formula=f"{fixed} + (1 | Partic) + (1 | Compar)")
defaults = model4.prior_summary()["prior"]
for name, prior in {
    **dict.fromkeys(slopes, "flat"),
    "Intercept": "student_t(3, 7.5, 2.5)",
    **dict.fromkeys(["sd_Partic__Intercept", "sd_Compar__Intercept", "sigma"], "student_t(3, 0, 2.5)"),
}.items():
    study.exact(f"model4: prior of {name}", prior, defaults[name])
runs4 = study.fit("model4", model4, published_ess=1050)
for run in runs4:
    run.save("densities", tb.plots.pp_check(run.fit, seed=SEED))

# Which predicts best? Runs as long as the published one show how much its figures vary by chance.
models = {"model 4": model4, "model 3": model3, "model 2": model2}
repeats = pd.concat(
    loo_figures({name: model.fit_nuts(seed=SEED + number, progress=False) for name, model in models.items()})
    for number in range(LOO_RUNS)
).groupby("model")
by_nuts, allowed = repeats.mean(), MAX_ERRORS * repeats.std() * np.sqrt(1 + 1 / LOO_RUNS)
by_svi = loo_figures({"model 4": runs4[1].fit, "model 3": runs3[1].fit, "model 2": runs2[1].fit})
for name, figures in PUBLISHED_LOO.items():
    for column, published in figures.items():
        label, cell = f"LOO of {name}: {column}", (name, column)
        study.within(label, published, "NUTS", by_nuts.loc[cell], allowed.loc[cell])
        study.within(label, published, "SVI", by_svi.loc[cell], SVI_LOO_LIMIT)

# Model 4b: priors of one's own hardly move the estimates.
candidates = {
    "Intercept": [defaults["Intercept"], "normal(6, 2)"],
    "slopes": ["normal(0, 1)", "normal(0, 2)", "normal(0, 5)"],
}
study.save("candidate-priors", tb.plots.priors(candidates))
model4b = model4.update(priors={"Intercept": "normal(6, 2)", **dict.fromkeys(slopes, "normal(0, 2)")})
for run, before in zip(study.fit("model4b", model4b, published_ess=1050), runs4, strict=True):
    print(run.method, tb.table({"model 4": before.fit, "model 4b": run.fit}), sep="\n", end="\n\n")

sys.exit(study.finish())
