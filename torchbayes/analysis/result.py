"""How results show themselves."""

from abc import ABC, abstractmethod
from html import escape

METHODS = {"nuts": "NUTS", "svi": "SVI", "grid": "grid", "prior": "prior"}


class Result(ABC):
    """Prints as a short report, at a prompt and in a notebook alike."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'
