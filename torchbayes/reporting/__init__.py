"""One self-contained HTML page about one fit or several."""

from torchbayes.reporting.page import report

__all__ = ["report"]
