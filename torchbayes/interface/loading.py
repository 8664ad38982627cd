"""Opening a saved fit."""

from collections.abc import Sequence
from os import PathLike

from torchbayes.families import Family
from torchbayes.results import Fit
from torchbayes.results.storage import read


def load(path: str | PathLike[str], *, families: Sequence[type[Family] | Family] = ()) -> Fit:
    """Open a file that `Fit.save` wrote, in this or any earlier version. Nothing in the file is run as code.

    Args:
        families: Your own subclasses of `Family`, if the fit has one.

    Raises:
        FitFileError: If the file is missing, cut short, damaged, not a fit, or of a newer format.
    """
    return Fit(**vars(read(path, families)))
