"""A regression, saved as its formula, data and priors, and rebuilt from those."""

import math
from typing import Any

import numpy as np

from torchbayes.errors import FitFileError, InputError
from torchbayes.families.family import observed
from torchbayes.fit.storage.arrays import ArrayStore
from torchbayes.fit.storage.tables import Description, TableWriter, read_table
from torchbayes.formula.design import Floats
from torchbayes.priors import Prior
from torchbayes.program import Program, build_program

_ROWS_CHECKED = 20


def write_regression(arrays: ArrayStore, program: Program) -> Description:
    encoder = program.encoder
    if not np.array_equal(observed(program.design.response), observed(encoder.design.response)) or (
        not program.design.row_labels.equals(encoder.data.index)
    ):
        raise InputError(
            "This fit is of other rows or responses than its model's data, so a file could not rebuild it. "
            "Make a model of the data that were fitted, and save a fit of that."
        )
    return {
        "formula": encoder.formula.texts,
        "family": program.family.name,
        "link": program.family.link.name,
        "priors": {key: _describe_prior(prior) for key, prior in program.user_priors.items()},
        "default_priors": {site.name: _describe_prior(site.prior) for site in program.sites if site.is_default},
        "data": TableWriter(arrays, "data").table(encoder.data),
        "dropped_rows": encoder.dropped_rows,
        "dropped_columns": encoder.dropped_columns,
        "names": _names(program),
        "coding": arrays.put("checks/coding", _coding(program)),
    }


def read_regression(arrays: ArrayStore, description: Description) -> Program:
    priors: dict[str, Any] = {
        kind: {key: _read_prior(**prior) for key, prior in description[kind].items()}
        for kind in ("priors", "default_priors")
    }
    program = build_program(
        description["formula"],
        read_table(arrays, description["data"]),
        family=description["family"],
        link=description["link"],
        priors=priors["priors"],
        defaults=priors["default_priors"],
    )
    program.encoder.dropped_rows = description["dropped_rows"]
    program.encoder.dropped_columns = tuple(description["dropped_columns"])
    for kind, names in _names(program).items():
        if names != description["names"][kind]:
            raise FitFileError(f"Its formula and data do not give the {kind} that it was saved with.")
    saved, rebuilt = arrays.get(description["coding"]), _coding(program)
    # Another machine's rounding is let pass, on the scale of each column.
    if saved.shape != rebuilt.shape or not (abs(saved - rebuilt) <= 1e-7 * abs(saved).max(axis=0)).all():
        raise FitFileError("Its formula and data do not give the design matrix that it was saved with.")
    return program


def _names(program: Program) -> dict[str, list[Any]]:
    return {
        "parameters": list(program.parameter_names),
        "response categories": list(program.design.response.levels),
        "group levels": [list(term.levels) for term, _ in program.terms],
        "group coefficients": [list(term.coefficients) for term, _ in program.terms],
    }


def _coding(program: Program) -> Floats:
    """The design's columns side by side: a few rows, and the mean size of each, which gives its scale."""
    design = program.design
    blocks: list[np.ndarray] = [observed(design.response)]
    blocks += [block for each in design.predictors for block in (each.offset, each.matrix)]
    blocks += [block for term, _ in program.terms for block in (term.index, term.matrix)]
    rows = np.arange(_ROWS_CHECKED) * design.num_rows // _ROWS_CHECKED
    return np.column_stack([np.concatenate([each[rows], abs(each).mean(axis=0)[None]]) for each in blocks])


def _describe_prior(prior: Prior) -> Description:
    bounds = {name: value for name in ("lower", "upper") if math.isfinite(value := getattr(prior, name))}
    return {"kind": prior.kind, "arguments": prior.arguments, **bounds}


def _read_prior(kind: str, arguments: list[float], lower: float = -math.inf, upper: float = math.inf) -> Prior:
    return Prior(kind, tuple(arguments), lower, upper)
