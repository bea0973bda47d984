import pytest
from data.helpers import written

from stackwise import data

ROWS = [("Fine, really.", "1"), ("Dull; long", "0"), ("Good", "1")]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_without_a_header_the_columns_are_numbered(delimiter, tmp_path):
    content = "\n" + "".join(f'"{text}"{delimiter}{label}\r\n' for text, label in ROWS)
    path = written(tmp_path, "a.csv", content)
    assert list(data.read_table(path, ["1", "2"], header=False)) == ROWS


def test_a_single_column_and_a_single_row_need_no_header(tmp_path):
    column, row = written(tmp_path, "a.csv", "a b\na b\n"), written(tmp_path, "b.csv", "1;2")
    assert list(data.read_table(column, "1", header=False)) == [("a b",)] * 2
    assert list(data.read_table(row, "2", header=False)) == [("2",)]


def test_without_a_header_a_title_is_data_but_not_silently(tmp_path):
    with pytest.warns(UserWarning, match="a.csv:1: this looks like a title"):
        rows = data.read_table(written(tmp_path, "a.csv", "Report,\na,1\n"), "1", header=False)
    assert list(rows) == [("Report",), ("a",)]


def test_a_row_of_units_is_data_but_not_silently(tmp_path):
    with pytest.warns(UserWarning, match="a.csv:2: this looks like a row of units"):
        rows = data.read_table(written(tmp_path, "a.csv", "a,b,c\n[kg],-,\n1,2,x\n"), "a")
    assert list(rows) == [("[kg]",), ("1",)]


def test_a_choice_between_two_delimiters_is_reported(tmp_path):
    path = written(tmp_path, "a.csv", "1,5;2\n3,5;4\n")
    with pytest.warns(UserWarning, match="split at ';', though ',' would fit"):
        assert list(data.read_table(path, "1", header=False)) == [("1,5",), ("3,5",)]


@pytest.mark.parametrize(
    ("content", "column", "header", "message"),
    [
        ("a,1\nb,2\nc,3,4\n", "1", False, "a.csv:3: the row has 3 cell.*the first row has 2"),
        ("a,1\n", "3", False, "no column '3'; .* '1', '2'. .* remove any lines above"),
        ("\n", "1", False, "is empty. It needs a row"),
        ("a,1.5\nb,2.5\n", "label", True, "no column 'label'.*pass --no-header"),
        ("a,b\nc,d\n", "2", True, "no column '2'.*pass --no-header"),
    ],
)
def test_refusals(content, column, header, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.read_table(written(tmp_path, "a.csv", content), column, header=header)


@pytest.mark.parametrize("content", ["2,a,0\n1,b,1\n", "0,a,5\n2,b,7\n1,c,1\n"])
def test_a_row_of_data_is_not_silently_taken_for_the_header(content, tmp_path):
    with pytest.warns(UserWarning, match="pass --no-header"):
        data.read_table(written(tmp_path, "a.csv", content), "2")


@pytest.mark.parametrize(("header", "column"), [("0,1,2", "2"), ("name,2019,2021", "2021")])
def test_a_header_may_have_numbers_as_names(header, column, tmp_path):
    assert list(data.read_table(written(tmp_path, "a.csv", f"{header}\na,b,c"), column)) == [("c",)]
