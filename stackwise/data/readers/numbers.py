"""Reads cells as numbers that float32 can hold, and says where one would not arrive as typed."""

import contextlib
import math
import re
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

DecimalMark: TypeAlias = Literal[".", ","]
Marks: TypeAlias = tuple[DecimalMark, str | None]  # The second is that between thousands.

_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS_MARKS = (",", ".", " ", "'")
# The minus sign, full-width forms, no-break spaces and the curly apostrophe.
_LOOKALIKES = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c\xa0\u202f\u2019", "--+.,  '")
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(?=(\.0*)?$)")
_CODE = re.compile(r"\n *0\d+ *\n")  # Among cells that are between line breaks.
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Before the digits or after them. Taking it from between them would turn 5€50 into 550.
_UNIT = re.compile(r"(?:^|(?<=^[-+\u2212]))\s*[$€£¥₹%]\s*|\s*[$€£¥₹%]\s*$")
_USUAL_MARKS: list[Marks] = [
    *((".", mark) for mark in (None, ",", " ", "'")),
    *((",", mark) for mark in (None, ".", " ")),
]
_GREATEST_FLOAT = float(np.finfo(np.float32).max)
_GREATEST_EXACT_INTEGER = 2**24
_NUMBERS_AT_ONCE = 2**18
_TOO_LARGE = f"is too large for float32, whose limit is {_GREATEST_FLOAT:.1e}. Scale it down"
_NO_NUMBER = "is no finite number. Fill one in, or name other columns to use (`input_columns`)"


