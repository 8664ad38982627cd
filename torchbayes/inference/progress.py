"""Progress bars, on standard error."""

from typing import Any

from tqdm import tqdm


def progress_bar(label: str, *, total: int | None, unit: str, show: bool) -> Any:
    """A plain-text bar, which terminals and notebooks both redraw."""
    return tqdm(desc=label, total=total, unit=f" {unit}", disable=not show, dynamic_ncols=True, mininterval=0.2)
