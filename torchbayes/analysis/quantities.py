"""Named draws, from a fit or from whatever the user derived from one."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from torchbayes.errors import InputError, check_choice, listing, suggestion
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit

Item = TypeVar("Item")
_FORMS = "a fit, a Series or array of draws, a DataFrame or array (draw, quantity), or a dict of draws by name"


class Quantities:
    """Looks draws up by name. A fit's group effects are not copied, or even named, until one is asked for."""

    def __init__(self, source: Any, response: str | None = None) -> None:
        self.fit = source.of_response(response) if isinstance(source, Fit) else None
        if self.fit is None and response is not None:
            raise InputError("response applies only to a fit. Leave it out.")
        if self.fit is None:
            self._main = _derived(source)
        else:
            posterior = self.fit.posterior
            self._main = dict(zip(posterior.names, np.moveaxis(posterior.values, -1, 0), strict=True))

    @property
    def names(self) -> list[str]:
        """All but the group effects and the terms' details."""
        return list(self._main if self.fit is None else self.fit.main_names)

    @property
    def all_names(self) -> list[str]:
        return [*self._main, *self._effects]

    def choose(self, parameters: str | Sequence[str] | None, default: list[str]) -> list[str]:
        if parameters is None:
            return default
        chosen = [parameters] if isinstance(parameters, str) else parameters
        if not isinstance(chosen, list | tuple | pd.Index) or not len(chosen):
            raise InputError(f"parameters must be a name or a list of names, not {parameters!r}.")
        return list(chosen)

    def __getitem__(self, name: str) -> Floats:
        """(draw,), with the chains end to end."""
        if isinstance(name, str) and name in self._main:
            return self._main[name].ravel()
        if not (isinstance(name, str) and name in self._effects):
            check_choice("parameter", name, self.all_names)
        effects, level, column = self._effects[name]
        return effects[:, :, level, column].ravel()

    @cached_property
    def _effects(self) -> dict[str, tuple[Floats, int, int]]:
        if self.fit is None:
            return {}
        return {
            name: (effects, *place)
            for number, effects in enumerate(self.fit.posterior.effects)
            for name, place in effect_places(self.fit.program, number).items()
        }


def effect_places(program: Program, number: int) -> dict[str, tuple[int, int]]:
    """The level and the column of each effect that a group term reports, level by level within each coefficient."""
    if (term := program.groups[number][0]).is_latent:
        return {}
    names = program.effect_names(number)
    positions = term.reported(np.arange(len(names)).reshape(-1, len(term.levels)).T).T.ravel().tolist()
    return {names[each]: (each % len(term.levels), each // len(term.levels)) for each in positions}


def pick(
    available: Mapping[str, Item], parameters: str | Sequence[str] | None, kind: str = "parameter"
) -> dict[str, Item]:
    """In the order asked for. In a name that is not there, `*` stands for any text."""
    if parameters is None:
        return dict(available)
    chosen = {}
    for pattern in map(str, [parameters] if isinstance(parameters, str) else parameters):
        matches = re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch
        names = [pattern] if pattern in available else list(filter(matches, available))
        if not names:
            raise InputError(
                f"No {kind} is called {pattern!r}.{suggestion(pattern, islice(available, 1000))} "
                f"Choose from {listing(available, 12)}, or use a pattern in which * stands for any text."
            )
        chosen.update({name: available[name] for name in names})
    if not chosen:
        raise InputError(f"{kind}s is empty. Name at least one, or leave it out.")
    return chosen


def _derived(source: Any) -> dict[str, Floats]:
    if isinstance(source, pd.DataFrame | Mapping):
        items = list(source.items())
    elif isinstance(source, pd.Series):
        items = [("value" if source.name is None else source.name, source)]
    elif (array := _numbers("The argument", source)).ndim == 2:
        items = [(f"value[{number}]", column) for number, column in enumerate(array.T)]
    else:
        items = [("value", array)]
    columns = {str(name): _numbers(repr(name), values) for name, values in items}
    if not columns or len(columns) < len(items):
        raise InputError(f"Expected at least one quantity, each with a name of its own. Pass {_FORMS}.")
    for name, values in columns.items():
        if values.ndim != 1 or len(values) < 2:
            raise InputError(f"{name!r} has shape {values.shape}, which is not a run of draws. Pass {_FORMS}.")
        if count := int((~np.isfinite(values)).sum()):
            raise InputError(
                f"{name!r} is missing or infinite in {count:,} of {len(values):,} draws. Check how it is derived."
            )
    return columns


def _numbers(role: str, values: Any) -> Floats:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{role} is a {type(values).__name__} that is not all numbers. Pass {_FORMS}.") from None
