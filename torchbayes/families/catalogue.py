"""The families by name, and the way from what a user passes to a family with its links."""

import re
from collections.abc import Mapping
from dataclasses import replace
from inspect import isabstract

from torchbayes.errors import InputError, check_choice, listing
from torchbayes.families import categories, circular, counts, diffusion, hazards, ordinal, positive, real, zeros
from torchbayes.families.family import Family
from torchbayes.families.links import LINKS
from torchbayes.families.parameter import Auxiliary

FamilyChoice = str | Family | type[Family]
LinkChoice = str | Mapping[str, str] | None

_DEFINITIONS: tuple[type[Family], ...] = (
    *(real.Gaussian, real.Student, real.SkewNormal, real.ExGaussian, real.AsymmetricLaplace),
    *(positive.Lognormal, positive.ShiftedLognormal, positive.Gamma, positive.Exponential, positive.Weibull),
    *(positive.Beta, hazards.Cox, circular.VonMises, diffusion.Wiener),
    *(
        counts.Bernoulli,
        counts.Binomial,
        counts.BetaBinomial,
        counts.Poisson,
        counts.NegativeBinomial,
        counts.Geometric,
    ),
    *(ordinal.Cumulative, ordinal.StoppingRatio, ordinal.ContinuationRatio, ordinal.AdjacentCategory),
    *(categories.Categorical, categories.Multinomial, categories.Dirichlet),
    *(zeros.ZeroInflatedPoisson, zeros.ZeroInflatedNegativeBinomial, zeros.ZeroInflatedBinomial),
    *(zeros.ZeroInflatedBetaBinomial, zeros.ZeroInflatedBeta, zeros.ZeroOneInflatedBeta),
    *(zeros.HurdlePoisson, zeros.HurdleNegativeBinomial, zeros.HurdleGamma, zeros.HurdleLognormal),
)

# Each with its default links.
FAMILIES: Mapping[str, Family] = {family.name: family() for family in _DEFINITIONS}

_ONLY_IN_BRMS = frozenset(
    {
        *("com_poisson", "dirichlet2", "dirichlet_multinomial", "discrete_weibull", "frechet", "gen_extreme_value"),
        *("hurdle_cumulative", "inverse.gaussian", "inverse_gaussian", "logistic_normal", "mixture", "negbinomial2"),
        *("xbeta", "zero_inflated_asym_laplace"),
    }
)
_SHORT_FORMS = {"^normal$": "gaussian", "^zi_": "zero_inflated_", "^hu_": "hurdle_"}  # Which brms takes too.


def get_family(family: FamilyChoice, link: LinkChoice = None) -> Family:
    """A family, bound to its links. `link` is that of mu, or a dict by parameter. The rest keep theirs.

    >>> get_family("bernoulli", "probit").link, get_family("hurdle_gamma", {"hu": "identity"}).link_of("hu")
    (Link('probit'), Link('identity'))
    """
    chosen = _unbound(family)
    links = dict(link) if isinstance(link, Mapping) else {} if link is None else {"mu": link}
    if "mu" in links:
        check_choice(f"{chosen.name} link", links["mu"], chosen.links)
        chosen = replace(chosen, link=LINKS[links.pop("mu")])
    others = dict(chosen.other_links)
    for name, wanted in links.items():
        check_choice(f"{chosen.name} parameter", name, ["mu", *(each.name for each in chosen.auxiliary)])
        check_choice(f"link of {name}", wanted, chosen.definition(name).links)
        others.pop(name, None)
        if wanted != chosen.definition(name).links[0]:
            others[name] = LINKS[wanted]
    return replace(chosen, other_links=tuple(sorted(others.items())))


def is_built_in(family: Family) -> bool:
    return type(family) in _DEFINITIONS


def _unbound(family: FamilyChoice) -> Family:
    if isinstance(family, type) and issubclass(family, Family):
        _check_is_complete(family)
        return family()
    if isinstance(family, Family):
        _check_is_complete(type(family))
        return family
    if not isinstance(family, str):
        raise InputError(f"family must be a name such as 'poisson', or a subclass of Family, not {family!r}.")
    name = family.lower()
    for pattern, whole in _SHORT_FORMS.items():
        name = re.sub(pattern, whole, name)
    if (stem := name.partition("(")[0]) in _ONLY_IN_BRMS:
        raise InputError(
            f"brms has the family {stem!r}, but torchbayes does not. "
            "You can write it as a subclass of torchbayes.Family."
        )
    if name not in FAMILIES:
        _refuse_wrapper(name)
        # A wrapper's name is nearer to that of the family that it wraps than to any other, and that is another model.
        names = [each for each in FAMILIES if re.match("zero|hurdle", each) or not re.match("zero|hurdle", name)]
        check_choice("family", family, names, limit=40)
    return FAMILIES[name]


def _refuse_wrapper(name: str) -> None:
    """The nearest name is that of another model, so none is suggested unless the wrapped family is misspelt."""
    if not (found := re.fullmatch("(zero_inflated|hurdle)_(.*)", name)) or found[2] not in FAMILIES:
        return
    base = FAMILIES[found[2]]
    if not base.discrete and (same := {f"zero_inflated_{base.name}", f"hurdle_{base.name}"} & FAMILIES.keys()):
        raise InputError(
            f"{base.name} has no zeros of its own, so the family {name!r} is the same as {same.pop()!r}. Write that."
        )
    wrapper = "ZeroInflated" if base.discrete and found[1] != "hurdle" else "Hurdle"
    raise InputError(
        f"The family {name!r} is not built in. With the names in torchbayes.families, you can write it as "
        f"`class Mine({wrapper}, wraps=type(FAMILIES[{base.name!r}])): ...`."
    )


def _check_is_complete(family: type[Family]) -> None:
    missing = [name for name in ("name", "links") if not getattr(family, name, None)]
    if missing or isabstract(family):
        raise InputError(
            f"The family {family.__name__} must define {listing([*missing, *sorted(family.__abstractmethods__)])}."
        )
    if isinstance(family.links, str):
        raise InputError(f"{family.__name__}.links must be a tuple. Write ({family.links!r},), with the comma.")
    if not isinstance(family.auxiliary, tuple | list) or not all(isinstance(x, Auxiliary) for x in family.auxiliary):
        raise InputError(
            f"{family.__name__}.auxiliary must be a tuple such as (Auxiliary('shape', 'gamma(2, 0.1)'),), "
            "with the comma."
        )
    names = ["mu", *(each.name for each in family.auxiliary)]
    if len(set(names)) < len(names):
        raise InputError(f"The parameters of {family.__name__} need different names, and are {listing(names, 10)}.")
    for link in family.links:
        check_choice(f"link in {family.__name__}.links", link, LINKS)
