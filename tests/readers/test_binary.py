import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rdata
from pandas.testing import assert_frame_equal
from rdata.conversion.to_r import build_r_object
from rdata.parser import RObjectType

from torchbayes.errors import DataError, DataWarning, InputError
from torchbayes.readers import read_table

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLEAN = pd.DataFrame({"group": ["None", "Größe", "None"], "y": [1.234, np.nan, 2.345], "n": [1, 2, 3]})
ROWS = [["group", "y", "n"], ["None", 1.234, 1], ["Größe", None, 2], ["None", 2.345, 3]]


@pytest.fixture
def workbook(tmp_path):
    pytest.importorskip("python_calamine")
    openpyxl = pytest.importorskip("openpyxl")

    def save(merge=None, **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
            if merge:
                sheet.merge_cells(merge)
        book.save(tmp_path / "data.xlsx")
        return tmp_path / "data.xlsx"

    return save


def test_a_sheet_with_a_title_and_margins_beside_a_sheet_of_notes(workbook):
    rows = [["Study"], [], *([None, *row] for row in ROWS)]
    assert_frame_equal(read_table(workbook(notes=[["Read me"], ["In ms"]], data=rows)), CLEAN)


def test_several_sheets_need_a_choice(workbook):
    path = workbook(pilot=ROWS[:2], main=ROWS)
    with pytest.raises(DataError, match=r"'pilot', 'main'.*--sheet"):
        read_table(path)
    with pytest.raises(InputError, match="Did you mean 'main'"):
        read_table(path, sheet="mian")
    assert_frame_equal(read_table(path, sheet="main"), CLEAN)


def test_numbers_stored_as_text_join_the_others(workbook):
    data = read_table(workbook(data=[["y", "ok"], [1.234, True], [" 2,5", False]]))
    assert data.to_dict("list") == {"y": [1.234, 2.5], "ok": [True, False]}


def test_a_merged_label_belongs_to_all_its_rows(workbook):
    path = workbook(data=[["g", "y"], ["a", 1], [None, 2], ["b", 3]], merge="A2:A3")
    assert read_table(path).g.tolist() == ["a", "a", "b"]


def test_a_formula_without_a_result_is_not_a_missing_value(workbook):
    with pytest.raises(DataError, match="cell B2 has no stored result"):
        read_table(workbook(data=[["x", "y"], [1, "=A2*2"]]))


def test_errors_and_dates_in_cells_are_text(workbook):
    rows = [["y", "z", "day"], [1, 1, date(2024, 3, 1)], ["#N/A", "#DIV/0!", datetime(2024, 3, 2, 8)], [3, 3, None]]
    days = ["2024-03-01", "2024-03-02 08:00:00", np.nan]
    expected = pd.DataFrame({"y": [1, np.nan, 3], "z": ["1", "#DIV/0!", "3"], "day": days})
    assert_frame_equal(read_table(workbook(data=rows)), expected)


def test_a_qualtrics_workbook_loses_its_row_of_questions(workbook):
    path = workbook(data=[["ResponseId", "Q1"], ["Response ID", "How old are you?"], ["R_1", 20], ["R_2", -99]])
    assert_frame_equal(read_table(path, missing=-99), pd.DataFrame({"ResponseId": ["R_1", "R_2"], "Q1": [20, np.nan]}))


@pytest.mark.parametrize("name", ["titled.xls", "titled.ods"])
def test_other_kinds_of_workbook(name):
    pytest.importorskip("python_calamine")
    assert_frame_equal(read_table(FIXTURES / name), CLEAN)


def test_a_merged_label_is_never_read_as_missing():
    pytest.importorskip("python_calamine")
    assert read_table(FIXTURES / "merged.xls").g.tolist() == ["a", "a", "b"]
    with pytest.raises(DataError, match=r"merged down a column.*\.xlsx"):
        read_table(FIXTURES / "merged.ods")


def test_parquet_keeps_a_named_index_and_the_order_of_levels(tmp_path):
    pytest.importorskip("pyarrow")
    expected = CLEAN.assign(dose=pd.Categorical(["low", "high", "low"], ["low", "high"]), price=1.5)
    expected.assign(price=Decimal("1.50")).set_index("group").to_parquet(tmp_path / "data.parquet")
    assert_frame_equal(read_table(tmp_path / "data.parquet"), expected)


def test_spss_labels_become_levels_in_the_order_of_their_codes(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    pyreadstat.write_sav(
        pd.DataFrame({"dose": [2, 1, 99], "rating": [1, 4, 7], "site": [1, 2, 1], "g": ["None", "", "é"]}),
        str(tmp_path / "data.sav"),
        variable_value_labels={
            "dose": {2: "High", 1: "None"},
            "rating": {1: "never", 7: "always"},
            "site": {1: "lab", 2: "lab"},
        },
        missing_ranges={"dose": [99]},
    )
    expected = {
        "dose": pd.Categorical(["High", "None", None], ["None", "High"]),
        "rating": [1.0, 4.0, 7.0],
        "site": pd.Categorical(["lab (1.0)", "lab (2.0)", "lab (1.0)"]),
        "g": ["None", np.nan, "é"],
    }
    assert_frame_equal(read_table(tmp_path / "data.sav"), pd.DataFrame(expected))


def test_an_ordinal_spss_variable_is_ordered_and_its_missing_codes_are_no_levels(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    labels = {-9: "refused", 1: "never", 2: "sometimes", 3: "often", 8: "unsure"}
    pyreadstat.write_sav(
        pd.DataFrame({"fear": [3, -9, 1, 8, 77], "age": [20, 77, 30, 40, 50]}),
        str(path := tmp_path / "data.sav"),
        variable_value_labels={"fear": labels},
        variable_measure={"fear": "ordinal", "age": "ordinal"},
        missing_ranges={"fear": [{"lo": -9, "hi": -1}]},
    )
    fear = pd.Categorical(["often", None, "never", None, None], ["never", "sometimes", "often"], ordered=True)
    expected = pd.DataFrame({"fear": fear, "age": [20, np.nan, 30, 40, 50]})
    assert_frame_equal(read_table(path, missing=[77, "unsure"]), expected)


def test_stata_labels_and_missing_values(tmp_path):
    pytest.importorskip("pyreadstat")
    dose = pd.Categorical(["low", None, "high"], ["low", "high"])
    saved = CLEAN.assign(dose=dose, count=pd.array([1, None, 3], dtype="Int32"))
    saved.to_stata(tmp_path / "data.dta", write_index=False, version=118)
    assert_frame_equal(read_table(tmp_path / "data.dta"), saved.astype({"count": float}))


def test_a_labelled_missing_value_of_stata_is_missing(tmp_path):
    pytest.importorskip("pyreadstat").write_dta(
        pd.DataFrame({"vote": [2, "a", 1]}),
        str(tmp_path / "data.dta"),
        variable_value_labels={"vote": {1: "yes", 2: "no", "a": "refused"}},
        missing_user_values={"vote": ["a"]},
    )
    expected = pd.DataFrame({"vote": pd.Categorical(["no", None, "yes"], ["yes", "no"])})
    assert_frame_equal(read_table(tmp_path / "data.dta"), expected)


class RObject:
    """A vector or list with R attributes, for rdata to write."""

    def __init__(self, values, attributes):
        self.values, self.attributes = values, attributes

    def to_r(self, converter):
        plain = converter.convert_to_r_object(self.values)
        return build_r_object(
            RObjectType.VEC if isinstance(self.values, list) else plain.info.type,
            value=plain.value,
            is_object="class" in self.attributes,
            attributes=converter.convert_to_r_attributes(self.attributes),
        )


def tibble(**columns):
    classes = np.array(["tbl_df", "tbl", "data.frame"])
    attributes = {"names": np.array(list(columns)), "class": classes, "row.names": np.array(["a", "b", "c"])}
    return RObject(list(columns.values()), attributes)


def save_r(path, content):
    write = rdata.write_rds if path.suffix == ".rds" else rdata.write_rda
    write(path, content, constructor_dict={**rdata.conversion.to_r.DEFAULT_CLASS_MAP, RObject: RObject.to_r})
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["data.rds", "data.rda", "data.RData"])
def test_r_columns_become_ordinary_pandas_columns(tmp_path, name):
    dose = pd.Categorical(["low", None, "high"], ["low", "high"])
    labels = RObject(np.array([1.0, 2.0]), {"names": np.array(["yes", "no"])})
    frame = tibble(
        group=np.array(["None", None, "Größe"], dtype=object),
        n=np.array([1, 2, 3]),
        count=np.ma.array([1, 2, 3], mask=[False, True, False]),
        ok=np.ma.array([True, True, False], mask=[False, True, False]),
        dose=dose,
        grade=RObject(
            np.ma.array([2, 1, 2], mask=[False, False, True]),
            {"levels": np.array(["z", "a"]), "class": np.array(["ordered", "factor"])},
        ),
        scaled=np.array([[-1.0], [0.0], [1.0]]),
        big=RObject(np.array([1, 2, 2**60], dtype=np.int64).view(float), {"class": "integer64"}),
        answer=RObject(np.array([2.0, 9.0, 1.0]), {"class": "haven_labelled", "labels": labels, "na_values": 9.0}),
    )
    expected = {
        "group": ["None", np.nan, "Größe"],
        "n": [1, 2, 3],
        "count": [1, np.nan, 3],
        "ok": pd.array([True, None, False], dtype="boolean"),
        "dose": dose,
        "grade": pd.Categorical(["a", "z", None], ["z", "a"], ordered=True),
        "scaled": [-1.0, 0.0, 1.0],
        "big": [1, 2, 2**60],
        "answer": pd.Categorical(["no", None, "yes"], ["yes", "no"]),
    }
    path = save_r(tmp_path / name, frame if name.endswith("rds") else {"study": frame, "seed": 1})
    assert_frame_equal(read_table(path), pd.DataFrame(expected))


def test_several_r_data_frames_need_a_choice(tmp_path):
    path = save_r(tmp_path / "data.rda", {"pilot": tibble(x=np.zeros(3)), "main": tibble(y=np.ones(3))})
    with pytest.raises(DataError, match=r"'pilot', 'main'.*--table"):
        read_table(path)
    assert read_table(path, table="main").to_dict("list") == {"y": [1, 1, 1]}


@pytest.mark.filterwarnings("error")
def test_functions_in_an_r_workspace_are_passed_over():
    """Saved from R: `d`, which has a function as an attribute, a plain and a compiled function, and an `lm` fit."""
    assert read_table(FIXTURES / "workspace.rda").to_dict("list") == {"y": [1.5, 2.5, 4], "g": ["a", "b", "a"]}


def test_an_object_that_only_r_can_read_is_not_called_damage():
    """Saved from R: a data frame, and a function that holds an unevaluated argument, as a `glm` fit does."""
    with pytest.raises(DataError, match=r"only R can read.*saveRDS"):
        read_table(FIXTURES / "promise.rda")


def test_an_r_file_without_a_data_frame(tmp_path):
    with pytest.raises(DataError, match="no data frame"):
        read_table(save_r(tmp_path / "data.rds", np.eye(2)))


def test_an_r_matrix_column_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(DataWarning, match="'basis'"):
        data = read_table(save_r(tmp_path / "data.rds", tibble(y=np.ones(3), basis=np.eye(3))))
    assert list(data) == ["y"]


@pytest.mark.parametrize(
    ("suffix", "module"),
    [
        ("xlsx", "python_calamine"),
        ("parquet", "pyarrow"),
        ("sav", "pyreadstat"),
        ("dta", "pyreadstat"),
        ("rda", "rdata"),
    ],
)
def test_a_file_of_another_format_is_refused(tmp_path, suffix, module):
    pytest.importorskip(module)
    (path := tmp_path / f"data.{suffix}").write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match="damaged, or not in the"):
        read_table(path)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [
        ("xls", "python_calamine", "excel"),
        ("dta", "pyreadstat", "stata"),
        ("sav", "pyreadstat", "spss"),
    ],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (path := tmp_path / f"data.{suffix}").write_text("content")
    with pytest.raises(DataError, match=rf'pip install "\.\[{extra}\]"'):
        read_table(path)
