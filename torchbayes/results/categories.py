"""A response's categories as its user knows them. Inside a model, they are coded 1, 2, ..."""

from dataclasses import replace

import numpy as np

from torchbayes.errors import InputError
from torchbayes.families import Mixture
from torchbayes.families.diffusion import Wiener
from torchbayes.families.family import observed
from torchbayes.formula.design import Response
from torchbayes.formula.factors import number_in
from torchbayes.model import Program
from torchbayes.model.likelihood import Likelihood
from torchbayes.numerics.arrays import Floats


def has_named_categories(program: Program) -> bool:
    """Whether the response is a category that has no mean: one in no order, or one that is not a number."""
    if program.is_joint:
        return any(has_named_categories(program.of_response(name)) for name in program.response_names)
    kind = program.family.response_kind
    return kind == "categorical" or (kind == "ordinal" and _numbers(program.design.response.levels) is None)


def categories_of(program: Program, scale: str) -> tuple[str, ...]:
    """The labels of the last dimension of `fitted` on this scale, where it has one."""
    if program.is_joint:
        return program.response_names
    if isinstance(program.family, Mixture):
        return program.family.numbered("")
    levels, has_several_means = program.design.response.levels, program.family.has_several_means
    if scale == "response" or (scale == "parameter" and has_several_means):
        return levels
    # One for each category but the reference, or else for the threshold above each but the last.
    return levels[1:] if has_several_means else levels[:-1]


def is_choice_and_time(program: Program) -> bool:
    return not program.is_joint and isinstance(program.family, Wiener)


def signed_times(response: Response) -> Floats:
    """The response as a model `with_signed_times` draws it."""
    return np.where(response.decision == 0, -1, 1) * observed(response)


def with_signed_times(program: Program) -> Program:
    """The same model, whose draws show the choice that was made by their sign."""
    if not isinstance(program.family, Wiener):
        raise InputError(f"negative_rt is for the wiener family, and this is {program.family.name}. Leave it out.")
    family = replace(program.family, is_signed=True)
    return replace(
        program, sites=replace(program.sites, likelihoods=(replace(program.sites.likelihood, family=family),))
    )


def in_own_values(program: Program, values: Floats) -> Floats:
    """Codes become the categories' own numbers, where they have them. Other responses stay as they are."""

    def of(likelihood: Likelihood, response: Response, codes: Floats) -> Floats:
        numbers = _numbers(response.levels) if likelihood.family.response_kind in ("ordinal", "categorical") else None
        return codes if numbers is None else np.append(np.nan, numbers)[np.nan_to_num(codes).astype(np.intp)]

    if not program.is_joint:
        return of(program.sites.likelihood, program.design.response, values)
    return np.stack(list(map(of, program.sites.likelihoods, program.design.responses, np.moveaxis(values, -1, 0))), -1)


def observed_values(program: Program) -> Floats:
    """The responses as `predict` codes them, and NaN where one is missing. Several are side by side."""
    parts = []
    for response in program.design.responses:
        gaps = [each == 1 for each in (response.is_missing, response.is_outside) if each is not None]
        if program.is_joint and observed(response).ndim > 1:
            raise InputError(f"{response.name!r} has several columns of its own. Pass response=.")
        parts.append(np.where(np.any(gaps, axis=0), np.nan, observed(response).T).T if gaps else observed(response))
    return in_own_values(program, np.column_stack(parts) if program.is_joint else parts[0])


def _numbers(levels: tuple[str, ...]) -> Floats | None:
    """
    >>> _numbers(("-1", "0", "2.5")), _numbers(("0", "1", "2+")), _numbers(("1.1", "1.10"))
    (array([-1. ,  0. ,  2.5]), None, None)
    """
    numbers = [number_in(level) for level in levels]
    return None if None in numbers or len(set(numbers)) < len(numbers) else np.array(numbers, dtype=np.float64)
