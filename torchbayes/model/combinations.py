"""Which of the features that tie rows or responses together can be had at once. The rest are refused by name."""

from collections import Counter
from collections.abc import Sequence

from torchbayes.errors import FormulaError, listing
from torchbayes.families import Family, Mixture
from torchbayes.families.positive import Lognormal
from torchbayes.families.real import Gaussian, Student
from torchbayes.formula import Formula
from torchbayes.formula.latent import Latent, read_latent
from torchbayes.formula.reader import PredictorFormula

MOST_LATENTS = 10


def obstacle_to_rescor(parts: Sequence[Formula], families: Sequence[Family]) -> str | None:
    """In words that follow "rescor=True"."""
    if len(parts) < 2:
        return "needs several responses, as in mvbind(y1, y2) ~ x"
    if {type(each) for each in families} not in ({Gaussian}, {Student}):
        return "needs responses that are all gaussian, or all student"
    for part in parts:
        if others := sorted(part.additions - {"se", "weights", "mi"}):
            return f"cannot be combined with {others[0]}()"
        if "mi" in part.additions and part.response.se is not None:
            return "cannot be combined with the error in mi(sd)"
        if part.series:
            return f"cannot be combined with {part.series.text}"
        if any(latent.source for latent in part.latents):
            return "cannot be combined with a predictor in mi()"
        if "nu" in (*part.parameters, *dict(part.constants)):
            return "gives the responses one nu, so it cannot be combined with a formula for nu"
    if len({part.response.weights for part in parts}) > 1:
        return "needs the same weights() on every response"
    return None


def check_combinations(parts: Sequence[Formula], families: Sequence[Family]) -> None:
    by_name = {part.name: (part, family) for part, family in zip(parts, families, strict=True)}
    for part, family in by_name.values():
        if part.response.subset is not None and len(parts) == 1:
            raise FormulaError("subset() is for a model of several responses. For one, take the subset of the data.")
        if part.expression:
            _check_nonlinear(part, family)
        if part.series:
            _check_series(part, family)
        if isinstance(family, Mixture):
            _check_mixture(part, family)
    if latents := max((part.latents for part in parts), key=len):
        if len(latents) > MOST_LATENTS:
            raise FormulaError(f"A model takes up to {MOST_LATENTS} variables in me() and mi(), not {len(latents)}.")
        if any(part.response.subset is not None for part in parts):
            raise FormulaError(f"{latents[0].label} cannot be combined with subset(). Remove one of them.")
        for latent in latents:
            if latent.source is not None:
                _check_source(latent, *by_name[latent.source])


def can_integrate_latents(parts: Sequence[Formula], families: Sequence[Family], *, rescor: bool) -> bool:
    """Whether the unknown values only add normal noise to normal responses, each to one response and in one row."""
    sources = {latent.source for part in parts for latent in part.latents}
    readers: Counter[str] = Counter()
    for part, family in zip(parts, families, strict=True):
        if not (reading := [each for each in part.own_predictors if each.noisy]):
            continue
        is_normal = type(family) in (Gaussian, Lognormal) and family.link.name == "identity"
        is_alone = not (rescor or part.series or part.name in sources or part.additions - {"se", "mi"})
        if not (is_normal and is_alone and reading == [part.predictors[0]] and _is_linear_in_latents(reading[0])):
            return False
        # Those of me() are correlated, so they count as one.
        readers.update({each.label if each.function == "mi" else "me" for each in reading[0].latents})
    by_name = {part.name: family for part, family in zip(parts, families, strict=True)}
    return (
        max(readers.values(), default=1) == 1
        and all(latent.by is None for part in parts for latent in part.latents)
        and all(type(by_name[name]) is Gaussian for name in sources if name is not None)
    )


def _is_linear_in_latents(predictor: PredictorFormula) -> bool:
    assert predictor.noisy
    return all(sum(read_latent(node) is not None for node in term) == 1 for term in predictor.noisy.terms)


def _check_nonlinear(part: Formula, family: Family) -> None:
    assert part.expression
    if family.has_several_means:
        raise FormulaError(f"nl=True cannot be combined with the family {family.name}, which has several means.")
    if both := [each.name for each in family.auxiliary if each.name in part.expression.parameters]:
        raise FormulaError(
            f"{both[0]!r} is a parameter of the {family.name} family, so the non-linear formula needs another name."
        )
    if part.response.thres_by is not None:
        raise FormulaError("nl=True cannot be combined with thres(gr = ). Remove one of them.")


def _check_series(part: Formula, family: Family) -> None:
    assert part.series
    text = part.series.text
    if type(family) not in (Gaussian, Student):
        raise FormulaError(
            f"{text} is for the gaussian and student families, and cannot be combined with {family.name}. For a "
            "lognormal response, fit log(y); for others, a smooth of time or a group term may serve."
        )
    if family.link.name != "identity":
        raise FormulaError(f"{text} cannot be combined with the {family.link.name} link. Use the identity.")
    allowed = {"subset"} if part.series.is_covariance else {"subset", "weights"}
    if others := sorted(part.additions - allowed):
        raise FormulaError(f"{text} cannot be combined with {others[0]}(). Remove one of them.")
    if part.series.is_covariance and "nu" in part.parameters:
        raise FormulaError(f"Under {text} a series has one nu, so it cannot be combined with a formula for nu.")


def _check_mixture(part: Formula, family: Mixture) -> None:
    weights = family.share_names
    if (count := len(set(weights) & set(part.parameters))) not in (0, len(weights) - 1):
        raise FormulaError(
            f"Give formulas for all but one of {listing(weights, 9)}, not for {count}. The other is the reference."
        )
    if set(weights) & set(dict(part.constants)):
        raise FormulaError(
            "A mixture's weights cannot be fixed. Give 'theta' a tight prior, such as dirichlet(700, 300)."
        )
    formulas = {each.parameter: each for each in part.own_predictors}
    means = (formulas.get(name, formulas["mu"]) for name in family.numbered("mu"))
    if family.is_ordered and not all(each.population.has_intercept for each in means):
        raise FormulaError(
            "A mixture of one family tells its components apart by the order of their intercepts, so each needs one. "
            'Keep them, or add order = "none" to the family and set priors that tell the components apart.'
        )


def _check_source(latent: Latent, part: Formula, family: Family) -> None:
    if type(family) not in (Gaussian, Lognormal):
        raise FormulaError(
            f"{latent.label} is imputed from a gaussian or lognormal response, and cannot be combined with "
            f"{family.name}. Transform that column, or impute it beforehand and use pool."
        )
    if others := [
        *sorted(f"{name}()" for name in part.additions - {"mi"}),
        *([part.series.text] if part.series else []),
    ]:
        raise FormulaError(
            f"The response that {latent.label} is imputed from cannot have {others[0]}. Remove one of them."
        )
