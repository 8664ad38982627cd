"""Which draws a plot shows."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from torchbayes.analysis.quantities import Quantities, pick
from torchbayes.errors import InputError
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit

Source: TypeAlias = Fit | pd.Series | pd.DataFrame | Mapping[Any, Any] | np.ndarray
Names = str | Sequence[str] | None
Item = TypeVar("Item")


def select(source: Source, parameters: Names) -> dict[str, Floats]:
    """Draws by name, as (chain, draw). By default, those that a fit prints, less any that is held constant."""
    quantities, chains = Quantities(source), _num_chains(source)
    names = quantities.names if parameters is None else quantities.all_names
    if not names:
        raise InputError("The model has no parameters to plot. Try plots.pp_check.")
    if parameters is None and quantities.fit and quantities.fit.is_regression:
        intercepts = filter(None, (each.population.intercept for each in quantities.fit.program.sites.predictors))
        centred = {name for site in intercepts for name in site.parameter_names}
        constants = {name for site in quantities.fit.program.sites if not site.size for name in site.parameter_names}
        printed = [name for name in names if name not in centred]
        names = [name for name in printed if name not in constants] or printed
    return {name: quantities[name].reshape(chains, -1) for name in pick(dict.fromkeys(names), parameters)}


def first_few(
    chosen: dict[str, Item], parameters: Names, limit: int, option: str = "parameters"
) -> tuple[dict[str, Item], str]:
    """Cut a default selection down to what a page can hold, with a sentence that says so."""
    if parameters is not None or len(chosen) <= limit:
        return chosen, ""
    note = f"The first {limit} of {len(chosen):,} {option}; choose others with `{option}`."
    return dict(islice(chosen.items(), limit)), note


def _num_chains(source: Source) -> int:
    """What is derived from `fit.draws()` keeps its index, and so its chains."""
    if isinstance(source, Fit):
        return len(source.posterior.values)
    if isinstance(source, pd.Series | pd.DataFrame) and "chain" in source.index.names:
        chains = source.index.get_level_values("chain")
        if chains.is_monotonic_increasing and chains.value_counts().nunique() == 1:
            return chains.nunique()
    return 1
