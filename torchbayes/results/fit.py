"""One class for the result of every method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchbayes.errors import (
    DiagnosticWarning,
    InputError,
    check_choice,
    check_count,
    check_flag,
    check_probability,
    warn,
)
from torchbayes.families import Mixture
from torchbayes.formula.design import Design
from torchbayes.formula.tables import Table
from torchbayes.model import Program, PyroProgram
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results.angles import is_circular, unrolled
from torchbayes.results.arviz_bridge import to_arviz
from torchbayes.results.categories import (
    categories_of,
    has_named_categories,
    in_own_values,
    observed_values,
    with_signed_times,
)
from torchbayes.results.coefficients import level_coefficients, number_of_group
from torchbayes.results.display import fit_text
from torchbayes.results.group_choice import (
    Groups,
    NewLevels,
    chosen_factors,
    grouping_factors,
    keeps_all,
)
from torchbayes.results.new_rows import Asked, fitted_rows, new_rows
from torchbayes.results.notebook import fit_html
from torchbayes.results.observations import Observations
from torchbayes.results.pooled import check_can_predict, check_has_rows
from torchbayes.results.prediction import Piece, Pieces, Scale, check_scale, join, simulate
from torchbayes.results.pyro_draws import pyro_predictions, site_samples
from torchbayes.results.record import FitRecord, SavedModel, summarised
from torchbayes.results.residuals import quantile_residuals, response_residuals
from torchbayes.results.storage import save
from torchbayes.results.summary import ESTIMATES, estimates

__all__ = ["Fit", "SavedModel"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitRecord):
    """Draws from a model, by NUTS, by SVI, from a grid or from the prior.

    Attributes:
        method: "nuts", "svi", "grid" or "prior"; or "exact", where the model has nothing to estimate.
        diagnostics: Whether the draws can be trusted.
        seconds: How long the fit took.
        settings: The options that it ran with, the seed included, defaults resolved.
        sample_stats: For NUTS, the sampler's statistics as (chain, draw) arrays.
        guide: For SVI, the fitted Pyro guide. It is not saved.
        elbo: For SVI, the ELBO at the start and after each step.
        grid: For a grid, one row for each point: the parameters, and its `probability`.
        whole: For the part of a fit that `of_response` gives, that fit.
    """

    def draws(self, *, groups: Groups = True) -> pd.DataFrame:
        """A row for each (chain, draw); a column for each parameter, and for each effect of the chosen `groups`."""
        posterior, kept = self.posterior, self._factors(groups)
        names, blocks = list(posterior.names), [posterior.values]
        for number, (term, _) in enumerate(self.program.groups if kept else ()):
            if term.group in kept:
                own = np.array(self.program.effect_names(number), object).reshape(-1, len(term.levels)).T
                names += term.reported(own).T.ravel().tolist()
                blocks += list(np.moveaxis(term.reported(posterior.effects[number]), -1, 0))
        index = pd.MultiIndex.from_product(map(range, posterior.values.shape[:2]), names=["chain", "draw"])
        return pd.DataFrame(np.concatenate(blocks, axis=-1).reshape(len(index), -1), index, names, copy=False)

    def samples(self) -> dict[str, Any]:
        """A tensor of draws for each latent site of the Pyro model, as Pyro's `Predictive` takes them."""
        return site_samples(self.whole or self)

    def group_effects(
        self, group: str, *, prob: float = 0.95, interval: Literal["eti", "hdi"] = "eti", response: str | None = None
    ) -> pd.DataFrame:
        """The same summary by level and coefficient. Those of `sigma ~ (1 | g)` are under "g__sigma"."""
        fit = self.of_response(response)
        number = number_of_group(fit.program, group)
        term = fit.program.groups[number][0]
        index = pd.MultiIndex.from_product([term.levels, term.reported_coefficients], names=["level", "coefficient"])
        return summarised(self, term.reported(fit.posterior.effects[number]), index, prob, interval)

    def coef(
        self, group: str, *, prob: float = 0.95, interval: Literal["eti", "hdi"] = "eti", response: str | None = None
    ) -> pd.DataFrame:
        """Each level's own coefficients: the population-level ones plus its effects, summarised as by `group_effects`.

        In an ordinal model, a level's thresholds are the common ones less its intercept.
        """
        return level_coefficients(self.of_response(response), group, prob, interval)

    def fitted(
        self,
        newdata: Table | None = None,
        *,
        summary: bool = True,
        groups: Groups = True,
        scale: Scale = "response",
        parameter: str = "mu",
        new_levels: NewLevels = "error",
        prob: float = 0.95,
        draws: int | None = None,
        seed: int | None = None,
        response: str | None = None,
    ) -> Any:
        """The expected response of each row: a DataFrame or, with `summary=False`, an array (draw, row).

        A family with categories gives each one's probability, or expected count or share: the array gains a last
        dimension, and each of the frame's columns becomes one for each category.

        Args:
            newdata: Other rows than the fitted ones. The response is not needed. A row that has a missing
                predictor keeps its place, as NaN.
            groups: False leaves the group effects out. A list of grouping factors keeps only theirs.
            scale: "linear" gives the linear predictor, and "parameter" its inverse link, as brms's `dpar` does:
                the mean of log(y) under lognormal, or the probability of a success under binomial.
            parameter: Any other parameter of the family, such as "sigma", with a formula or without; a
                non-linear parameter; or the true values behind "me(x)" or "mi(x)".
            new_levels: "sample" draws effects for unseen groups from the fitted normal distribution.
            draws: Use only this many, evenly spaced.
            response: One of several. Without it, they have a last dimension, as categories do.
        """
        fit = self.of_response(response)
        check_scale(fit.program, scale, parameter)
        form, asked = _Form(summary, prob), fit._asked(newdata, groups, new_levels)
        pieces = fit._pieces(asked.design, draws, seed)
        parts = pieces.map(lambda piece: form.reduce(piece, piece.expected(scale, parameter)), "Fitted values")
        return asked.in_place(form.collect(parts, asked.design.row_labels, *_last_axis(fit.program, scale)))

    def predict(
        self,
        newdata: Table | None = None,
        *,
        summary: bool = True,
        groups: Groups = True,
        scale: Literal["response"] = "response",
        new_levels: NewLevels = "error",
        prob: float = 0.95,
        draws: int | None = None,
        seed: int | None = None,
        negative_rt: bool = False,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        response: str | None = None,
    ) -> Any:
        """Draws of the response, with the options of `fitted`. A binary response is 0 or 1.

        An ordinal response is in its own values where those are numbers. Other categories have no mean, so the
        summary is each one's probability, as from `fitted`, and a draw is a category's place in the order, from 1.
        Angles are summarised about their mean direction, so an interval can reach past ±π.

        A Pyro model takes new inputs as `args` and `kwargs`, and gives every element of its observed sites.

        Args:
            negative_rt: Under the wiener family, show a choice of the lower boundary by a negative time.
        """
        check_choice("scale for predictive draws", scale, ("response",))
        form = _Form(summary, prob)
        if (isinstance(self.source, PyroProgram) and newdata is None) or args is not None or kwargs is not None:
            if not keeps_all(groups):
                raise InputError("A Pyro model has no grouping factors to choose from. Leave groups out.")
            _, for_response = seed_sequence(seed).spawn(2)
            parameters = self._parameters()[self._chosen(draws)]
            predictions = pyro_predictions(self, parameters, args, kwargs, seed=int(for_response.generate_state(1)[0]))
            return pd.DataFrame(estimates(predictions.T, prob), columns=ESTIMATES) if summary else predictions
        fit = self.of_response(response)
        program = fit.program
        check_flag("negative_rt", negative_rt)
        if negative_rt:
            program = with_signed_times(program)
        if summary and has_named_categories(program):
            return fit.fitted(newdata, groups=groups, new_levels=new_levels, prob=prob, draws=draws, seed=seed)
        if program.is_joint:
            observed_values(program)  # It refuses a response that has several columns of its own.
        asked = fit._asked(newdata, groups, new_levels, as_measured=True)
        shown = unrolled if summary and is_circular(program) else partial(in_own_values, program)
        parts = simulate(
            program,
            fit.posterior,
            asked.design,
            chosen=self._chosen(draws),
            seed=seed_sequence(seed),
            then=lambda piece, drawn: form.reduce(piece, shown(drawn)),
            label="Predictions",
        )
        return asked.in_place(form.collect(parts, asked.design.row_labels, *_last_axis(program, "response")))

    def log_lik(
        self,
        newdata: Table | None = None,
        *,
        groups: Groups = True,
        new_levels: NewLevels = "error",
        seed: int | None = None,
        response: str | None = None,
    ) -> Floats:
        """The log-likelihood as an array (draw, row), times each row's weight. The options are those of `fitted`.

        Several responses are taken together, unless one is named. A row of a series is taken given the rows before it.
        """
        if not self.is_regression and newdata is None and response is None and keeps_all(groups):
            return join(self._log_likelihoods(None, seed, None), 0 if self.observed is None else len(self.observed))
        fit = self.of_response(response)
        asked = fit._asked(newdata, groups, new_levels, response=True)
        design = asked.design if newdata is None else fit.program.checked(asked.design)
        return asked.in_place(join(fit._log_likelihoods(design, seed, "Log-likelihood"), design.num_rows))

    def pp_mixture(
        self,
        newdata: Table | None = None,
        *,
        summary: bool = True,
        groups: Groups = True,
        new_levels: NewLevels = "error",
        prob: float = 0.95,
        draws: int | None = None,
        seed: int | None = None,
        response: str | None = None,
    ) -> Any:
        """Each row's probability of coming from each component of a mixture, given its response.

        The options and the form of the result are those of `fitted`. New rows need the response.
        """
        fit = self.of_response(response)
        if not isinstance(family := fit.program.family, Mixture):
            raise InputError(f"pp_mixture is for a mixture, and the family is {family.name}. Fit 'mixture(...)' first.")
        form, asked = _Form(summary, prob), fit._asked(newdata, groups, new_levels, response=True)
        pieces = fit._pieces(fit.program.checked(asked.design), draws, seed)
        parts = pieces.map(lambda piece: form.reduce(piece, piece.memberships()), "Memberships")
        return asked.in_place(form.collect(parts, asked.design.row_labels, *_last_axis(fit.program, "parameter")))

    def log_lik_chunks(self, design: Design | None = None, *, seed: int | None = None) -> Iterator[Floats]:
        """The columns of `log_lik`, a few at a time, for data too large to hold it whole."""
        check_has_rows(self, "log_lik_chunks")
        return self._log_likelihoods(design, seed, None)

    def residuals(
        self,
        kind: Literal["response", "quantile"] = "response",
        *,
        seed: int | None = None,
        response: str | None = None,
    ) -> Any:
        """A Series by row; or a DataFrame, with a column for each of several responses.

        Args:
            kind: "response" is the response less its posterior mean: NaN where it is censored, and a DataFrame if it
                has several columns. "quantile" gives randomised quantile residuals, each from the fit without its
                row. They are standard normal under the true model, in every family.
        """
        check_choice("kind", kind, ("response", "quantile"))
        check_has_rows(self, "residuals")
        fit = self.of_response(response)
        if fit.program.is_joint:
            table = np.full(observed_values(fit.program).shape, np.nan)
            for column, own in zip(table.T, fit.program.design.responses, strict=True):
                rows = slice(None) if own.is_outside is None else own.is_outside == 0
                column[rows] = fit.residuals(kind, seed=seed, response=own.name)
            return pd.DataFrame(table, fit.program.design.row_labels, list(fit.program.response_names))
        design, sequence = fit.program.design, seed_sequence(seed)
        values = response_residuals(fit) if kind == "response" else quantile_residuals(fit, None, sequence)
        if design.response.is_missing is not None:
            values[design.response.is_missing == 1] = np.nan
        if values.ndim == 1:
            return pd.Series(values, design.row_labels, name="residual")
        return pd.DataFrame(values, design.row_labels, list(design.response.levels))

    def to_arviz(
        self,
        *,
        log_likelihood: bool = True,
        posterior_predictive: bool = False,
        seed: int | None = None,
        response: str | None = None,
    ) -> Any:
        """What the installed ArviZ takes: an `InferenceData` before its version 1, and a `DataTree` since.

        Args:
            posterior_predictive: Add a draw of the response for each row and draw, which ArviZ's own checks need.
            response: Only the part of this one of several.
        """
        if (fit := self.of_response(response)) is not self:
            return fit.to_arviz(log_likelihood=log_likelihood, posterior_predictive=posterior_predictive, seed=seed)
        check_flag("log_likelihood", log_likelihood)
        check_flag("posterior_predictive", posterior_predictive)
        if posterior_predictive:
            check_has_rows(self, "posterior_predictive")
        has_likelihood = self.observed is not None and self.method != "prior" and self.num_pooled == 1
        predicted = self.predict(summary=False, seed=seed) if posterior_predictive else None
        return to_arviz(self, self._given_other_rows() if log_likelihood and has_likelihood else None, predicted)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one netCDF file, which `torchbayes.load` reads. A failed save leaves an older file whole."""
        source = self.source
        if isinstance(source, PyroProgram):
            source = SavedModel(source.observed, None if source.observed is None else self.log_lik())
        save(replace(self, source=source), path)

    def __repr__(self) -> str:
        return fit_text(self)

    def _repr_html_(self) -> str:
        return fit_html(self)

    def _given_other_rows(self) -> Floats | None:
        """The log-likelihood that ArviZ's `loo` needs."""
        if self.whole and self.whole.program.sites.rescor:
            warn(
                "The log-likelihood is left out, since a row's responses are correlated. Use the whole fit's.",
                DiagnosticWarning,
            )
            return None
        if not (self.is_regression and any(each.series for each in self.program.sites.likelihoods)):
            return self.log_lik()
        try:
            Observations(self.program).check_can_be_left_out("ArviZ")
        except InputError as error:
            warn(f"The log-likelihood is left out. {error}", DiagnosticWarning)
            return None
        design, seed = self.program.design, seed_sequence(0)
        pieces = Pieces(self.program, self.posterior, design, chosen=self._chosen(None), seed=seed, given_all=True)
        return join(pieces.map(lambda piece: piece.log_likelihood().numpy(), "Log-likelihood"), design.num_rows)

    def _parameters(self) -> Floats:
        return self.posterior.values.reshape(self.num_draws, -1)

    def _factors(self, groups: Groups) -> list[str]:
        return chosen_factors(groups, grouping_factors(self.program.design) if self.is_regression else [])

    def _asked(
        self,
        newdata: Table | None,
        groups: Groups,
        new_levels: NewLevels,
        *,
        response: bool = False,
        as_measured: bool | None = None,
    ) -> Asked:
        check_choice("new_levels", new_levels, ("error", "sample"))
        program, kept = self.program, self._factors(groups)
        if newdata is None:
            check_has_rows(self, "Without newdata, this", "Pass newdata")
            return fitted_rows(program.design, kept)
        check_can_predict(self)
        return new_rows(
            program.encoder, newdata, kept, response=response, new_levels=new_levels, as_measured=as_measured
        )

    def _chosen(self, draws: int | None) -> Integers:
        if draws is None:
            return np.arange(self.num_draws)
        check_count("draws", draws)
        if draws > self.num_draws:
            raise InputError(f"draws={draws} is more than the {self.num_draws:,} that the fit has. Ask for fewer.")
        return np.arange(draws) * self.num_draws // draws

    def _pieces(self, design: Design, draws: int | None, seed: int | None) -> Pieces:
        return Pieces(self.program, self.posterior, design, chosen=self._chosen(draws), seed=seed_sequence(seed))

    def _log_likelihoods(self, design: Design | None, seed: int | None, label: str | None) -> Iterator[Floats]:
        if isinstance(self.source, Program):
            pieces = self._pieces(design or self.source.design, None, seed)
            return pieces.map(lambda piece: piece.log_likelihood().numpy(), label)
        if isinstance(self.source, PyroProgram):
            return iter([self.source.log_likelihood(self._parameters())])
        if self.source.log_likelihood is None:
            raise InputError("The saved Pyro model had no observations in a `pyro.plate`. Add one, and fit again.")
        return iter([self.source.log_likelihood])


def _last_axis(program: Program, scale: str) -> tuple[tuple[str, ...], str]:
    """Its labels and its name, where a result has one."""
    name = "response" if program.is_joint else "component" if isinstance(program.family, Mixture) else "category"
    return categories_of(program, scale), name


@dataclass(frozen=True)
class _Form:
    """Whether (draw, row, ...) pieces are kept whole, or summarised as they come."""

    summary: bool
    prob: float

    def __post_init__(self) -> None:
        check_flag("summary", self.summary)
        check_probability("prob", self.prob)

    def reduce(self, piece: Piece, part: Floats) -> Floats:
        return piece.estimates(part, self.prob) if self.summary else part

    def collect(self, parts: Iterator[Floats], rows: pd.Index, categories: tuple[str, ...], name: str) -> Any:
        if not self.summary:
            return join(parts, len(rows))
        table = np.concatenate(list(parts))
        if table.ndim == 2:
            return pd.DataFrame(table, rows, ESTIMATES)
        columns = pd.MultiIndex.from_product([ESTIMATES, categories], names=[None, name])
        return pd.DataFrame(table.swapaxes(1, 2).reshape(len(rows), -1), rows, columns)
