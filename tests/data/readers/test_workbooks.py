import datetime
import zipfile

import pytest

from stackwise import data

openpyxl = pytest.importorskip("openpyxl")

TABLE = [["x", "y"], [1, "a"], [0, "b"]]
ROWS = [(1, "a"), (0, "b")]


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    """Saves a workbook, perhaps with its XML changed to another program's, and reads it."""

    def read(book, columns=("x", "y"), change=None, **options):
        book.save(tmp_path / "saved")
        with zipfile.ZipFile(tmp_path / "saved") as saved:
            parts = {name: saved.read(name).decode() for name in saved.namelist()}
        parts = {name: text.replace(" />", "/>") for name, text in parts.items()}
        assert not change or any(change[0] in text for text in parts.values())
        with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
            for name, text in parts.items():
                archive.writestr(name, text.replace(*change) if change else text)
        return list(data.read_table(tmp_path / "a.xlsx", columns, **options))

    return read


def test_blank_rows_and_sheets_are_passed_over_but_not_hidden_rows(read):
    book = book_of(empty=[], data=[[], *([None, *row] for row in TABLE), [" "], [None, 2]])
    book["data"].row_dimensions[3].hidden = book["data"].column_dimensions["B"].hidden = True
    assert read(book) == [*ROWS, (2, "")]


def test_a_title_is_passed_over_aloud(read):
    with pytest.warns(UserWarning, match="sheet 'data', row 3: this is the header"):
        assert read(book_of(data=[["Report"], [], *TABLE])) == ROWS


def test_other_sheets_are_named_even_if_hidden(read):
    book = book_of(notes=[["Read me"]], old=[["x", "y"], [9, "z"]], data=TABLE, more=TABLE[:2])
    book["old"].sheet_state = "hidden"
    with pytest.warns(UserWarning, match="only the sheet 'data' .* not 'notes', 'old', 'more'"):
        assert read(book) == ROWS


def test_without_a_header_the_widest_row_counts(read):
    assert read(book_of(data=[[1, 2], [3, 4, 5]]), "3", header=False) == [("",), (5,)]


def test_without_a_header_an_empty_first_column_counts_but_not_silently(read):
    with pytest.warns(UserWarning, match="column A starts empty, but counts as column '1'"):
        assert read(book_of(data=[[None, 1], [None, 2]]), "2", header=False) == [(1,), (2,)]


def test_a_wrong_size_in_the_file_drops_nothing(read):
    assert read(book_of(data=TABLE), change=('ref="A1:B3"', 'ref="A1:A1"')) == ROWS


def test_cells_are_what_is_stored(read):
    cells = [0.256, "007", "a_x000D_\nb", "#DIV/0!", datetime.date(2024, 1, 31)]
    book = book_of(data=[["x"], *([cell] for cell in cells)])
    book["data"]["A2"].number_format, book.epoch = "0%", datetime.datetime(1904, 1, 1)
    assert read(book, "x") == [(0.256,), ("007",), ("a\nb",), ("#DIV/0!",), (cells[-1],)]


def test_only_the_first_of_merged_cells_has_the_value(read):
    book = book_of(data=TABLE)
    book["data"].merge_cells("B2:B3")
    assert read(book) == [(1, "a"), (0, "")]


def test_a_formula_gives_its_stored_value_or_is_refused(read):
    book = book_of(data=[*TABLE, ["=1+1", "c"]])
    formula = "<f>1+1</f><v/>" if not openpyxl.LXML else "<f>1+1</f><v></v>"
    assert read(book, change=(formula, "<f>1+1</f><v>2</v>")) == [*ROWS, (2, "c")]
    for change in (None, (formula, "<f>1+1</f><v>0</v>")):  # XlsxWriter stores 0.
        with pytest.raises(ValueError, match="row 4: the formula in A4 has not been calculated"):
            read(book, change=change)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "a.xlsx is empty"),
        ([*TABLE, [1, "a", "stray"]], "row 4: the row has 3 cell.*Name its last column"),
        ([*TABLE, *TABLE], "row 4: the header comes again"),
    ],
)
def test_refusals(rows, message, read):
    with pytest.raises(ValueError, match=message):
        read(book_of(data=rows))
