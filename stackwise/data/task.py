"""Reads the examples of a supervised task, and makes batches of them.

A task is input fields and a target field. `read_task` takes each row through four steps:

1. A reader yields it, from a table or an iterable. Arrays come as whole columns instead.
2. Each field parses its cells, and the values go to a temporary file. So a bad row is named before
   training starts, and the data may be larger than memory.
3. Some rows are held out, by their content. Each field is fitted to the others, unless the run has
   its file already.
4. A batcher shuffles the rows and groups them, and each field encodes its values of a group.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stackwise.data import run_files
from stackwise.data.batchers import Batcher, ParsedRow, Rows
from stackwise.data.examples import Examples, values_at
from stackwise.data.fields import Field
from stackwise.data.fields.registry import file_name_of
from stackwise.data.file_inputs import FileInputs
from stackwise.data.readers.arrays import ArrayNames, array_splits, is_array_source
from stackwise.data.readers.input_columns import choose_inputs
from stackwise.data.readers.rows import Row
from stackwise.data.readers.sources import (
    Reading,
    Source,
    StoredRows,
    require_a_source,
    require_rows,
)
from stackwise.data.split_rows import SplitRows
from stackwise.data.streams.orders import seed_or_random
from stackwise.data.streams.spooling import LazySequence, spooled
from stackwise.storage import local_path
from stackwise.validation import require_positive


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model gets, and what it must predict.

    Attributes:
        inputs: A field for each of the model's arguments. One that names no column gets all those
            that no other field reads.
        target: The field of the labels.
        array_names: Lets a source be arrays instead of rows, and says which to take from files.
        reading: How files are read.
        batcher: How rows become batches.
        left_out: Why each of the other columns is no input.
    """

    inputs: Sequence[Field[Any]]
    target: Field[Any]
    array_names: ArrayNames | None = None
    reading: Reading = dataclasses.field(default_factory=Reading)
    batcher: type[Batcher] = Batcher
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        file_names = [name for name in map(file_name_of, self.fields) if name is not None]
        if shared := [name for name in file_names if file_names.count(name) > 1]:
            raise ValueError(f"Two fields would both save {shared[0]}. Give each its own file.")

    @property
    def fields(self) -> list[Field[Any]]:
        """The inputs, and then the target."""
        return [*self.inputs, self.target]


def read_task(
    task: Task,
    source: Source | StoredRows | None,
    *,
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 32,
    seed: int | None = None,
    files: run_files.RunFiles | None = None,
) -> FileInputs:
    """Returns batches `(*inputs, targets, weights)`, or for prediction only the inputs.

    The `purpose` of the run's `files`, by default those in use, says which. The other arguments are
    those of `array_inputs`.
    """
    source = source if isinstance(source, StoredRows) else require_a_source(source)
    require_positive(batch_size=batch_size)
    files = files or run_files.current_files()
    reader = _Reader(task, files)

    parts = reader.parse(source)
    columns = _columns_of(task.inputs)
    if files.purpose != "training":
        files.require_order_of(_columns_of(x for x in task.inputs if x.has_ordered_columns))
        reader.fit(())
        reader.check(parts[-1])
        return reader.inputs(None, lambda: parts[-1], batch_size, seed)
    if eval_source is not None:
        parts += reader.parse(eval_source)

    def fit_again() -> None:
        reader.forget()
        reader.fit(rows.training)

    saved = files.saved_fingerprint(len(files.data))
    sources = [source.source if isinstance(source, StoredRows) else source, eval_source]
    rows = SplitRows(sources, parts, lambda row: row[0], held_out, saved, fit_again, columns)
    reader.fit(rows.training)
    reader.check(rows.held_out)
    return reader.inputs(rows, lambda: rows.held_out, batch_size, seed)


