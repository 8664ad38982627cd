"""Writing and reading the file."""

import json
import math
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchbayes.errors import FitFileError, InputError
from torchbayes.families import Family, FamilyChoice
from torchbayes.model import Draws, Program
from torchbayes.results.diagnostics import Diagnostics
from torchbayes.results.record import FitRecord, SavedModel
from torchbayes.results.storage import format1
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.families import checked_families
from torchbayes.results.storage.regression import check_families, read_regression, write_regression
from torchbayes.results.storage.tables import Description, TableWriter, read_table
from torchbayes.results.storage.writing import write_whole

FORMAT_VERSION = 2
_UPGRADES = {1: format1.upgrade}  # Each leads from its format to the next.
_DRAW = ("chain", "draw")


def save(fit: FitRecord, path: str | PathLike[str]) -> None:
    target = _as_path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"There is no folder {str(target.parent)!r} to save the fit in. Create it first.")
    if target.exists() and not target.is_file():
        raise InputError(f"{str(path)!r} is a folder or a device. Give the name of a file, such as 'fit.nc'.")
    arrays = ArrayStore()
    # NumPy's scalars, which a user can pass as options, become plain numbers.
    manifest = json.dumps(_write(arrays, fit), default=np.generic.item)

    def fill(file: Any) -> Iterator[None]:
        file.attrs["torchbayes_format"] = FORMAT_VERSION
        yield from arrays.write(file)
        file.attrs["manifest"] = manifest

    try:
        write_whole(target, fill)
    except OSError as error:
        megabytes = math.ceil((arrays.num_bytes + len(manifest)) / 1e6)
        raise OSError(
            error.errno,
            f"Cannot save the fit as {str(path)!r}: {error.strerror or error}. The fit and any older file are "
            f"unharmed. Save it where you can write {megabytes:,} MB or more.",
        ) from error


def read(path: str | PathLike[str], families: Sequence[FamilyChoice] = ()) -> FitRecord:
    import h5netcdf

    source, name, own = _as_path(path), repr(str(path)), checked_families(families)
    if not source.is_file():
        raise FitFileError(f"There is no file {name}. Check the path.")
    try:
        with h5netcdf.File(source, "r") as file:
            version = file.attrs.get("torchbayes_format")
            _check_version(version)
            arrays, manifest = ArrayStore(file), json.loads(file.attrs["manifest"])
            for older in range(version, FORMAT_VERSION):
                manifest = _UPGRADES[older](arrays, manifest)
            return _read(arrays, manifest, own)
    except InputError as error:
        raise FitFileError(f"Cannot load {name}. {error}") from error
    except PermissionError:
        raise
    except (
        OSError,
        RuntimeError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise FitFileError(
            f"Cannot load {name}: it is cut short, damaged, or not a saved fit ({error}). "
            "Copy it again from where it was saved."
        ) from error


def _as_path(path: str | PathLike[str]) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"path must be the name of a file, such as 'fit.nc', not {type(path).__name__}.")
    return Path(path).expanduser()


def _check_version(version: Any) -> None:
    if version is None:
        raise FitFileError("It is not a torchbayes fit. Only a file from `fit.save` can be loaded.")
    if version > FORMAT_VERSION:
        raise FitFileError(
            f"Its format, {version}, is newer than the {FORMAT_VERSION} that this version reads. Upgrade torchbayes."
        )


def _write(arrays: ArrayStore, fit: FitRecord) -> Description:
    def optional(path: str, array: np.ndarray | None, *dimensions: str) -> Description | None:
        return None if array is None else arrays.put(path, array, dimensions)

    posterior, diagnostics = fit.posterior, fit.diagnostics
    manifest: Description = {
        "method": fit.method,
        "seconds": fit.seconds,
        "settings": dict(fit.settings),
        "problems": diagnostics.problems,
        "divergences": diagnostics.divergences,
        "parameters": posterior.names,
        "values": arrays.put("posterior/values", posterior.values, (*_DRAW, "parameter"), parameter=posterior.names),
        "sample_stats": {
            name: arrays.put(f"sample_stats/{name}", values, _DRAW) for name, values in fit.sample_stats.items()
        },
        "elbo": optional("svi/elbo", fit.elbo, "step"),
        "log_ratios": optional("svi/log_ratios", diagnostics.log_ratios, "draw"),
        "grid": None if fit.grid is None else TableWriter(arrays, "grid").table(fit.grid),
    }
    if isinstance(fit.source, SavedModel):
        return manifest | {
            "observed": optional("pyro/observed", fit.source.observed, "observation"),
            "log_likelihood": optional("pyro/log_likelihood", fit.source.log_likelihood, "draw", "observation"),
        }
    manifest |= {
        "regression": write_regression(arrays, fit.program, posterior),
        "effects": [],
    }
    for number, ((term, _), effects) in enumerate(zip(fit.program.groups, posterior.effects, strict=True)):
        labels = {"level": term.levels, "coefficient": term.coefficients}
        manifest["effects"].append(arrays.put(f"effects{number}/values", effects, (*_DRAW, *labels), **labels))
    return manifest


def _read(arrays: ArrayStore, manifest: Description, families: Sequence[Family]) -> FitRecord:
    def optional(key: str) -> np.ndarray | None:
        return None if manifest[key] is None else arrays.get(manifest[key])

    source = (
        read_regression(arrays, manifest["regression"], families)
        if "regression" in manifest
        else SavedModel(optional("observed"), optional("log_likelihood"))
    )
    effects = tuple(map(arrays.get, manifest.get("effects", ())))
    posterior = Draws(tuple(manifest["parameters"]), arrays.get(manifest["values"]), effects)
    _check_draws(posterior, source)
    if isinstance(source, Program):
        check_families(manifest["regression"], source, posterior)
    return FitRecord(
        source,
        posterior,
        manifest["method"],
        Diagnostics(manifest["problems"], manifest["divergences"], optional("log_ratios")),
        manifest["seconds"],
        manifest["settings"],
        {name: arrays.get(each) for name, each in manifest["sample_stats"].items()},
        elbo=optional("elbo"),
        grid=None if manifest["grid"] is None else read_table(arrays, manifest["grid"]),
    )


def _check_draws(posterior: Draws, source: Program | SavedModel) -> None:
    names, terms = (source.parameter_names, source.groups) if isinstance(source, Program) else (posterior.names, ())
    leading = posterior.values.shape[:2]
    expected = [(*leading, len(names)), *((*leading, len(t.levels), len(t.coefficients)) for t, _ in terms)]
    if posterior.names != names or [each.shape for each in (posterior.values, *posterior.effects)] != expected:
        raise FitFileError("Its draws are not those of its model's parameters.")
