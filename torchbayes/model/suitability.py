"""Refuses a formula or data that the family has no meaning for."""

from collections.abc import Iterable

from torchbayes.errors import DataError, FormulaError, listing, suggestion
from torchbayes.families import FAMILIES, Family, Ordinal
from torchbayes.families.categories import Categories
from torchbayes.families.real import Gaussian
from torchbayes.formula import Formula
from torchbayes.formula.design import Design

_EXAMPLES = {"trials": "trials(n)", "dec": "dec(choice)"}


def check_formula_suits_family(formula: Formula, family: Family) -> None:
    """All that can be checked without data."""
    for addition in sorted(formula.additions - family.allowed_additions):
        suited = [name for name, other in FAMILIES.items() if addition in other.allowed_additions]
        where = f"It is for {listing(suited, 8)}" if suited else "It is for a family that lists it in `additions`"
        raise FormulaError(f"The {family.name} family does not take {addition}(). Remove it. {where}.")
    for addition in sorted(family.required_additions - formula.additions):
        example = _EXAMPLES.get(addition, f"{addition}(x)")
        raise FormulaError(f"The {family.name} family needs {addition}(): write `y | {example} ~ ...`.")
    if "mi" in formula.additions and formula.response.se is not None and type(family) is not Gaussian:
        raise FormulaError(
            f"The error in mi(sd) is for the gaussian family, and cannot be combined with {family.name}."
        )
    _check_parameters((name for name, _ in formula.constants), family, ())
    if not family.has_several_means:
        _check_parameters(formula.parameters[1:], family, ())
    for predictor in formula.own_predictors:
        if predictor.specific and not (isinstance(family, Ordinal) and predictor.parameter == "mu"):
            raise FormulaError(
                "cs() gives a coefficient for each threshold, so it is for the response's own formula "
                "under an ordinal family."
            )
        if predictor.specific and formula.response.thres_by:
            raise FormulaError("cs() cannot be combined with thres(gr = ). Remove one of them.")


def check_design_suits_family(design: Design, family: Family) -> None:
    response = design.response
    own = (each for each in design.predictors if each.owner == response.label and not each.is_latent)
    others = [each.parameter for each in own if not each.is_of_location]
    if isinstance(family, Categories) and len(response.levels) > family.most_categories:
        raise DataError(
            f"The {family.name} family takes up to {family.most_categories} categories, and {response.name!r} has "
            f"{len(response.levels):,}. Check the column, or join some categories."
        )
    _check_parameters(others, family, design.means)
    if family.response_kind == "ordinal" and not design.predictors[0].has_intercept:
        raise FormulaError("An ordinal model's thresholds are its intercepts. Remove `0 +` or `- 1`.")
    if "sigma" in others and response.se is not None and not response.se_with_sigma:
        raise FormulaError("Under se() there is no sigma to model. Write `se(column, sigma = TRUE)` to add one.")
    for name, counts in {"weights": response.weights, "trials": response.trials}.items():
        if counts is not None and not counts.any():
            raise DataError(f"{name}() is zero in every row, so the data say nothing. Check its column.")


def _check_parameters(given: Iterable[str], family: Family, means: tuple[str, ...]) -> None:
    names = [*(name for name in means if name != "mu"), *(parameter.name for parameter in family.auxiliary)]
    for parameter in given:
        if parameter not in names:
            valid = f"A further formula can be given for {listing(names, 10)}." if names else "Remove its formula."
            valid += " If it is another response, the data need its column; if it is non-linear, pass nl=True."
            raise FormulaError(
                f"The {family.name} family has no parameter {parameter!r}.{suggestion(parameter, names)} {valid}"
            )
