import numpy as np
import pandas as pd
import pytest

import torchbayes as tb

pytestmark = pytest.mark.filterwarnings("error:.*folds")


@pytest.fixture(scope="module")
def results():
    data = pd.DataFrame({"g": np.arange(12) // 2, "h": np.arange(12) % 3, "y": np.sin(np.arange(12))})
    model = tb.Regression("y ~ 1", data)

    def kfold(seed=1, **options):
        return tb.kfold(model, seed=seed, progress=False, **options)

    return {
        "fit": (fit := model.fit_nuts(seed=1, progress=False)),
        "loo": tb.loo(fit),
        "12 folds": kfold(k=12),
        "3 folds": kfold(k=3),
        "3 others": kfold(k=3, seed=2),
        "2 folds": kfold(k=2),
        "by g": kfold(k=3, group="g"),
        "by g in 2": kfold(k=2, group="g"),
        "by h": kfold(k=3, group="h"),
        "by h, reordered": kfold(k=3, group="h", seed=2),
        "h as folds": kfold(folds=data["h"]),
    }


def compare(results, *names):
    return tb.loo_compare({name: results[name] for name in names})


@pytest.mark.parametrize("names", [("by g", "loo"), ("fit", "by g"), ("3 folds", "loo", "by g"), ("by g", "by h")])
def test_unlike_questions_are_refused(results, names):
    with pytest.raises(tb.InputError, match=r"one kind of cross-validation.*whole levels of 'g' in 3 folds"):
        compare(results, *names)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("loo", "3 folds"), "one row at a time, and '3 folds' rows in 3 folds. Fewer folds"),
        (("2 folds", "3 folds"), "Fewer folds"),
        (("by g", "by g in 2"), "Fewer folds"),
        (("3 folds", "3 others"), "different folds"),
    ],
)
def test_unlike_folds_warn(results, names, cause):
    with pytest.warns(tb.DiagnosticWarning, match=cause):
        assert len(compare(results, *names)) == 2


@pytest.mark.parametrize("names", [("fit", "loo", "12 folds"), ("by h", "by h, reordered", "h as folds")])
def test_one_scheme_under_several_names(results, names):
    assert compare(results, *names)["elpd_diff"].abs().max() < 0.3
