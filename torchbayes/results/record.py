"""What a fit holds. Printing, saving and the bridge to ArviZ need no more, so `Fit` can call on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from torchbayes.errors import InputError
from torchbayes.model import Draws, Program, PyroProgram
from torchbayes.numerics.arrays import Floats
from torchbayes.results.categories import observed_values
from torchbayes.results.diagnostics import Diagnostics
from torchbayes.results.summary import summarise

Method = Literal["nuts", "svi", "grid", "prior", "exact"]
POOLED = "pooled"  # Among the settings of a pooled fit: the number of fits.


@dataclass(frozen=True, eq=False)
class SavedModel:
    """What a saved fit keeps of a Pyro model: no code, only its observations and their log-likelihood."""

    observed: Floats | None
    log_likelihood: Floats | None  # (draw, observation)


@dataclass(frozen=True, eq=False, repr=False)
class FitRecord:
    """The attributes of a `Fit`, which describes them, and their summary."""

    source: Program | PyroProgram | SavedModel
    posterior: Draws
    method: Method
    diagnostics: Diagnostics
    seconds: float
    settings: Mapping[str, str | int | float]
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    guide: Callable[..., Any] | None = None
    elbo: Floats | None = None
    grid: pd.DataFrame | None = None
    whole: Self | None = None

    @property
    def program(self) -> Program:
        """The regression that was fitted."""
        if not isinstance(self.source, Program):
            raise InputError(
                "This needs the fit of a regression, with a formula and data; this one is of a Pyro model. "
                "Work from fit.draws(), or use pyro.infer.Predictive."
            )
        return self.source

    @property
    def is_regression(self) -> bool:
        return isinstance(self.source, Program)

    @property
    def main_names(self) -> tuple[str, ...]:
        """The first of the parameters. The rest are a term's details, such as the coefficients of a smooth."""
        return self.source.main_names if isinstance(self.source, Program) else self.posterior.names

    @property
    def num_draws(self) -> int:
        """Over all chains."""
        return self.posterior.values.shape[0] * self.posterior.values.shape[1]

    @property
    def observed(self) -> Floats | None:
        """The response that was fitted, as `predict` codes it."""
        if isinstance(self.source, Program):
            return observed_values(self.source)
        return self.source.observed

    def of_response(self, response: str | None) -> Self:
        """The part of the fit that concerns one response. With None, the whole."""
        if response is None or (part := self.program.of_response(response)) is self.source:
            return self
        return replace(self, source=part, posterior=part.own_draws(self.posterior), whole=self)

    @property
    def parts(self) -> tuple[Self, ...]:
        """One for each response."""
        return tuple(map(self.of_response, self.program.response_names)) if self.is_regression else (self,)

    @property
    def num_pooled(self) -> int:
        """Of the fits whose chains it has, end to end."""
        return int(self.settings.get(POOLED, 1))

    def summary(self, *, prob: float = 0.95, interval: Literal["eti", "hdi"] = "eti") -> pd.DataFrame:
        """By parameter, without group effects. R-hat and ESS are NaN unless the draws are chains."""
        index = pd.Index(self.main_names, name="parameter")
        return summarised(self, self.posterior.values[..., : len(index)], index, prob, interval)


def summarised(fit: FitRecord, draws: Floats, index: pd.Index, prob: float, interval: str) -> pd.DataFrame:
    """From (chain, draw, ...) of this fit to one row for each quantity."""
    is_markov = fit.method == "nuts"
    return summarise(draws, index, prob=prob, interval=interval, is_markov=is_markov, num_fits=fit.num_pooled)
