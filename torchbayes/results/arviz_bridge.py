"""All use of ArviZ, with the same results under 0.23 and 1.x. It is imported on first use."""

import math
import re
import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.numerics.arrays import Floats
from torchbayes.results.categories import categories_of
from torchbayes.results.record import FitRecord

_SAMPLE = ("chain", "draw")
_ELEMENT = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]", re.DOTALL)


@cache
def _arviz() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz
    return arviz


def _is_before_version_1() -> bool:
    return _arviz().__version__.startswith("0.")


def to_arviz(fit: FitRecord, log_likelihood: Floats | None, predicted: Floats | None = None) -> Any:
    """A `/` in a name becomes the division slash `∕`, and a name that a dimension has gains a `_`."""
    import xarray as xr

    groups = {"prior" if fit.method == "prior" else "posterior": _parameters(fit)}
    if fit.sample_stats:
        groups["sample_stats"] = ({name: (_SAMPLE, each) for name, each in fit.sample_stats.items()}, {})
    if (observed := fit.observed) is not None and fit.num_pooled == 1:
        names = fit.program.response_names if fit.is_regression else ("observed",)
        rows = {"row": _row_labels(fit, len(observed))}
        has_columns = observed.ndim > 1 and len(names) == 1
        columns = {"category": list(categories_of(fit.program, "response"))} if has_columns else {}

        def by_response(values: Floats, *dimensions: str) -> tuple[dict[str, Any], dict[str, Any]]:
            parts = zip(names, np.moveaxis(values, -1, 0) if len(names) > 1 else [values], strict=True)
            return {name: ((*dimensions, "row", *columns), each) for name, each in parts}, rows | columns

        groups["observed_data"] = by_response(observed)
        if log_likelihood is not None:
            values = log_likelihood.reshape(*fit.posterior.values.shape[:2], -1)
            groups["log_likelihood"] = ({", ".join(names): ((*_SAMPLE, "row"), values)}, rows)
        if predicted is not None:
            values = predicted.reshape(*fit.posterior.values.shape[:2], *predicted.shape[1:])
            group = "prior_predictive" if fit.method == "prior" else "posterior_predictive"
            groups[group] = by_response(values, *_SAMPLE)

    sample = dict(zip(_SAMPLE, map(np.arange, fit.posterior.values.shape), strict=False))
    datasets = {}
    for group, (variables, coordinates) in groups.items():
        named = {_safe(name, {*sample, *coordinates}): _read_only(*each) for name, each in variables.items()}
        coordinates = coordinates if group == "observed_data" else sample | coordinates
        datasets[group] = xr.Dataset(named, coordinates, {"inference_library": "torchbayes"})
    return _arviz().InferenceData(**datasets) if _is_before_version_1() else xr.DataTree.from_dict(datasets)


def _parameters(fit: FitRecord) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each variable with its dimensions, and each dimension's labels."""
    posterior = fit.posterior
    if not fit.is_regression:
        return _sites(posterior.names, posterior.values)
    variables: dict[str, Any] = {
        name: (_SAMPLE, posterior.values[..., number]) for number, name in enumerate(posterior.names)
    }
    coordinates: dict[str, Any] = {}
    for (term, sites), effects in zip(fit.program.groups, posterior.effects, strict=True):
        if term.is_latent:
            continue
        level, coefficient = _safe(f"{sites.label}__level"), _safe(f"{sites.label}__coefficient")
        variables[f"r_{sites.label}"] = ((*_SAMPLE, level, coefficient), term.reported(effects))
        coordinates |= {level: list(term.levels), coefficient: list(term.reported_coefficients)}
    return variables, coordinates


def _sites(names: tuple[str, ...], values: Floats) -> tuple[dict[str, Any], dict[str, Any]]:
    """A Pyro model's `site[i,j]` columns, put together again."""
    runs: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        runs.setdefault(found[1] if (found := _ELEMENT.fullmatch(name)) else name, []).append(number)
    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for site, columns in runs.items():
        last = _ELEMENT.fullmatch(names[columns[-1]])
        shape = [int(index) + 1 for index in last[2].split(",")] if last else []
        if math.prod(shape) != len(columns):
            # Scalar sites whose own names have brackets, and that do not count from 0.
            variables |= {names[column]: (_SAMPLE, values[..., column]) for column in columns}
            continue
        own = {_safe(f"{site}_dim_{axis}"): np.arange(size) for axis, size in enumerate(shape)}
        variables[site] = ((*_SAMPLE, *own), values[..., columns].reshape(*values.shape[:2], *shape))
        coordinates |= own
    return variables, coordinates


def _row_labels(fit: FitRecord, count: int) -> np.ndarray:
    labels = fit.program.design.row_labels if fit.is_regression else pd.RangeIndex(count)
    return labels.to_numpy() if labels.is_unique and labels.nlevels == 1 else np.arange(count)


def _safe(name: str, dimensions: set[str] | None = None) -> str:
    return name.replace("/", "∕") + "_" * (name in (dimensions or ()))


def _read_only(dimensions: Any, values: np.ndarray) -> tuple[Any, np.ndarray]:
    """Group effects can be too large to copy, and an edit must not reach the fit."""
    view = values.view()
    view.flags.writeable = False
    return dimensions, view
