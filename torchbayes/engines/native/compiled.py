"""A regression's posterior as a compiled density: lays its structure out for the kernels."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse

from torchbayes.coordinates.conditional import Conditional, Stage
from torchbayes.coordinates.inputs import Input
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.density import NativeDensity, Workspaces, share_out
from torchbayes.engines.native.joint_table import JointTable
from torchbayes.engines.native.kernels.joint import joint_density, joint_map
from torchbayes.engines.native.kernels.likelihood import InputData, Quadratic
from torchbayes.engines.native.kernels.matrices import split_matrix
from torchbayes.engines.native.kernels.regression import RegressionData, group_effects, regression_density
from torchbayes.engines.native.kernels.stage import StageData
from torchbayes.engines.native.level_table import LevelTable
from torchbayes.engines.native.parameter_tape import ParameterTape
from torchbayes.engines.native.row_table import row_table
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Packed, addresses, zeros
from torchbayes.numerics.threads import in_threads
from torchbayes.numerics.triangular import strip_ends

# Effects found in one call, between which Ctrl-C is heard.
_EFFECTS_PER_CALL = 1_000_000


class CompiledDensity(NativeDensity):
    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.size = structure.num_sampled
        self.address = (joint_density() if structure.blocks else regression_density()).address
        self._recording, self._joint_table = ParameterTape.of(structure), structure.blocks and JointTable(structure)
        num_standardised = self.size - structure.num_globals
        self._constant = -0.5 * num_standardised * math.log(2 * math.pi)
        self._constant += sum(block.coefficients.log_volume for block in structure.blocks)

        self._starts = {
            stage: end - len(stage.shift) for stage, end in zip(structure.stages, structure.ends, strict=True)
        }
        # Each input's γ and sampled u lie in one stretch of memory, where a stage can reach those of the others.
        lengths = list(map(self._length_of, structure.inputs, structure.conditionals))
        self._offsets = [0, *accumulate(-(-length // WIDTH) * WIDTH for length in lengths)]
        self._level_tables = {stage: self._level_table(stage, stage is structure.integrated) for stage in self._starts}
        self._quadratic = self._pack_quadratic() if structure.is_exact else None
        self._row_table = None if structure.is_exact else row_table(structure)
        self._forward_workspaces, self._effects_workspaces = Workspaces(), Workspaces()

    def unjoin(self, points: Floats, cores: int = 1) -> Floats:
        """Points, of any leading shape, with each joint block's coefficients and v in place of its ε."""
        return self._unjoin(points.reshape(-1, self.size), cores)[1].reshape(points.shape)

    def without_gradients(self, points: Floats, cores: int = 1) -> tuple[Floats, Floats]:
        """The log densities, and the unjoined points that are found on the way."""
        log_jacobians, unjoined = self._unjoin(points, cores)
        make = partial(self._pack_model, finds_gradient=False)
        heights = share_out(regression_density().address, self._forward_workspaces, make, unjoined, cores)[0]
        return heights + log_jacobians, unjoined

    def _unjoin(self, points: Floats, cores: int) -> tuple[Floats | float, Floats]:
        if not self.structure.blocks:
            return 0.0, points
        return share_out(joint_map().address, self._workspaces, self.workspace, points, cores)

    def effects(self, points: Floats, *, seed: np.random.SeedSequence, cores: int = 1) -> tuple[Floats, ...]:
        """From unjoined (chain, draw, coordinate) to each term's effects, as (chain, draw, level, coefficient).

        To spare memory the standardised effects in `points` are overwritten, and the results are views. The
        stage that was integrated out is drawn from its exact conditional.
        """
        integrated = self.structure.integrated
        count = len(integrated.shift) if integrated else 0
        noise = np.empty((*points.shape[:2], count + count % 2))
        step = 1 + _EFFECTS_PER_CALL // (self.size + noise.shape[-1])
        pieces = [
            (chain, slice(at, at + step)) for chain in range(len(points)) for at in range(0, points.shape[1], step)
        ]

        make = partial(self._pack_model, finds_effects=True)

        def find(piece: tuple[int, slice], piece_seed: np.random.SeedSequence) -> None:
            np.random.default_rng(piece_seed).random(out=noise[piece])
            self._effects_workspaces.call(group_effects().address, make, points[piece], noise[piece])

        if self.structure.stages:
            in_threads(cores, find, pieces, seed.spawn(len(pieces)))
        effects: dict[int, Floats] = {}
        values = self.structure.coordinates.constrain(points)[0] if self.structure.stack else {}
        for stage, start in self._starts.items():
            flat = noise[..., :count] if stage is integrated else points[..., start : start + len(stage.shift)]
            own = flat.reshape(*flat.shape[:2], *stage.shape)
            if stage.mixing is not None:
                for chain in own:
                    chain[:] = (chain.reshape(-1, stage.shape[1]) @ stage.mixing.T).reshape(chain.shape)
            parts = self.structure.groups[stage.term].effects_of_parts(own.swapaxes(-1, -2), values)
            effects.update(zip(self.structure.numbers_of(stage), parts, strict=True))
        return tuple(effects[number] for number in sorted(effects))

    def effects_at(self, point: Floats) -> list[Floats]:
        """Each term's, as (level, coefficient)."""
        unjoined = self.unjoin(point[None, None].copy())
        return [each[0, 0] for each in self.effects(unjoined, seed=np.random.SeedSequence(0))]

    def workspace(self) -> Packed:
        model = self._pack_model()
        return self._joint_table.workspace(regression_density().address, model) if self._joint_table else model

    def _length_of(self, linear: Input, conditional: Conditional | None) -> int:
        stages = conditional.stages if conditional else ()
        return len(linear.basis) + sum(len(stage.shift) for stage in stages if stage is not self.structure.integrated)

    def _level_table(self, stage: Stage, merges: bool) -> LevelTable:
        outlook, offsets = self.structure.outlooks[stage], self._offsets
        firsts = {number: offsets[number] + count for number, count in outlook.num_fixed.items()}  # Of their u.
        columns = [np.arange(offsets[number], first) for number, first in firsts.items()]
        columns.append(firsts[outlook.predictor] + np.arange(stage.start))
        columns += [
            firsts[number] + each.start + np.arange(len(each.shift)) for number, each in outlook.earlier.items()
        ]
        return LevelTable(outlook.as_one(), np.concatenate(columns), offsets, merges=merges)

    def _pack_model(self, *, finds_gradient: bool = True, finds_effects: bool = False) -> Packed:
        structure = self.structure
        tape = self._recording.workspace()
        pairs = list(zip(structure.inputs, structure.conditionals, self._recording.weight_slots, strict=True))
        # The z of the blocks that share each correlation matrix, and their gradients.
        shared = {
            group.shared: zeros(2, group.shared.dimension, group.num_levels)
            for group in structure.groups
            if group.shared
        }
        memory = zeros(2, self._offsets[-1])
        inputs = [
            self._pack_input(*pair, memory, offset, tape, shared, finds_effects)
            for pair, offset in zip(pairs[:1] if structure.is_exact else pairs, self._offsets, strict=False)
        ]
        rows = self._row_table.workspace(inputs, self._recording, tape) if self._row_table else None
        model = RegressionData(
            self.size,
            self._constant,
            tape.address,
            self._recording.log_prior_slot,
            addresses(inputs),
            self._quadratic.address if self._quadratic else 0,
            rows.address if rows else 0,
            int(finds_gradient),
        )
        return Packed(model, keep=(tape, inputs, rows, self._quadratic))

    @cached_property
    def _unmerged(self) -> LevelTable:
        """The stage that is integrated out, with every level's own effects."""
        stage = self.structure.stages[-1]
        return self._level_table(stage, False) if self._level_tables[stage].is_merged else self._level_tables[stage]

    def _pack_input(
        self,
        linear: Input,
        conditional: Conditional | None,
        slots: Integers,
        memory: Floats,
        offset: int,
        tape: Packed,
        shared: Mapping[Any, Floats],
        finds_effects: bool,
    ) -> Packed:
        num_fixed, stages = len(linear.basis), conditional.stages if conditional else ()
        integrated = self.structure.integrated
        effects, gradients = memory[:, offset : offset + self._length_of(linear, conditional)]
        packed = []
        for stage in stages:
            size = stage.shape[0]
            table = self._unmerged if finds_effects and stage is integrated else self._level_tables[stage]
            levels, tiles = table.workspace()
            outlook = self.structure.outlooks[stage]
            on_earlier, of_scale = outlook.loadings(self.structure.groups, self._recording.loading_slots)
            scale = self._recording.scale_workspace(of_scale, tape, outlook.num_later)
            group = self.structure.groups[stage.term]
            standards = shared.get(group.shared, zeros(2, 0, 0))
            data = StageData(
                tape=tape.address,
                scale_factor=scale.address,
                sigma=self._recording.slot_of(linear.sigma),
                df=self._recording.slot_of(group.df.name if group.df else None),
                num_later=outlook.num_later,
                coordinate=-1 if stage is integrated else self._starts[stage],
                all_effects=memory[0],
                all_gradients=memory[1],
                effects=effects[num_fixed:][stage.effects].reshape(size, -1),
                gradients=gradients[num_fixed:][stage.effects].reshape(size, -1),
                scale=scale.struct.scale,
                scale_gradient=scale.struct.gradient,
                earlier=np.ascontiguousarray(on_earlier),
                standards=standards[0],
                standard_gradients=standards[1],
                **levels,
            )
            packed.append(Packed(data, keep=(tiles, scale)))
        whole = InputData(
            slots=slots,
            changes=zeros(len(slots)),
            change_gradients=zeros(len(slots)),
            origin=linear.origin,
            rotation=linear.square_rotation,
            strip_ends=strip_ends(linear.square_rotation),
            num_fixed=num_fixed,
            rotated=zeros(len(slots)),
            stages=addresses(packed),
            effects=effects,
            gradients=gradients,
        )
        return Packed(whole, keep=packed)

    def _pack_quadratic(self) -> Packed:
        structure = self.structure
        linear, (weights, target, total_weight, constant, is_orthonormal) = structure.inputs[0], structure.squares
        num_fixed, conditional = len(linear.basis), structure.conditionals[0]
        count = sum(len(stage.shift) for stage in structure.stages if stage is not structure.integrated)
        num_orthonormal = num_fixed if is_orthonormal else 0
        own = np.zeros((num_fixed, 0)) if num_orthonormal else (linear.basis * weights) @ linear.basis.T
        left, right, projection = own, sparse.csc_array((num_fixed, 0)), linear.basis @ (weights * target)
        if conditional and count:
            mixed = conditional.fixed_gram[:count]
            left = np.vstack([own if own.size else np.zeros((num_fixed, num_fixed)), mixed])
            right = sparse.vstack([sparse.csr_array(mixed.T), conditional.gram[:count, :count]], format="csc")
            projection = np.concatenate([projection, conditional.projection[:count]])

        self._constant += constant
        totals = float(weights @ target**2), total_weight
        return Packed(
            Quadratic(
                num_orthonormal, *split_matrix(left, right), projection, *totals, self._recording.slot_of(linear.sigma)
            )
        )
