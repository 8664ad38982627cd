"""torchbayes beside Bambi with nutpie, and beside Pyro's NUTS, on the same cores in one run.

    python experiments/benchmark/run.py --data FOLDER

Without --data, data of the same shapes are simulated. The peer gets an environment of its own, which needs
Python 3.12. Every measurement is a fresh process, and its clock starts once the imports are done and the DataFrame
is in memory. Run nothing else meanwhile. The whole takes about 30 minutes on two cores; --parts runs less.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from cases import CASES, HEADLINE, LARGE, OTHERS, SCALE
from workers import Workers, set_up_peer

OUTPUT = Path(__file__).parents[1] / "output"


class Benchmark:
    def __init__(self, options):
        self.options, self.cores = options, options.cores
        self.seeds = range(1, options.seeds + 1)
        self.ours = Workers(options.data, None).ours

    @cached_property
    def peer(self):
        return Workers(self.options.data, set_up_peer(self.options.peer_environment, self.options.peer_python)).peer

    def speed(self):
        """Medians over the seeds. Each side's first, tiny run fills its compile cache and is not counted."""
        runs = []
        for name in self.options.cases:
            priors = self.ours(name, "warm")["priors"]
            peer = {"priors": priors, "cores": self.cores, **CASES[name].peer}
            self.peer(name, seed=0, draws=10, tune=10, **peer)
            for seed in self.seeds:
                runs.append({"case": name, "side": "nutpie", **self.peer(name, seed=seed, **peer)})
                runs.append({"case": name, "side": "nuts", **self.ours(name, "nuts", seed=seed, cores=self.cores)})
                runs.append({"case": name, "side": "svi", **self.ours(name, "svi", seed=seed)})
                pd.DataFrame(runs).to_csv(self.options.output / "speed_runs.csv", index=False)
        runs = pd.DataFrame(runs)
        plot_speed(runs, self.options.output / "speed.png")
        return speed_table(runs)

    def gradients(self):
        """The time per gradient at two sizes, and the quartiles of its growth over the rounds."""
        rows = {kind: self.ours(f"{kind}_100k", "gradient", larger=f"{kind}_million") for kind in LARGE}
        return pd.DataFrame(rows).T.loc[:, :"upper_quartile"]

    def scale(self):
        """Medians over the seeds. Times are to the summary, and then with every group effect. Memory is with them."""
        runs = []
        for name in SCALE:
            self.ours(name.replace("million", "100k"), "warm")
            for seed in self.seeds:
                nuts, svi = self.ours(name, "nuts", seed=seed, cores=self.cores), self.ours(name, "svi", seed=seed)
                row = {"case": name, "CPU ms per ESS": 1000 / nuts["ess_per_cpu_second"]}
                for label, run in {"NUTS": nuts, "SVI": svi}.items():
                    row |= {f"{label} s": run["seconds_to_summary"], f"{label} with effects": run["seconds"]}
                    row |= {f"{label} GB": run["peak_gb"]}
                runs.append(row | {"ok": nuts["ok"] and svi["ok"]})
        by_case = pd.DataFrame(runs).groupby("case", sort=False)
        table = by_case.median().assign(ok=by_case["ok"].all())
        return table.assign(**{"NUTS / SVI": table["NUTS s"] / table["SVI s"]})

    def threads(self):
        """Beside it, the most that this machine can give: the gain from two separate processes on one core each."""
        rows = {}
        for seed in self.seeds:
            fit = partial(self.ours, "bernoulli_100k", "nuts", seed=seed)
            one, two = fit(cores=1)["seconds"], fit(cores=2)["seconds"]
            with ThreadPoolExecutor(2) as pool:
                together = np.mean([run.result()["seconds"] for run in [pool.submit(fit, cores=1) for _ in range(2)]])
            rows[seed] = {"one core, s": one, "two, s": two, "ratio": one / two, "ceiling": 2 * one / together}
        table = pd.DataFrame(rows).T
        return pd.concat([table, table.median().to_frame("median").T])

    def first_fit(self):
        """With an empty cache, and then with what that left."""
        with tempfile.TemporaryDirectory() as cache:
            names = ["sleepstudy", "sleepstudy", "cbpp", "cbpp"]
            runs = [self.ours(name, "nuts", environment={"NUMBA_CACHE_DIR": cache}) for name in names]
        return pd.DataFrame(runs, names)[["seconds", "script_seconds", "compiled"]]

    def pyro(self):
        """ESS per second of wall time, with tracing and warm-up."""
        rows = {}
        for name, draws in {"pupil": 500, "eight_schools": 1000, "judging4": 200}.items():
            runs = {
                "Pyro": self.ours(name, "pyro", draws=draws),
                "torch engine": self.ours(name, "nuts", engine="torch"),
            }
            runs |= {"compiled": self.ours(name, "nuts")} if name in CASES else {}
            rows[name] = {label: run["ess"] / run["seconds"] for label, run in runs.items()}
        table = pd.DataFrame(rows).T
        return table.assign(ratio=table["torch engine"] / table["Pyro"])

    def tune(self):
        """The peer's ESS per CPU second under each of its settings."""
        settings = [{}, {"noncentered": False}, {"adaptation": "low_rank"}, {"sparse": True}]
        rows = {}
        for name in self.options.cases:
            fixed = {"priors": self.ours(name, "warm")["priors"], "seed": 1, "cores": self.cores}
            rows[name] = {str(each): self.peer(name, **fixed, **each)["ess_per_cpu_second"] for each in settings}
        return pd.DataFrame(rows).T


