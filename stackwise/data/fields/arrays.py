"""Inputs that are numbers already: arrays, images, or the numeric columns of a table."""

from collections.abc import Sequence

import numpy as np

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.numbers import (
    DecimalMark,
    checked_decimal_mark,
    finite_rows,
    parse_numbers,
)
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.rows import Row


@register_field
class ArrayField(Field[np.ndarray]):
    """Encodes arrays of one shape as `[batch, *shape]`.

    Floats become float32. So do bytes, divided by 255; an image `[height, width]` of them gets an
    axis of channels. Other integers become int32.
    """

    def __init__(self, columns: str | Sequence[str], *, decimal: DecimalMark = ".") -> None:
        super().__init__(columns)
        self._decimal = checked_decimal_mark(decimal)
        self._shapes: set[tuple[int, ...]] = set()

    def parse(self, row: Row) -> np.ndarray:
        """Returns the array in its only cell, or else all its cells as one vector of floats."""
        cells = [parse_numbers(row.cells[x], x, row.place, self._decimal) for x in self.columns]
        is_one_array = len(cells) == 1 and cells[0].ndim > 0
        array = cells[0] if is_one_array else np.hstack(cells).astype(float)
        self._shapes.add(array.shape)
        if len(self._shapes) > 1:
            raise ValueError(
                f"{row.place}: the inputs' shapes differ, {self._shapes}. Make them one."
            )
        return array

    def parse_array(self, array: np.ndarray, place: str) -> Sequence[np.ndarray]:
        """Checks the array, and returns its rows without a copy."""
        return finite_rows(array, "inputs", place, self._decimal)

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Stacks the arrays, and converts them."""
        batch = np.stack(values)
        if batch.dtype == np.uint8:
            if batch.ndim == 3:
                batch = batch[..., None]
            return batch.astype(np.float32) / np.float32(255)
        if batch.ndim == 1:
            batch = batch[:, None]
        return batch.astype(np.int32 if batch.dtype.kind in "iu" else np.float32)

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns each row's array. Images stay as `encode` gives them, from 0 to 1."""
        return [{"prediction": array} for array in np.asarray(outputs, np.float64)]
