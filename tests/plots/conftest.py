import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import RendererAgg

import torchbayes as tb

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def drawn_text(monkeypatch):
    """Renders a figure, and gives every line of text that reached the renderer as plain text."""

    def render(figure):
        found = set()
        monkeypatch.setattr(
            RendererAgg, "draw_text", lambda self, gc, x, y, s, *_, ismath=False, **__: ismath or found.add(s)
        )
        figure.canvas.draw()
        return found

    return render


@pytest.fixture(scope="session")
def data():
    rng, size = np.random.default_rng(0), 240
    x, group = rng.normal(size=size), np.arange(size) % 12
    return pd.DataFrame(
        {
            "x": x,
            "f": rng.choice(["_a", "$x$", "<script>", "a_b & 5%"], size),
            "period": rng.integers(1, 4, size),
            "g": [f"${number}$" for number in group],
            "y": 3 + x + rng.normal(size=12)[group] + rng.normal(size=size),
            "count": rng.poisson(np.exp(0.5 + 0.5 * x)),
            "answer": np.where(x + rng.logistic(size=size) > 0, "yes", "no"),
            "rating": pd.cut(x + rng.logistic(size=size), [-99, -1, 1, 99], labels=["bad", "fair", "good"]),
            "n": 20,
        }
    )


@pytest.fixture(scope="session")
def model(data):
    return tb.Regression("y ~ x * f + factor(period) + (1 | g)", data, priors={"b": "normal(0, 2)"})


@pytest.fixture(scope="session")
def fit(model):
    return model.fit_nuts(seed=1, progress=False)


@pytest.fixture(scope="session")
def prior_of(data):
    """Prior draws need no compiled code, so they stand in for the fits of other families."""

    def draw(formula, family, rows=data, **priors):
        return tb.Regression(formula, rows, family, priors={"b": "normal(0, 1)"} | priors).sample_prior(
            draws=300, seed=1
        )

    return draw
