"""A model before its data and priors: the formulas, each response's family, and how the responses are tied together."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from torchbayes.errors import InputError, check_flag, listing
from torchbayes.families import Family, FamilyChoice, LinkChoice, Mixture, get_family
from torchbayes.formula import Encoder, Formula
from torchbayes.formula.design import only_one
from torchbayes.formula.dropped import Dropped
from torchbayes.formula.joint import JointFormula, name_of_response, parse_model
from torchbayes.formula.joint_encoder import JointEncoder
from torchbayes.formula.learned import Learned
from torchbayes.model.combinations import can_integrate_latents, check_combinations, obstacle_to_rescor
from torchbayes.model.suitability import check_formula_suits_family

Families = FamilyChoice | Mapping[str, FamilyChoice]  # One for all responses, or one for each.


@dataclass(frozen=True, eq=False)
class Specification:
    formula: Formula | JointFormula
    families: tuple[Family, ...]
    rescor: bool = False

    @classmethod
    def read(
        cls,
        formula: str | Sequence[str],
        family: Families,
        link: LinkChoice = None,
        *,
        nl: bool = False,
        rescor: bool | None = None,
        columns: Collection[object] = (),
    ) -> "Specification":
        """A later formula is of a response if it is for one of these `columns`, and for no parameter of the family."""
        check_flag("nl", nl)
        by_name = isinstance(family, Mapping)
        given = [get_family(each) for each in (family.values() if isinstance(family, Mapping) else [family])]

        def is_response(name: str) -> bool:
            is_listed = isinstance(family, Mapping) and name in family
            return is_listed or (name in columns and not any(_has_parameter(each, name) for each in given))

        parsed = parse_model(formula, nl=nl, is_response=is_response)
        parts = parsed.parts
        unbound = _by_response(list(family), given, parts) if by_name else given * len(parts)  # type: ignore[arg-type]
        families = [
            get_family(each, own).for_formulas(part.parameters)
            for part, each, own in zip(parts, unbound, _links(link, parts, unbound), strict=True)
        ]
        for part, each in zip(parts, families, strict=True):
            check_formula_suits_family(part, each)
        is_correlated = _rescor(rescor, parts, families)
        check_combinations(parts, families)
        is_sampled = not can_integrate_latents(parts, families, rescor=is_correlated)
        parts = tuple(
            replace(
                part,
                means=each.numbered("mu") if isinstance(each, Mixture) else part.means,
                latents=tuple(replace(latent, is_sampled=is_sampled) for latent in part.latents),
            )
            for part, each in zip(parts, families, strict=True)
        )
        whole = replace(parsed, parts=parts) if isinstance(parsed, JointFormula) else parts[0]
        return cls(whole, tuple(families), is_correlated)

    @property
    def is_joint(self) -> bool:
        return len(self.families) > 1

    @property
    def nl(self) -> bool:
        return any(part.expression for part in self.formula.parts)

    @property
    def family(self) -> Family:
        return only_one(self.families, (part.name for part in self.formula.parts))

    def encoder(
        self, data: pd.DataFrame, *, dropped: Dropped | None = None, data2: Mapping[str, object] | None = None
    ) -> Encoder:
        kinds = [each.response_kind for each in self.families]
        if isinstance(self.formula, JointFormula):
            return JointEncoder(self.formula, data, kinds, dropped=dropped, data2=data2)
        return Encoder(self.formula, data, response_kind=kinds[0], dropped=dropped, data2=data2)

    def restored_encoder(self, data: pd.DataFrame, learned: Sequence[Learned], dropped: Dropped) -> Encoder:
        kinds = [each.response_kind for each in self.families]
        if isinstance(self.formula, JointFormula):
            return JointEncoder.restored(self.formula, kinds, data, learned, dropped)
        return Encoder.restored(self.formula, kinds[0], data, learned[0], dropped)


def _has_parameter(family: Family, name: str) -> bool:
    names = ["mu", *(each.name for each in family.auxiliary), *family.share_names]
    return name in names or (family.has_several_means and name.startswith("mu"))


def _by_response(keys: list[str], families: list[Family], parts: Sequence[Formula]) -> list[Family]:
    named = {name_of_response(parts, key, "response in family"): each for key, each in zip(keys, families, strict=True)}
    if lacking := [part.response.value.text for part in parts if part.name not in named]:
        raise InputError(
            f"family has no entry for {listing(lacking)}. Give one for each response, or one name for all."
        )
    return [named[part.name] for part in parts]


def _links(link: LinkChoice, parts: Sequence[Formula], families: Sequence[Family]) -> Iterator[LinkChoice]:
    """Among several responses, the keys are as in formulas: "y1" for its mean, "sigma_y1", or "sigma" for all."""
    if len(parts) == 1 or not isinstance(link, Mapping):
        yield from [link] * len(parts)
        return
    unused = set(link)
    for part, family in zip(parts, families, strict=True):
        own: dict[str, Any] = {
            key: value for key, value in link.items() if _has_parameter(family, key) and "_" not in key
        }
        unused -= own.keys()
        for key, name in ((key, name) for key in link for name in {part.name, part.response.value.text}):
            if key == name or key.endswith(f"_{name}"):
                own["mu" if key == name else key.removesuffix(f"_{name}")] = link[key]
                unused.discard(key)
        yield own
    if unused:
        name = parts[0].name
        raise InputError(
            f"link has the key {listing(sorted(unused))}. Use a response, or a name such as 'sigma_{name}'."
        )


def _rescor(wanted: bool | None, parts: Sequence[Formula], families: Sequence[Family]) -> bool:
    """By default wherever it can be had, as in brms, unless one response's effect on another would mimic it."""
    obstacle = obstacle_to_rescor(parts, families)
    if wanted is None:
        responses = {name for part in parts for name in part.response.value_columns}
        is_path = any(responses.intersection(each.population_columns) for part in parts for each in part.predictors)
        return not (obstacle or is_path)
    check_flag("rescor", wanted)
    if wanted and obstacle:
        raise InputError(f"rescor=True {obstacle}. Leave it out; (1 | p | g) can still tie the responses together.")
    return bool(wanted)
