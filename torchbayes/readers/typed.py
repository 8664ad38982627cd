"""Read the formats that store their columns' types: Parquet, SPSS, Stata and R."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, check_choice, listing, warn
from torchbayes.readers.cells import without_markers

_R_DATA_TYPES = {"LIST", "VEC", "SYM", "CHAR", "STR", "LGL", "INT", "REAL", "CPLX"}


def read_parquet(path: Path, markers: set[str]) -> pd.DataFrame:
    data = pd.read_parquet(path, engine="pyarrow")
    named = [name for name in data.index.names if name is not None and name not in data.columns]
    data = (data.reset_index(named) if named else data).reset_index(drop=True)
    decimals = [name for name, column in data.items() if pd.api.types.infer_dtype(column) == "decimal"]
    return data.astype(dict.fromkeys(decimals, float))


def read_spss_or_stata(path: Path, markers: set[str], *, encoding: str | None) -> pd.DataFrame:
    import pyreadstat

    is_stata = path.suffix.lower() == ".dta"
    read: Any = pyreadstat.read_dta if is_stata else partial(pyreadstat.read_sav, user_missing=True)
    data, about = read(str(path), encoding=encoding)
    for name in data:
        labels, is_ordinal = about.variable_value_labels.get(name, {}), about.variable_measure[name] == "ordinal"
        ranges = [(each["lo"], each["hi"]) for each in about.missing_ranges.get(name, [])]
        # Neither program has any missing text but the empty one.
        data[name] = _labelled(data[name].infer_objects(), labels, ranges, markers | {""}, ordered=is_ordinal)
    return data


def _labelled(codes: pd.Series, labels: Any, missing: list[Any], markers: set[str], ordered: bool = False) -> pd.Series:
    """Labels in the order of their codes, where every value has one. Codes in the `missing` ranges are no levels."""

    def valid(values: pd.Series) -> pd.Series:
        for low, high in missing:
            values = values.mask(values.between(low, high))
        return without_markers(values, markers)

    # Stata also labels its missing values, which are letters among numbers.
    codes, known = valid(codes), [code for code in labels if isinstance(code, str) != (codes.dtype.kind in "iuf")]
    labels = {code: labels[code] for code in valid(pd.Series(known)).dropna()} if known else {}
    if not labels or not codes.dropna().isin(list(labels)).all():
        return codes
    uses = Counter(labels.values())
    levels = {code: text if uses[text] == 1 else f"{text} ({code})" for code, text in sorted(labels.items())}
    return codes.map(levels).astype(pd.CategoricalDtype(list(levels.values()), ordered))


def read_r(path: Path, markers: set[str], *, encoding: str | None, table: str | None) -> pd.DataFrame:
    import rdata

    constructors: dict[str | bytes, Any] = {"data.frame": _RDataFrame, "factor": _factor, "integer64": _integer64}
    constructors["haven_labelled"] = partial(_haven_labelled, markers=markers)
    with warnings.catch_warnings():
        # The content tells .rds from .rda, whatever the file is called.
        warnings.filterwarnings("ignore", "Wrong extension|Unknown file type|Tag not implemented")
        try:
            parsed = rdata.parser.parse_file(path)
        except (NotImplementedError, ValueError) as error:
            if "RObjectType" not in str(error):
                raise
            advice = 'In R, save the data frame alone: saveRDS(data, "data.rds").'
            raise DataError(f"It holds an object that only R can read, such as a fitted model. {advice}") from error
        _drop_code(parsed.object, rdata.parser.RObjectType.NILVALUE)
        # A class without a constructor is read as the class it extends: a tibble as a data frame.
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        warnings.filterwarnings("error", "Exception while decoding")
        encoding = encoding or parsed.extra.encoding or "utf-8"
        try:
            content = rdata.conversion.convert(parsed, constructors, default_encoding=encoding)
        except UserWarning as error:
            advice = "Name its encoding, as in --encoding windows-1252."
            raise DataError(f"Its text is not in {encoding} ({error}). {advice}") from error

    objects = content if isinstance(content, dict) else {path.stem: content}
    frames = {str(name): value for name, value in objects.items() if isinstance(value, _RDataFrame)}
    if not frames:
        raise DataError("It holds no data frame. In R, save the result of as.data.frame().")
    if table is None and len(frames) > 1:
        raise DataError(f"It holds several data frames: {listing(frames, limit=20)}. Choose one with --table.")
    check_choice("--table", table := table or next(iter(frames)), frames)
    return frames[table].to_pandas()


def _drop_code(node: Any, null: Any) -> None:
    """Turn functions, formulas and environments into NULL. They hold no table, and rdata fails on many of them."""
    if (node.referenced_object or node).info.type.name not in _R_DATA_TYPES:
        node.info.type, node.info.object, node.attributes = null, False, None
    members = node.value if node.info.type.name in ("LIST", "VEC") else ()
    for part in filter(None, [node.attributes, *members]):
        _drop_code(part, null)


class _RDataFrame:
    """R's columns, held until one data frame is chosen. rdata's own constructor fails on `scale(x)`."""

    def __init__(self, columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
        self.columns, self.names = columns, list(attributes.get("names", []))

    def to_pandas(self) -> pd.DataFrame:
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise DataError(f"Several columns are called {listing(repeated)}. Give each its own name.")
        table, contrasts = {}, {}
        for name in self.names:
            values = self.columns[name]
            if isinstance(values, _RFactor):
                table[str(name)] = pd.Series(values.categorical)
                if (coding := _coding(values, str(name))) is not None:
                    contrasts[str(name)] = {"levels": values.categorical.categories.tolist(), "coding": coding}
            elif (column := _r_column(values)) is None:
                warn(f"Left out column {str(name)!r}, which holds several values in each row.", DataWarning)
            else:
                table[str(name)] = column
        data = pd.DataFrame(table)
        data.attrs = {"contrasts": contrasts} if contrasts else {}
        return data


def _r_column(values: Any) -> pd.Series | None:
    """A vector or one-column matrix as a Series; None for a list or a wider matrix."""
    if isinstance(values, pd.Series):
        return pd.Series(values).reset_index(drop=True)
    if not hasattr(values, "shape") or values.shape[1:] not in [(), (1,)]:
        return None
    # tolist() gives None for a masked value, which is how rdata marks NA in integers and logicals.
    items = np.ma.asarray(values).ravel().tolist()
    dtype = "boolean" if values.dtype == bool and None in items else None
    return pd.Series([np.nan if item is None else item for item in items], dtype=dtype)


class _RFactor(NamedTuple):
    categorical: pd.Categorical
    contrasts: Any  # None, the name of a function, or a matrix with a row for each level.


def _factor(codes: Any, attributes: Mapping[str, Any]) -> _RFactor:
    """Codes count from 1. rdata writes NA as 0, which its own constructor takes for the last level."""
    levels = attributes["levels"].tolist()
    values = [levels[code - 1] if code else None for code in codes.tolist()]
    named = [level for level in levels if level is not None]
    categorical = pd.Categorical(values, named, ordered="ordered" in attributes["class"])
    return _RFactor(categorical, attributes.get("contrasts"))


def _coding(factor: _RFactor, name: str) -> str | dict[str, list[float]] | None:
    """A factor's contrasts: the name of their kind, or their columns by the names that R gives them."""
    if factor.contrasts is None:
        return None
    levels, stored = factor.categorical.categories, np.asarray(factor.contrasts)
    if stored.shape == (1,) and isinstance(function := stored.item(), str):
        if function != "contr.SAS":
            return function.removeprefix("contr.")
        return dict(zip(levels[:-1], np.eye(len(levels)).tolist(), strict=False))
    if stored.ndim != 2 or len(stored) != len(levels):
        warn(f"Left out the contrasts of {name!r}, which are not a matrix with a row for each level.", DataWarning)
        return None
    # rdata gives a matrix that has names as an xarray, which counts along an axis that has none.
    labels = factor.contrasts[factor.contrasts.dims[1]].to_numpy() if hasattr(factor.contrasts, "dims") else ()
    names = [label for label in labels if isinstance(label, str)]
    if len(set(names)) < stored.shape[1]:
        names = [str(number + 1) for number in range(stored.shape[1])]
    return dict(zip(map(str, names), stored.T.astype(float).tolist(), strict=True))


def _haven_labelled(values: Any, attributes: Mapping[str, Any], markers: set[str]) -> Any:
    """An SPSS or Stata column as the R package haven imports it: codes, and a named vector of labels."""
    codes, labels = _r_column(values), attributes.get("labels")
    if codes is None or labels is None:
        return values
    missing = [(code, code) for code in attributes.get("na_values", [])]
    missing += [attributes["na_range"]] if "na_range" in attributes else []
    return _labelled(codes, {code: str(text) for text, code in labels.to_series().dropna().items()}, missing, markers)


def _integer64(values: Any, attributes: Mapping[str, Any]) -> pd.Series:
    """The R package bit64 keeps integers in the bits of doubles, with the smallest of them for NA."""
    integers = np.asarray(values, dtype=np.float64).view(np.int64)
    missing = integers == np.iinfo(np.int64).min
    return pd.Series(pd.arrays.IntegerArray(integers, missing) if missing.any() else integers)
