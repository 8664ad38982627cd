"""Refuses a model whose data leave a coefficient with a flat prior free to be anything."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from torchbayes.errors import PriorError, listing
from torchbayes.families import Ordinal
from torchbayes.families.categories import Categories, Contests
from torchbayes.families.family import Evidence, Mask
from torchbayes.formula.aliasing import find_aliases, warn_of_changed_meaning
from torchbayes.formula.design import Design, Predictor, Response
from torchbayes.formula.learned import State
from torchbayes.model.separation import Side, separated
from torchbayes.model.sites import LinearPredictor, Sites
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.orthogonal import gram_root
from torchbayes.parameters import Ordered, Scalar
from torchbayes.terms import CategorySpecific
from torchbayes.terms.monotonic import Monotonic

_TOLERANCE = 1e-9


class _Flat(NamedTuple):
    """A predictor's coefficients that have flat priors, and their standardised columns in the rows that bear on it."""

    blocks: list[Scalar]
    columns: Floats

    def take(self, is_kept: Sequence[bool]) -> "_Flat":
        return _Flat(
            [each for each, kept in zip(self.blocks, is_kept, strict=True) if kept],
            self.columns[:, np.array(is_kept, bool)],
        )

    def side(self, has_intercept: bool) -> Side:
        return Side([block.name for block in self.blocks], self.columns, has_intercept)


