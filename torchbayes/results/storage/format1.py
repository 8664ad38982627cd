"""Brings a file of format 1 up to format 2, in memory.

Format 1 kept a regression's data, but not what its formula had learned from them. That is learned here once more,
by the rules of the version that wrote the file:

- summaries, such as `scale(x)`, count only the kept rows;
- a column has no contrasts of its own;
- an ordinal response loses the listed categories that no row has.

The file's names and its sample of the design are then checked as in any other file.
"""

from torchbayes.families import get_family
from torchbayes.formula import Encoder, parse_formula
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.learned import write_learned
from torchbayes.results.storage.tables import Description, read_table


def upgrade(arrays: ArrayStore, manifest: Description) -> Description:
    """The manifest as format 2 has it. New arrays are put in the store, and the file is left as it is."""
    if "regression" not in manifest:
        return manifest
    old = manifest["regression"]
    encoder = Encoder(
        parse_formula(old["formula"]),
        read_table(arrays, old["data"]),
        response_kind=get_family(old["family"]).response_kind,
        keep_listed=False,
    )
    new = {key: old[key] for key in ("formula", "family", "link", "priors", "data", "names", "coding")} | {
        # Only the defaults were listed. The user's keys still lead to the other sites.
        "sites": {name: {"prior": prior, "source": "default"} for name, prior in old["default_priors"].items()},
        "contrasts": {},
        "dropped": {"count": old["dropped_rows"], "positions": [], "columns": old["dropped_columns"], "values": None},
        "learned": write_learned(arrays, encoder.learned),
    }
    return manifest | {"regression": new}
