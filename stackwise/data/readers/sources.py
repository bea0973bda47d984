"""Reads any source of rows, and keeps its rows so that a preset can look at them first."""

import collections
import dataclasses
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from stackwise.data.readers.images import image_rows, is_image_source
from stackwise.data.readers.rows import Row, iterable_rows, normalised_name, row_with_columns
from stackwise.data.readers.tables import table_rows
from stackwise.data.streams.spooling import sample_of, spooled
from stackwise.storage import local_path

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Item = TypeVar("Item")

_BYTES_PER_CELL = 64  # What a sample allows for; a longer text or an image counts as several.


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a source is read.

    Attributes:
        encoding: That of text files; by default it is detected.
        header: Whether a table names its columns. Otherwise they are "1", "2" and so on.
        has_images: Whether a path may be an image, or a folder of them.
        optional: The input columns that a row may lack, as rows of JSON often do.
        names: If given, the names of the columns of a table that has no header, in their order.
    """

    encoding: str | None = None
    header: bool = True
    has_images: bool = False
    optional: Sequence[str] = ()
    names: Sequence[str] = ()

    def rows(
        self, source: Source, inputs: Sequence[str], labels: Sequence[str], has_labels: bool = True
    ) -> Iterator[Row]:
        """Yields all the cells of each row, with the given columns under exactly those names."""
        rows = self._rows(source, [x for x in inputs if x not in self.optional], labels, has_labels)
        return map(self._with_optional_names, rows) if self.optional else rows

    def stored(
        self, source: Source, inputs: Sequence[str], labels: Sequence[str], has_labels: bool = True
    ) -> "StoredRows":
        """Reads those rows into a temporary file."""
        return StoredRows(source, self.rows(source, inputs, labels, has_labels))

    def _rows(
        self, source: Source, inputs: Sequence[str], labels: Sequence[str], has_labels: bool
    ) -> Iterator[Row]:
        needed = labels if has_labels else []
        if not isinstance(source, (str, os.PathLike)):
            return iterable_rows(source, inputs, needed)
        path = local_path(source, "The data")
        if self.has_images and is_image_source(path):
            return image_rows(path, inputs[0], next(iter(needed), None))
        rows: Iterator[Row]
        if self.names and not self.header:
            numbered = table_rows(path, [], self.encoding, header=False)
            rows = (self._named(row, [*inputs, *needed], labels) for row in numbered)
        else:
            rows = table_rows(path, [*inputs, *needed], self.encoding, header=self.header)
        return (row._replace(folder=str(path.parent)) for row in rows)

    def _named(self, row: Row, columns: Sequence[str], labels: Sequence[str]) -> Row:
        """Names a row's cells by their places. Later ones move up if the label is not there."""
        for names in (self.names, [name for name in self.names if name not in labels]):
            if len(names) == len(row.cells):
                cells = dict(zip(names, row.cells.values(), strict=True))
                return row_with_columns(cells, columns, row.place)
        raise ValueError(
            f"{row.place}: the row has {len(row.cells)} cell(s). Without a header it needs the "
            f"run's {len(self.names)} columns in their order, or all of them but the label."
        )

    def _with_optional_names(self, row: Row) -> Row:
        present = set(map(normalised_name, map(str, row.cells)))
        found = [name for name in self.optional if normalised_name(name) in present]
        return row._replace(cells=row_with_columns(row.cells, found, row.place).cells)


class StoredRows:
    """A source that has been read.

    Attributes:
        source: As it was given.
        rows: Its rows.
        counts: For each column, the number of rows that have it.
        sample: Some of the rows, evenly spread and in memory.
    """

    def __init__(self, source: Source, rows: Iterable[Row]) -> None:
        self.source = source
        self.counts: collections.Counter[str] = collections.Counter()
        self.rows = require_rows(spooled(map(self._counted, rows)), source)
        first = self.rows[:16]
        n_cells = len(pickle.dumps(first)) // len(first) // _BYTES_PER_CELL
        self.sample = sample_of(self.rows, max(1, n_cells, len(self.counts)))

    def cells(self, column: str) -> list[Any]:
        """Returns a column of the sample."""
        return [row.cells.get(column) for row in self.sample]

    def _counted(self, row: Row) -> Row:
        self.counts.update(row.cells.keys())
        return row


def require_a_source(source: Source | None) -> Source:
    """Refuses None, which is what a config has without --data."""
    if source is None:
        raise ValueError("There is no data to read. Pass --data, or set `source`.")
    return source


def require_rows(rows: Sequence[Item], source: Source) -> Sequence[Item]:
    """Refuses a source that had no rows."""
    if not rows:
        name = source if isinstance(source, (str, os.PathLike)) else "The data"
        raise ValueError(f"{name} has no rows.")
    return rows
