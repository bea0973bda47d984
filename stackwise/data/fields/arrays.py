"""Inputs that are numbers already: arrays, images, or the numeric columns of a table."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.numbers import DecimalMark, NumberParser
from stackwise.data.readers.rows import Row

_INT32 = np.iinfo(np.int32)


@register_field
class ArrayField(Field[np.ndarray]):
    """Encodes arrays of one shape as `[batch, *shape]`.

    Floats become float32. So do bytes, divided by 255; an image `[height, width]` of them gets an
    axis of channels. Other integers become int32, or all become float32 if one does not fit.
    """

    kind = "numbers"

    def __init__(
        self,
        columns: str | Sequence[str],
        *,
        decimal: DecimalMark = ".",
        thousands: str | None = None,
    ) -> None:
        super().__init__(columns)
        self._parser = NumberParser(decimal, thousands)
        self._shapes: set[tuple[int, ...]] = set()
        self._needs_floats = False

    def parse(self, row: Row) -> np.ndarray:
        """Returns the array in its only cell, or else all its cells as one vector of floats."""
        cells = list(map(row.cells.__getitem__, self.columns))
        if len(cells) == 1 and _is_an_array(cells[0]):
            array = self._parser.array(cells[0], self.columns[0], row.place)
            self._note_the_range(array, self.columns[0], row.place)
        else:
            array = self._parser.vector(cells, self.columns, row.place)
        self._shapes.add(array.shape)
        if len(self._shapes) > 1:
            raise ValueError(
                f"{row.place}: the inputs' shapes differ, {self._shapes}. Make them one."
            )
        return array

    def parse_array(self, array: np.ndarray, place: str) -> Sequence[np.ndarray]:
        """Checks the array, and returns its rows without a copy."""
        self._parser.check_rows(array, "inputs", place)
        self._note_the_range(array, "inputs", place)
        return cast(Sequence[np.ndarray], array)

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Stacks the arrays, and converts them."""
        batch = np.stack(values)
        if batch.dtype == np.uint8:
            if batch.ndim == 3:
                batch = batch[..., None]
            return batch.astype(np.float32) / np.float32(255)
        if batch.ndim == 1:
            batch = batch[:, None]
        are_ids = batch.dtype.kind in "iu" and not self._needs_floats
        return batch.astype(np.int32 if are_ids else np.float32)

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns each row's array. Images stay as `encode` gives them, from 0 to 1."""
        return [{"prediction": array} for array in np.asarray(outputs, np.float64)]

    def _note_the_range(self, array: np.ndarray, column: str, place: str) -> None:
        """Makes all batches float32 if int32 cannot hold this array, so that they are alike."""
        if np.can_cast(array.dtype, np.int32) or not array.size:
            return
        if array.dtype.kind not in "iu" or array.min() < _INT32.min or array.max() > _INT32.max:
            self._needs_floats = True
            self._parser.warn_of_rounding(array, column, place)


def _is_an_array(cell: Any) -> bool:
    return isinstance(cell, (list, tuple)) or (not isinstance(cell, str) and np.ndim(cell) > 0)
