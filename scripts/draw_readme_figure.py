"""Draw the README's figure: the model of `torchbayes demo`, by SVI over NUTS."""

from pathlib import Path

from torchbayes import plots
from torchbayes.cli.commands import demo_model

PATH = Path(__file__).parents[1] / "docs" / "images" / "compare_fits.png"

if __name__ == "__main__":
    model = demo_model()
    # The figure shows run times, and a process's first fits also load code.
    for _ in range(2):
        quick, full = model.fit_svi(seed=1), model.fit_nuts(seed=1)
    plots.compare_fits(quick, full).savefig(PATH, dpi=130)
    print(f"Wrote {PATH}")