class UnboundedError(PriorError):
    """It names the coefficients that the data do not bound."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def aliases_under_flat_priors(design: Design, sites: Sites) -> State:
    """The columns of interactions to leave out, for the encoder. Under a proper prior they stay, as in brms."""
    state: State = {}
    for rows, predictor in zip(design.predictors, sites.predictors, strict=True):
        population = predictor.population
        flat = {name for name, block in zip(rows.coefficients, population.slopes, strict=False) if not block.is_proper}
        is_own = rows.owner == design.response.label
        if is_own and (aliases := find_aliases(rows, flat, has_intercept=population.intercept is not None)):
            warn_of_changed_meaning(aliases, rows.label)
            state |= aliases.state(rows.label)
    return state


def check_flat_priors_are_safe(design: Design, sites: Sites) -> None:
    family, response, of_means = sites.likelihood.family, design.response, []
    for rows, predictor in zip(design.predictors, sites.predictors, strict=True):
        if rows.owner != response.label or rows.is_latent or rows.is_nonlinear:
            continue
        evidence = family.evidence(response, predictor.parameter)
        flat = _flat_columns(rows, predictor, evidence.rows)
        if rows.is_mean and isinstance(family, Categories):
            of_means.append(flat)
        else:
            _check_rank(flat, predictor, evidence.where)
            for each in (flat, *_last_steps(rows, predictor, evidence.rows)):
                _check_ends(each, predictor, evidence, response.name)
    if isinstance(family, Categories):
        counted = np.flatnonzero(family.evidence(response, "").rows)
        contests = family.contests(response.take(counted))
        if isinstance(family, Ordinal):
            _check_thresholds(of_means[0], sites.predictors[0], contests, response)
        else:
            _check_categories(of_means, sites.predictors[: len(of_means)], contests, design)


def _flat_columns(rows: Predictor, predictor: LinearPredictor, counted: Mask) -> _Flat:
    numbers = [k for k, block in enumerate(predictor.coefficients) if not block.is_proper]
    columns = predictor.column_of_each(rows)[slice(None) if counted.all() else counted].take(numbers, axis=1)
    if len(columns):
        first = columns[0].copy()
        if predictor.population.intercept:
            # From the first row, since the mean of many equal numbers can miss them by far more than one rounding.
            columns -= first
            columns -= columns.mean(axis=0)
        sizes = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
        # A product that is constant still varies by its rounding error.
        columns /= np.where(sizes > 1e-14 * np.abs(first), sizes, np.inf)
    return _Flat([predictor.coefficients[k] for k in numbers], columns)


def _last_steps(rows: Predictor, predictor: LinearPredictor, counted: Mask) -> list[_Flat]:
    """mo() can put all its change into its last step. If that separates, b has the tail b^(1 - steps).

    With two steps no posterior then exists, and with up to four it has no variance.
    """
    terms = (term for term in predictor.terms if isinstance(term, Monotonic) and not term.slope.is_proper)
    return [_Flat([term.slope], steps[counted, -1:]) for term in terms if (steps := term.columns(rows)).shape[1] <= 4]


def _class_key(predictor: LinearPredictor) -> str:
    return "b" if predictor.label == "mu" else f"b_{predictor.label}"


def _check_rank(flat: _Flat, predictor: LinearPredictor, where: str = "") -> None:
    if not flat.blocks or (len(flat.columns) and gram_root(flat.columns) is not None):
        return
    padded = np.vstack([np.zeros(len(flat.blocks)), flat.columns])
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(padded, mode="r"))
    rank = int((singular_values > _TOLERANCE * np.sqrt(len(padded))).sum())
    if rank < len(flat.blocks):
        names = [block.name for block in flat.take(list(np.abs(directions[rank:]).max(axis=0) > 1e-6)).blocks]
        if len(names) == 1:
            cause, key = f"The column of {names[0]!r} is constant", names[0]
        else:
            cause, key = f"The columns of {listing(names, 10)} are constant or collinear", _class_key(predictor)
        if where:
            cause = f"{cause} in the rows {where}" if len(flat.columns) else f"There are no rows {where}"
        raise UnboundedError(
            f"{cause}, so under a flat prior no posterior exists. "
            f"Drop a redundant term, or set a proper prior, such as priors={{{key!r}: 'normal(0, 1)'}}.",
            names,
        )


def _check_ends(flat: _Flat, predictor: LinearPredictor, evidence: Evidence, response: str) -> None:
    """A row at neither end holds its predictor in place: it must be both above zero and below it."""
    ends, intercept = evidence.ends[evidence.rows], predictor.population.intercept
    if not ends.any():
        return
    # Where every response is at one end, only the intercept's own prior can say how far it goes.
    is_one_sided = abs(ends.mean()) == 1
    if intercept and is_one_sided and predictor.parameter != "mu":
        cause = f"The values of {response!r} all point to {predictor.parameter} = {int(ends[0] > 0)}"
        _refuse_any_flat(cause, [predictor], [flat])
    if intercept and is_one_sided and not intercept.is_proper:
        _refuse_separation([intercept.name], intercept.name, response)
    up, down = np.flatnonzero(ends >= 0), np.flatnonzero(ends <= 0)
    higher = np.repeat([0, -1], [len(up), len(down)])
    side = flat.side(bool(intercept) and not is_one_sided)
    _refuse_separation(
        separated([side], Contests(np.concatenate([up, down]), higher, -1 - higher)), _class_key(predictor), response
    )


def _check_categories(
    flats: list[_Flat], predictors: Sequence[LinearPredictor], contests: Contests, design: Design
) -> None:
    response = design.response
    for flat, predictor in zip(flats, predictors, strict=True):
        _check_rank(flat, predictor)
    is_seen = np.bincount(contests.higher + 1, minlength=len(response.levels)) > 0
    for number in np.flatnonzero(~is_seen).tolist():
        own = slice(number - 1, number) if number else slice(None)
        _refuse_any_flat(f"The category {response.levels[number]!r} never occurs", predictors[own], flats[own])
    sides = [flat.side(bool(each.population.intercept)) for flat, each in zip(flats, predictors, strict=True)]
    kept = Contests(*(each[is_seen[contests.lower + 1]] for each in contests))
    _refuse_separation(separated(sides, kept), "b", response.name)


def _check_thresholds(flat: _Flat, predictor: LinearPredictor, contests: Contests, response: Response) -> None:
    """The sides are mu, and then each threshold with its coefficients from cs(), as `Ordinal.contests` numbers them."""
    columns = [column for term in predictor.terms if isinstance(term, CategorySpecific) for column in term.slopes]
    specific = {block for column in columns for block in column}
    firsts = {column[0] for column in columns if not any(block.is_proper for block in column)}
    _check_rank(flat.take([block not in specific or block in firsts for block in flat.blocks]), predictor)

    sides = [flat.take([block not in specific for block in flat.blocks]).side(False)]
    blocks, num_places = predictor.population.intercepts, len(response.levels) - 1
    if isinstance(blocks[0], Ordered) and not columns:
        contests = _with_order(contests, len(blocks), num_places)
    wins, losses = (np.isin(np.arange(1 + len(blocks) * num_places), each) for each in contests[1:])
    for block, number in product(blocks, range(num_places)):
        own, place = flat.take([any(each is column[number] for column in columns) for each in flat.blocks]), len(sides)
        sides.append(own.side(True))
        is_loose = number < block.size and not (wins[place] and losses[place])
        if is_loose and (own.blocks or not block.priors[number].proper):
            raise PriorError(
                f"A category of {response.name!r} next to {block.parameter_names[number]} has no rows, so under a "
                "flat prior nothing bounds that threshold. Set a proper prior, such as "
                f"priors={{{'bcs' if own.blocks else 'Intercept'!r}: 'normal(0, 5)'}}."
            )
    # A threshold that has rows on one side alone can always give way to them.
    is_held = (wins & losses) | (np.arange(len(wins)) == 0)
    kept = Contests(*(each[is_held[contests.higher] & is_held[contests.lower]] for each in contests))
    _refuse_separation(separated(sides, kept), "b", response.name)


def _with_order(contests: Contests, num_sets: int, num_places: int) -> Contests:
    """Thresholds around an empty category are held in order. Without cs(), any row will do to say so."""
    links = []
    for first in range(1, 1 + num_sets * num_places, num_places):
        own = np.arange(first, first + num_places)
        won, lost = own[np.isin(own, contests.higher)], own[np.isin(own, contests.lower)]
        links += [place for place in range(won.min(initial=own[-1]), lost.max(initial=first)) if place + 1 not in won]
    lower = np.array(links, np.intp)
    return Contests(*map(np.concatenate, zip(contests, (np.zeros_like(lower), lower + 1, lower), strict=True)))


def _refuse_any_flat(cause: str, predictors: Sequence[LinearPredictor], flats: Sequence[_Flat]) -> None:
    for predictor, flat in zip(predictors, flats, strict=True):
        intercept = predictor.population.intercept
        if flat.blocks or (intercept and not intercept.is_proper):
            key = _class_key(predictor) if flat.blocks or not intercept else intercept.name
            raise UnboundedError(
                f"{cause}, so under a flat prior nothing bounds the coefficients of {predictor.parameter}. "
                f"Set a proper prior, such as priors={{{key!r}: 'normal(0, 2.5)'}}, or simplify the model.",
                [block.name for block in flat.blocks],
            )


def _refuse_separation(names: list[str], class_key: str, response: str) -> None:
    if names:
        raise UnboundedError(
            f"The data show separation: {listing(names, 10)} can predict {response!r} perfectly in some or all "
            "rows, so under a flat prior nothing bounds the estimate. Set a proper prior, such as "
            f"priors={{{names[0] if len(names) == 1 else class_key!r}: 'normal(0, 2.5)'}}, or drop the term.",
            names,
        )