class _Reader:
    """Applies all the fields of a task to its rows."""

    def __init__(self, task: Task, files: run_files.RunFiles) -> None:
        self._task, self._files = task, files
        self._given_files = set(files.texts)
        self._has_targets = files.purpose != "prediction"
        self._fields_in_data = task.fields if self._has_targets else task.inputs
        for field in task.inputs:  # A run that has assigned the other columns once keeps to them.
            field.columns = field.columns or files.value(run_files.COLUMNS) or []

    def parse(self, source: Source | StoredRows) -> list[Rows]:
        """Returns a source's rows, and then its held-out rows if it has any, as arrays may."""
        if isinstance(source, StoredRows):
            return [spooled(map(self._parse_row, source.rows))]
        if isinstance(source, (str, os.PathLike)):
            source = local_path(source, "The data")
        if self._task.array_names and isinstance(source, np.ndarray) and not self._has_targets:
            source = (source,)
        if self._task.array_names is not None and is_array_source(source):
            splits = array_splits(source, self._task.array_names, self._has_targets)
            return [self._parse_arrays(arrays, place) for place, arrays in splits]
        return [require_rows(spooled(map(self._parse_row, self._rows(source))), source)]

    def _rows(self, source: Source) -> Iterator[Row]:
        inputs, labels = _columns_of(self._task.inputs), self._task.target.columns
        rows = self._task.reading.rows(source, inputs, labels, self._has_targets)
        for field in self._task.inputs:
            if not field.columns:
                rows = self._assign_other_columns(field, rows)
        return rows

    def _assign_other_columns(self, field: Field[Any], rows: Iterator[Row]) -> Iterator[Row]:
        """Passes the rows on. The first give the field its columns; later ones must have them."""
        field.columns, rows = choose_inputs(rows, _columns_of(self._task.fields))
        if field.columns:
            self._files.get_or_create(run_files.COLUMNS, lambda: field.columns)
        return rows

    def _parse_row(self, row: Row) -> ParsedRow:
        values = [field.parse(row) for field in self._fields_in_data]
        return values, None if self._has_targets else row.cells

    def _parse_arrays(self, arrays: list[np.ndarray], place: str) -> Rows:
        columns = [
            field.parse_array(array, place)
            for field, array in zip(self._fields_in_data, arrays, strict=True)
        ]
        return LazySequence(len(arrays[0]), lambda i: ([x[i] for x in columns], {"row": i}))

    def fit(self, training: Rows) -> None:
        """Makes the fields ready to encode.

        A new run also loads each field from its file, so that it encodes as a reopened one will.
        """
        for i, field in enumerate(self._task.fields):
            if (file_name := file_name_of(field)) is not None:
                fit = functools.partial(field.fit, values_at(i, training))
                field.load(self._files.get_or_create(file_name, fit))

    def forget(self) -> None:
        """Drops what the fields have learned from these rows, but no file that a run gave them."""
        for name in set(map(file_name_of, self._task.fields)) - self._given_files:
            if name is not None:
                del self._files.texts[name]

    def check(self, evaluation: Rows) -> None:
        """Lets the fitted fields check the data."""
        for i, field in enumerate(self._fields_in_data):
            field.check(values_at(i, evaluation))

    def inputs(
        self,
        rows: SplitRows[ParsedRow] | None,
        evaluation: Callable[[], Rows],
        batch_size: int,
        seed: int | None,
    ) -> FileInputs:
        """Returns the batches of the rows to train on, if there are any, and to evaluate on."""
        task, order = self._task, seed_or_random(seed)
        batcher = task.batcher(task.inputs, task.target, batch_size)
        examples = Examples(
            batcher, lambda: rows.training if rows else (), evaluation, task.left_out
        )
        self._files.epoch = self._files.epoch or examples.epoch
        return FileInputs(
            lambda _: batcher.train_stream(examples.training, order),
            examples.labelled_batches if self._has_targets else examples.input_batches,
            self._files,
            examples.tokenizer,
            examples=examples,
            data=rows,
        )


def _columns_of(fields: Iterable[Field[Any]]) -> list[str]:
    return [column for field in fields for column in field.columns]
