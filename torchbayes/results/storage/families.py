"""A family in a file: its name and links. A user's own is code, which a file never holds, so it is given on loading."""

from collections.abc import Sequence

import numpy as np

from torchbayes.errors import FitFileError, InputError
from torchbayes.families import Family, Mixture, get_family, is_built_in
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.prediction import pieces
from torchbayes.results.storage.tables import Description

_ROWS_CHECKED = 50


def describe_family(program: Program, posterior: Draws) -> Description:
    """Of a program of one response."""
    family, links = program.family, program.family.chosen_links
    description: Description = {"family": family.name, "link": links.pop("mu", None)}
    if links:
        description["other_links"] = links
    if not is_built_in(family):
        parts = family.components if isinstance(family, Mixture) else [family]
        description["own_family"] = {
            "names": [each.name for each in parts if not is_built_in(each)],
            "log_likelihood": _some_log_likelihoods(program, posterior).tolist(),
        }
    return description


def read_family(description: Description, own: Sequence[Family]) -> Family:
    names = description["own_family"].get("names", [description["family"]]) if "own_family" in description else []
    if lacking := [name for name in names if all(each.name != name for each in own)]:
        raise FitFileError(
            f"It was fitted with a family of your own, named {lacking[0]!r}. Define that class, and pass it as "
            "load(path, families=[TheClass])."
        )
    links = ({"mu": description["link"]} if description["link"] else {}) | description.get("other_links", {})
    return get_family(description["family"], links, own=[each for each in own if each.name in names])


def check_is_same_family(description: Description, program: Program, posterior: Draws) -> None:
    if "own_family" not in description:
        return
    saved = description["own_family"]["log_likelihood"]
    if not np.allclose(_some_log_likelihoods(program, posterior), saved, rtol=1e-7, atol=1e-7, equal_nan=True):
        raise FitFileError(
            f"The family {program.family.name!r} has another density now than when the fit was made. Pass the class "
            "as it was then, or fit again."
        )


def checked_families(families: object) -> list[Family]:
    if not isinstance(families, list | tuple) or any(isinstance(each, str) for each in families):
        raise InputError(f"families must be a list of your own subclasses of Family, not {families!r}.")
    return list(map(get_family, families))


def _some_log_likelihoods(program: Program, posterior: Draws) -> Floats:
    design = program.design.take(np.arange(_ROWS_CHECKED) * program.design.num_rows // _ROWS_CHECKED)
    parts = pieces(program, posterior, design, chosen=np.arange(1), seed=np.random.SeedSequence(0))
    return np.concatenate([piece.log_likelihood().numpy()[0] for piece in parts])
