"""Inputs for classifiers and regressions: each names the fields of a task, and reads it."""

from collections.abc import Sequence

import gin

from stackwise.config import configurable
from stackwise.data.fields import ArrayField, CategoryField, NumberField, TextField
from stackwise.data.file_inputs import FileInputs
from stackwise.data.readers.arrays import ArrayNames
from stackwise.data.readers.numbers import DecimalMark
from stackwise.data.readers.rows import as_names
from stackwise.data.task import Source, Task, read_task


@configurable("trax.data")
def text_classification_inputs(
    source: Source = gin.REQUIRED,
    *,
    input_columns: str | Sequence[str] = "text",
    label_column: str = "label",
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 32,
    length: int = 256,
    vocab_size: int = 8000,
    regression: bool = False,
    decimal: DecimalMark = ".",
    thousands: str | None = None,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(ids, labels, weights)`, with ids `[batch, length]` that 0 pads.

    It trains a tokenizer on the training texts, so it needs the extra `hf`.

    Args:
        source: A CSV, TSV or JSON Lines file, or an iterable of dicts or of `(text, label)`.
        input_columns: The columns whose texts are joined.
        label_column: The column of names or ids.
        eval_source: The data to evaluate on.
        held_out: Without that, the share of `source` to evaluate on; always the same rows.
        batch_size: The number of examples in a batch.
        length: The number of tokens at which texts are cut.
        vocab_size: The greatest number of token ids.
        regression: Whether labels are numbers to predict, `[batch, n]`, instead of categories.
        decimal: Their decimal mark, '.' or ','.
        thousands: The mark between thousands, if numbers have one.
        encoding: That of the files; by default it is detected, with a warning unless it is UTF-8.
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    numbers = NumberField(label_column, decimal=decimal, thousands=thousands)
    task = Task(
        inputs=[TextField(input_columns, length=length, vocab_size=vocab_size)],
        target=numbers if regression else CategoryField(label_column),
        encoding=encoding,
    )
    return read_task(
        task, source, eval_source=eval_source, held_out=held_out, batch_size=batch_size, seed=seed
    )


@configurable("trax.data")
def array_inputs(
    source: Source = gin.REQUIRED,
    *,
    input_columns: str | Sequence[str] | None = None,
    label_column: str | None = None,
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 32,
    regression: bool = False,
    decimal: DecimalMark = ".",
    thousands: str | None = None,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(inputs, labels, weights)` of numbers or images.

    Floats become float32. So do bytes, divided by 255; an image `[height, width]` of them gets an
    axis of channels. Other integers become int32, or all become float32 if one does not fit.

    Args:
        source: What `read_arrays` takes, a table, a pair of arrays, or an iterable of dicts or of
            `(inputs, label)`. Arrays named like `x_test` or `t10k-images` are evaluated on.
        input_columns: The columns of a table, by default the others that have a name and
            numbers; or an array's name.
        label_column: By default `label`; for arrays also `y`, `labels` or `targets`.
        eval_source: The data to evaluate on.
        held_out: Without such data, the share of `source` to evaluate on; always the same rows.
        batch_size: The number of examples in a batch.
        regression: Whether labels are numbers to predict, `[batch, n]`, instead of categories.
        decimal: A table's decimal mark, '.' or ','.
        thousands: The mark between thousands, if numbers have one.
        encoding: That of the files; by default it is detected, with a warning unless it is UTF-8.
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    columns = [] if input_columns is None else as_names(input_columns)
    label = label_column or "label"
    numbers = NumberField(label, decimal=decimal, thousands=thousands)
    task = Task(
        inputs=[ArrayField(columns, decimal=decimal, thousands=thousands)],
        target=numbers if regression else CategoryField(label),
        array_names=ArrayNames(columns, label_column),
        encoding=encoding,
    )
    return read_task(
        task, source, eval_source=eval_source, held_out=held_out, batch_size=batch_size, seed=seed
    )
