"""Whether the search finds the mode that ignores some leverage rows, under every family that is not log-concave.

    python -m experiments.modes.leverage [--first 0] [--count 1000]

A model of `experiments.families.generator` loses its group terms, and some rows of one end of the response are moved
far out along x, against the slope. The fit that gives those rows no weight shows where the other mode would be. It is
missed if a climb from there ends at a mode that has over 1% of the mass, and that the search does not list.
"""

import argparse
import re
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

import torchbayes as tb
from experiments.families.generator import Generated, generate
from torchbayes.inference.modes.laplace import Mode, find_mode
from torchbayes.inference.modes.search import is_one_hill, is_same
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.inference.pilot.start import point_of

_SCALE = 4


def with_leverage(number: int) -> tuple[Generated, Generated] | None:
    """With those rows' weights at one, and at zero. None if the model has tails to work out, or several columns."""
    model, rng = generate(number, _SCALE), np.random.default_rng(number)
    if "y" not in model.data or re.search("cens|trunc", model.formulas[0]) or "b_x" not in model.truth:
        return None
    formulas = [re.sub(r" \+ \([1x] \|+ [gh]\)", "", each) for each in model.formulas]
    if "weights" not in formulas[0]:
        formulas[0] = formulas[0].replace(" ~", f" {'+' if '|' in formulas[0] else '|'} weights(w) ~", 1)
    data = model.data.assign(w=1.0)
    moved = (data["y"] * np.sign(model.truth["b_x"])).nsmallest(round(len(data) * 10 ** rng.uniform(-2.7, -1))).index
    data.loc[moved, "x"] = 10 ** rng.uniform(1, 2.5) + rng.normal(size=len(moved))
    ignored = data.assign(w=1.0 * ~data.index.isin(moved))
    return replace(model, formulas=formulas, data=data), replace(model, formulas=formulas, data=ignored)


def outcome(number: int) -> str:
    if not (pair := with_leverage(number)):
        return "left out"
    program, without = (each.build().program for each in pair)
    if program.sites.is_log_concave:
        return "left out"
    pilots, clean = run_pilots(program), run_pilots(without)[0]
    main, values = pilots[0], clean.structure.coordinates.constrain(clean.mode.geometry.centre)[0]
    start = replace(clean.mode.geometry, centre=point_of(main.structure, values))
    if not np.isfinite(main.density(start.centre[None])[0][0]):
        return "impossible"
    mode = Mode.of(main.density, find_mode(main.density, start)[0])
    if mode.log_mass < main.mode.log_mass + np.log(0.01):
        return "negligible"
    if any(is_same(mode, each.mode) or is_one_hill((main.density, mode), (each.density, each.mode)) for each in pilots):
        return "found"
    print(f"{number}: missed, by {mode.log_mass - main.mode.log_mass:.1f} nats. {pair[0]}", flush=True)
    return "missed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    options, tally = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    for number in range(options.first, options.first + options.count):
        try:
            tally[outcome(number)] += 1
        except tb.InputError:
            tally["refused"] += 1
    print(", ".join(f"{what}: {count}" for what, count in sorted(tally.items())))
    return int(tally["missed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
