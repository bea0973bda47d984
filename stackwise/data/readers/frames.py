"""Tables in memory: those of pandas, polars and Arrow. None of these is imported here."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stackwise.data.readers.cells import is_instance, typed_cell

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

ROWS_AT_ONCE = 256
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Frame(NamedTuple):
    """The names of a table's columns, and the plain cells of each row."""

    names: list[str]
    records: Iterator[list[Any]]


def as_frame(table: Any) -> Frame | None:
    """Returns the content of a DataFrame or an Arrow table, or None for anything else."""
    if is_instance(table, "pandas", "DataFrame"):
        return _pandas_frame(table)
    if is_instance(table, "polars", "DataFrame"):
        return _polars_frame(table)
    if is_instance(table, "polars", "LazyFrame"):
        raise ValueError("The data is a LazyFrame, which has no rows yet. Call its `collect()`.")
    if is_instance(table, "pyarrow", "Table"):
        return arrow_frame(table.schema, table.to_batches())
    if is_instance(table, "pyarrow", "RecordBatch"):
        return arrow_frame(table.schema, [table])
    if is_instance(table, "pyarrow", "RecordBatchReader"):
        return arrow_frame(table.schema, table)
    return None


def arrow_frame(schema: "pyarrow.Schema", batches: Iterable["pyarrow.RecordBatch"]) -> Frame:
    """Returns the content of batches, without the unnamed index that pandas may have stored."""
    kept = [i for i, name in enumerate(schema.names) if not _PANDAS_INDEX.fullmatch(name)]
    slices = (
        batch.slice(start, ROWS_AT_ONCE)
        for batch in batches
        for start in range(0, len(batch), ROWS_AT_ONCE)
    )
    records = (zip(*(x.column(i).to_pylist() for i in kept), strict=True) for x in slices)
    fields = [schema.field(i) for i in kept]
    return _frame(
        [field.name for field in fields],
        # Of a dictionary's cells, `value_type` is the type.
        [getattr(field.type, "value_type", field.type) == "float32" for field in fields],
        itertools.chain.from_iterable(records),
    )


def _pandas_frame(table: "pandas.DataFrame") -> Frame:
    if named := [x for x in table.index.names if x is not None and x not in table.columns]:
        table = table.reset_index(named)  # As after `set_index`; its levels are columns too.
    # NumPy's dtype tells float32 whether a column is nullable, categorical or Arrow's.
    are_float32 = [x.to_numpy().dtype == np.float32 for _, x in table.head(0).items()]
    return _frame(table.columns, are_float32, table.itertuples(index=False, name=None))


def _polars_frame(table: "polars.DataFrame") -> Frame:
    return _frame(table.columns, [str(x) == "Float32" for x in table.dtypes], table.iter_rows())


def _frame(
    names: Iterable[object], are_float32: Sequence[bool], records: Iterable[Sequence[Any]]
) -> Frame:
    plain_records = (list(map(typed_cell, cells, are_float32)) for cells in records)
    return Frame(list(map(str, names)), plain_records)
