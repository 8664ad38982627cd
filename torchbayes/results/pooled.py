"""What a pooled fit cannot do. It has the program of the first of its fits, and the draws of all."""

from torchbayes.errors import InputError
from torchbayes.results.record import FitRecord

# Among its settings, if its fits learned different codings of their predictors.
UNLIKE_CODING = "unlike_coding"


def check_has_rows(fit: FitRecord, purpose: str, remedy: str = "Use it on each of those fits") -> None:
    if fit.num_pooled > 1:
        raise InputError(f"{purpose} needs the fitted rows, and this fit pools {fit.num_pooled} data sets. {remedy}.")


def check_can_predict(fit: FitRecord) -> None:
    if fit.settings.get(UNLIKE_CODING):
        raise InputError(
            "The pooled fits coded a predictor differently, as scale(), poly() and smooths of an imputed column do, so "
            "they cannot predict together. Predict from each, and stack the draws; or write the transformation with "
            "fixed numbers, as in I((x - 50) / 10)."
        )
