"""A fold can hold out all that bounds a coefficient, such as the only row of a rare level.

Under a flat prior the rest then have no posterior, and the row no predictive density. Such a coefficient gets a weak
prior in that fold alone, scaled as in rstanarm (Gelman et al. 2008).
"""

from dataclasses import replace

import numpy as np

from torchbayes.errors import listing
from torchbayes.formula import Design
from torchbayes.model import Program
from torchbayes.model.identifiability import UnboundedError, check_flat_priors_are_safe
from torchbayes.priors import Prior

_WIDTH = 2.5


def bounded_on(program: Program, design: Design) -> tuple[Program, list[str]]:
    """The model of these rows, and a sentence about any weak priors that it needed."""
    sites, weak = program.sites, dict[str, Prior]()
    while True:
        try:
            for part in replace(program, design=design, sites=sites).parts:
                check_flat_priors_are_safe(part.design, part.sites)
            break
        except UnboundedError as error:
            if not (
                more := {
                    name: prior
                    for part in program.parts
                    for name, prior in _weak_priors(part).items()
                    if name in error.names and name not in weak
                }
            ):
                raise
            weak |= more
            sites = program.with_encoder(program.encoder, weak).sites
    priors = listing([f"{name} ~ {prior}" for name, prior in weak.items()], 3)
    note = f"The other folds leave a coefficient unbounded, so this fold's score rests on {priors}. Set your own prior."
    return replace(program, design=design, sites=sites), [note] * bool(weak)


def _weak_priors(program: Program) -> dict[str, Prior]:
    """Over its column's range, a coefficient may move the linear predictor by a few times that one's spread."""
    priors = {}
    for rows, predictor in zip(program.design.predictors, program.sites.predictors, strict=True):
        if rows.owner != program.design.response.label:
            continue
        spread = 1.0
        if rows.is_mean:
            family, response = program.family.stand_in(program.design.response)
            eta = family.rough_eta(response)
            spread = float(np.std(eta) if predictor.population.intercept else np.sqrt(np.mean(eta**2)))
            spread = spread if spread and family.link.name in ("identity", "inverse") else max(spread, 1.0)
        for block, column in zip(predictor.coefficients, predictor.column_of_each(rows).T, strict=False):
            scale = _WIDTH * spread / (np.ptp(column) or np.abs(column).max() or 1.0)
            priors[block.name] = Prior("normal", (0.0, float(f"{scale:.2g}")))
    return priors
