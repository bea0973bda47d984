"""Numbers and truth values, as features."""

import math
import reprlib
import warnings
from collections.abc import Sequence

import numpy as np

from stackwise.data.fields.base import Field, Json
from stackwise.data.readers.meanings import is_missing, truth_in
from stackwise.data.readers.numbers import NumberParser
from stackwise.data.readers.rows import Row


class NumberFeatures(Field[float]):
    """Encodes a number by its scaled value, and by its place among the column's quantiles.

    The first feature is `asinh((x - median) / spread)`, which is linear near the median and tames
    a long tail. Each of the others rises from -1/2 to 1/2 across one bin of the quantiles, so that
    a model can bend anywhere, however skewed the column is. A missing number counts as the median,
    and sets one more feature if training had any.
    """

    kind = "number"
    _has_warned = False

    def __init__(self, column: str, parser: NumberParser, n_bins: int) -> None:
        super().__init__(column)
        self._parser, self._n_bins = parser, n_bins

    def parse(self, row: Row) -> float:
        """Returns the number, or NaN if it is missing."""
        (column,) = self.columns
        cell = row.cells.get(column)
        return math.nan if is_missing(cell) else self._parser.amount(cell, column, row.place)

    def fit(self, values: Sequence[float]) -> Json:
        """Returns the median, the spread, the edges of the bins, and the share that is missing."""
        numbers = np.array(values, float)
        present = numbers[~np.isnan(numbers)]
        missing = 1 - len(present) / len(numbers)
        present = present if len(present) else np.zeros(1)
        lower, median, upper = np.quantile(present, [0.16, 0.5, 0.84])
        edges = np.quantile(present, np.linspace(0, 1, self._n_bins + 1), method="nearest")
        return {
            "median": median,
            "spread": (upper - lower) / 2 or present.std() or 1.0,
            "edges": np.unique(edges).tolist(),
            "missing": missing,
        }

    def load(self, learned: Json) -> None:
        """Takes up those."""
        self._median, self._spread = learned["median"], learned["spread"]
        self._edges, self._missing = np.array(learned["edges"]), learned["missing"]
        self._widths = np.diff(self._edges)

    def describe(self) -> str:
        """Returns the range of the training values."""
        ends = " to ".join(map(self._as_text, self._edges[[0, -1]]))
        return f"{ends}; {self._missing:.1%} missing" if self._missing else ends

    def check(self, values: Sequence[float]) -> None:
        """Warns of a missing number if the model has never met one."""
        if not (self._missing or self._has_warned) and np.isnan(values).any():
            self._has_warned = True
            warnings.warn(
                f"{self.columns[0]!r} has missing values, unlike the training rows. The model sees "
                f"the median there, {self._as_text(self._median)}.",
                stacklevel=2,
            )

    def encode(self, values: Sequence[float]) -> np.ndarray:
        """Returns the features."""
        x = np.array(values, float)[:, None]
        are_missing = np.isnan(x)
        x[are_missing] = self._median
        features = [
            np.arcsinh((x - self._median) / self._spread),
            np.clip((x - self._edges[:-1]) / self._widths, 0, 1) - 0.5,
        ]
        if self._missing:
            features.append(are_missing)
        return np.hstack(features, dtype=np.float32)

    def _as_text(self, number: float) -> str:
        return f"{number:.7g}"


class BooleanFeatures(Field[float]):
    """Encodes true or yes as 1, false or no as -1, and a missing value as 0."""

    kind = "boolean"

    def parse(self, row: Row) -> float:
        """Returns that number."""
        cell = row.cells.get(self.columns[0])
        if is_missing(cell):
            return 0.0
        if (truth := truth_in(cell)) is None:
            raise ValueError(
                f"{row.place}: {self.columns[0]!r} holds {reprlib.repr(cell)}, which is neither "
                "true nor false. Mend it."
            )
        return 1.0 if truth else -1.0

    def encode(self, values: Sequence[float]) -> np.ndarray:
        """Returns the numbers as `[batch, 1]`."""
        return np.array(values, np.float32)[:, None]
