"""What `kfold`, `prior_sensitivity` and `calibrate` return."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from torchbayes.analysis.refits.uniformity import uniformity_p_value
from torchbayes.analysis.rows import Scored
from torchbayes.errors import check_probability, listing
from torchbayes.numerics.arrays import Floats, Integers

BASELINE = "baseline"


@dataclass(frozen=True, eq=False, repr=False)
class Refits:
    """How the refits went. Each has a name, such as "fold 3".

    Attributes:
        failures: The cause, for each refit that gave no result.
        problems: What its diagnostics say, for each refit that is not ok. Its result is still used.
    """

    num_refits: int
    failures: dict[str, str]
    problems: dict[str, list[str]]

    @property
    def notes(self) -> list[str]:
        """A sentence on the failures and one on the problems, where there are any."""
        first_problems = {name: problems[0] for name, problems in self.problems.items()}
        kinds = [
            (self.failures, "failed", "failures"),
            (first_problems, "have diagnostics that are not ok", "problems"),
        ]
        return [
            f"{len(causes)} of {self.num_refits} refits {state} ({listing(causes, 3)}; see .{attribute}). "
            f"The first: {next(iter(causes.values()))}"
            for causes, state, attribute in kinds
            if causes
        ]


@dataclass(frozen=True, eq=False, repr=False)
class KFold(Refits, Scored):
    """
    Attributes:
        pointwise: Each row's log predictive density, from the fit that left it out, times its weight. NaN if that
            fit failed.
        observed: The response, by row.
        folds: The fold of each row, from 0; -1 for a row whose repeats fell in several, or that has none.
        held_out_groups: The grouping whose levels were held out whole; None for folds of rows.
        repeats: How many observations each row stands for, where the model's weights are whole numbers.
        has_series: Whether a held-out row was predicted from the earlier ones of its series.
    """

    pointwise: Floats
    observed: Floats
    row_labels: pd.Index
    folds: Integers
    held_out_groups: str | None
    repeats: Integers | None = None
    has_series: bool = False

    def __repr__(self) -> str:
        unit = self.held_out_groups or "row"
        title = f"{self.num_refits}-fold cross-validation by {unit}, {len(self.pointwise):,} rows"
        title += ", each given the earlier ones of its series" * self.has_series
        return "\n".join([title, f"elpd {self.elpd:.1f} (se {self.se:.1f})", *self.notes])


@dataclass(frozen=True, eq=False, repr=False)
class PriorSensitivity(Refits):
    """
    Attributes:
        table: By (prior, parameter), with the model's own priors first, as "baseline": `mean`, `sd`, `lower`,
            `upper`; `mean_shift`, in baseline sds, and its Monte Carlo error `shift_mcse`; and `sd_ratio`.
        draws: By prior, the draws of every parameter but the group effects.
        prob: Of the intervals.
        bayes_factors: By prior, against the `null` model: `bf10`, `log_bf10` and its Monte Carlo `error`.
    """

    table: pd.DataFrame
    draws: dict[str, pd.DataFrame]
    prob: float
    bayes_factors: pd.DataFrame | None = None

    def __repr__(self) -> str:
        lines = [self.table.to_string(float_format="{:.4g}".format)]
        shifts = self.table["mean_shift"].drop(BASELINE, level="prior", errors="ignore").dropna()
        if len(shifts):
            prior, parameter = largest = shifts.abs().idxmax()
            lines.append(f"The largest shift is {shifts[largest]:+.2f} sd, of {parameter} under {prior!r}.")
        if self.bayes_factors is not None:
            lines += [
                "Bayes factors against the null model:",
                self.bayes_factors.to_string(float_format="{:.3g}".format),
            ]
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Refits):
    """
    Attributes:
        ranks: By simulation, and by parameter or "log_likelihood": how many thinned draws lie below the
            truth. Where the fits are right, each column is uniform on 0 to `max_rank`.
        false_alarm_rate: The most that the chance can be of failing right fits, over all quantities together.
    """

    ranks: pd.DataFrame
    max_rank: int
    false_alarm_rate: float

    @cached_property
    def table(self) -> pd.DataFrame:
        """By quantity: the test's `p_value`, whether it `passed`, `coverage_50` and `coverage_95`."""
        p_values = self.ranks.apply(lambda ranks: uniformity_p_value(ranks.to_numpy(), self.max_rank))
        columns = {
            "p_value": p_values,
            "passed": p_values > self.false_alarm_rate / len(p_values),  # Bonferroni's correction.
            "coverage_50": self.coverage(0.5),
            "coverage_95": self.coverage(0.95),
        }
        return pd.DataFrame(columns).rename_axis("quantity")

    @property
    def passed(self) -> bool:
        """Whether every quantity's ranks pass for uniform."""
        return bool(self.table["passed"].all())

    def coverage(self, prob: float = 0.95) -> pd.Series:
        """By quantity, the share of simulations whose central interval holds the truth."""
        check_probability("prob", prob)
        # Rank r stands for the quantiles r / n to (r + 1) / n, and counts as far as they lie inside.
        start, end = ((self.max_rank + 1) * (1 + sign * prob) / 2 for sign in (-1, 1))
        return ((self.ranks + 1).clip(start, end) - self.ranks.clip(start, end)).mean()

    def __repr__(self) -> str:
        failed = self.table.index[~self.table["passed"]]
        verdict = f"Failed: the ranks of {listing(failed)} are not uniform" if len(failed) else "Passed"
        lines = [
            f"Simulation-based calibration, {len(self.ranks):,} simulations",
            self.table.to_string(float_format="{:.3g}".format),
            f"{verdict} (false-alarm rate {self.false_alarm_rate:g}).",
        ]
        return "\n".join([*lines, *self.notes])
