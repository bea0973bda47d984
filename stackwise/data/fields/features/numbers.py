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

_MANY_ROWS = 10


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
        """Warns of what the model has never met: a missing number, or ones of another size."""
        numbers, (low, high) = np.array(values, float), self._edges[[0, -1]]
        present = numbers[~np.isnan(numbers)]
        # A few rows may well lie a little outside the range. Most of many rows should not.
        margin = 0 if len(present) >= _MANY_ROWS else (high - low) / 2
        outside = present[(present < low - margin) | (present > high + margin)]
        if len(outside) > len(present) / 2:
            self._warn(
                f"holds mostly values such as {self._as_text(outside[0])}, but the training rows "
                f"have {self._as_text(low)} to {self._as_text(high)}. Is it in the same unit?"
            )
        elif len(present) < len(numbers) and not self._missing:
            self._warn(
                "has missing values, unlike the training rows. The model sees the median there, "
                f"{self._as_text(self._median)}."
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

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.columns[0]!r} {problem}", stacklevel=3)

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
