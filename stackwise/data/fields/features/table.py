"""The field that joins the features of a table's columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stackwise.data.fields.base import Field, Json
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.rows import Row
from stackwise.data.streams.spooling import in_chunks, sample_of


@register_field
class TableField(Field[list[Any]]):
    """Encodes the columns of several fields as one array of float32, `[batch, n_features]`.

    Attributes:
        fields: A field for each column, which gives `[batch, n]`. They learn from a sample of the
            rows, and what they learn is saved in this field's one file.
    """

    file_name = "features.json"

    def __init__(self, fields: Sequence[Field[Any]]) -> None:
        super().__init__([column for field in fields for column in field.columns])
        self.fields = list(fields)

    def parse(self, row: Row) -> list[Any]:
        """Returns each field's value."""
        try:
            return [field.parse(row) for field in self.fields]
        except ValueError as error:
            raise ValueError(
                f"{error} If the column is of another kind, train with --kind COLUMN=KIND."
            ) from error

    def fit(self, values: Sequence[list[Any]]) -> list[Json]:
        """Returns what each field learns."""
        columns = zip(*sample_of(values, len(self.fields)), strict=True)
        return [field.fit(x) for field, x in zip(self.fields, columns, strict=True)]

    def load(self, learned: list[Json]) -> None:
        """Gives each field its part."""
        for field, part in zip(self.fields, learned, strict=True):
            field.load(part)

    def check(self, values: Sequence[list[Any]]) -> None:
        """Lets each field check its column."""
        for chunk in in_chunks(values):
            for field, column in zip(self.fields, zip(*chunk, strict=True), strict=True):
                field.check(column)

    def encode(self, values: Sequence[list[Any]]) -> np.ndarray:
        """Returns the fields' features side by side."""
        columns = zip(*values, strict=True)
        return np.hstack([field.encode(x) for field, x in zip(self.fields, columns, strict=True)])
