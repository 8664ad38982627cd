"""A regression's posterior as a compiled density: lays its structure out for the kernels."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from torchbayes.densities.density import NativeDensity
from torchbayes.densities.kernels.likelihood import InputData, Quadratic
from torchbayes.densities.kernels.matrices import split_matrix
from torchbayes.densities.kernels.regression import Batch, Model, density_loop, regression_density
from torchbayes.densities.kernels.stage import StageData
from torchbayes.densities.level_table import LevelTable
from torchbayes.densities.parameter_table import ParameterTable
from torchbayes.densities.row_table import row_table
from torchbayes.formula.design import Floats, GroupTerm
from torchbayes.numerics.native import Packed, addresses, zeros
from torchbayes.structure.conditional import Conditional, Stage
from torchbayes.structure.inputs import Input, positions
from torchbayes.structure.merging import row_weights
from torchbayes.structure.model import Structure, exact_weights_and_target

# Effects found in one call, between which Ctrl-C is heard.
_EFFECTS_PER_CALL = 1_000_000


class CompiledDensity(NativeDensity):
    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.size = structure.num_sampled
        self.address = regression_density().address
        program = structure.program
        self._positions = positions(program)
        self._sigma = next((int(at[0]) for site, at in self._positions.items() if site.name == "sigma"), -1)

        self._parameter_table = ParameterTable(structure)
        num_standardised = self.size - structure.num_globals
        self._constant = self._parameter_table.log_constant - 0.5 * num_standardised * math.log(2 * math.pi)

        self._starts = {
            stage: end - len(stage.shift) for stage, end in zip(structure.stages, structure.ends, strict=True)
        }
        self._stage_tables = {
            stage: self._stage_table(linear, stage, term)
            for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True)
            if conditional
            for stage, (_, term) in zip(conditional.stages, linear.terms, strict=True)
        }
        self._level_tables = {
            stage: LevelTable(stage, merges=stage is structure.integrated) for stage in structure.stages
        }
        self._quadratic = self._pack_quadratic() if structure.is_exact else None
        self._row_table = None if structure.is_exact else row_table(structure)
        self._workspaces = [self.workspace()]

    def __call__(self, points: Floats, cores: int = 1) -> tuple[Floats, Floats]:
        points = np.ascontiguousarray(points)
        gradients = np.empty_like(points)
        if cores == 1:
            return self._call(self._workspaces[0], points, gradients), gradients
        self._workspaces += [self.workspace() for _ in range(cores - len(self._workspaces))]
        with ThreadPoolExecutor(cores) as threads:
            shares = (np.array_split(each, cores) for each in (points, gradients))
            return np.concatenate(list(threads.map(self._call, self._workspaces, *shares))), gradients

    def effects(self, points: Floats, *, seed: np.random.SeedSequence, cores: int = 1) -> tuple[Floats, ...]:
        """From (chain, draw, coordinate) to each term's effects, as (chain, draw, level, coefficient).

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

        of_thread = threading.local()

        def find(piece: tuple[int, slice], piece_seed: np.random.SeedSequence) -> None:
            if not hasattr(of_thread, "workspace"):
                of_thread.workspace = self.workspace(finds_effects=True)
            np.random.default_rng(piece_seed).random(out=noise[piece])
            self._call(of_thread.workspace, points[piece], noise[piece])

        if self.structure.stages:
            with ThreadPoolExecutor(cores) as threads:
                list(threads.map(find, pieces, seed.spawn(len(pieces))))
        effects = {}
        for stage, start in self._starts.items():
            flat = noise[..., :count] if stage is integrated else points[..., start : start + len(stage.shift)]
            effects[stage.term] = flat.reshape(*flat.shape[:2], *stage.shape).swapaxes(-1, -2)
        return tuple(effects[number] for number in sorted(effects))

    def workspace(self, *, finds_effects: bool = False) -> Packed:
        structure = self.structure
        parameters = self._parameter_table.workspace()
        pairs = list(zip(structure.inputs, structure.conditionals, strict=True))
        inputs = [
            self._pack_input(*pair, parameters, finds_effects) for pair in (pairs[:1] if structure.is_exact else pairs)
        ]
        rows = self._row_table.workspace(inputs) if self._row_table else None
        model = Model(
            self.size,
            self._constant,
            parameters.address,
            addresses(inputs),
            self._quadratic.address if self._quadratic else 0,
            rows.address if rows else 0,
            finds_effects,
        )
        return Packed(model, keep=(parameters, inputs, rows, self._quadratic))

    @cached_property
    def _unmerged(self) -> LevelTable:
        """The stage that is integrated out, with every level's own effects."""
        stage = self.structure.stages[-1]
        return LevelTable(stage) if self._level_tables[stage].is_merged else self._level_tables[stage]

    def _call(self, workspace: Packed, points: Floats, gradients: Floats) -> Floats:
        log_densities = np.empty(len(points))
        batch = Packed(Batch(self.address, workspace.address, points, gradients, log_densities))
        density_loop()(batch.address)
        return log_densities

    def _pack_input(
        self, linear: Input, conditional: Conditional | None, parameters: Packed, finds_effects: bool
    ) -> Packed:
        num_fixed, stages = len(linear.basis), conditional.stages if conditional else ()
        integrated = self.structure.integrated
        num_sampled = sum(len(stage.shift) for stage in stages if stage is not integrated)
        effects, slopes = (zeros(num_fixed + num_sampled) for _ in range(2))
        packed = []
        for stage in stages:
            size = stage.shape[0]
            table = self._unmerged if finds_effects and stage is integrated else self._level_tables[stage]
            levels, tiles = table.workspace()
            data = StageData(
                parameters=parameters.address,
                all_effects=effects,
                all_slopes=slopes,
                effects=effects[num_fixed:][stage.effects].reshape(size, -1),
                slopes=slopes[num_fixed:][stage.effects].reshape(size, -1),
                scale=zeros(size, size),
                scale_slope=zeros(size, size),
                remainders=zeros(size, size),
                **self._stage_tables[stage],
                **levels,
            )
            packed.append(Packed(data, keep=tiles))
        whole = InputData(
            columns=linear.columns,
            origin=linear.origin,
            rotation=np.ascontiguousarray(linear.rotation),
            stages=addresses(packed),
            effects=effects,
            slopes=slopes,
        )
        return Packed(whole, keep=packed)

    def _stage_table(self, linear: Input, stage: Stage, term: GroupTerm) -> dict[str, Any]:
        """The fields of `StageData` that all threads share."""
        sites, size = self.structure.program.sites.terms[stage.term], stage.shape[0]
        partials = np.full((size, size), -1)
        for site, end, block in zip(sites.correlations, np.cumsum(term.blocks), term.blocks, strict=True):
            if site:
                partials[end - block : end, end - block : end][np.tril_indices(block, -1)] = self._positions[site]
        return {
            "sds": np.concatenate([self._positions[site] for site in sites.sds]),
            "partials": partials.ravel(),
            "sigma": self._sigma if linear.parameter == "mu" and self.structure.is_scaled_by_sigma else -1,
            "coordinate": -1 if stage is self.structure.integrated else self._starts[stage],
        }

    def _pack_quadratic(self) -> Packed:
        structure = self.structure
        family, design, linear = structure.program.family, structure.design, structure.inputs[0]
        weights, target = exact_weights_and_target(family, design.response, linear)
        left, projection = (linear.basis * weights) @ linear.basis.T, linear.basis @ (weights * target)
        right = sparse.csc_array((len(left), 0))
        if (conditional := structure.conditionals[0]) and (count := conditional.stages[-1].start):
            mixed = conditional.fixed_gram[:count]
            left, projection = (
                np.vstack([left, mixed]),
                np.concatenate([projection, conditional.projection[:count]]),
            )
            right = sparse.vstack([sparse.csr_array(mixed.T), conditional.gram[:count, :count]], format="csc")

        # What is left of the log-likelihood at a perfect fit with κ = 1: the normalisers and the Jacobian.
        se = None if design.response.se is None else torch.tensor(design.response.se)
        sigma = torch.tensor(float(se is None), dtype=torch.float64)
        at_data = family.distribution(torch.tensor(target + linear.offset), [sigma], known=se)
        counts = row_weights(design.response)
        self._constant += counts @ at_data.log_prob(torch.tensor(design.response.values)).numpy()
        return Packed(
            Quadratic(*split_matrix(left, right), projection, float(weights @ target**2), counts.sum(), self._sigma)
        )
