"""`gp()`, as the columns and frequencies of its Hilbert-space approximation, with brms's scaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
from scipy import stats

from torchbayes.errors import DataError, FormulaError, listing, suggestion
from torchbayes.formula.bases.distances import diameter, lscale_prior
from torchbayes.formula.bases.hilbert import DEFAULT_C, MAX_COVARIANCE_ERROR, MAX_LOST_FREEDOM, Domain, Resolution
from torchbayes.formula.bases.inputs import MAX_BASIS, Inputs, distinct_rows, for_each, whole_numbers, words
from torchbayes.formula.bases.kernels import SMOOTHNESS
from torchbayes.formula.constants import TRUE, flag, numbers_in
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.learned import State
from torchbayes.formula.matrix import check_size
from torchbayes.formula.syntax import Call, Node
from torchbayes.numerics.arrays import Floats

# Without `k`, the basis suits the length scales between these quantiles of the default prior, if the budget allows.
_COVERED = (0.25, 0.98)
_SIGNAL_PER_ROW = 4.0  # And an sdgp of twice the noise.
_BUDGET_ON_A_LINE, _BUDGET_IN_SPACE = 200, 400

_InverseGamma = tuple[float, float]


@dataclass(frozen=True, eq=False)
class ProcessColumns:
    """One process, or one level of its `by`: matrix @ (√S z), with z standard normal and S the spectral density."""

    label: str  # "gp(times)", "gp(x):fa", "gp(x):z"
    level: str | None  # Of a factor `by`. The columns are zero in the rows of other levels.
    matrix: Floats  # (row, basis function)
    kernel: str
    domain: Domain
    resolution: Resolution
    stands_for_exact: bool  # The formula gave no `k`, so that brms would fit the exact process.
    # One, or with `iso = FALSE` one for each variable. None stands for normal(0, 0.5).
    lscale_priors: tuple[_InverseGamma | None, ...]
    given_c: float | None  # By the formula.

    @property
    def frequencies(self) -> Floats:
        """(basis function, variable): brms's slambda."""
        return self.domain.frequencies(self.resolution)

    def covariance_error(self, lscales: Floats) -> Floats:
        """For each of (draw, length scale), how far the covariance is from the exact one, as a share of sdgp²."""
        return self.domain.covariance_error(self.kernel, self.resolution, lscales)

    def lost_freedom(self, lscales: Floats, signal: Floats | float) -> Floats:
        """For each draw, the degrees of freedom that the basis denies the data. See `Domain.lost_freedom`."""
        return self.domain.lost_freedom(self.kernel, self.resolution, lscales, signal)

    def is_fine_enough(self, lscales: Floats, signal: Floats | float) -> bool:
        """Whether the posterior that these draws are from is near that of the exact process."""
        error, lost = self.covariance_error(lscales).mean(), self.lost_freedom(lscales, signal).mean()
        return bool(error <= MAX_COVARIANCE_ERROR and lost <= MAX_LOST_FREEDOM)

    def resolution_for(
        self, lscales: Floats, signal: Floats | float, *, budget: int = MAX_BASIS, c: float | None = None
    ) -> Resolution:
        """A `k` and `c` that suit these draws, or that come nearest within the budget of functions."""
        return self.domain.resolution_for(self.kernel, lscales, signal, budget=budget, c=c or self.given_c)


