"""`Field`, the base class of the kinds of column."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from stackwise.data.readers.rows import Row, as_names
from stackwise.data.scores import Scores
from stackwise.data.streams.spooling import spooled

Value = TypeVar("Value")
Json: TypeAlias = Any  # What `json.dumps` takes and `json.loads` returns.
Prediction: TypeAlias = dict[str, Any]  # One row's result, by the name of its column.


class Field(abc.ABC, Generic[Value]):
    """Turns one or more columns into an array for a model, and a model's outputs back.

    `read_task` calls the methods in the order in which they stand here. A field may take notes of
    the rows that it parses, so each call of `read_task` needs new fields.

    Attributes:
        columns: The names of the columns that it reads.
        kind: What they hold, in a word, for the table that starts a run.
        has_ordered_columns: Whether a model would misread its columns in another order.
        file_name: For a field that learns from the data, the JSON file in which a run keeps what
            `fit` returns. In a name such as `date-{column}.json` the first column is filled in, so
            that a task can have several fields of the kind.
    """

    kind: ClassVar[str] = ""
    has_ordered_columns: ClassVar[bool] = True
    file_name: ClassVar[str | None] = None

    def __init__(self, columns: str | Sequence[str]) -> None:
        self.columns = as_names(columns)

    @abc.abstractmethod
    def parse(self, row: Row) -> Value:
        """Returns the field's value in a row. It sees each row once, in the order of the file.

        Raises:
            ValueError: If the cells are unusable. The message starts with `row.place`.
        """

    def parse_array(self, array: np.ndarray, place: str) -> Sequence[Value]:
        """Like `parse`, but for a whole column that comes as an array, with one item per row."""
        rows = (Row(f"{place}, row {i}", {self.columns[0]: cell}) for i, cell in enumerate(array))
        return spooled(map(self.parse, rows))

    def fit(self, values: Sequence[Value]) -> Json:
        """Returns what the field learns from the training values. Only a new run calls it."""
        if self.file_name is not None:
            raise NotImplementedError(f"{type(self).__name__} has a file_name, so it needs `fit`.")
        return None

    def load(self, learned: Json) -> None:
        """Takes up the result of `fit`, which always comes from the run's file."""
        if self.file_name is not None:
            raise NotImplementedError(f"{type(self).__name__} has a file_name, so it needs `load`.")

    def describe(self) -> str:
        """Returns a few words on what it has learned, for the table that starts a run."""
        return ""

    def check(self, values: Sequence[Value]) -> None:
        """Warns or raises if the data does not suit the fitted field. It gets held-out values."""

    @abc.abstractmethod
    def encode(self, values: Sequence[Value]) -> np.ndarray:
        """Returns the values as one array `[batch, ...]`."""

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns what a model's outputs `[batch, ...]` predict for each row."""
        raise NotImplementedError(f"{type(self).__name__} is a target, so it needs `decode`.")

    def scores(self, outputs: np.ndarray, values: Sequence[Value]) -> Scores:
        """Returns how well a model's outputs `[n_rows, ...]` predict all the values, by name.

        There are none for outputs of another shape than `decode` takes.
        """
        return {}
