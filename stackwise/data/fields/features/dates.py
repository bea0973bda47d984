"""Dates and times, as features."""

import datetime
import math
import reprlib
from collections.abc import Sequence

import numpy as np

from stackwise.data.fields.base import Json
from stackwise.data.fields.features.numbers import NumberFeatures
from stackwise.data.readers.dates import date_in
from stackwise.data.readers.meanings import is_missing
from stackwise.data.readers.numbers import NumberParser
from stackwise.data.readers.rows import Row

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = 86_400  # In seconds, like the others.
_WEEK, _YEAR = 7 * _DAY, 365.2425 * _DAY
_N_HARMONICS = 3  # Enough to tell the seven days of a week apart.


class DateFeatures(NumberFeatures):
    """Encodes a date as a number of seconds, and by where it lies in its day, week and year.

    For each of these periods the features are `sin(k * angle)` and `cos(k * angle)`, for `k` from 1
    to 3. A period counts only if the training dates span it, and vary within it. A time is taken as
    the clock showed it, whatever its zone.

    Args:
        column: The column.
        date_format: As for `strptime`. ISO 8601 is read in any case.
        n_bins: As for numbers.
    """

    kind = "date"

    def __init__(self, column: str, date_format: str | None, n_bins: int) -> None:
        super().__init__(column, NumberParser(), n_bins)
        self._format = date_format

    def parse(self, row: Row) -> float:
        """Returns the seconds since 1970, or NaN if the date is missing."""
        cell = row.cells.get(self.columns[0])
        if is_missing(cell):
            return math.nan
        if (date := date_in(cell, self._format)) is None:
            example = datetime.datetime(2024, 1, 31, 17, 30).strftime(self._format or "%Y-%m-%d")
            raise ValueError(
                f"{row.place}: {self.columns[0]!r} holds {reprlib.repr(cell)}, which is no date "
                f"like {example}. Mend it."
            )
        return (date - _EPOCH).total_seconds()

    def fit(self, values: Sequence[float]) -> Json:
        """Returns what numbers have, and the periods that count."""
        seconds = np.array([x for x in values if not math.isnan(x)] or [0.0])
        periods = [x for x in (_DAY, _WEEK, _YEAR) if np.ptp(seconds) > x and np.ptp(seconds % x)]
        return super().fit(values) | {"periods": periods}

    def load(self, learned: Json) -> None:
        """Takes up those."""
        super().load(learned)
        harmonics = np.arange(1, _N_HARMONICS + 1)
        self._frequencies = np.ravel([2 * np.pi * harmonics / x for x in learned["periods"]])

    def encode(self, values: Sequence[float]) -> np.ndarray:
        """Returns the features. Those of the periods are 0 for a missing date."""
        angles = np.outer(values, self._frequencies)
        waves = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        return np.hstack([super().encode(values), waves], dtype=np.float32)

    def _as_text(self, number: float) -> str:
        return str((_EPOCH + datetime.timedelta(seconds=number)).date())
