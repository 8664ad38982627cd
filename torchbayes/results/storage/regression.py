"""A regression, saved as its formula, data, priors and what it learned from the data, and rebuilt from those."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbayes.errors import FitFileError, InputError
from torchbayes.families import Family
from torchbayes.families.family import observed
from torchbayes.formula.dropped import Dropped
from torchbayes.model import Draws, Program
from torchbayes.model.program import assemble
from torchbayes.model.specification import Specification
from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.families import check_is_same_family, describe_family, read_family
from torchbayes.results.storage.learned import read_learned, write_learned
from torchbayes.results.storage.tables import Description, TableWriter, read_table

_ROWS_CHECKED = 20


def write_regression(arrays: ArrayStore, program: Program, posterior: Draws) -> Description:
    encoder = program.encoder
    pairs = zip(program.design.responses, encoder.design.responses, strict=True)
    is_same = all(np.array_equal(observed(first), observed(second)) for first, second in pairs)
    if program.whole or not (is_same and program.design.row_labels.equals(encoder.data.index)):
        raise InputError(
            "This fit is of other rows or responses than its model's data, so a file could not rebuild it. "
            "Make a model of the data that were fitted, and save a fit of that."
        )
    responses = []
    for number, (name, own) in enumerate(zip(program.response_names, encoder.parts, strict=True)):
        part, folder = program.of_response(name), f"learned{number or ''}"
        responses.append(
            describe_family(part, part.own_draws(posterior)) | {"learned": write_learned(arrays, own.learned, folder)}
        )
    options: Description = {"nl": True} if program.specification.nl else {}
    if program.is_joint:
        options |= {
            "responses": dict(zip(program.response_names, responses, strict=True)),
            "rescor": bool(program.sites.rescor),
        }
    return (options if program.is_joint else options | responses[0]) | {
        "formula": encoder.formula.texts,
        "priors": {key: _describe_prior(prior) for key, prior in program.user_priors.items()},
        # For every site, so that a version in which a key reaches fewer sites still gets each one's prior.
        "sites": {site.name: {"prior": _describe_prior(site.prior), "source": site.source} for site in program.sites},
        "data": TableWriter(arrays, "data").table(encoder.data),
        "contrasts": encoder.data.attrs.get("contrasts", {}),
        "dropped": _describe_dropped(arrays, encoder.dropped),
        "names": _names(program),
        "coding": arrays.put("checks/coding", _coding(program)),
    }


def read_regression(arrays: ArrayStore, description: Description, own: Sequence[Family]) -> Program:
    responses = _responses(description)
    families = {name: read_family(each, own) for name, each in responses.items()}
    specification = Specification.read(
        description["formula"],
        families.get("", families),
        nl=description.get("nl", False),
        rescor=description.get("rescor"),
    )
    data, sites = read_table(arrays, description["data"]), description["sites"]
    if description["contrasts"]:
        data.attrs["contrasts"] = description["contrasts"]
    learned = [read_learned(arrays, each["learned"]) for each in responses.values()]
    program = assemble(
        specification,
        specification.restored_encoder(data, learned, _read_dropped(arrays, **description["dropped"])),
        {key: _read_prior(**prior) for key, prior in description["priors"].items()},
        defaults={name: _read_prior(**site["prior"]) for name, site in sites.items()},
        sources={name: site["source"] for name, site in sites.items()},
    )
    for kind, names in _names(program).items():
        if names != description["names"][kind]:
            raise FitFileError(f"Its formula and data do not give the {kind} that it was saved with.")
    saved, rebuilt = arrays.get(description["coding"]), _coding(program)
    # Another machine's rounding is let pass, on the scale of each column.
    if saved.shape != rebuilt.shape or not (abs(saved - rebuilt) <= 1e-7 * abs(saved).max(axis=0)).all():
        raise FitFileError("Its formula and data do not give the design matrix that it was saved with.")
    return program


def check_families(description: Description, program: Program, posterior: Draws) -> None:
    for name, own in zip(program.response_names, _responses(description).values(), strict=True):
        if "own_family" in own:
            check_is_same_family(own, part := program.of_response(name), part.own_draws(posterior))


def _responses(description: Description) -> dict[str, Description]:
    """Each one's family, and what its formulas learned. A lone response has those at the top."""
    return description.get("responses", {"": description})


def _describe_dropped(arrays: ArrayStore, dropped: Dropped) -> Description:
    values = None if dropped.values is None else TableWriter(arrays, "dropped").table(dropped.values)
    return vars(dropped) | {"positions": dropped.positions.tolist(), "values": values}


def _read_dropped(
    arrays: ArrayStore, count: int, positions: list[int], columns: list[str], values: Description | None
) -> Dropped:
    table = None if values is None else read_table(arrays, values)
    return Dropped(count, np.array(positions, np.intp), tuple(columns), table)


def _names(program: Program) -> dict[str, list[Any]]:
    return {
        "parameters": list(program.parameter_names),
        "response categories": [level for response in program.design.responses for level in response.levels],
        "group levels": [list(term.levels) for term, _ in program.groups],
        "group coefficients": [list(term.coefficients) for term, _ in program.groups],
    }


def _coding(program: Program) -> Floats:
    """The design's columns side by side: a few rows, and the mean size of each, which gives its scale."""
    design = program.design
    blocks: list[np.ndarray] = list(map(observed, design.responses))
    blocks += [block for each in design.predictors for block in (each.offset, each.matrix)]
    blocks += [block for term, _ in program.groups for member in term.members for block in member]
    blocks += [special.matrix for each in design.predictors for special in each.specials]
    rows = np.arange(_ROWS_CHECKED) * design.num_rows // _ROWS_CHECKED
    return np.column_stack([np.concatenate([each[rows], abs(each).mean(axis=0)[None]]) for each in blocks])


def _describe_prior(prior: Prior) -> Description:
    bounds = {name: value for name in ("lower", "upper") if math.isfinite(value := getattr(prior, name))}
    return {"kind": prior.kind, "arguments": prior.arguments, **bounds}


def _read_prior(kind: str, arguments: list[float], lower: float = -math.inf, upper: float = math.inf) -> Prior:
    return Prior(kind, tuple(arguments), lower, upper)
