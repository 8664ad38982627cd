"""The families by name, and the way from what a user passes to a family with its links."""

import re
from collections.abc import Mapping, Sequence
from inspect import isabstract
from itertools import cycle

from torchbayes.errors import InputError, check_choice, listing
from torchbayes.families import categories, circular, counts, diffusion, hazards, ordinal, positive, real, zeros
from torchbayes.families.family import Family
from torchbayes.families.links import LINKS
from torchbayes.families.mixture import MOST_COMPONENTS, Mixture
from torchbayes.families.parameter import Auxiliary
from torchbayes.formula.interpreter import members
from torchbayes.formula.syntax import Call, Node, parse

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
        *("hurdle_cumulative", "inverse.gaussian", "inverse_gaussian", "logistic_normal", "negbinomial2"),
        *("xbeta", "zero_inflated_asym_laplace"),
    }
)
_SHORT_FORMS = {"^normal$": "gaussian", "^zi_": "zero_inflated_", "^hu_": "hurdle_"}  # Which brms takes too.


def get_family(family: FamilyChoice, link: LinkChoice = None, *, own: Sequence[Family] = ()) -> Family:
    """A family, bound to its links. `link` is that of mu, or a dict by parameter. The rest keep theirs.

    The names of the `own` families come before the built-in ones.

    >>> get_family("bernoulli", "probit").link, get_family("hurdle_gamma", {"hu": "identity"}).link_of("hu")
    (Link('probit'), Link('identity'))
    """
    is_mixture = isinstance(family, str) and re.match(r"\s*mixture\s*(\(|$)", family.lower())
    named = next((each for each in own if each.name == family), None)
    chosen = named or (_read_mixture(str(family), own) if is_mixture else _unbound(family))
    links = dict(link) if isinstance(link, Mapping) else {} if link is None else {"mu": link}
    for name, wanted in links.items():
        chosen = chosen.with_link(name, wanted)
    return chosen


def is_built_in(family: Family) -> bool:
    return all(map(is_built_in, family.components)) if type(family) is Mixture else type(family) in _DEFINITIONS


def _read_mixture(text: str, own: Sequence[Family]) -> Mixture:
    """With brms's options: `nmix` repeats each component, and `order` is "mu" or "none"."""
    call = parse(text)
    options = dict(call.keywords) if isinstance(call, Call) else {}
    for name in options:
        check_choice("option of mixture()", name, ("nmix", "order"))
    components = [_read_component(node, own) for node in (call.arguments if isinstance(call, Call) else ())]
    counts = [member.value for member in members(options["nmix"])] if "nmix" in options else [1]
    if len(counts) not in (1, len(components)) or not all(count in range(1, MOST_COMPONENTS + 1) for count in counts):
        raise InputError(f"nmix must be one count, or one for each family, of 1 to {MOST_COMPONENTS}: {text!r}.")
    repeated = tuple(each for each, count in zip(components, cycle(counts)) for _ in range(int(count)))
    order = options["order"].text.strip("\"'") if "order" in options else None
    if order is not None:
        check_choice("order of a mixture", order, ("mu", "none", "TRUE", "FALSE"))
    return Mixture(components=repeated, is_ordered=order and order in ("mu", "TRUE"))  # type: ignore[arg-type]


def _read_component(node: Node, own: Sequence[Family]) -> Family:
    """From `poisson`, `"poisson"`, `poisson()` or `poisson(link = "sqrt")`."""
    if not isinstance(node, Call):
        return get_family(node.text.strip("\"'"), own=own)
    links = {name.removeprefix("link_").replace("link", "mu"): value for name, value in node.keywords}
    links |= dict(zip(["mu"], node.arguments, strict=False))
    return get_family(node.function, {name: value.text.strip("\"'") for name, value in links.items()}, own=own)


def _unbound(family: FamilyChoice) -> Family:
    if isinstance(family, type) and issubclass(family, Family):
        _check_is_complete(family)
        return family()
    if isinstance(family, Family):
        for each in family.components if isinstance(family, Mixture) else [family]:
            _check_is_complete(type(each))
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
