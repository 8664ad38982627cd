"""In a process of its own, since what this guards against is a crash, often as late as the exit."""

import subprocess
import sys

import pytest

from torchbayes.results.storage.writing import _Draft

pytest.importorskip("resource")

SCRIPT = """
import errno, gc, os, resource, signal, tracemalloc
import numpy as np, pandas as pd
import torchbayes as tb
from torchbayes.results.storage import writing

def prior(levels):
    return tb.Regression("y ~ (1 | g)", pd.DataFrame({"y": range(levels), "g": range(levels)})).sample_prior(seed=1)

def fails(fit, kind):
    try:
        fit.save("fit.nc")
    except kind as error:
        gc.collect()
        assert (os.listdir(), open("fit.nc", "rb").read()) == (["fit.nc"], older)
        return error
    raise AssertionError("It was saved.")

small, large = prior(3), prior(2000)
small.save("fit.nc")
older = open("fit.nc", "rb").read()

usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for room in np.linspace(0, len(older) - 1, 12):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), usual[1]))
    error = fails(small, OSError)
    assert error.errno == errno.EFBIG and "Cannot save the fit as 'fit.nc'" in str(error), error

tracemalloc.start()
assert "65 MB" in str(fails(large, OSError))
assert tracemalloc.get_traced_memory()[1] < large.posterior.effects[0].nbytes / 4
resource.setrlimit(resource.RLIMIT_FSIZE, usual)

write = writing._Draft.write
def interrupted(draft, data):
    if len(data) > 1e6:
        writing._Draft.write = write
        os.kill(os.getpid(), signal.SIGINT)
    return write(draft, data)
signal.signal(signal.SIGINT, signal.default_int_handler)
writing._Draft.write = interrupted
fails(large, KeyboardInterrupt)

small.save("fit.nc")
assert tb.load("fit.nc").draws().equals(small.draws())
"""


def test_a_full_disk_or_ctrl_c_costs_neither_the_process_nor_the_older_file(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_what_could_not_be_written_can_be_read_back(tmp_path):
    with _Draft(tmp_path / "draft", "w+") as draft:
        draft.write(b"abcdef")
        draft.failure = OSError()
        for offset, data in [(4, b"XYZ"), (9, b"!"), (5, b"-")]:
            draft.seek(offset)
            draft.write(data)
        draft.seek(2)
        draft.readinto(found := bytearray(b"?" * 9))
    assert (found, (tmp_path / "draft").read_bytes()) == (b"cdX-Z\0\0!\0", b"abcdef")
