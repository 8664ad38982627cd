"""The distributions of a response, with brms's names, parameters, links and default priors."""

from collections.abc import Mapping
from dataclasses import replace

from torchbayes.errors import check_choice
from torchbayes.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from torchbayes.families.distribution import FamilyDistribution
from torchbayes.families.family import Auxiliary, Family
from torchbayes.families.links import LINKS, Link
from torchbayes.families.ordinal import Cumulative
from torchbayes.families.positive import Beta, Gamma, Lognormal, ShiftedLognormal
from torchbayes.families.real import ExGaussian, Gaussian, Student

__all__ = [
    "FAMILIES",
    "LINKS",
    "Auxiliary",
    "Cumulative",
    "Family",
    "FamilyDistribution",
    "Link",
    "get_family",
]

_DEFINITIONS: tuple[type[Family], ...] = (
    Gaussian,
    Lognormal,
    Bernoulli,
    Binomial,
    Poisson,
    NegativeBinomial,
    Student,
    ShiftedLognormal,
    ExGaussian,
    Gamma,
    Beta,
    Cumulative,
)

# Each with its default link.
FAMILIES: Mapping[str, Family] = {family.name: family(LINKS[family.links[0]]) for family in _DEFINITIONS}


def get_family(name: str, link: str | None = None) -> Family:
    """The family of this name, bound to `link` or to its default one.

    >>> get_family("bernoulli", "probit")
    Bernoulli(link=Link('probit'))
    """
    check_choice("family", name, FAMILIES)
    family = FAMILIES[name]
    if link is None:
        return family
    check_choice(f"{name} link", link, family.links)
    return replace(family, link=LINKS[link])
