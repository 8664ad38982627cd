"""A table with a new response, drawn at given values of the parameters."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbayes.errors import InputError, listing, suggestion
from torchbayes.families.diffusion import Wiener
from torchbayes.formula.functions import columns_in
from torchbayes.formula.syntax import Call
from torchbayes.interface.simulated_responses import column_name, simulated_columns
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Block
from torchbayes.results.categories import is_choice_and_time, with_signed_times
from torchbayes.terms import Shrunk

_INVERSES: dict[str, Callable[[Floats], Floats]] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda y: 10**y,
    "log1p": np.expm1,
}


def simulated_table(program: Program, data: pd.DataFrame, values: Any, seed: np.random.SeedSequence) -> pd.DataFrame:
    """`data` holds the program's rows, and those that it left out, which get no response."""
    for_effects, for_response = seed.spawn(2)
    if any(part.response.weights is not None for part in program.encoder.formula.parts):
        raise InputError("A row of weight w stands for w responses, and has room for one. Repeat the rows instead.")
    sites = _site_values(program, values, rng := np.random.default_rng(for_effects))
    for group in program.sites.groups:
        sites[group.standard_site] = torch.from_numpy(group.draw_standard(rng, sites, (1, group.num_levels)))
    families = (each.family for each in program.sites.likelihoods)
    if program.is_joint and any(isinstance(each, Wiener) for each in families):
        raise InputError("The wiener family cannot be simulated beside other responses. Simulate it in a model alone.")
    signed = with_signed_times(program) if is_choice_and_time(program) else program
    draw = program.draws_from_sites([sites], 1) if sites else program.constant_draws(1, 1)
    drawn = simulated_columns(signed, draw, lambda part, own: _columns(part, data, own), for_response)
    kept = np.arange(len(data))
    kept = kept if len(data) == program.design.num_rows else np.delete(kept, program.encoder.dropped_positions)
    columns = {name: pd.Series(each, kept).reindex(range(len(data))).array for name, each in drawn.items()}
    return data.assign(**columns)


def _site_values(program: Program, given: Any, rng: np.random.Generator) -> dict[str, Tensor]:
    """Of one draw. An intercept may be given at zero, as `b_Intercept`, or at the predictors' means.

    Details that are not given, such as the wiggles of a smooth, are drawn afresh, as group effects are.
    """
    names, populations = program.parameter_names, [each.population for each in program.sites.predictors]
    centred = {
        at_zero: name
        for each in populations
        for at_zero, name in zip(each.uncentred_names, each.intercept_names, strict=True)
    }
    values = _checked(given, names, program.main_names)
    shrunk = [term for term in program.sites.terms if isinstance(term, Shrunk)]
    # Given the coefficients, the scales of their prior have no bearing on the response.
    for term in shrunk:
        scales = term.start_scales()
        values |= dict.fromkeys(term.derived_names, 1.0)
        for block in term.scales:
            values |= zip(block.parameter_names, np.ravel(scales[block.name]), strict=True)
    if not names:
        return {}
    for block in program.sites:
        if not block.size:
            constant = block.reported(block.constrain(np.zeros(0))[0])
            values = dict(zip(block.parameter_names, np.ravel(constant), strict=True)) | values
        elif block.is_detail:
            values = dict(zip(block.parameter_names, np.ravel(block.draw(rng, ())), strict=True)) | values
    optional = {*centred.values(), *(uncentred for uncentred, name in centred.items() if name in values)}
    if missing := [name for name in program.main_names if name not in values and name not in optional]:
        raise InputError(f"values has nothing for {listing(missing, 20)}. Give a number for each.")
    vector = np.array([values.get(name, 0.0) for name in names])
    try:
        for term in shrunk:
            sds = term.sds(program.site_values(vector[None])).numpy()[0]
            vector[list(map(names.index, term.standard.parameter_names))] = [values[name] for name in term.names] / sds
        # The two intercepts differ by an amount that depends only on the other coefficients.
        implied = program.parameters(program.site_values(vector[None]))[0]
    except (np.linalg.LinAlgError, torch.linalg.LinAlgError):
        raise InputError("The correlations in values cannot all hold at once. Move some of them towards 0.") from None
    for uncentred, name in centred.items():
        if uncentred in values:
            vector[names.index(name)] += values[uncentred] - implied[names.index(uncentred)]
    sites = program.site_values(vector[None])
    for block in (block for block in program.sites if not block.is_detail):
        _check_is_possible(program, block, sites[block.name][0])
    return sites


