"""The distributions of a response, with brms's names, parameters, links and default priors."""

from torchbayes.families.catalogue import FAMILIES, FamilyChoice, LinkChoice, get_family, is_built_in
from torchbayes.families.distribution import FamilyDistribution
from torchbayes.families.family import Family
from torchbayes.families.links import LINKS, Link
from torchbayes.families.mixture import Mixture
from torchbayes.families.ordinal import Ordinal
from torchbayes.families.parameter import Auxiliary
from torchbayes.families.row import Row
from torchbayes.families.zeros import Hurdle, ZeroInflated

__all__ = [
    "FAMILIES",
    "LINKS",
    "Auxiliary",
    "Family",
    "FamilyChoice",
    "FamilyDistribution",
    "Hurdle",
    "Link",
    "LinkChoice",
    "Mixture",
    "Ordinal",
    "Row",
    "ZeroInflated",
    "get_family",
    "is_built_in",
]
