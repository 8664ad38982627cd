import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import rdata

from torchbayes import datasets
from torchbayes.errors import DataError, InputError

PUPIL = pd.DataFrame({"subj": ["a", "b", "b"], "load": [0, 1, 2], "p_size": [851.5, 900.0, 1021.25]})


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A loopback server in place of the real host, with a small stand-in for the pupil data."""
    served = tmp_path / "served" / "commit" / "data" / "df_pupil.rda"
    served.parent.mkdir(parents=True)
    rdata.write_rda(served, {"df_pupil": PUPIL.astype({"subj": object})})
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(datasets, "_HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(datasets.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("TORCHBAYES_DATA", raising=False)
    yield SimpleNamespace(file=served, cached=tmp_path / "torchbayes" / "datasets" / served.name)
    server.shutdown()
    server.server_close()


@pytest.fixture
def source(host, monkeypatch):
    source = datasets._Source("commit", host.file.name, hashlib.sha256(host.file.read_bytes()).hexdigest())
    monkeypatch.setitem(datasets._SOURCES, "pupil", source)
    return source


def test_a_download_is_cached(host, source):
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)
    host.file.unlink()
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)


def test_a_damaged_cache_is_fetched_again(host, source):
    datasets.load("pupil")
    host.cached.write_bytes(b"cut")
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)


def test_without_a_network_the_error_says_what_to_fetch_and_where_to_put_it(host, source, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("requests.get", unreachable)
    with pytest.raises(DataError, match="TORCHBAYES_DATA") as error:
        datasets.load("pupil")
    assert source.url in str(error.value)
    assert str(host.cached) in str(error.value)
    host.file.rename(host.cached)
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)


def test_a_download_with_the_wrong_checksum_is_not_kept(host, source):
    host.file.write_bytes(b"<html>Sign in</html>")
    with pytest.raises(DataError, match="checksum"):
        datasets.load("pupil")
    assert not host.cached.exists()


def test_the_data_folder_is_read_in_place(host, source, monkeypatch):
    monkeypatch.setenv("TORCHBAYES_DATA", str(host.file.parent))
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)
    assert not host.cached.exists()


def test_a_data_folder_without_the_file_leads_to_a_download(host, source, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHBAYES_DATA", str(tmp_path))
    pd.testing.assert_frame_equal(datasets.load("pupil"), PUPIL)
    assert host.cached.exists()


def test_another_file_in_the_data_folder_is_refused_and_left_alone(host, source, monkeypatch):
    monkeypatch.setenv("TORCHBAYES_DATA", str(host.file.parent))
    host.file.write_bytes(b"edited")
    with pytest.raises(DataError, match=r"not the authors' file.*checksum"):
        datasets.load("pupil")
    assert host.file.read_bytes() == b"edited"


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'spacebar'"):
        datasets.load("space_bar")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["pupil", "pupil_pilot", "spacebar", "recall", "judging"])
def test_the_authors_files_match_the_reference_data(name, shared, shared_data, monkeypatch):
    monkeypatch.setenv("TORCHBAYES_DATA", str(shared / "data" / "upstream"))
    expected = shared_data(name).filter(regex="^(?!c_)")
    if name == "recall":
        expected["subj"] = expected["subj"].astype(str)
    pd.testing.assert_frame_equal(datasets.load(name), expected, check_dtype=name != "judging", rtol=1e-12)


def test_the_reading_data_are_a_latin_square():
    data = datasets.load("reading")
    pd.testing.assert_frame_equal(data, datasets.simulated_reading())
    assert (pd.crosstab(data.subject, data["item"]).to_numpy() == np.ones((24, 16))).all()
    assert (data.groupby(["subject", "condition"]).size() == 8).all()
    assert (data.groupby(["item", "condition"]).size() == 12).all()
    assert (data.c_cond == data.condition.map({"easy": -0.5, "hard": 0.5})).all()


def test_the_reading_data_have_the_stated_effect_of_condition():
    data = datasets.simulated_reading()
    means = np.log(data.rt).groupby([data.subject, data.condition]).mean().unstack()
    effects = means["hard"] - means["easy"]
    standard_error = np.sqrt((0.12**2 + 2 * 0.2**2 / 8) / 24)
    assert abs(effects.mean() - 0.15) < 4 * standard_error