def _checked(given: Any, names: tuple[str, ...], main: tuple[str, ...]) -> dict[str, float]:
    if not isinstance(given, Mapping | pd.Series):
        raise InputError(f"values must be a dict of numbers by parameter: {listing(main, 20)}.")
    # A row of fit.draws() brings its group effects along.
    items = {
        name: value
        for name, value in given.items()
        if not (isinstance(given, pd.Series) and str(name).startswith("r_"))
    }
    for name, value in items.items():
        if name not in names:
            raise InputError(
                f"There is no parameter {name!r}.{suggestion(name, names)} Choose from {listing(main, 20)}."
            )
        if not (isinstance(value, Real) and np.isfinite(float(value))):
            raise InputError(f"The value of {name!r} must be a finite number, not {value!r}.")
    return {str(name): float(value) for name, value in items.items()}


def _check_is_possible(program: Program, block: Block, value: Tensor) -> None:
    """A value may lie outside its prior, and an sd may be 0."""
    low, high = block.bounds
    for parameter in (each for own in program.sites.likelihoods for each in own.named.values() if block in each.blocks):
        # A bound that the old response set, as on `ndt`, does not hold for a new one.
        high = np.inf if callable(parameter.definition.upper) else high
    if not (((low <= value) & (value <= high)).all() and (not block.shape or block.support.check(value).all())):
        rule = (
            f"from {low:g} to {high:g}"
            if not block.shape
            else "rising thresholds or intercepts, correlations, or shares that add up to 1"
        )
        raise InputError(
            f"The model does not allow these values of {listing(block.parameter_names)}. Give ones that are {rule}."
        )


def _columns(program: Program, data: pd.DataFrame, drawn: Floats) -> dict[str, Any]:
    """The table's columns that give this response."""
    formula, family = program.encoder.formula.response, program.family
    columns: dict[str, Any] = {}
    if formula.cens is not None:
        name = column_name(formula.cens)
        columns[name] = _flags(data[name], np.zeros(len(drawn), bool), ("none", "right"))
    if formula.dec is not None:
        name = column_name(formula.dec)
        columns[name], drawn = _flags(data[name], drawn > 0, ("lower", "upper")), np.abs(drawn)
    if family.response_kind in ("binary", "ordinal", "categorical"):
        return columns | _categories(program, drawn)
    for node, values in zip(
        [part for _, part in formula.parts] or [formula.value], drawn.reshape(len(drawn), -1).T, strict=True
    ):
        if isinstance(node, Call) and node.function in _INVERSES and len(node.children) == 1:
            columns[column_name(node.children[0])] = _INVERSES[node.function](values)
        else:
            columns[column_name(node)] = values.astype(np.int64) if family.discrete and values.max() < 2**62 else values
    return columns


def _categories(program: Program, drawn: Floats) -> dict[str, Any]:
    """Each category is written as the data have it."""
    encoder, response = program.encoder, program.design.response
    node, first = encoder.formula.response.value, int(program.family.has_categories)
    names = [name for name in columns_in(node) if name in encoder.data]
    name = names[0] if len(names) == 1 else column_name(node)
    old, (codes, rows) = encoder.data[name], np.unique(np.asarray(response.values), return_index=True)
    spelling = dict(zip(codes, old.iloc[rows], strict=True))
    for code in set(np.unique(drawn)) - set(codes):
        label = response.levels[int(code) - first] if response.levels else code
        spelling[code] = old.dtype.type(float(label)) if old.dtype.kind in "biuf" else label
    return {name: pd.Series(drawn).map(spelling).astype(old.dtype).array}


def _flags(old: pd.Series, flags: np.ndarray, words: tuple[str, str]) -> np.ndarray:
    return (
        flags
        if old.dtype.kind == "b"
        else flags.astype(np.int64)
        if old.dtype.kind in "iuf"
        else np.array(words)[flags.astype(int)]
    )
