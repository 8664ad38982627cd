"""How results show themselves."""

import textwrap
from abc import ABC, abstractmethod
from html import escape
from typing import ClassVar, Self

import pandas as pd

METHODS = {"nuts": "NUTS", "svi": "SVI", "grid": "grid", "prior": "prior", "exact": "exact"}


class Result(ABC):
    """Prints as a short report, at a prompt and in a notebook alike."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'


class CaptionedFrame(pd.DataFrame):
    """A table that prints a sentence on what it holds. Whatever is derived from it is a plain DataFrame."""

    _metadata: ClassVar[list[str]] = ["caption"]
    caption = ""

    @classmethod
    def of(cls, table: pd.DataFrame, caption: str) -> Self:
        result = cls(table)
        result.caption = caption
        return result

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{textwrap.fill(self.caption, 100)}"

    def _repr_html_(self) -> str | None:
        table = pd.DataFrame(self)._repr_html_()
        return table and f'{table}<p class="tex2jax_ignore mathjax_ignore">{escape(self.caption)}</p>'
