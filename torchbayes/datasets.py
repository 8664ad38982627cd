"""Example data: five published data sets, fetched from their authors, and a simulated one."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import platformdirs

from torchbayes.errors import DataError, check_choice

__all__ = ["load", "simulated_reading"]

_HOST = "https://raw.githubusercontent.com"
_BCOGSCI = "bnicenboim/bcogsci/d90fc01e6f6fcdced7ee64c9d2ed607d212ec77c"
_TURKU = "Sdemaeyer2/Turku_brms_2021/c4218f5a9f21b644c0770fe3591d34a0bb0c129c"


@dataclass(frozen=True)
class _Source:
    commit: str
    file: str
    sha256: str

    @property
    def url(self) -> str:
        return f"{_HOST}/{self.commit}/data/{self.file}"


_SOURCES = {
    "pupil": _Source(_BCOGSCI, "df_pupil.rda", "b8b233c763a36a79671fe4fc0cdfcd98dff0150dfaa4b43ed6834cc2b80a4960"),
    "pupil_pilot": _Source(
        _BCOGSCI, "df_pupil_pilot.rda", "c77098b413b1497d43ff731da86ab2468febb94c50eda36db734b76cc7ef8dee"
    ),
    "spacebar": _Source(
        _BCOGSCI, "df_spacebar.rda", "d5fdbf5689785cda875fcd585c2bee18a60b9741c12dd17f33051545362a1bfb"
    ),
    "recall": _Source(_BCOGSCI, "df_recall.rda", "f66e6830c7c7c5368da4b0b9cf2a5edb2225b4687a1b1a0f37eb71ef6c0ebc72"),
    "judging": _Source(_TURKU, "Data_CJ2.Rdata", "cb3fe7207520f95fa148e58f13ddfd101324443ae1fa7e07f6a7e8c69f0bf06b"),
}


def load(name: str) -> pd.DataFrame:
    """An example data set, with its authors' columns.

    - `"pupil"`, `"pupil_pilot"`: pupil size and attentional load, from Wahn et al. (2016).
    - `"recall"`: word recall and set size, from Oberauer (2019).
    - `"spacebar"`: times between presses of the space bar.
    - `"judging"`: gaze durations in comparative judgement, from Sven De Maeyer's brms workshop (Turku, 2021).
    - `"reading"`: `simulated_reading()`, which needs no download.

    The first four come from the R package bcogsci (MIT licence) by Nicenboim, Schad and Vasishth.

    A file is downloaded once from its authors' repository, checked against its SHA-256 and cached. Where
    the environment variable `TORCHBAYES_DATA` names a folder that holds the file, that copy is read.
    """
    check_choice("data set", name, [*_SOURCES, "reading"])
    if name == "reading":
        return simulated_reading()
    source = _SOURCES[name]
    return _read(_local_copy(source) or _download(source))


def simulated_reading() -> pd.DataFrame:
    """A simulated reading experiment: 24 subjects each see 16 items, half of them in each condition.

    No one took part in it. The columns are `subject`, `item`, `condition` (easy or hard, in a Latin square),
    `c_cond` (-0.5 or 0.5), `length` (of the item's word, in letters), `rt` (ms) and `correct` (0 or 1):

        log(rt) = 5.8 + 0.15 c_cond + 0.03 length + u0[subject] + u1[subject] c_cond + w[item] + noise
        logit P(correct) = 1.5 - 1.0 c_cond + v[subject]

    The effects are normal with mean 0. Their sds are 0.2 (u0), 0.12 (u1), 0.1 (w), 0.2 (noise) and 0.6 (v),
    and u0 and u1 have correlation 0.5.

    >>> simulated_reading().shape
    (384, 7)
    """
    num_subjects, num_items = 24, 16
    # Unlike Generator, RandomState promises the same stream in every release of NumPy.
    rng = np.random.RandomState(1)
    subject, item = np.divmod(np.arange(num_subjects * num_items), num_items)
    c_cond = (subject + item) % 2 - 0.5
    length = rng.randint(3, 11, size=num_items, dtype=np.int64)[item]

    z0, z1 = rng.normal(size=(2, num_subjects))
    u0, u1 = 0.2 * z0, 0.12 * (0.5 * z0 + np.sqrt(1 - 0.5**2) * z1)
    w = rng.normal(scale=0.1, size=num_items)
    v = rng.normal(scale=0.6, size=num_subjects)
    mean_log_rt = 5.8 + 0.15 * c_cond + 0.03 * length + u0[subject] + u1[subject] * c_cond + w[item]
    logit_correct = 1.5 - 1.0 * c_cond + v[subject]

    return pd.DataFrame(
        {
            "subject": [f"s{number:02d}" for number in subject + 1],
            "item": [f"i{number:02d}" for number in item + 1],
            "condition": np.where(c_cond > 0, "hard", "easy").tolist(),
            "c_cond": c_cond,
            "length": length,
            "rt": rng.lognormal(mean_log_rt, 0.2).round(1),
            "correct": (rng.logistic(logit_correct) > 0).astype(np.int64),
        }
    )


def _local_copy(source: _Source) -> Path | None:
    import pooch

    folder = os.environ.get("TORCHBAYES_DATA")
    if not folder or not (path := Path(folder).expanduser() / source.file).is_file():
        return None
    if (found := pooch.file_hash(str(path))) != source.sha256:
        raise DataError(
            f"{path} is not the authors' file: its SHA-256 checksum is {found}, not {source.sha256}. "
            f"Replace it with {source.url}."
        )
    return path


def _download(source: _Source) -> Path:
    import pooch

    cache = platformdirs.user_cache_path("torchbayes") / "datasets"
    way_out = (
        f"Fetch {source.url} another way and save it as {cache / source.file}, "
        "or in a folder that the environment variable TORCHBAYES_DATA names."
    )
    try:
        return Path(pooch.retrieve(source.url, f"sha256:{source.sha256}", fname=source.file, path=cache))
    except OSError as error:
        raise DataError(f"Could not download {source.file} ({type(error).__name__}). {way_out}") from error
    except ValueError as error:
        raise DataError(
            f"The download of {source.file} was discarded: its SHA-256 checksum is not {source.sha256}. {way_out}"
        ) from error


def _read(path: Path) -> pd.DataFrame:
    import rdata

    with warnings.catch_warnings():
        # The files hold tibbles, which rdata reads as the data frames that they are, and says so.
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        (table,) = rdata.read_rda(path).values()
    # Lists shed rdata's nullable types and its index from 1. These files have no missing values or factors.
    return pd.DataFrame({str(name): column.tolist() for name, column in table.items()})
