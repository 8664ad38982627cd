"""Analyses that fit one model many times, serially or on any `concurrent.futures.Executor`."""

from torchbayes.analysis.refits.calibration import calibrate
from torchbayes.analysis.refits.cross_validation import kfold
from torchbayes.analysis.refits.results import Calibration, KFold, PriorSensitivity
from torchbayes.analysis.refits.sensitivity import prior_sensitivity

__all__ = ["Calibration", "KFold", "PriorSensitivity", "calibrate", "kfold", "prior_sensitivity"]
