"""Makes the blocks of a model's group effects, with brms's names, prior keys and default priors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import partial
from itertools import combinations, starmap
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from torchbayes.errors import FormulaError
from torchbayes.formula.design import GroupTerm, Predictor, Response
from torchbayes.model.rough_fit import RoughFit
from torchbayes.model.widening import widened_scale
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Correlation, PriorBook, Scalar
from torchbayes.parameters.scalar import Fixed
from torchbayes.priors import Prior, parse_prior
from torchbayes.terms.group import GroupBlock, mixing_for

_DEFAULT_LKJ, _DEFAULT_DF = parse_prior("lkj(1)"), parse_prior("gamma(2, 0.1)")
# Up to this many levels, even the largest factor's sd is too uncertain to be frozen.
FEW_ENOUGH_TO_JOIN = 30


class GroupPart(NamedTuple):
    """One grouping factor in one linear predictor."""

    predictor: Predictor
    number: int
    response: Response
    rough: RoughFit | None
    default_sd: Prior
    is_of_dispersion: bool

    @property
    def term(self) -> GroupTerm:
        return self.predictor.groups[self.number]

    @property
    def key(self) -> tuple[str, str]:
        return self.predictor.label, self.term.group

    @property
    def label(self) -> str:
        return self.term.group + f"__{self.predictor.label}" * (self.predictor.label != "mu")

    @property
    def coefficients(self) -> list[str]:
        prefix = f"{self.predictor.label}_" * (self.predictor.label != "mu")
        return [prefix + name for name in self.term.coefficients]

    @property
    def may_be_joined(self) -> bool:
        """Whether a sampler may need its effects in a joint block.

        One takes the factors that are few or coupled, or not fully crossed, and with them all others but the largest.
        """
        terms = self.predictor.groups
        if all(each is self.term or each.num_effects < self.term.num_effects for each in terms):
            return _is_few_or_coupled(self.term)
        return any(map(_is_few_or_coupled, terms)) or not all(starmap(_are_crossed, combinations(terms, 2)))


def _is_few_or_coupled(term: GroupTerm) -> bool:
    return len(term.levels) <= FEW_ENOUGH_TO_JOIN or bool(term.others) or term.covariance is not None


def _are_crossed(first: GroupTerm, second: GroupTerm) -> bool:
    """Whether the rows link every level of both to every other."""
    size, ends = len(first.levels) + len(second.levels), (first.index, len(first.levels) + second.index)
    links = sparse.coo_array((np.ones(len(first.index)), ends), (size, size))
    return bool(csgraph.connected_components(links, directed=False)[0] == 1)


def leading_dispersions(parts: Sequence[GroupPart]) -> set[str]:
    """The labels of those whose effects come before all others, so that a mean's can follow them.

    A joint block cannot take effects that follow another formula's, and matters more.
    """
    leading = {part.predictor.label for part in parts if part.is_of_dispersion}
    for together in _sets(parts):
        if any(part.may_be_joined and not part.is_of_dispersion for part in together):
            leading -= {part.predictor.label for part in together}
    return leading


def build_groups(parts: Sequence[GroupPart], leading: Set[str], book: PriorBook) -> dict[tuple[str, str], GroupBlock]:
    """By the predictor's label and the factor. Blocks that share their correlations do so in the order of the parts,
    but that those of the `leading` predictors come first."""
    return {key: block for together in _sets(parts) for key, block in _blocks(together, leading, book)}


def _sets(parts: Sequence[GroupPart]) -> list[list[GroupPart]]:
    sets: dict[object, list[GroupPart]] = defaultdict(list)
    for part in parts:
        sets[(part.term.shared_as, part.term.group) if part.term.shared_as else part.label].append(part)
    return list(sets.values())


def standard_block(term: GroupTerm) -> GroupBlock:
    """For the unknown part of `me()` or `mi()`."""
    name, prior = f"sd_{term.group}", Prior("constant", (1.0,))
    return GroupBlock(term.group, len(term.levels), (Fixed(name, (name,), prior, "default", is_detail=True),), (None,))


def _blocks(parts: list[GroupPart], leading: Set[str], book: PriorBook) -> Iterator[tuple[tuple[str, str], GroupBlock]]:
    first, term = parts[0], parts[0].term
    if not all(np.array_equal(part.term.covariance, term.covariance) for part in parts[1:]):  # type: ignore[arg-type]
        raise FormulaError(f"The terms of {term.group!r} that share {term.shared_as!r} need the same cov, or none.")
    sds = [_sds(part, book) for part in parts]
    mixing = None if term.covariance is None else mixing_for(term.covariance, _level_precisions(term, first.response))
    if len(parts) == 1:
        runs = np.split(np.array(first.coefficients, object), np.cumsum(term.blocks)[:-1])
        names = [f"L_{first.label}"] if len(runs) == 1 else [f"L_{term.group}__{run[0]}" for run in runs]
        correlations = tuple(_correlation(name, list(run), first, book) for name, run in zip(names, runs, strict=True))
        yield first.key, GroupBlock(first.label, len(term.levels), sds[0], correlations, _df(first, book), mixing)
        return
    in_order = sorted(zip(parts, sds, strict=True), key=lambda pair: pair[0].predictor.label not in leading)
    reported = [name for part in parts for name in part.coefficients]
    in_factor = [name for part, _ in in_order for name in part.coefficients]
    shared = _correlation(f"L_{first.label}", reported, first, book, tuple(map(in_factor.index, reported)))
    earlier: tuple[GroupBlock, ...] = ()
    for part, own in in_order:
        block = GroupBlock(part.label, len(term.levels), own, (), None, mixing, shared, earlier, part is not first)
        earlier += (block,)
        yield part.key, block


def _sds(part: GroupPart, book: PriorBook) -> tuple[Scalar, ...]:
    # As in brms, `sd` stops at the mean's formula and `cor` does not, and every sd has the same default.
    predictor, rough = part.predictor, part.rough
    # A response or a non-linear parameter has a class of its own.
    own = [f"sd_{predictor.label}"] if predictor.is_nonlinear or predictor.label == predictor.owner else []
    classes = (f"sd_{part.label}", *((*own, f"sd_{part.term.group}", "sd") if predictor.is_of_location else ()))
    return tuple(
        book.block(
            Scalar,
            f"sd_{part.term.group}__{name}",
            part.default_sd,
            widen=partial(widened_scale, estimates=rough.group_sd(part.number, column)) if rough else None,
            classes=classes,
            bounds=(0, math.inf),
        )
        for column, name in enumerate(part.coefficients)
    )


def _correlation(
    name: str, run: list[str], part: GroupPart, book: PriorBook, rows: tuple[int, ...] = ()
) -> Correlation | None:
    group = part.term.group
    pairs = tuple(f"cor_{group}__{run[j]}__{run[i]}" for i in range(len(run)) for j in range(i))
    classes = (f"cor_{part.label}", f"cor_{group}", "cor")
    if not pairs:
        return None
    return book.block(Correlation, name, _DEFAULT_LKJ, classes=classes, parameter_names=pairs, rows=rows)


def _df(part: GroupPart, book: PriorBook) -> Scalar | None:
    if not part.term.is_student:
        return None
    return book.block(Scalar, f"df_{part.label}", _DEFAULT_DF, classes=("df",), bounds=(1, math.inf))


def _level_precisions(term: GroupTerm, response: Response) -> Floats:
    """Of each level's first coefficient, up to a factor, if the likelihood were normal."""
    weights = (1 if response.weights is None else response.weights) / (1 if response.se is None else response.se**2)
    sums = [np.bincount(index, weights * matrix[:, 0] ** 2, len(term.levels)) for index, matrix in term.members]
    return np.sum(sums, axis=0)
