import json
import warnings

import pandas as pd

from torchbayes.errors import DataWarning
from torchbayes.formula import Encoder, parse_formula


def names_in(design):
    """The population-level and sd parameters that brms would have."""
    names = set()
    for predictor in design.predictors:
        prefix = "" if predictor.parameter == "mu" else f"{predictor.parameter}_"
        names |= {f"b_{prefix}{name}" for name in predictor.coefficients}
        names |= {f"sd_{term.group}__{prefix}{name}" for term in predictor.groups for name in term.coefficients}
    return names


def test_reference_models_have_the_rows_and_names_of_brms(shared):
    paths = sorted((shared / "reference").glob("*.json"))
    assert paths
    for path in paths:
        case = json.loads(path.read_text())
        if case["set"] not in ("core", "wider"):
            continue
        kind = {"bernoulli": "binary", "cumulative": "ordinal"}.get(case["family"], "numeric")
        data = pd.read_csv(shared / "data" / f"{case['data']}.csv")
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            design = Encoder(parse_formula(case["formula"]), data, response_kind=kind).design
        expected = {
            name
            for name in case["parameters"]
            if name.startswith("sd_") or (name.startswith("b_") and "Intercept" not in name)
        }
        assert (design.num_rows, names_in(design)) == (case["rows"], expected), path.name
