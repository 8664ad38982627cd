"""Does a quick fit give the same answers as a trusted one?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import special

from torchbayes.analysis.cells import in_words
from torchbayes.analysis.checks import check_fit, model_difference
from torchbayes.analysis.quantities import effect_places
from torchbayes.analysis.result import METHODS, Result
from torchbayes.analysis.smooths import smooths_of
from torchbayes.errors import InputError, listing
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.agreement import Limits, gaps, limits_for, marginals
from torchbayes.results.diagnostics import MIN_ESS
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.summary import chunks, interval_bounds

Item = TypeVar("Item")

_EFFECTS_PER_TERM, _ROWS_PER_SMOOTH = 100, 20
# The most that the chance of a false alarm can be, reached only if every parameter lies right on a limit.
_FALSE_ALARM = 0.05
_COLUMNS = ["mean_shift", "sd_ratio", "width_ratio", "interval_overlap", "wasserstein"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Two fits of one model, parameter by parameter.

    Attributes:
        table: `mean_shift` and `wasserstein` (the mean distance between matching quantiles) are in reference
            sds. `sd_ratio` and `width_ratio`, of the 95% intervals, are approximate over reference.
            `interval_overlap` is the length that the intervals share over the length that they cover.
        effects: The same for up to 100 effects of each group term, evenly spread over its levels; and of
            each smooth, process or `car()`, evenly spread over its rows or areas.
        limits: On `mean_shift` and `width_ratio`. A parameter `agrees` unless it is past one of them by more
            than Monte Carlo error explains.
        problems: Every reason why the fits cannot be said to agree.
        methods: Of the approximate fit and of the reference.
    """

    table: pd.DataFrame
    effects: pd.DataFrame
    limits: Limits
    problems: list[str]
    methods: tuple[str, str]
    approximate_seconds: float
    reference_seconds: float

    @property
    def agrees(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        if self.problems:
            return " ".join(["The fits do not agree.", *self.problems])
        effects = f", and the {len(self.effects)} effects checked," * bool(len(self.effects))
        return f"The fits agree: every parameter{effects} within {_in_words(self.limits)}."

    def __str__(self) -> str:
        top = (
            f"{self.methods[0]} ({self.approximate_seconds:.2f} s) against "
            f"{self.methods[1]} ({self.reference_seconds:.2f} s)"
        )
        shown = pd.concat([self.table, self.effects[~self.effects["agrees"]].head()]).rename_axis(None)
        return "\n\n".join([top, shown.to_string(float_format="{:.2f}".format), self.verdict])


def compare_fits(approximate: Fit, reference: Fit) -> Comparison:
    """Compare two fits of the same model, such as one by SVI and one by NUTS.

    They agree if both are ok by their own diagnostics, and no mean or 95% interval differs by more than
    the limits and Monte Carlo error allow. The limits are 0.15 sd and a factor of 1.15 for gaussian and
    lognormal regressions, and 0.3 sd and 1.25 for other models.
    """
    check_fit("approximate", approximate)
    check_fit("reference", reference)
    for fit in (approximate, reference):
        check_has_rows(fit, "compare_fits")
    if difference := model_difference(approximate, reference):
        raise InputError(
            f"These are fits of different models: {difference}. Fit one model both ways, or compare "
            "models with loo_compare or table."
        )
    limits = limits_for(reference.program if reference.is_regression else None)
    first, second = watched(approximate), watched(reference)
    names, pieces = list(first), []
    for some in chunks(len(names), max(approximate.num_draws, reference.num_draws)):
        ours, theirs = (np.stack([each[name] for name in names[some]], axis=-1) for each in (first, second))
        pieces.append(_distances(ours, theirs, limits, approximate.method == "nuts", reference.method == "nuts"))
    table = pd.DataFrame(np.vstack(pieces), pd.Index(names, name="parameter"), [*_COLUMNS, "excess"])
    # Bonferroni's bound, over a mean and a width for each parameter.
    table["agrees"] = table.pop("excess") <= -special.ndtri(_FALSE_ALARM / (2 * len(table)))

    problems = [*_own_problems("approximate", approximate), *_own_problems("reference", reference)]
    if not table["agrees"].all():
        worst = table[~table["agrees"]].sort_values("wasserstein", ascending=False).index
        problems.append(f"They differ by more than {_in_words(limits)} for {listing(worst)}.")
        if reference.diagnostics.ok and reference.method in ("nuts", "grid"):
            problems[-1] += " Rely on the reference."
    count, methods = (
        len(approximate.main_names),
        (METHODS[approximate.method], METHODS[reference.method]),
    )
    return Comparison(
        table.iloc[:count],
        table.iloc[count:],
        limits,
        problems,
        methods,
        approximate.seconds,
        reference.seconds,
    )


def _in_words(limits: Limits) -> str:
    return f"{limits.shift} sd in the mean and a factor of {limits.width} in the width of the 95% interval"


def _own_problems(role: str, fit: Fit) -> list[str]:
    if not fit.diagnostics.ok:
        return [f"The {role} fit is not ok: {' '.join(fit.diagnostics.problems)}"]
    if fit.num_draws < MIN_ESS:
        return [f"The {role} fit has {fit.num_draws} draws, too few to tell. Raise draws to {MIN_ESS} or more."]
    return []


def watched(fit: Fit) -> dict[str, Floats]:
    """The (chain, draw) values of the main parameters, and then of a spread of each term's effects."""
    posterior = fit.posterior
    named = dict(zip(posterior.names, np.moveaxis(posterior.values, -1, 0), strict=True))
    found = {name: named[name] for name in fit.main_names}
    if not fit.is_regression:
        return found
    for number, effects in enumerate(posterior.effects):
        places, size = list(effect_places(fit.program, number).items()), effects.shape[2]
        for start in range(0, len(places), size):
            some = _spread(places[start : start + size], _EFFECTS_PER_TERM * size // len(places))
            found |= {name: effects[:, :, level, column] for name, (level, column) in some}
    for each in fit.program.sites.terms:
        found |= {name: named[name] for name in _spread(each.detail_names, _EFFECTS_PER_TERM)}
    # Two fits can have chosen different bases for a process, so it is the function that is compared.
    for name, smooth in smooths_of(fit.program).items():
        distinct = smooth.fitted_rows()[0].reset_index(drop=True).drop_duplicates(columns := sorted(smooth.columns))
        rows = distinct.sort_values(columns).iloc[_spread(range(len(distinct)), _ROWS_PER_SMOOTH)]
        if len(rows):
            values = smooth.weights(fit.program.site_values(posterior.values)) @ smooth.basis(rows).T
            places_named = (in_words(row) for row in rows[columns].round(6).to_dict("records"))
            found |= {f"{name} at {place}": values[..., number] for number, place in enumerate(places_named)}
    return found


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), max(1, most))
    return [items[number * len(items) // count] for number in range(count)]


def _distances(first: Floats, second: Floats, limits: Limits, first_is_markov: bool, is_markov: bool) -> Floats:
    """From two (chain, draw, parameter) arrays to (parameter, column), with `Gaps.excess` last."""
    from scipy.stats import wasserstein_distance

    ours, theirs = marginals(first, is_markov=first_is_markov), marginals(second, is_markov=is_markov)
    found = gaps(ours, theirs, limits)
    first, second = (each.reshape(-1, each.shape[-1]).T for each in (first, second))
    lowers, uppers = np.stack([interval_bounds(first, 0.95), interval_bounds(second, 0.95)], axis=1)
    with np.errstate(all="ignore"):
        overlap = np.maximum(uppers.min(0) - lowers.max(0), 0) / (uppers.max(0) - lowers.min(0))
        distance = np.array(list(map(wasserstein_distance, first, second))) / theirs.sd
        table = np.column_stack([found.shift, ours.sd / theirs.sd, found.width_ratio, overlap, distance, found.excess])
    # A Pyro model can report a constant, such as the diagonal of a correlation matrix.
    both = np.hstack([first, second])
    table[np.ptp(both, axis=1) <= 1e-14 * np.abs(both[:, 0])] = (0, 1, 1, 1, 0, -np.inf)
    return table
