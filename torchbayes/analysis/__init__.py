"""Functions of a fit, whichever method made it."""

from torchbayes.analysis.comparison import Comparison, compare_fits
from torchbayes.analysis.contrasts import contrast
from torchbayes.analysis.description import describe, equivalence_test
from torchbayes.analysis.evidence import BayesFactor, bayes_factor
from torchbayes.analysis.hypotheses import Hypothesis, hypothesis
from torchbayes.analysis.information import Waic, waic
from torchbayes.analysis.leave_one_out import Loo, loo, loo_compare
from torchbayes.analysis.marginal import avg_comparisons, avg_predictions, avg_slopes, marginal_means
from torchbayes.analysis.pooling import pool
from torchbayes.analysis.r2 import bayes_r2, loo_r2
from torchbayes.analysis.tables import Table, table
from torchbayes.analysis.variance_shares import icc
from torchbayes.analysis.weighting import model_weights

__all__ = [
    "BayesFactor",
    "Comparison",
    "Hypothesis",
    "Loo",
    "Table",
    "Waic",
    "avg_comparisons",
    "avg_predictions",
    "avg_slopes",
    "bayes_factor",
    "bayes_r2",
    "compare_fits",
    "contrast",
    "describe",
    "equivalence_test",
    "hypothesis",
    "icc",
    "loo",
    "loo_compare",
    "loo_r2",
    "marginal_means",
    "model_weights",
    "pool",
    "table",
    "waic",
]
