"""How long does a 10 km run take? A mean and an sd, on a grid and by sampling.

The ten times, in minutes, are the vector RT in Part1/Part1.Rmd of github.com/Sdemaeyer2/Turku_brms_2021.
That states no licence, so they are not included here. Save them as a CSV file with one column, RT.
"""

import sys
from pathlib import Path

import pandas as pd
from study import SEED, WORKSHOP, Study, command_line

import torchbayes as tb

parser = command_line(__doc__)
parser.add_argument("times", type=Path, help="the CSV file")
arguments = parser.parse_args()
if not arguments.times.is_file():
    parser.error(f"there is no file {arguments.times}; --help says where the times come from")
study = Study("running", WORKSHOP, arguments.output)
model = tb.LinearRegression("RT ~ 1", pd.read_csv(arguments.times))

informed = model.update(priors={"Intercept": "normal(50, 10)", "sigma": "uniform(1, 40)"})
grid = informed.fit_grid(points=200, seed=SEED)
print("== grid ==", grid, sep="\n\n", end="\n\n")
study.save("grid", tb.plots.grid(grid))

for run in study.fit("running", model, published_ess=1750):
    run.compare("b_Intercept", mean="55.10", sd="2.82")
    run.compare("sigma", mean="9.47", sd="2.32")
    run.save("trace", tb.plots.trace(run.fit))

sys.exit(study.finish())
