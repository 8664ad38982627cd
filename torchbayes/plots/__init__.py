"""Plots of fits and of draws. Each returns a Matplotlib figure, and changes no global style."""

from torchbayes.plots.checks import pp_check
from torchbayes.plots.comparison import compare_fits
from torchbayes.plots.conditional import effects
from torchbayes.plots.groups import group_effects
from torchbayes.plots.marginal_effects import comparisons
from torchbayes.plots.marginals import areas, halfeye, intervals, ridges, rope
from torchbayes.plots.methods import elbo, grid, pairs, trace
from torchbayes.plots.prior_densities import priors
from torchbayes.plots.refits import calibration, prior_sensitivity
from torchbayes.plots.residual_plots import residuals
from torchbayes.plots.smooth_terms import smooths

__all__ = [
    "areas",
    "calibration",
    "compare_fits",
    "comparisons",
    "effects",
    "elbo",
    "grid",
    "group_effects",
    "halfeye",
    "intervals",
    "pairs",
    "pp_check",
    "prior_sensitivity",
    "priors",
    "residuals",
    "ridges",
    "rope",
    "smooths",
    "trace",
]
