"""The regression classes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd
import torch

from torchbayes.errors import FormulaError, InputError, check_flag
from torchbayes.families import LinkChoice
from torchbayes.formula.dot import without_dots
from torchbayes.formula.dropped import Dropped
from torchbayes.formula.matrices import checked_data2
from torchbayes.formula.tables import Table, as_table
from torchbayes.inference.process_bases import basis_problems, has_free_basis, refined_encoder
from torchbayes.inference.run_size import RunSize
from torchbayes.inference.targets import RegressionTarget, Target, regression_target
from torchbayes.interface.base import Model, warn_of_problems
from torchbayes.interface.planning import Plan, has_no_response
from torchbayes.interface.pyro_model import pyro_target
from torchbayes.interface.simulation import simulated_table
from torchbayes.model import Program
from torchbayes.model.assembly import check_keys
from torchbayes.model.description import model_text, prior_table
from torchbayes.model.equations import Equations
from torchbayes.model.flat_priors import likely_causes
from torchbayes.model.prior_draws import draw_from_prior
from torchbayes.model.program import assemble, parse_priors
from torchbayes.model.specification import Families, Specification
from torchbayes.numerics.native import Stopwatch
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.priors import parse_prior
from torchbayes.results import Diagnostics, Fit
from torchbayes.results.notebook import model_html

Formula = str | Sequence[str]
Priors = Mapping[str, object] | None
_REFINEMENTS = 4


class Regression(Model):
    """A Bayesian regression, as brms would read it.

    Args:
        formula: Such as "y ~ x + (x | g)"; or a list with one more for each further response, and for each modelled
            parameter, as in "sigma ~ x".
        data: A pandas or polars DataFrame, an Arrow table, or a dict of columns. It is copied.
            Rows with a missing value in a used column are left out, with a warning.
        family: A name, or a subclass of `Family`; or a dict of those by response.
        link: That of mu, or a dict by parameter, such as `{"zi": "identity"}`. By default the family's usual ones.
        priors: By parameter name or class, such as `{"b": "normal(0, 1)"}`. The rest get brms's defaults.
        data2: The labelled matrices that `gr(g, cov = A)` and `car(W, gr = g)` name, such as `{"A": frame}`.
        nl: Read the response's formula as an expression, whose parameters have formulas of their own.
        rescor: Whether several responses have correlated residuals. By default they do if all are gaussian or all
            student, and none is a predictor of another.
    """

    program: Program
    _dropped: Dropped | None = None  # Rows of the user's table that `data` lacks, in a model from a fit.
    _data2: Mapping[str, pd.DataFrame] = MappingProxyType({})
    _plan: Plan | None = None  # In place of `program`, where the data have no response yet.

    def __init__(
        self,
        formula: Formula,
        data: Table,
        family: Families = "gaussian",
        link: LinkChoice = None,
        priors: Priors = None,
        *,
        data2: Mapping[str, pd.DataFrame] | None = None,
        nl: bool = False,
        rescor: bool | None = None,
    ) -> None:
        self._build(formula, data, family, link, priors, data2, nl=nl, rescor=rescor)

    @staticmethod
    def from_program(program: Program) -> "Regression":
        """The model of a fit's `program`. Its `data` are the rows and columns that were fitted."""
        if program.whole:
            raise InputError("This needs to fit the model again, which takes all its responses. Leave out response=.")
        model = object.__new__(Regression)
        model.program, model.data, model._device = program, program.encoder.data, torch.device("cpu")
        model._dropped = program.encoder.dropped
        return model

    def pyro_model(self) -> None:
        """The model's definition, for Pyro's own `MCMC`, `SVI`, `Predictive` and handlers.

        A subclass may override this. Its fits are then those of a `PyroModel`, on the torch engine.
        """
        self._equations()

    def update(
        self,
        *,
        formula: Formula | None = None,
        data: Table | None = None,
        family: Families | None = None,
        link: LinkChoice = None,
        priors: Priors = None,
        keep_priors: bool = False,
        nl: bool | None = None,
        rescor: bool | None = None,
    ) -> Self:
        """A new model with these parts replaced. `priors` replaces all the priors that were set before.

        Otherwise they are kept, but for those that the new model has no use for.

        Args:
            family: It gets its usual links, unless `link` is given too.
            keep_priors: Replace only the keys that `priors` has, and keep the rest.
        """
        check_flag("keep_priors", keep_priors)
        old, updated = self._plan or Plan.of(self.program), copy.copy(self)
        if (has_new_family := family is not None) and type(self) in (
            LinearRegression,
            LognormalRegression,
            LogisticRegression,
        ):
            updated.__class__ = Regression  # type: ignore[assignment]
        before = old.specification
        if family is None:
            families = [each if link is None else each.with_default_links() for each in before.families]
            names = (part.response.value.text for part in before.formula.parts)
            family = families[0] if len(set(families)) == 1 else dict(zip(names, families, strict=True))
        if rescor is None and before.is_joint and not (before.rescor and (formula is not None or has_new_family)):
            rescor = before.rescor
        is_merged = keep_priors and isinstance(priors, Mapping)
        updated._dropped = self._dropped if data is None else None
        updated._build(
            before.formula.texts if formula is None else formula,
            self.data if data is None else data,
            family,
            link,
            old.priors if priors is None else {**old.priors, **priors} if is_merged else priors,
            {**old.data2, **self._data2},
            nl=before.nl if nl is None else nl,
            rescor=rescor,
            # A plan's priors have not been checked yet, so a misspelt key must not be dropped.
            inherited=(priors is None or is_merged) and (self._plan is None or formula is not None or has_new_family),
        )
        if priors and updated._plan is None:
            check_keys({key: parse_prior(each) for key, each in priors.items()}, updated.program.sites)
        return updated

    def simulate(self, values: Mapping[str, float] | pd.Series, *, seed: int | None = None) -> pd.DataFrame:
        """The data with a new response, drawn at these values of the parameters and at fresh group effects.

        A design that has no response yet needs an empty column for it, as from `design.assign(y=np.nan)`.

        Args:
            values: A number for each parameter that a fit prints, such as `{"b_Intercept": 1, "sigma": 2}`. A row of
                `fit.draws()`, or `fit.summary()["mean"]`, will do.
        """
        self._check_is_not_overridden("simulate")
        program, data = self._plan.stand_in(self.data, values) if self._plan else (self.program, self.data)
        return simulated_table(program, data, values, seed_sequence(seed))

    def prior_summary(self) -> pd.DataFrame:
        """By parameter: its `prior`, and whether the `source` of that is `user`, `default` or `widened default`."""
        return prior_table(self.program)

    def sample_prior(self, *, draws: int = 4000, seed: int | None = None) -> Fit:
        """Exact draws from the prior, as a fit that can predict and be plotted."""
        self._check_is_not_overridden("sample_prior")
        RunSize(draws).check_memory(self.program, effect_copies=2)  # Standard ones, and then scaled.
        stopwatch, sequence = Stopwatch(), seed_sequence(seed)
        prior = draw_from_prior(self.program, draws, np.random.default_rng(sequence))
        settings = {"seed": cast(int, sequence.entropy)}
        return Fit(self.program, prior, "prior", Diagnostics(), stopwatch.read(), settings)

    def fit_grid(
        self,
        *,
        points: int | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        draws: int = 4000,
        seed: int | None = None,
    ) -> Fit:
        """Approximate the posterior of up to three parameters on a grid, and draw from that.

        Args:
            points: Along each parameter; by default 200, or 60 for three, and more where they are needed.
            ranges: The grid's outer edges, by parameter. The rest are found from the posterior.
        """
        from torchbayes.inference.grid import fit_grid

        self._check_is_not_overridden("fit_grid")
        if not self.program.has_unknowns:
            return self.fit_nuts(chains=1, draws=draws, seed=seed)
        return warn_of_problems(fit_grid(self.program, points=points, ranges=ranges, draws=draws, seed=seed))

    @property
    def is_overridden(self) -> bool:
        """Whether the Pyro model is no longer the one that the formula defines."""
        return getattr(self.pyro_model, "__func__", None) is not _OWN_PYRO_MODEL

    def __repr__(self) -> str:
        return str(self._plan) if self._plan else model_text(self.program)

    def _repr_html_(self) -> str | None:
        return None if self._plan else model_html(self.program)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "program" and self._plan:
                raise self._plan.refusal()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_equations"}

    def _build(
        self,
        formula: Formula,
        data: Table,
        family: Families,
        link: LinkChoice,
        priors: Priors,
        data2: Mapping[str, pd.DataFrame] | None,
        *,
        nl: bool,
        rescor: bool | None,
        inherited: bool = False,
    ) -> None:
        data = as_table(data, "data")
        specification = Specification.read(
            without_dots(formula, data), family, link, nl=nl, rescor=rescor, columns=data
        )
        user_priors, self._data2 = parse_priors(priors), dict(checked_data2(data2))
        if has_no_response(specification, data):
            self._plan = Plan(specification, user_priors, self._data2)
            vars(self).pop("program", None)
        else:
            encoder = specification.encoder(data, dropped=self._dropped, data2=data2)
            self.program, self._plan = assemble(specification, encoder, user_priors, inherited=inherited), None
        # Every column, since `update` may bring in others. From pandas 3 on, a copy shares memory until written to.
        self.data = data.copy(deep=int(pd.__version__.split(".")[0]) < 3)
        self._device = torch.device("cpu")

    @cached_property
    def _equations(self) -> Equations:
        return self.program.equations(device=self._device)

    def _target(self, engine: str, device: torch.device, cores: int = 1) -> Target:
        if self.is_overridden:
            moved = copy.copy(self)
            moved._device = device
            return pyro_target(moved.pyro_model, engine, device)
        target = regression_target(program := self.program, engine, device, cores)
        # A model of some of its rows, as in a fold, keeps the basis that it has.
        for _ in range(_REFINEMENTS if has_free_basis(program) and program.design is program.encoder.design else 0):
            if not isinstance(target, RegressionTarget) or not (encoder := refined_encoder(target)):
                break
            target = regression_target(program.with_encoder(encoder), engine, device, cores)
        return target

    def _without_unknowns(self) -> Program | None:
        return None if self.is_overridden or self.program.has_unknowns else self.program

    def _reviewed(self, fit: Fit) -> Fit:
        problems = basis_problems(fit.program, fit.posterior) if fit.is_regression else []
        problems += likely_causes(fit.program) if fit.is_regression and not fit.diagnostics.ok else []
        return replace(fit, diagnostics=replace(fit.diagnostics, problems=fit.diagnostics.problems + problems))

    def _target_with_room(self, size: RunSize, engine: str, device: torch.device, cores: int) -> Target:
        if self.is_overridden:
            return super()._target_with_room(size, engine, device, cores)
        # The formula tells the size, so a refusal need not wait for the pilot fit.
        sites = self.program.sites
        is_normal = not sites.is_recorded and sites.likelihood.is_quadratic(self.program.design.response)
        may_defer = (is_normal and len(self.program.groups) == 1) or (size.chains is None and device.type == "cpu")
        size.check_memory(self.program, may_defer=may_defer)
        return self._target(engine, device, cores)

    def _check_is_not_overridden(self, method: str) -> None:
        if self.is_overridden:
            raise InputError(
                f"{method} works from the formula and priors, but this model overrides pyro_model. "
                "Use fit_nuts or fit_svi, or Pyro's Predictive on model.pyro_model."
            )


_OWN_PYRO_MODEL = Regression.pyro_model


class LinearRegression(Regression):
    """A gaussian regression."""

    def __init__(self, formula: Formula, data: Table, priors: Priors = None) -> None:
        super().__init__(formula, data, "gaussian", priors=priors)


class LognormalRegression(Regression):
    """A gaussian regression of log(y), whose predictions are of y."""

    def __init__(self, formula: Formula, data: Table, priors: Priors = None) -> None:
        super().__init__(formula, data, "lognormal", priors=priors)


class LogisticRegression(Regression):
    """A bernoulli regression with the logit link."""

    def __init__(self, formula: Formula, data: Table, priors: Priors = None) -> None:
        super().__init__(formula, data, "bernoulli", priors=priors)


class MixedEffectsRegression(Regression):
    """A regression of any family that has at least one group term."""

    def _build(self, *arguments: Any, **options: Any) -> None:
        super()._build(*arguments, **options)
        if not (self._plan or self.program.groups):
            raise FormulaError(
                "A mixed-effects model needs a group term, such as `(1 | subject)`. Add one, or use Regression."
            )