def speed_table(runs):
    middle = runs.groupby(["side", "case"], sort=False).median(numeric_only=True)
    peer, nuts, svi = (middle.loc[side] for side in ("nutpie", "nuts", "svi"))
    table = pd.DataFrame(
        {
            "ESS/CPU s": nuts["ess_per_cpu_second"],
            "nutpie": peer["ess_per_cpu_second"],
            "ESS ratio": nuts["ess_per_cpu_second"] / peer["ess_per_cpu_second"],
            "NUTS s": nuts["seconds"],
            "Bambi s": peer["seconds"],
            "sooner": peer["seconds"] / nuts["seconds"],
            "SVI s": svi["seconds"],
            "SVI / Bambi": svi["seconds"] / peer["seconds"],
            "script s": nuts["script_seconds"],
            "Bambi script s": peer["script_seconds"],
            "GB": nuts["peak_gb"],
            "Bambi GB": peer["peak_gb"],
            "all ok": runs.query("side != 'nutpie'").groupby("case")["ok"].all(),
        },
        runs["case"].unique(),
    )
    ratios = table["ESS ratio"][table.index.isin(HEADLINE)]
    mean = pd.DataFrame({"ESS ratio": np.exp(np.log(ratios).mean())}, [f"geometric mean of {len(ratios)}"])
    return pd.concat([table, mean])


def plot_speed(runs, path):
    import matplotlib.pyplot as plt
    import seaborn as sns

    runs = runs.replace({"side": {"nutpie": "Bambi with nutpie", "nuts": "torchbayes NUTS", "svi": "torchbayes SVI"}})
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
    labels = {"ess_per_cpu_second": "Smallest bulk ESS per CPU second", "seconds": "Seconds from DataFrame to fit"}
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        sns.stripplot(
            runs,
            x=column,
            y="case",
            hue="side",
            palette="colorblind",
            jitter=False,
            log_scale=True,
            legend=column == "seconds",
            ax=axes,
        )
        axes.set(xlabel=label, ylabel="")
        axes.grid(axis="y", alpha=0.3)
    sns.move_legend(
        panels[1],
        "lower center",
        bbox_to_anchor=(0.4, 1),
        ncols=3,
        title=None,
        frameon=False,
        columnspacing=0.5,
        handletextpad=0,
    )
    figure.savefig(path, dpi=110)


def main():
    parts = ["speed", "threads", "first_fit", "pyro", "gradients", "scale"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder of the cases' CSV files")
    parser.add_argument("--parts", nargs="+", choices=[*parts, "tune"], default=parts)
    parser.add_argument("--cases", nargs="+", choices=HEADLINE + OTHERS, default=HEADLINE + OTHERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=min(4, os.cpu_count()))
    parser.add_argument("--peer-python", default="python3.12")
    parser.add_argument("--peer-environment", type=Path, default=OUTPUT / "peer")
    parser.add_argument("--output", type=Path, default=OUTPUT / "benchmark")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(options)
    for part in options.parts:
        table = getattr(benchmark, part)()
        table.to_csv(options.output / f"{part}.csv")
        print(f"\n{table.to_string(float_format='{:.4g}'.format, na_rep='')}\n", flush=True)


if __name__ == "__main__":
    main()