class NumberParser:
    """Parses the cells of one field. It gives each kind of warning once.

    Args:
        decimal: The decimal mark of numbers in text.
        thousands: The mark between groups of three digits, if they have one.
    """

    def __init__(self, decimal: DecimalMark = ".", thousands: str | None = None) -> None:
        if decimal not in _OTHER_MARK:
            raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
        if thousands not in (None, *_THOUSANDS_MARKS) or thousands == decimal:
            raise ValueError(
                f"thousands must be one of {_THOUSANDS_MARKS}, and not the decimal mark "
                f"{decimal!r}; got {thousands!r}."
            )
        self._decimal, self._thousands = decimal, thousands
        self._has_warned_of_codes = self._has_warned_of_rounding = False
        self._units: dict[str, str] = {}

    def vector(self, cells: Sequence[Any], columns: Sequence[str], place: str) -> np.ndarray:
        """Returns the numbers in the cells of a row, as one vector of float32."""
        numbers = self._plain_numbers(cells)
        if numbers is None:
            parts = [self.number(x, name, place) for x, name in zip(cells, columns, strict=True)]
            numbers = np.array(parts) if set(map(type, parts)) == {float} else np.hstack(parts)
        elif not np.abs(numbers).max() <= _GREATEST_EXACT_INTEGER:  # Or if one is NaN.
            for i in np.flatnonzero(~(np.abs(numbers) <= _GREATEST_EXACT_INTEGER)).tolist():
                self.number(cells[i], columns[i], place)
        return numbers.astype(np.float32)

    def number(self, cell: Any, column: str, place: str) -> float | np.ndarray:
        """Returns the number in a cell, or its array, which is to become float32."""
        if isinstance(cell, (str, int, float)):
            return self._number_in(str(cell).strip(), isinstance(cell, str), column, place)
        array = self.array(cell, column, place)
        self.warn_of_rounding(array, column, place)
        return array

    def amount(self, cell: object, column: str, place: str) -> float:
        """Returns the number in a cell, in float64. It may have a currency's sign, or be in %."""
        typed = str(cell).strip()
        text, unit = without_unit(typed)
        if unit and self._units.setdefault(column, unit) != unit:
            raise _refusal(typed, column, place, f"is not in {self._units[column]}. Convert it")
        number = self._value_of(text, isinstance(cell, str), column, place)
        return number / 100 if unit == "%" else number

    def can_read(self, text: str) -> bool:
        """Tells whether a text is a number under this parser's marks."""
        return bool(_PLAIN_NUMBER.fullmatch(self._as_python_writes_it(text)))

    def array(self, cell: Any, column: str, place: str) -> np.ndarray:
        """Returns a cell that is no text as an array, in its own dtype."""
        try:
            array = np.asarray(cell)
        except ValueError as error:
            raise ValueError(
                f"{place}: {column!r} holds lists of different lengths. Pad them."
            ) from error
        if array.dtype.kind not in "biuf":
            raise _refusal(cell, column, place, _NO_NUMBER)
        if not _fits_float32(array):
            worst = float(array.flat[np.abs(array).argmax()])  # NaN, if there is one.
            raise _refusal(worst, column, place, _TOO_LARGE if math.isfinite(worst) else _NO_NUMBER)
        return array

    def check_rows(self, array: np.ndarray, column: str, place: str) -> None:
        """Refuses the first row of a whole column that holds anything but numbers."""
        if array.dtype.kind in "biu":  # These all fit, so their file need not be read.
            return
        n_rows = max(1, _NUMBERS_AT_ONCE // array[:1].size)
        for start in range(0, len(array), n_rows):
            rows = array[start : start + n_rows]
            if rows.dtype.kind != "f" or not _fits_float32(rows):
                for i, row in enumerate(rows, start):
                    self.number(row, column, f"{place}, row {i}")

    def warn_of_rounding(self, array: np.ndarray, column: str, place: str) -> None:
        """Warns if an array has an integer that float32 cannot hold exactly."""
        if array.dtype.kind not in "iu":
            return
        parts = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"])
        for part in map(np.asarray, parts):
            for integer in part[np.abs(part.astype(float)) > _GREATEST_EXACT_INTEGER].tolist():
                if self._has_warned_of_rounding:
                    return
                self._warn_of_a_large_integer(str(integer), column, place)

    def _plain_numbers(self, cells: Sequence[Any]) -> np.ndarray | None:
        """Converts all the cells at once, unless one needs a closer look."""
        try:
            if isinstance(cells[0], str):
                text = "\n".join(cells)
                is_a_first_code = not self._has_warned_of_codes and _CODE.search(f"\n{text}\n")
                if is_a_first_code or "_" in text or _OTHER_MARK[self._decimal] in text:
                    return None
                if self._decimal == ",":
                    cells = [cell.replace(",", ".") for cell in cells]
            elif not set(map(type, cells)) <= {int, float, bool}:
                return None
            return np.fromiter(map(float, cells), float, len(cells))
        except (TypeError, ValueError, OverflowError):
            return None

    def _value_of(self, typed: str, has_marks: bool, column: str, place: str) -> float:
        """Returns the number that a user typed, or that Python wrote, without `has_marks`."""
        if (truth := _TRUTH_VALUES.get(typed.lower())) is not None:
            return truth
        text, number = self._as_python_writes_it(typed) if has_marks else typed, math.nan
        with contextlib.suppress(ValueError):  # It is refused below, as NaN is.
            number = float(text)
        if not abs(number) <= _GREATEST_FLOAT:
            if not math.isnan(number) and "inf" not in text.lower():
                raise _refusal(typed, column, place, _TOO_LARGE)
            raise _refusal(typed, column, place, self._problem_with_marks(typed) or _NO_NUMBER)
        return number

    def _number_in(self, typed: str, has_marks: bool, column: str, place: str) -> float:
        """Like `_value_of`, with warnings for what float32 or a number loses."""
        number = self._value_of(typed, has_marks, column, place)
        if abs(number) > _GREATEST_EXACT_INTEGER:
            text = self._as_python_writes_it(typed) if has_marks else typed
            if digits := _WHOLE_NUMBER.match(text):
                self._warn_of_a_large_integer(digits[0], column, place)
        if not self._has_warned_of_codes and _CODE.fullmatch(f"\n{typed}\n"):
            self._has_warned_of_codes = True
            warnings.warn(
                f"{place}: {column!r} holds {reprlib.repr(typed)}, which is read as the number "
                f"{number:.0f}, without its leading zeros. Leave out columns that hold codes.",
                stacklevel=2,
            )
        return number

    def _as_python_writes_it(self, typed: str) -> str:
        """Returns a number without its local marks, or "" if it has marks that it must not have."""
        text = typed if typed.isascii() else typed.translate(_LOOKALIKES)
        if self._thousands and _has_thousands(text, self._thousands, self._decimal):
            text = text.replace(self._thousands, "")
        if "_" in text or _OTHER_MARK[self._decimal] in text:  # Python would read 1_2 as 12.
            return ""
        return text.replace(",", ".")

    def _problem_with_marks(self, typed: str) -> str | None:
        """Says under which options the text would be a number, if under any."""
        text, other = typed.translate(_LOOKALIKES), _OTHER_MARK[self._decimal]
        readings = [
            f"if {mark!r} separates thousands, set `thousands={mark!r}`"
            + (f" and `decimal={decimal!r}`" if decimal != self._decimal else "")
            for decimal in (self._decimal, other)
            for mark in _THOUSANDS_MARKS
            if mark != decimal and _has_thousands(text, mark, decimal)
        ][:1]
        if re.fullmatch(rf"[-+]?\d*[{other}]\d+([eE][-+]?\d+)?", text):
            readings.append(f"if {other!r} is the decimal mark, set `decimal={other!r}`")
        return f"has an unexpected mark: {'; '.join(readings)}" if readings else None

    def _warn_of_a_large_integer(self, digits: str, column: str, place: str) -> None:
        if self._has_warned_of_rounding or (rounded := int(np.float32(digits))) == int(digits):
            return
        self._has_warned_of_rounding = True
        warnings.warn(
            f"{place}: {column!r} holds {digits}, which float32 rounds to {rounded}, as it keeps "
            "about 7 digits of any number. Where the last digits matter, subtract an offset; leave "
            "out columns that hold ids.",
            stacklevel=2,
        )


_USUAL_PARSERS = [NumberParser(*marks) for marks in _USUAL_MARKS]


def without_unit(text: str) -> tuple[str, str]:
    """Returns a number's text without its currency's or per cent sign, and that sign or ""."""
    unit = _UNIT.search(text)
    return (text.replace(unit[0], "", 1), unit[0].strip()) if unit else (text, "")


def number_marks(texts: Iterable[str], usual: Marks = (".", None)) -> Marks:
    """Returns the decimal mark and the mark between thousands under which most texts are numbers.

    Of equals, `usual` comes first. If only others read them all, and in different ways, as for a
    lone 1,234, it is `usual` too, whose parser will then name the choices.
    """
    marked = {x for x in texts if not x.isdigit()}
    parsers = {marks: NumberParser(*marks) for marks in dict.fromkeys([usual, *_USUAL_MARKS])}
    if all(map(parsers[usual].can_read, marked)):
        return usual
    counts = {marks: sum(map(parser.can_read, marked)) for marks, parser in parsers.items()}
    best = [marks for marks, count in counts.items() if count == max(counts.values())]
    is_clear = len({decimal for decimal, _ in best}) == 1 or not any("," in x for x in marked)
    return best[0] if is_clear or usual in best else usual


def is_a_number(text: str) -> bool:
    """Tells whether a text is a number under any marks."""
    return any(parser.can_read(text) for parser in _USUAL_PARSERS)


def may_be_a_number(cell: object) -> bool:
    """Tells whether a cell may be meant as one. Text needs a digit, or to be true or false."""
    if not isinstance(cell, str):
        return True
    return any(map(str.isdigit, cell)) or cell.strip().lower() in _TRUTH_VALUES


def _has_thousands(text: str, mark: str, decimal: str) -> bool:
    return bool(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{decimal}]\d*)?", text))


def _fits_float32(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or not array.size:
        return True
    return float(array.min()) >= -_GREATEST_FLOAT and float(array.max()) <= _GREATEST_FLOAT


def _refusal(cell: object, column: str, place: str, problem: str) -> ValueError:
    return ValueError(f"{place}: {column!r} holds {reprlib.repr(cell)}, which {problem}.")
