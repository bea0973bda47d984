"""Excel's workbooks. openpyxl reads them, since it streams rows and shows errors and formulas."""

import contextlib
import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from stackwise.data.readers.headers import (
    ROWS_SEARCHED_FOR_HEADER,
    Candidate,
    Record,
    filled_width,
    find_header,
    named_rows,
    numbered_rows,
    report_titles,
)
from stackwise.data.readers.rows import Row, abridged
from stackwise.extras import import_extra
from stackwise.text_files import opened

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

_ROWS_AT_ONCE = 64
_GREATEST_EXACT_INTEGER = 2**53
_CARRIAGE_RETURN = re.compile(r"(\r|_x000D_)+\n?")  # The latter is how Excel stores it.
_ABOUT_LOOKS = r".*(extension is not supported|no default style|no stylesheet|conditional format)"

_Cells: TypeAlias = "Sequence[ReadOnlyCell]"


def workbook_rows(path: Path, columns: Sequence[str], *, header: bool) -> Iterator[Row]:
    """Yields the rows, hidden ones too, of the first visible sheet that has the columns."""
    with opened(path) as file:
        book = _Book(path, file)
        filled = [sheet for sheet in book.sheets() if sheet.first_rows]
        if not (sheets := [sheet for sheet in filled if sheet.is_visible]):
            raise ValueError(f"{path} is empty. It needs a visible sheet with a row per example.")
        suitable = (x for x in sheets if x.names(columns, header).has(columns))
        sheet = next(suitable, None) or sheets[0]
        found = sheet.names(columns, header)
        if found.has(columns) and (others := [x.title for x in filled if x is not sheet]):
            warnings.warn(
                f"{path}: only the sheet {sheet.title!r} is read, and not {abridged(others)}. To "
                "read another, show it and move it to the front.",
                stacklevel=2,
            )
        if found.n_above > sheet.first_rows[0].n_above:
            report_titles(found, columns, sheet.place(found.n_above + 1))
        if not header and not any(filled_width(row.names[:1]) for row in sheet.first_rows):
            warnings.warn(
                f"{path}: column A starts empty, but counts as column '1'. If the table starts "
                "further right, delete the columns before it.",
                stacklevel=2,
            )
        records = sheet.records(found.n_above, filled_width(found.names))
        advice = "Name its last column, or empty that cell."
        yield from (named_rows if header else numbered_rows)(records, columns, advice)


class _Book:
    """A workbook, of which openpyxl shows either the stored values or the formulas."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self._openpyxl = import_extra("openpyxl", "tables")
        self._values = self._load(data_only=True)
        with self._reading(), zipfile.ZipFile(file) as archive:
            parts = (archive.read(x) for x in archive.namelist() if x == "xl/workbook.xml")
            # Programs that cannot calculate ask for this, and may store 0 as each formula's value.
            self.awaits_calculation = any(b'fullCalcOnLoad="1"' in part for part in parts)

    def sheets(self) -> list["_Sheet"]:
        return [_Sheet(self, x.title, x.sheet_state == "visible") for x in self._values.worksheets]

    def values(self, title: str) -> Iterator[tuple[int, _Cells]]:
        """Yields the number and the cells of each row of a sheet."""
        return self._numbered_rows(self._values[title])

    def formulas(self, title: str) -> Iterator[tuple[int, _Cells]]:
        """Is `values` with the formulas in their place. Nothing is read until a row is wanted."""
        yield from self._numbered_rows(self._load(data_only=False)[title])

    def _load(self, data_only: bool) -> "Workbook":
        with self._reading():
            return self._openpyxl.load_workbook(
                self._file, read_only=True, data_only=data_only, keep_links=False
            )

    def _numbered_rows(self, sheet: "Worksheet") -> Iterator[tuple[int, _Cells]]:
        sheet.reset_dimensions()  # Some programs store too small a size, which would drop cells.
        rows = enumerate(sheet.iter_rows(), 1)
        while True:
            with self._reading():
                batch = list(itertools.islice(rows, _ROWS_AT_ONCE))
            if not batch:
                return
            yield from batch

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Names the file in openpyxl's errors, and drops its warnings of how the sheets look."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ABOUT_LOOKS, module="openpyxl")
            try:
                yield
            except Exception as error:  # openpyxl passes on whatever a damaged file causes.
                raise ValueError(
                    f"{self.path} is damaged, or is no Excel workbook ({type(error).__name__}: "
                    f"{error}). Save it again as .xlsx, or give it the suffix of its format."
                ) from error


class _Sheet:
    """A sheet. Its `first_rows` are those that are not blank, of the ones that may be a header."""

    def __init__(self, book: _Book, title: str, is_visible: bool) -> None:
        self._book, self.title, self.is_visible = book, title, is_visible
        texts = ((n, [str(_value(cell)) for cell in cells]) for n, cells in book.values(title))
        filled = (Candidate(number - 1, row) for number, row in texts if filled_width(row))
        self.first_rows = list(itertools.islice(filled, ROWS_SEARCHED_FOR_HEADER))

    def place(self, row_number: int) -> str:
        return f"{self._book.path}, sheet {self.title!r}, row {row_number}"

    def names(self, columns: Sequence[str], header: bool) -> Candidate:
        """Returns the header, or without one the columns' numbers."""
        if header:
            return find_header([[row] for row in self.first_rows], columns)
        return Candidate(0, [str(i + 1) for i in range(self._width)])

    @functools.cached_property
    def _width(self) -> int:
        rows = self._book.values(self.title)
        return max(filled_width(list(map(_value, cells))) for _, cells in rows)

    def records(self, n_above: int, width: int) -> Iterator[Record]:
        """Yields the rows that are not blank, with at least `width` cells."""
        formulas = self._book.formulas(self.title)
        for number, cells in itertools.islice(self._book.values(self.title), n_above, None):
            if doubtful := [cell for cell in cells if self._may_lack_its_value(cell)]:
                typed = next(row for n, row in formulas if n == number)
                self._refuse_formulas([typed[cell.column - 1] for cell in doubtful], number)
            values = list(map(_value, cells))
            if n_filled := filled_width(values):
                yield self.place(number), values[:n_filled] + [""] * (width - n_filled)

    def _may_lack_its_value(self, cell: "ReadOnlyCell") -> bool:
        if cell.value is None:  # A gap has no column, and "str" is a formula's empty text.
            return hasattr(cell, "column") and cell.data_type != "str"
        return self._book.awaits_calculation and cell.value in (0, datetime.time())

    def _refuse_formulas(self, cells: _Cells, row_number: int) -> None:
        for cell in cells:
            if cell.data_type == "f":
                raise ValueError(
                    f"{self.place(row_number)}: the formula in {cell.coordinate} has not been "
                    "calculated. Recalculate the workbook in Excel or LibreOffice, and save it."
                )


def _value(cell: "ReadOnlyCell") -> Any:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _CARRIAGE_RETURN.sub("\n", value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _GREATEST_EXACT_INTEGER:
        return int(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value if "h" in cell.number_format.lower() else value.date()
    return value
