"""The parts of a regression that hold its parameters: the likelihood, the linear predictors and the group blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torchbayes.formula.design import Predictor, only_one
from torchbayes.model.likelihood import Likelihood
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import concatenate
from torchbayes.parameters import Block, Correlation, Scalar, Values
from torchbayes.terms import ByThreshold, GroupBlock, LinearTerm, Population, RecordedTerm, ScaledTerm, Term

RESPONSE_SITE = "y"


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The offset plus the sum of the terms, for one parameter of the family."""

    parameter: str
    population: Population
    others: tuple[Term, ...]
    label: str = "mu"  # See `Predictor`.
    leads: bool = False  # See `leading_dispersions`.

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.population, *self.others

    @property
    def linear_terms(self) -> list[LinearTerm]:
        """Those that have columns and weights, the scaled ones last, and the wide ones first among those."""
        own = (term for term in self.terms if isinstance(term, LinearTerm) and term.blocks)
        return sorted(own, key=lambda term: 2 - term.is_wide if isinstance(term, ScaledTerm) else 0)

    @property
    def coefficients(self) -> list[Scalar]:
        return [block for term in self.terms for block in term.coefficients]

    def column_of_each(self, rows: Predictor) -> Floats:
        """(row, coefficient): what each of those multiplies."""
        columns = [term.column_of_each(rows) for term in self.terms if term.coefficients]
        return concatenate(columns or [rows.matrix[:, :0]])

    @property
    def coefficient_names(self) -> list[str]:
        """Of the population-level effects that a fit reports, the intercept at zero first."""
        return [*self.population.uncentred_names, *(name for term in self.terms for name in term.coefficient_names)]


@dataclass(frozen=True, eq=False)
class Sites:
    likelihoods: tuple[Likelihood, ...]  # One for each response.
    predictors: tuple[LinearPredictor, ...]  # As in the design.
    groups: tuple[GroupBlock, ...]
    keys: tuple[str, ...]  # Every key that can set a prior.
    rescor: Correlation | None = None  # Of the responses' residuals.
    borrowed: tuple[Block, ...] = ()  # In the part of one response, the blocks of others that it reads.

    @property
    def likelihood(self) -> Likelihood:
        return only_one(self.likelihoods, (each.label for each in self.likelihoods))

    @property
    def family_blocks(self) -> tuple[Block, ...]:
        own = (block for each in self.likelihoods for block in each.blocks)
        return tuple(dict.fromkeys((*own, *([self.rescor] if self.rescor else []), *self.borrowed)))

    @cached_property
    def is_recorded(self) -> bool:
        """Whether the likelihood is more than one family's density of each row, given linear predictors."""
        return len(self.likelihoods) > 1 or any(isinstance(term, RecordedTerm) for term in self.terms)

    @property
    def is_log_concave(self) -> bool:
        return all(each.is_log_concave for each in self.likelihoods)

    @property
    def recorded_blocks(self) -> tuple[Block, ...]:
        """Those that the likelihood reads, beside the linear predictors."""
        own = (term for term in self.terms if isinstance(term, RecordedTerm | ByThreshold))
        return tuple(dict.fromkeys((*self.family_blocks, *(block for term in own for block in term.blocks))))

    @property
    def terms(self) -> list[Term]:
        return [term for predictor in self.predictors for term in predictor.terms]

    @property
    def groups_in_order(self) -> list[GroupBlock]:
        """Each after those whose z it reads."""
        return sorted(self.groups, key=lambda group: len(group.earlier))

    @property
    def is_linear(self) -> bool:
        return all(term.is_linear for term in self.terms)

    @property
    def sds(self) -> list[Scalar]:
        """Of the groups, and those that multiply a whole term."""
        of_terms = (term.common_sd for term in self.terms if isinstance(term, ScaledTerm) and term.common_sd)
        return [*(sd for group in self.groups for sd in group.sds if not sd.is_detail), *of_terms]

    @property
    def correlated_sds(self) -> dict[Correlation, list[str]]:
        """Each correlation matrix of group effects, with the names of the sds of its rows."""
        return {block: [sd.name for sd in sds] for group in self.groups_in_order for block, sds in group.correlated}

    @cached_property
    def scales(self) -> tuple[Block, ...]:
        """The family's own parameters, the groups' sds and correlations, and the terms' scales."""
        of_groups = (block for group in self.groups for block in group.scales)
        of_terms = (block for term in self.terms for block in term.scales)
        return tuple(dict.fromkeys((*self.family_blocks, *self.sds, *of_groups, *of_terms)))

    def __iter__(self) -> Iterator[Block]:
        """In the order of the unconstrained vector: the scales first, since the rest depend on them."""
        yield from self.scales
        yield from dict.fromkeys(block for term in self.terms for block in term.blocks if block not in term.scales)

    def with_constants(self, values: Values) -> Values:
        """The Pyro model does not sample a block that has no coordinates. Each gets the leading shape of the rest."""
        if not (missing := [block for block in self if block.name not in values]):
            return values
        name, first = next(iter(values.items()))
        num_own = next((len(block.shape) for block in self if block.name == name), 2)
        nothing = first.new_zeros((*first.shape[: first.dim() - num_own], 0))
        return {**values, **{block.name: block.constrain(nothing)[0] for block in missing}}

    def derived(self, values: Values) -> dict[str, Tensor]:
        """The parameters that brms reports but does not sample, such as intercepts at zero and correlations."""
        parts = [*(term.derived(values) for term in self.terms), *(block.derived(values[block.name]) for block in self)]
        return {name: value for part in parts for name, value in part.items()}
