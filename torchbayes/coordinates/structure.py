"""A regression with its structure worked out."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile

from torchbayes.coordinates.conditional import Conditional, Stage
from torchbayes.coordinates.global_map import GlobalCoordinates
from torchbayes.coordinates.inputs import Input, Squares
from torchbayes.coordinates.joint import JointBlock
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.outlook import Outlook
from torchbayes.coordinates.stacking import Stack
from torchbayes.errors import InputError
from torchbayes.formula.design import Design, Predictor, Response
from torchbayes.model import Program
from torchbayes.model.likelihood import Likelihood
from torchbayes.model.true_values import NoiseFree
from torchbayes.numerics.arrays import Integers
from torchbayes.terms import GroupBlock
from torchbayes.terms.series import Series


@dataclass(frozen=True, eq=False)
class Structure:
    """The samplers' coordinates are θ, unconstrained, and then each stage's effects, standardised by q(u | θ)."""

    program: Program
    design: Design  # With equal rows merged.
    inputs: tuple[Input, ...]
    conditionals: tuple[Conditional | None, ...]  # One for each input; None where it has no group or scaled terms.
    coordinates: GlobalCoordinates
    blocks: tuple[JointBlock, ...] = ()  # Their ε takes the place of their coefficients and of their members' v.
    stack: Stack | None = None  # Several responses as one. Its input is then the only one.

    @cached_property
    def is_exact(self) -> bool:
        """Whether the log-likelihood is quadratic in the effects, with weights that θ only scales."""
        sites = self.program.sites
        return bool(self.stack) or (not sites.is_recorded and sites.likelihood.is_quadratic(self.design.response))

    @property
    def has_kinks(self) -> bool:
        return any(each.family.has_kink for each in self.program.sites.likelihoods)

    @cached_property
    def squares(self) -> Squares:
        """Only for a likelihood that is exact."""
        return (
            self.stack.squares if self.stack else Squares.of(self.program.family, self.design.response, self.inputs[0])
        )

    @property
    def groups(self) -> tuple[GroupBlock, ...]:
        """By a stage's `term`."""
        return self.stack.groups if self.stack else self.program.sites.groups

    def numbers_of(self, stage: Stage) -> list[int]:
        """Of its effects, in `Program.groups`."""
        return [self.program.sites.groups.index(part) for part in self.groups[stage.term].parts]

    def outcome_of(self, linear: Input) -> tuple[Predictor, Likelihood, Response]:
        """A linear predictor's rows, and the likelihood and the response that it goes into."""
        rows = next(each for each in self.design.predictors if each.parameter == linear.parameter)
        pairs = zip(self.program.sites.likelihoods, self.design.responses, strict=True)
        return rows, *next(pair for pair in pairs if rows.is_latent or pair[0].label == rows.owner)

    @property
    def stages(self) -> list[Stage]:
        return [stage for conditional in self.conditionals if conditional for stage in conditional.stages]

    @cached_property
    def outlooks(self) -> dict[Stage, Outlook]:
        predictors = {stage: k for k, each in enumerate(self.conditionals) if each for stage in each.stages}
        return {stage: Outlook.of(stage, predictors, self.inputs) for stage in predictors}

    @property
    def integrated(self) -> Stage | None:
        """The stage that NUTS need not sample, since its conditional is exact."""
        last = self.stages[-1] if self.is_exact and self.stages else None
        return last if last and last.is_separable and not self.groups[last.term].df else None

    @property
    def depends_on_pilot(self) -> bool:
        """Whether some conditional is not exact, and so is the better for being built near the mode."""
        num_parts = len(self.stages) + len(self.blocks) + len(self.coordinates.cavities)
        return num_parts > 1 or (num_parts == 1 and not (self.is_exact and (self.blocks or self.integrated)))

    @property
    def num_globals(self) -> int:
        return self.coordinates.size

    @property
    def num_dense(self) -> int:
        """The coordinates among which the pilot finds correlations."""
        return self.num_globals - self.coordinates.num_diagonal

    @property
    def num_scales(self) -> int:
        """The coordinates before the coefficients, which have no units."""
        scales = set(self.program.sites.scales)
        return sum(block.size for block in takewhile(scales.__contains__, self.coordinates.blocks))

    @property
    def ends(self) -> list[int]:
        """Where each stage's coordinates end."""
        return list(accumulate((len(stage.shift) for stage in self.stages), initial=self.num_globals))[1:]

    @property
    def smaller_effects(self) -> list[int]:
        """The coordinates of the stages that are neither exact nor joined, whose q(u | θ) is frozen at the pilot's."""
        others = {term.term for block in self.blocks for term in block.terms}
        others |= {last.term for each in self.conditionals if each for last in each.stages[-1:] if last.is_separable}
        stages = zip(self.stages, self.ends, strict=True)
        return [at for stage, end in stages if stage.term not in others for at in range(end - len(stage.shift), end)]

    @property
    def num_sampled(self) -> int:
        """The number of coordinates that NUTS moves in."""
        return self.num_globals + sum(len(stage.shift) for stage in self.stages if stage is not self.integrated)

    @property
    def cost(self) -> int:
        """Roughly the numbers that one gradient works through."""
        of_stages = sum(10 * len(stage.shift) + 2 * stage.coupling.nnz for stage in self.stages)
        of_stages += sum(each.extra_cost for each in self.outlooks.values())
        mixed = sum(len(stage.shift) * stage.shape[1] for stage in self.stages if stage.mixing is not None)
        passes = 2 * len(self.inputs) if self.program.sites.is_recorded else 1
        of_rows = 0 if self.is_exact else 4 * self.design.num_rows * passes + mixed // 2
        of_wide = sum(linear.rotation.size // 4 for linear in self.inputs if linear.wide)
        of_theta = self.num_dense**2 + 20 * self.coordinates.num_diagonal + of_wide
        return 100 + of_theta + of_stages + of_rows + sum(block.cost for block in self.blocks)

    def non_centred(self) -> "Structure":
        """Only for a likelihood that is not exact."""
        return replace(
            self, conditionals=tuple(each and each.non_centred(len(each.stages)) for each in self.conditionals)
        )

    def subsample(self, rows: Integers) -> "Structure":
        """The same coordinates, with a likelihood of these rows alone, weighted to stand for them all."""
        for term in (term for term in self.program.sites.terms if isinstance(term, Series | NoiseFree)):
            what = term.formula.text if isinstance(term, Series) else term.latents[0].label
            raise InputError(f"batch_size cannot be combined with {what}, which needs all the rows. Leave it out.")
        design, factor = self.design.take(rows), self.design.num_rows / len(rows)
        responses = (replace(each, weights=row_weights(each) * factor) for each in design.responses)
        design = replace(design, responses=tuple(responses))
        return replace(self, design=design, inputs=tuple(linear.take(rows) for linear in self.inputs))
