"""Holds the parts of a user's family to each other. Its density is the reference, through quadrature."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from torchbayes.engines.native.row_kernel import RowForm, run_kernel
from torchbayes.errors import InputError, check_choice
from torchbayes.families import Family, FamilyChoice, LinkChoice, Row, get_family
from torchbayes.families.circular import VonMises
from torchbayes.formula.design import LEFT_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.quadrature import integrate
from torchbayes.numerics.seeding import seed_sequence

_NUM_DRAWS, _NUM_PIECES, _MOST_COUNTS = 50_000, 200, 100_000
_TOLERANCE = 1e-4  # Of a probability that is found by quadrature.
# Right draws stray further than this from their distribution function once in a million times (Massart 1990).
_LARGEST_GAP = math.sqrt(math.log(2e6) / (2 * _NUM_DRAWS))
_STEP = 1e-6


def check_family(
    family: FamilyChoice,
    *,
    link: LinkChoice = None,
    at: Mapping[str, float | Sequence[float]] | None = None,
    seed: int | None = 0,
) -> list[str]:
    """Check a family of your own, before you trust a fit of it. Gives the names of the checks that it passed.

    The density must add up to 1, and the tails, draws, mean and variance must agree with it. The compiled gradients
    must equal those of torch, and these must equal finite differences.

    Args:
        at: Values to check at, such as `{"mu": [0.1, 50], "shape": 2}`. "known" is the number from `trials()`,
            `se()`, `vreal()` or `vint()`. Whatever is left out gets ordinary values.

    Raises:
        InputError: With a sentence for each check that fails.
    """
    chosen, rng = get_family(family, link), np.random.default_rng(seed_sequence(seed))
    if chosen.has_categories or chosen.shares or "dec" in chosen.allowed_additions:
        raise InputError(
            f"check_family is for a response of one number, whose parameters are numbers. {chosen.name} is not."
        )
    points = [_Point(chosen, values, rng) for values in _values_to_try(chosen, at or {})]
    checks = {"normalised": _Point.total, "draws": _Point.draws_follow, "moments": _Point.moments}
    checks |= {"tails": _Point.tails} if chosen.has_tails else {}
    checks |= {"gradients": _Point.gradients}
    with np.errstate(all="ignore"):
        firsts = (
            next((f"At {point}, {fault}" for point in points for fault in check(point)), None)
            for check in checks.values()
        )
        if faults := list(filter(None, firsts)):
            raise InputError("\n- ".join([f"The family {chosen.name!r} fails {len(faults)} of its checks.", *faults]))
    return list(checks)


def _values_to_try(family: Family, given: Mapping[str, float | Sequence[float]]) -> list[dict[str, float]]:
    (low, high), (start, end) = family.mu_range, family.link.limits or (0, math.inf)
    ranges = {"mu": (max(low, start), min(high, end))}
    # A bound that the response sets lies well above these.
    ranges |= {
        each.name: (each.lower, each.lower + 1 if callable(each.upper) else each.upper) for each in family.auxiliary
    }
    values: dict[str, float | Sequence[float]] = {name: _ordinary(*ends) for name, ends in ranges.items()}
    if family.allowed_additions & {"trials", "vint", "vreal", "se"}:
        values["known"] = [5, 12, 20] if family.allowed_additions & {"trials", "vint"} else [0.5, 1, 2]
    for name in given:
        check_choice(f"{family.name} parameter", name, values)
    try:
        count = np.broadcast(0, *given.values()).size
        table = np.column_stack([np.resize(each, count if count > 1 else 3) for each in {**values, **given}.values()])
        return [dict(zip(values, row, strict=True)) for row in table.astype(float).tolist()]
    except (TypeError, ValueError):
        raise InputError(f"at must give numbers, or lists of one length, by parameter, not {given!r}.") from None


def _ordinary(low: float, high: float) -> list[float]:
    if math.isfinite(high - low):
        return [low + share * (high - low) for share in (0.25, 0.45, 0.8)]
    if math.isfinite(low) or math.isfinite(high):
        return [low + gap if math.isfinite(low) else high - gap for gap in (1.5, 0.8, 6.0)]
    return [-1.0, 0.5, 2.0]


class _Point:
    """The family at one value of each parameter. Each public method yields what is wrong there."""

    def __init__(self, family: Family, values: dict[str, float], rng: np.random.Generator) -> None:
        self._values, self._rng, self._known = values, rng, values.get("known", 0.0)
        self._family = family.for_response(Response("y", None, trials=np.full(1, self._known), lb=np.zeros(1)))
        others = (each.as_input(values[each.name]) for each in family.auxiliary)
        self._inputs = np.array([family.link.forward(np.float64(values["mu"])), *others])

    def __str__(self) -> str:
        return " and ".join(f"{name} = {value:g}" for name, value in self._values.items())

    def total(self) -> Iterator[str]:
        if not abs((total := self._masses().sum()) - 1) < _TOLERANCE:
            yield f"the density adds up to {total:.5g}, not 1. Keep all of its constants, and state its `support`."

    def draws_follow(self) -> Iterator[str]:
        if (is_invalid := ~self._is_allowed(self._draws)).any():
            yield f"draw() gives {self._draws[is_invalid][0]:g}, which the family does not allow as a response."
        drawn = np.searchsorted(self._draws, self._stops, "right") / _NUM_DRAWS
        if (gaps := np.abs(drawn - self._below)).max() > _LARGEST_GAP:
            k = gaps.argmax()
            yield (
                f"{drawn[k]:.1%} of the draws are at most {self._stops[k]:.3g}, but the density puts "
                f"{self._below[k]:.1%} there. Correct draw()."
            )

    def moments(self) -> Iterator[str]:
        total, centre = self._masses().sum(), np.median(self._draws)
        parts = [self._masses(centre, power) / total for power in (1, 2)]
        exact = {"mean": centre + parts[0].sum(), "variance": parts[1].sum() - parts[0].sum() ** 2}
        for (name, expected), own in zip(exact.items(), parts, strict=True):
            scale = np.abs(own).sum()
            # Where the far ends still count, there is no such moment. The mean of an angle is its direction.
            if np.abs(own[[0, 1, -2, -1]][2 * self._family.discrete :]).sum() > 1e-8 * scale or isinstance(
                self._family, VonMises
            ):
                return
            if name == "mean" or type(self._family).variance is not Family.variance:
                try:
                    stated = float(getattr(self._distribution(torch.tensor(self._inputs)), name))
                except NotImplementedError:  # A wrapper of a family that has no variance.
                    return
                if not abs(stated - expected) <= 1e-3 * scale:
                    yield f"{name}() gives {stated:.5g}, but the density has the {name} {expected:.5g}."

    def tails(self) -> Iterator[str]:
        is_inner = np.isin(self._stops, self._draws) & self._is_allowed(self._stops)
        y, below = self._stops[is_inner], self._below[is_inner]
        stated = self._family.log_tails(y, self._row(len(y)))
        for side, own, expected in zip("≤>", np.exp(stated), (below, 1 - below), strict=True):
            if not (gaps := np.abs(own - expected)).max(initial=0) < _TOLERANCE:
                k = gaps.argmax()
                yield f"log_tails() gives P(Y {side} {y[k]:.3g}) = {own[k]:.4g}; the density gives {expected[k]:.4g}."

    def gradients(self) -> Iterator[str]:
        names = ["mu's linear predictor", *(each.name for each in self._family.auxiliary)]
        y = self._draws[_NUM_DRAWS // 40 :: _NUM_DRAWS // 20]
        for code in (OBSERVED, LEFT_CENSORED, RIGHT_CENSORED)[: 3 if self._family.has_tails else 1]:
            method = "log_density()" if code == OBSERVED else "log_tails()"
            rows = y[self._log_likelihood(y, code)[0] > -math.inf]
            value, gradient = self._log_likelihood(rows, code)
            steps = np.diag(_STEP * np.maximum(np.abs(self._inputs), 0.01))
            differences = [
                (self._log_likelihood(rows, code, step)[0] - self._log_likelihood(rows, code, -step)[0])
                / (2 * step.sum())
                for step in steps
            ]
            for name, own, expected in zip(names, gradient, differences, strict=True):
                if (is_off := ~np.isclose(own, expected, rtol=1e-3, atol=1e-4)).any():
                    k = is_off.argmax()
                    yield (
                        f"torch gives {method} the gradient {own[k]:.4g} by {name} at y = {rows[k]:.3g}, but finite "
                        f"differences give {expected[k]:.4g}. Keep both sides of where() finite, and do not detach()."
                    )
            form = RowForm(self._family, (False,) * len(names), is_censored=code != OBSERVED)
            data = {"known": self._known, "weights": 1.0, "censoring": code}
            total, compiled = run_kernel(form, rows, data, list(self._inputs))
            if not (
                np.isclose(total, value.sum(), rtol=1e-8) and np.allclose(compiled[:, : len(rows)], gradient, rtol=1e-6)
            ):
                yield (
                    f"the compiled {method} or its gradient differs from that in torch. Use only portable "
                    "arithmetic, and give lgamma() and erfcx() no negative argument."
                )

    @cached_property
    def _draws(self) -> Floats:
        """Sorted."""
        draws = np.asarray(self._family.draw(self._rng, self._row(_NUM_DRAWS)), dtype=float)
        if draws.shape != (_NUM_DRAWS,):
            raise InputError(
                f"draw() must give one response for each element of row.eta, but gave the shape {draws.shape}."
            )
        return np.sort(draws)

    @cached_property
    def _stops(self) -> Floats:
        """Every count; or else the ends of pieces that are narrow among the draws, and widen without limit beyond them.

        A density is most likely to have a kink or an edge at 0, at 1, or at the value of a parameter.
        """
        draws = self._draws[np.isfinite(self._draws)]
        if self._family.discrete:
            return np.arange(min(10 * draws.max(initial=0) + 1000, _MOST_COUNTS))
        inner = np.append(draws[:: _NUM_DRAWS // _NUM_PIECES], draws[-1:])
        reach, (low, high) = (np.ptp(inner) or 1.0) * 2.0 ** np.arange(-30, 60), self._family.support
        stops = np.concatenate([inner[0] - reach, inner, inner[-1] + reach, [0, 1, *self._values.values()]])
        return np.unique(np.concatenate([stops, stops.clip(low, high)]))

    @cached_property
    def _below(self) -> Floats:
        """P(Y ≤ each stop). A missing constant is one fault, and is not blamed on the other parts too."""
        masses = self._masses()
        return np.cumsum(masses) / masses.sum()

    def _masses(self, centre: float = 0.0, power: int = 0) -> Floats:
        """E[(Y - centre)^power] between each stop and the one before. 0 and 1 are atoms if they are drawn often."""

        def integrand(y: Floats) -> Floats:
            density = np.nan_to_num(np.exp(self._family.log_density(y, self._row(len(y)))), posinf=0)
            return np.where(self._is_allowed(y), density * (y - centre) ** power, 0)

        stops = self._stops
        if self._family.discrete:
            return integrand(stops)
        repeats = np.searchsorted(self._draws, stops, "right") - np.searchsorted(self._draws, stops)
        is_atom = (repeats > 5) & np.isin(stops, (0, 1))
        return np.append(0, integrate(integrand, stops[:-1], stops[1:])) + np.where(is_atom, integrand(stops), 0)

    def _is_allowed(self, y: Floats) -> np.ndarray:
        return self._family.allows(y, Response("y", y, covariate=np.full(len(y), self._known)))

    def _row(self, size: int) -> Row:
        eta, *others, known = (np.full(size, each) for each in (*self._inputs, self._known))
        return Row(eta, tuple(others), known)

    def _distribution(self, inputs: torch.Tensor, censoring: int = OBSERVED) -> torch.distributions.Distribution:
        codes = None if censoring == OBSERVED else torch.tensor(censoring)
        eta, *others = inputs
        return self._family.distribution(eta, others, known=inputs.new_tensor(self._known), censoring=codes)

    def _log_likelihood(self, y: Floats, censoring: int, step: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """By torch, with the gradient as (input, row)."""
        inputs = torch.tensor(np.outer(self._inputs + step, np.ones(len(y))), requires_grad=True)
        value = self._distribution(inputs, censoring).log_prob(torch.tensor(y))
        (gradient,) = torch.autograd.grad(value.sum() + 0 * inputs.sum(), inputs)
        return value.numpy(force=True), gradient.numpy()
