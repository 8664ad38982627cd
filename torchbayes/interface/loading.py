"""Opening a saved fit."""

from os import PathLike

from torchbayes.results import Fit
from torchbayes.results.storage import read


def load(path: str | PathLike[str]) -> Fit:
    """Open a file that `Fit.save` wrote, in this or any earlier version. Nothing in the file is run as code.

    Raises:
        FitFileError: If the file is missing, cut short, damaged, not a fit, or of a newer format.
    """
    return Fit(**vars(read(path)))
