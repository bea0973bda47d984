"""Numbers to predict."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from stackwise.data.fields.base import Field, Json, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.meanings import is_a_list, is_missing
from stackwise.data.readers.numbers import DecimalMark, NumberParser
from stackwise.data.readers.rows import Row
from stackwise.data.scores import Scores, regression_scores
from stackwise.data.streams.spooling import in_chunks, sample_of, spooled_bytes


@register_field
class NumberField(Field[np.ndarray]):
    """Encodes a column of numbers, or of `n` numbers per cell, as float32 `[batch, n]`."""

    kind = "number"

    def __init__(
        self, column: str, *, decimal: DecimalMark = ".", thousands: str | None = None
    ) -> None:
        super().__init__(column)
        self._parser = NumberParser(decimal, thousands)
        self._size: int | None = None

    def parse(self, row: Row) -> np.ndarray:
        """Returns the cell's number or numbers."""
        (column,) = self.columns
        numbers = np.ravel(self._number_in(row.cells[column], row.place))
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
        numbers = self.in_own_unit(outputs)
        n_numbers = numbers.shape[1]
        if np.isnan(numbers).any():
            raise ValueError(f"The model must give numbers; it gives {n_numbers}, with NaN.")
        names = [f"prediction_{i}" for i in range(n_numbers)] if n_numbers > 1 else ["prediction"]
        return [dict(zip(names, row, strict=True)) for row in numbers.tolist()]

    def in_own_unit(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the numbers that a model's outputs predict, as float64 `[batch, n]`."""
        return np.asarray(outputs, np.float64).reshape(len(outputs), -1)

    def scores(self, outputs: np.ndarray, values: Sequence[np.ndarray]) -> Scores:
        """Returns MAE, RMSE and R², in the data's own unit."""
        if outputs[0].size != np.size(values[0]):
            return {}
        targets, predictions = (
            spooled_bytes(np.asarray(x, float).tobytes() for x in chunks).view(float)
            for chunks in (in_chunks(values), map(self.in_own_unit, in_chunks(outputs)))
        )
        n = outputs[0].size
        return regression_scores((targets[i::n], predictions[i::n]) for i in range(n))

    def _number_in(self, cell: object, place: str) -> float | np.ndarray:
        return self._parser.number(cell, self.columns[0], place)


@register_field
class StandardizedField(NumberField):
    """Like `NumberField`, but the model gets and gives `(x - mean) / deviation`.

    So one learning rate suits targets of any unit. Predictions are in the data's own unit.
    """

    file_name = "target_scale.json"

    def fit(self, values: Sequence[np.ndarray]) -> Json:
        """Returns the mean and the standard deviation of each number."""
        numbers = np.array(sample_of(values), float)
        deviations = np.where(np.ptp(numbers, axis=0) > 0, numbers.std(axis=0), 1)
        return {"mean": numbers.mean(axis=0).tolist(), "deviation": deviations.tolist()}

    def load(self, learned: Json) -> None:
        """Takes up those."""
        self._mean: np.ndarray = np.array(learned["mean"])
        self._deviation: np.ndarray = np.array(learned["deviation"])

    def describe(self) -> str:
        """Returns them, for a single number."""
        if len(self._mean) > 1:
            return f"{len(self._mean)} numbers"
        return f"mean {self._mean[0]:.7g}, deviation {self._deviation[0]:.4g}"

    def check(self, values: Sequence[np.ndarray]) -> None:
        """Refuses another count of numbers than the run's."""
        if self._size not in (None, len(self._mean)):
            raise ValueError(
                f"{self.columns[0]!r} holds {self._size} number(s) in each row, but the run "
                f"predicts {len(self._mean)}. Is it the right column?"
            )

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the standardised numbers."""
        return np.asarray((np.array(values, float) - self._mean) / self._deviation, np.float32)

    def in_own_unit(self, outputs: np.ndarray) -> np.ndarray:
        """Undoes the scaling."""
        numbers = super().in_own_unit(outputs)
        if numbers.shape[1] != len(self._mean):
            raise ValueError(
                f"The model must give {len(self._mean)} number(s); it gives {numbers.shape[1]}."
            )
        return np.asarray(numbers * self._deviation + self._mean)

    def _number_in(self, cell: object, place: str) -> float | np.ndarray:
        if is_missing(cell):
            raise ValueError(
                f"{place}: {self.columns[0]!r} holds {cell!r}, and no number. Fill one in, or "
                "remove the rows that lack one."
            )
        read = self._parser.array if is_a_list(cell) else self._parser.amount
        return read(cell, self.columns[0], place)
