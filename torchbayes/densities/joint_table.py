"""The joint blocks of a structure, as `kernels.joint` reads them."""

import numpy as np

from torchbayes.densities.kernels.joint import Block, Joint, Term
from torchbayes.densities.parameter_table import ParameterTable
from torchbayes.numerics.native import Packed, addresses, zeros
from torchbayes.structure.joint import JointBlock
from torchbayes.structure.model import Structure


def joint_workspace(structure: Structure, table: ParameterTable, density: int, model: Packed) -> Packed:
    """One thread's `Joint`, around the regression's C function and that thread's `Model`."""
    parameters = table.workspace()
    blocks = [_pack_block(block, table, parameters) for block in structure.blocks]
    scratch = zeros(structure.num_sampled), zeros(structure.num_globals)
    joint = Joint(density, model.address, parameters.address, addresses(blocks), *scratch)
    return Packed(joint, keep=(model, parameters, blocks))


def _pack_block(block: JointBlock, table: ParameterTable, parameters: Packed) -> Packed:
    own, size = block.coefficients, len(block.shift)
    num_effects = size - len(own.positions)
    coordinates, terms = np.concatenate([np.full(num_effects, -1), own.positions]), []
    for each in block.terms:
        if each.coordinate >= 0:
            rows = (each.rows + np.arange(each.size)[:, None]).ravel()
            coordinates[rows] = each.coordinate + np.arange(len(rows))
        scale = table.scale_workspace(each.term, parameters)
        scratch = zeros(each.size, each.size), zeros(each.size, each.size)
        terms.append(Packed(Term(scale.address, each.rows, each.coordinate, *scratch), keep=scale))

    columns = np.arange(size)
    gram = block.gram[(columns >= block.firsts[:, None]) & (columns <= columns[:, None])]
    band = zeros(max((each.size for each in block.terms), default=1), size)
    band[0, num_effects:] = own.precision
    packed = Block(
        parameters.address,
        table.sigma if block.is_scaled_by_sigma else -1,
        addresses(terms),
        block.firsts,
        np.concatenate([[0], np.cumsum(columns + 1 - block.firsts)]),
        gram,
        block.shift,
        coordinates,
        own.given,
        own.given_centre,
        np.ascontiguousarray(block.coupling.T),
        own.centre,
        np.ascontiguousarray(own.basis),
        np.pad(own.slope, (num_effects, 0)),
        band,
        zeros(*band.shape),
        zeros(len(gram)),
        *(zeros(size) for _ in range(5)),
        zeros(3, size),
    )
    return Packed(packed, keep=terms)
