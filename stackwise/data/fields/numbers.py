"""Numbers to predict, and the parsing of cells that hold numbers."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, cast

import numpy as np

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.rows import Row

DecimalMark: TypeAlias = Literal[".", ","]

_OTHER_MARK = {".": ",", ",": "."}


@register_field
class NumberField(Field[np.ndarray]):
    """Encodes a column of numbers, or of `n` numbers per cell, as float32 `[batch, n]`."""

    def __init__(self, column: str, *, decimal: DecimalMark = ".") -> None:
        super().__init__(column)
        self._decimal = checked_decimal_mark(decimal)

    def parse(self, row: Row) -> np.ndarray:
        """Returns the cell's number or numbers."""
        (column,) = self.columns
        return parse_numbers(row.cells[column], column, row.place, self._decimal)

    def parse_array(self, array: np.ndarray, place: str) -> Sequence[np.ndarray]:
        """Checks the array, and returns its rows without a copy."""
        return finite_rows(array, self.columns[0], place, self._decimal)

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the numbers as they are, unscaled."""
        return np.asarray(values, np.float32).reshape(len(values), -1)

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns each row's `prediction`, or for several numbers `prediction_0` and so on."""
        numbers = np.asarray(outputs, np.float64).reshape(len(outputs), -1)
        n_numbers = numbers.shape[1]
        if np.isnan(numbers).any():
            raise ValueError(f"The model must give numbers; it gives {n_numbers}, with NaN.")
        names = [f"prediction_{i}" for i in range(n_numbers)] if n_numbers > 1 else ["prediction"]
        return [dict(zip(names, row, strict=True)) for row in numbers.tolist()]


def checked_decimal_mark(decimal: DecimalMark) -> DecimalMark:
    """Returns `decimal`, and refuses what is no decimal mark."""
    if decimal not in (".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
    return decimal


def parse_numbers(cell: object, column: str, place: str, decimal: DecimalMark) -> np.ndarray:
    """Returns a cell as an array of one number or several, all finite."""
    numbers = np.asarray(_number_or_nan(cell, decimal) if isinstance(cell, str) else cell)
    if numbers.dtype.kind in "biuf" and np.isfinite(numbers).all():
        return numbers
    shown, advice = "a value", "Fill it in, or leave the column out."
    if isinstance(cell, str):
        shown, other_mark = repr(cell[:40]), _OTHER_MARK[decimal]
        if other_mark in cell and any(map(str.isdigit, cell)):
            advice = (
                f"For such decimals set `decimal={other_mark!r}`; write thousands without a mark."
            )
    raise ValueError(f"{place}: {column!r} holds {shown}, which is no finite number. {advice}")


def _number_or_nan(text: str, decimal: DecimalMark) -> float:
    if _OTHER_MARK[decimal] in text:  # It could mark decimals or thousands.
        return math.nan
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def finite_rows(
    array: np.ndarray, column: str, place: str, decimal: DecimalMark
) -> Sequence[np.ndarray]:
    """Returns an array's rows, and refuses the first that `parse_numbers` would refuse."""
    if array.dtype.kind not in "biu":  # Integers are finite, so their file need not be read.
        for i, row in enumerate(array):
            parse_numbers(row, column, f"{place}, row {i}", decimal)
    return cast(Sequence[np.ndarray], array)