@dataclass(frozen=True)
class ProcessCall:
    inputs: Inputs
    k: int | None
    c: float | None
    kernel: str
    is_isotropic: bool
    is_scaled: bool
    is_grouped: bool  # The inputs are centred on the mean of their distinct values, and not of the rows.

    def encode(self, scope: Interpreter) -> tuple[ProcessColumns, ...]:
        call, copies = self.inputs.call, self.inputs.copies(scope, has_reference=False)
        points = self.inputs.points(scope, self.inputs.variables)
        check_size(len(copies) * (self.k or 1) ** points.shape[1], scope.num_rows, call.text)

        learned = scope.learn(
            ("process", call), lambda: [self._measure(each.label, points[each.rows]) for each in copies]
        )
        check_size(
            sum(Domain(*domain).size(Resolution(*each)) for domain, each, _ in learned), scope.num_rows, call.text
        )
        processes = []
        for copy, (saved_domain, saved_resolution, priors) in zip(copies, learned, strict=True):
            domain, resolution, rows = Domain(*saved_domain), Resolution(*saved_resolution), copy.rows
            self._require_inside(scope, points, rows, domain, resolution.c)
            matrix = np.zeros((scope.num_rows, domain.size(resolution)))
            distinct, index = distinct_rows(points[rows]) if rows.any() else (points[:0], np.empty(0, np.intp))
            matrix[rows] = domain.eigenfunctions(domain.standardised(distinct), resolution)[index]
            matrix *= copy.multiplier[:, None]
            processes.append(
                ProcessColumns(
                    copy.label, copy.level, matrix, self.kernel, domain, resolution, not self.k, priors, self.c
                )
            )
        return tuple(processes)

    def _measure(self, label: str, points: Floats) -> tuple[Domain, Resolution, tuple[_InverseGamma | None, ...]]:
        distinct = distinct_rows(points)[0]
        if len(distinct) < 2:
            raise DataError(f"{label} needs two distinct values or more, and has one. Remove the term, or its rows.")
        if not 1e-100 < np.ptp(distinct, axis=0).max() < 1e100:
            raise DataError(f"The distances in {label} are too large or too small to square. Change their unit.")
        dmax = diameter(distinct) if self.is_scaled else 1.0
        domain = Domain.of(distinct, (distinct if self.is_grouped else points).mean(axis=0), dmax)
        spaces = [distinct] if self.is_isotropic else [np.unique(column)[:, None] for column in distinct.T]
        priors = tuple(lscale_prior(space / dmax) for space in spaces)
        if self.k:
            return domain, Resolution(self.k, self.c or DEFAULT_C), priors
        likely = np.column_stack([_quantiles(prior) for prior in priors])
        budget = _BUDGET_ON_A_LINE if points.shape[1] == 1 else _BUDGET_IN_SPACE
        signal = _SIGNAL_PER_ROW * len(points)
        return domain, domain.resolution_for(self.kernel, likely, signal, budget=budget, c=self.c), priors

    def _require_inside(self, scope: Interpreter, points: Floats, rows: np.ndarray, domain: Domain, c: float) -> None:
        """Beyond its box the basis repeats itself, upside down."""
        for node, x, centre in zip(self.inputs.variables, points.T, domain.centre, strict=True):
            low, high = (centre + np.array([-1, 1]) * domain.half_width(c)) * domain.dmax
            advice = f"The basis of {self.inputs.label} ends there. Fit it with a larger c than {c:g}."
            scope.require(~rows | ((low < x) & (x < high)), node.text, x, f"between {low:g} and {high:g}", advice)


def _quantiles(prior: _InverseGamma | None) -> Floats:
    distribution = stats.halfnorm(scale=0.5) if prior is None else stats.invgamma(prior[0], scale=prior[1])
    return distribution.ppf(_COVERED)


def read_gp(
    call: Call,
    *variables: Node,
    by: Node | None = None,
    k: Node | None = None,
    cov: Node | None = None,
    iso: Node = TRUE,
    gr: Node = TRUE,
    cmc: Node = TRUE,
    scale: Node = TRUE,
    c: Node | None = None,
) -> ProcessCall:
    inputs = Inputs(call, variables, by)
    (size,) = for_each(call, "k", whole_numbers(call, "k", k, MAX_BASIS) if k and k.text != "NA" else [None], 1)
    (box,) = for_each(call, "c", numbers_in(c) if c else [None], 1)
    (kernel,) = for_each(call, "cov", words(cov) if cov else ["exp_quad"], 1)
    if kernel not in SMOOTHNESS:
        raise FormulaError(
            f"In {call.text!r}, cov = {kernel!r} is unknown.{suggestion(kernel, SMOOTHNESS)} "
            f"Choose from {listing(SMOOTHNESS)}."
        )
    if size and size ** len(variables) > MAX_BASIS:
        raise FormulaError(
            f"{call.text!r} has {size ** len(variables):,} basis functions, k for each variable multiplied; "
            f"the limit is {MAX_BASIS:,}. Lower k."
        )
    if box is not None and box <= 0:
        raise FormulaError(f"In {call.text!r}, c must be above 0. The default is {DEFAULT_C}.")
    if not flag(cmc):
        raise FormulaError(f"In {call.text!r}, cmc = FALSE is not supported: each level of by has its own process.")
    return ProcessCall(inputs, size, box, kernel, flag(iso), flag(scale), flag(gr))


def with_resolutions(state: State, changes: Sequence[tuple[ProcessColumns, Resolution]]) -> State:
    """What was learned, but with these processes' bases changed. Each is known by the array of its domain."""

    def changed(domain: Any, resolution: Any, priors: Any) -> tuple[Any, ...]:
        new = (new for process, new in changes if process.domain.probes is Domain(*domain).probes)
        return domain, next(new, resolution), priors

    return {key: list(starmap(changed, each)) if key.startswith("process(") else each for key, each in state.items()}
