"""Marginal effects: what a fit expects, averaged over rows or over a balanced grid."""

from torchbayes.analysis.marginal.averages import avg_comparisons, avg_predictions, avg_slopes
from torchbayes.analysis.marginal.means import marginal_means

__all__ = ["avg_comparisons", "avg_predictions", "avg_slopes", "marginal_means"]
