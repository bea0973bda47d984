"""Numbers to predict."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.numbers import DecimalMark, NumberParser
from stackwise.data.readers.rows import Row


@register_field
class NumberField(Field[np.ndarray]):
    """Encodes a column of numbers, or of `n` numbers per cell, as float32 `[batch, n]`."""

    def __init__(
        self, column: str, *, decimal: DecimalMark = ".", thousands: str | None = None
    ) -> None:
        super().__init__(column)
        self._parser = NumberParser(decimal, thousands)
        self._size: int | None = None

    def parse(self, row: Row) -> np.ndarray:
        """Returns the cell's number or numbers."""
        (column,) = self.columns
        numbers = np.ravel(self._parser.number(row.cells[column], column, row.place))
        if self._size not in (None, numbers.size):
            raise ValueError(
                f"{row.place}: {column!r} holds {numbers.size} number(s), but in earlier rows "
                f"{self._size}. Give each row as many."
            )
        self._size = numbers.size
        return numbers

    def parse_array(self, array: np.ndarray, place: str) -> Sequence[np.ndarray]:
        """Checks the array, and returns its rows without a copy."""
        self._parser.check_rows(array, self.columns[0], place)
        self._parser.warn_of_rounding(array, self.columns[0], place)
        return cast(Sequence[np.ndarray], array)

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
