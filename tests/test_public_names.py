"""The package's names are imported on first use, and otherwise behave as any others."""

import subprocess
import sys

import pytest

import torchbayes as tb


def test_dir_and_a_star_import_give_the_public_names():
    namespace = {}
    exec("from torchbayes import *", namespace)
    assert set(namespace) - {"__builtins__"} == set(dir(tb)) == set(tb.__all__) >= {"Regression", "plots", "report"}


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="regression"):
        _ = tb.regression


def test_a_subpackage_needs_no_import_of_its_own():
    program = "import torchbayes; print(torchbayes.readers.read_table.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "read_table"
