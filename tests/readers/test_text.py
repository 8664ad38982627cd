import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from torchbayes.errors import DataError, DataWarning, InputError
from torchbayes.readers import read_table

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = pd.DataFrame(
    {"group": ["None", "café", "St Ives", "None"], "rt": [1512.25, -0.5, np.nan, 7.0], "n": [1, 20, 3, 4]}
)
CSV = "group,rt,n\nNone,1512.25,1\ncafé,-0.5,20\nSt Ives,NA,3\nNone,7,4\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


SAVED_FORMS = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1512", "1.512"),
    "tabs": CSV.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "bars": CSV.replace(",", " | "),
    "Windows line ends": CSV.replace("\n", "\r\n"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "doubled line ends": CSV.replace("\n", "\r\r\n"),
    "spaces": CSV.replace(",", " , ").replace("café", '"café"'),
    "separator hint": "sep=;\n" + GERMAN,
    "title": "Reading study\n\n" + CSV,
    "padded title": "Reading study,,\n,,\n" + CSV,
    "title with a comma": "Reading study, spring\n" + GERMAN,
    "dated title": "Exported,2024-03-01\n" + CSV,
    "comments": "# rt, in ms, by group, 2024\n# second line\n" + CSV,
    "headings over columns": "Design,,Counts\n" + CSV,
    "empty rows": CSV.replace("\ncafé", "\n\n,,\ncafé") + ",,\n\n",
    "empty columns": "".join(f",{line.replace(',', ',,')},\n" for line in CSV.splitlines()),
    "trailing separators": CSV.replace("\n", ",\n").replace("n,\n", "n\n"),
    "repeated header": CSV.replace("St Ives", "group,rt,n\nSt Ives"),
    "write.csv": CLEAN.to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "write.csv2": CLEAN.set_axis(list("abcd")).to_csv(sep=";", decimal=","),
    "write.table": CLEAN.to_csv(sep=" ", index_label=False, na_rep="NA"),
    "runs of spaces and tabs": 'group\trt n\nNone \t1512.25\t\t1\n  café   -0.5 20\n"St Ives"\tNA \t3\nNone\t7\t4\n',
    "commented white space": '# a b c d e\ngroup rt n\nNone 1512.25 1\ncafé -0.5 20\n"St Ives" NA 3\nNone 7 4\n',
    "accents as separate characters": CSV.replace("é", "e\u0301"),
    "padding with zero bytes": CSV.replace("café", "café\0\0"),
    "null": CSV.replace("NA", "null"),
    "Qualtrics": CSV.replace("n\n", 'n\nGroup,"How fast,\nin ms?",n\n' + '"{""ImportId"":""Q""}",' * 2 + "{}\n", 1),
    "write.table with tabs": CLEAN.to_csv(sep="\t", index_label=False),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_clean_table(read, form):
    assert_frame_equal(read(SAVED_FORMS[form]), CLEAN)


@pytest.mark.parametrize("word", ["é", "Größe", "in €", "µg", "°C", "São Paulo", "a–b", "œuf", "Århus"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be"), ("", "cp1252")],
)
def test_a_tiny_file_is_decoded(read, word, mark, encoding):
    assert read(f"{mark}y,g\r\n1,{word}\r\n".encode(encoding)).to_dict("list") == {"y": [1], "g": [word]}


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-8-sig"])
def test_a_named_encoding_is_used(read, encoding):
    assert read("y,g\n1,да\n".encode(encoding), encoding=encoding).g.tolist() == ["да"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("y\n1,5\n2,5\n", {}, [1.5, 2.5]),
        ("y\n1.234\n2.345\n", {}, [1.234, 2.345]),
        ("Pilot study\n\ny\n1.5\n2\n", {}, [1.5, 2]),
        ("Pilot study\nx,y\n1,5\n2,6\n", {}, [5, 6]),
        ("x,y\na,1.234\nb,100\n", {}, [1.234, 100]),
        ("x;y\na;1,234\n", {}, [1.234]),
        ("x;y\n0,5;1.234\n", {}, [1234]),
        ('x,y\n0.5,"1,234"\n', {}, [1234]),
        ("x;y\na;1.234\n", {"decimal": "."}, [1.234]),
        ("x;y\na;1.234\n", {"decimal": ","}, [1234]),
        ("weight, kg;y\n1,5;2\n2,5;3\n", {}, [2, 3]),
        ("tags,y\na;b,1\nc;d,2\n", {}, [1, 2]),
        ("a,b;y\nc,d;1\n", {"separator": ";"}, [1]),
        ("a,b\ty\nc,d\t1\n", {"separator": "tab"}, [1]),
        ("y,2020\n1,5\n2,6\n", {"header_row": 1}, [1, 2]),
        ("x,z\nw,y\n1,5\n2,6\n", {"header_row": 2}, [5, 6]),
        ("x,y\n\na,b\n\nc,d\n", {}, ["b", "d"]),
        ("x;y\na;1 234,5\nb;−2\nc;(3)\nd;4,5 €\ne;12%\nf;1,5E3\n", {}, [1234.5, -2, -3, 4.5, 0.12, 1500]),
        ("x,y\n1,TRUE\n2,FALSE\n", {}, [True, False]),
        ("y\tsize count\n2001\t510\t7\n2002\t530\t9\n", {}, [2001, 2002]),
        ("a y\tc\n1 2\t3\n4 5\t6\n", {}, [2, 5]),
        ("full name\ty\nJo Smith\t1\nAl Jones\t2\n", {}, [1, 2]),
        ("x\tz\ty\na b\t\t1\nc\t5\t2\n", {}, [1, 2]),
        ("y\tplace\tz\n1\t3 4\t5\n2\t6 7\t8\n3\t1 2\t9\n", {}, [1, 2, 3]),
        ("x y\nm yes\nf no\n", {}, ["yes", "no"]),
        ('x y\n1\t"a\tb"\n', {}, ["a\tb"]),
        ('"my x"\t"y"\n"1"\t5\t6\n"2"\t7\t8\n', {}, [6, 8]),
        ("x,y\n1,F\n2,F\n", {}, ["F", "F"]),
        ("x,y\n1,null\n2,N/A\n3,nan\n", {}, ["null", "N/A", "nan"]),
        ("x,y\n1,9007199254740993\n", {}, [9007199254740993]),
        ("x,y\n1,123456789012345678901\n", {}, ["123456789012345678901"]),
        ("x,y\n1,2\n2,3\nTotal,9\n", {}, [2, 3, 9]),
    ],
)
def test_the_values_of_a_column(read, text, options, expected):
    assert read(text, **options).y.tolist() == expected


def test_a_stray_cell_stays_text_among_numbers_that_python_can_read(read):
    assert read("g;y\na;.\nb;1,5\na;2,5\nb;3\n").y.tolist() == [".", "1.5", "2.5", "3"]


def test_missing_cells(read):
    data = read("y,ok,g\n1,TRUE,a\nNaN,,NA\n#N/A,false,\n2,NA,b\n")
    assert data.dtypes.iloc[:2].tolist() == [float, "boolean"]
    assert data.isna().sum().tolist() == [2, 2, 2]


def test_null_is_missing_among_numbers_and_booleans_however_often_it_comes(read):
    data = read("rt,ok,model\nnull,null,null\nnull,true,full\n410,false,null\nNULL,null,full\n")
    expected = {"rt": [np.nan, np.nan, 410, np.nan], "ok": pd.array([None, True, False, None], dtype="boolean")}
    assert_frame_equal(data, pd.DataFrame(expected | {"model": ["null", "full"] * 2}))


def test_markers_of_missing_values_match_as_text_and_as_numbers(read):
    data = read("y;n;g;ok\n.;-99;?;false\n1,5;2;a;true\n-99,0;0;b;true\n", missing=[".", "?", -99, 0])
    expected = {"y": [np.nan, 1.5, np.nan], "n": [np.nan, 2, np.nan], "g": [np.nan, "a", "b"]}
    assert_frame_equal(data, pd.DataFrame(expected | {"ok": [False, True, True]}))
    assert read("x,y\n1,n/a\n2,3\n", missing="n/a").y.sum() == 3


@pytest.mark.parametrize("text", ["1 a 2.5\n2 b 3.5\n", "# n g y\n\n1\ta\t2.5\n2 b  3.5\n", "1,a,2.5,\n2,b,3.5,\n"])
def test_a_file_without_a_header_keeps_every_row_and_column(read, text):
    expected = {"column_1": [1, 2], "column_2": ["a", "b"], "column_3": [2.5, 3.5]}
    assert read(text, header_row=0).to_dict("list") == expected


@pytest.mark.parametrize(("header_row", "name"), [(None, "Q1"), (1, "Q1"), (2, "Age?")])
def test_qualtrics_labels_are_never_data(read, header_row, name):
    text = 'Progress,Q1\nProgress,Age?\n"{""ImportId"":""progress""}","{""ImportId"":""QID1""}"\n100,20\n'
    assert read(text, header_row=header_row).to_dict("list") == {"Progress": [100], name: [20]}


@pytest.mark.parametrize("slip", ["Easy", "easy.", "ｅａｓｙ"])
def test_levels_that_are_spelt_almost_alike_are_kept_apart_with_a_warning(read, slip):
    with pytest.warns(DataWarning, match=f"'g'.*'easy', '{slip}'"):
        assert read("g,y\n" + "easy,1\nhard,2\n" * 3 + f"{slip},3\n").g.nunique() == 3


def test_an_unnamed_column_of_measurements_is_not_taken_for_row_names(read):
    assert read(",y\n0.5,1\n1.5,2\n").to_dict("list") == {"column_1": [0.5, 1.5], "y": [1, 2]}


def test_an_unnamed_column_with_repeats_is_not_taken_for_row_names(read):
    assert read(",y\na,1\na,2\n").to_dict("list") == {"column_1": ["a", "a"], "y": [1, 2]}


@pytest.mark.parametrize("ending", ["Total,1518.75,28\n", "Mean,506,7\n", "Source: lab\n", ",,\nIn ms,,\n"])
def test_totals_and_notes_below_the_table_are_left_out_with_a_warning(read, ending):
    with pytest.warns(DataWarning, match="below the table"):
        assert_frame_equal(read(CSV + ending), CLEAN)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x;y\na;1.234\n", {}, "'1.234' in row 2.*--decimal"),
        ('x,y\na,"1,234"\n', {}, "'1,234' in row 2.*--decimal"),
        ("x\ty\na\t987\nb\t1.234\n", {}, "'1.234' in row 3.*--decimal"),
        ("x;y\na;1,5\nb;2.5\n", {}, "'2.5' in row 3.*'1,5' in row 2"),
        ("x;y\na;1,5\n", {"decimal": "."}, "does not fit --decimal"),
        ("a,b;c\nd,e;f\n", {}, "--separator"),
        ("x,y\n1,2\n2,3,5\n3,4\n", {}, "Row 3 has 3 cells"),
        ("year\ttown size\n2001\tNew Elm\t7\n2002\tAsh\t8\n", {}, "Row 2 has 3 cells"),
        ("x y\n0.5 1 2\n1.5 3 4\n", {}, "Row 2 has 3 cells"),
        ("a,NA,1.5\nb,1,2.5\nc,2,3.5\n", {}, "--header-row 0"),
        ("x,y\n1,2,5\n2,3,5\n", {}, "Row 2 has 3 cells"),
        ("x,y,z\n1,2,3\n4,5\n6,7,8\n", {}, "Row 3 has 2 cells"),
        ('x,y\n1,"a\n2,b\n3,c\n', {}, "Row 2 has a quotation mark"),
        ("a,1.5\nb,2.5\nc,3.5\n", {}, "Row 1 has numbers.*--header-row 0"),
        ("x,y\ns,ms\n1,2\n3,4\n", {}, "Rows 1 and 2 both look like a header"),
        ("g,y\n,ms\na,2\nb,4\n", {}, "Rows 1 and 2 both look like a header"),
        ("y,y\n1,2\n", {}, "'y' more than once"),
        ("x,y\n", {}, "no rows"),
        ("", {}, "empty"),
        ("\n,,\n", {}, "empty"),
        (CSV, {"header_row": 9}, "Row 9 is empty"),
        (CSV.encode("cp1252"), {"encoding": "utf-8"}, "--encoding utf-8 does not fit"),
        (CSV, {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize("options", [{"sheet": "a"}, {"decimal": ";"}, {"separator": ",,"}, {"header_row": -1}])
def test_a_bad_option_is_refused_by_its_flag(read, options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        read(CSV, **options)


def test_a_path_that_is_no_data_file(tmp_path):
    (tmp_path / "study.pdf").write_text("old")
    with pytest.raises(DataError, match=r"Did you mean 'study\.pdf'"):
        read_table(tmp_path / "stdy.pdf")
    with pytest.raises(DataError, match=r"not supported.*\.xlsx"):
        read_table(tmp_path / "study.pdf")
    with pytest.raises(DataError, match="Cannot read"):
        read_table(tmp_path)


@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False),
            st.integers(-(10**15), 10**15),
            st.text('ab,;|\t" é\n', max_size=5).map("<{}>".format),
        ),
        min_size=1,
        max_size=6,
    ),
    dialect=st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_what_pandas_writes_is_read_back_exactly(tmp_path_factory, rows, dialect):
    data = pd.DataFrame(rows, columns=["y", "n", "text"])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    data.to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    assert_frame_equal(read_table(path), data, check_exact=True)


@given(text=st.text('ab1,.;\t" \n#%-', max_size=40))
def test_any_text_gives_a_table_or_a_cause(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text)
    try:
        outcome = list(read_table(path))
    except (DataError, DataWarning) as error:
        outcome = str(error)
    assert outcome
    assert "damaged" not in outcome


@pytest.mark.parametrize("name", ["judging", "epilepsy", "gibsonwu", "kidney", "recall_all", "running"])
def test_public_data_are_read_as_pandas_reads_them(shared, shared_data, name):
    assert_frame_equal(read_table(shared / "data" / f"{name}.csv"), shared_data(name))
