"""Inputs from labelled texts, and from labelled arrays."""

from collections.abc import Sequence
from typing import Any

import gin

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.batchers import Batcher, LengthBatcher
from stackwise.data.bpe import Tokenizer
from stackwise.data.fields import (
    ArrayField,
    CategoryField,
    Field,
    NumberField,
    PretrainedTextField,
    TextField,
)
from stackwise.data.fields.pretrained_text import is_pretrained
from stackwise.data.file_inputs import FileInputs
from stackwise.data.presets.targets import TaskName, infer_task, known_task, target_field
from stackwise.data.readers.arrays import ArrayNames
from stackwise.data.readers.numbers import DecimalMark
from stackwise.data.readers.rows import as_names
from stackwise.data.readers.sources import Reading, Source, require_a_source
from stackwise.data.task import Task, read_task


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
    tokenizer: Tokenizer | None = None,
    pad_id: int = 0,
    token_types: bool = False,
    task: TaskName = "classification",
    regression: bool = False,
    decimal: DecimalMark = ".",
    thousands: str | None = None,
    header: bool = True,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(ids, labels, weights)`, with ids `[batch, length]` that 0 pads.

    It trains a tokenizer on the training texts, so it needs the extra `hf`.

    Args:
        source: A table's file, a DataFrame, or an iterable of dicts or of `(text, label)`.
        input_columns: The columns whose texts are joined.
        label_column: The column of names or ids.
        eval_source: The data to evaluate on.
        held_out: Without that, the share of `source` to evaluate on; always the same rows.
        batch_size: The number of examples in a batch.
        length: The number of tokens at which texts are cut.
        vocab_size: The greatest number of token ids.
        tokenizer: A pretrained model's, to use instead. Texts are then batched by length, and two
            columns are encoded as a pair.
        pad_id: With that, the id that the model takes for padding.
        token_types: With that, whether ids come with their types, as `[batch, 2, length]`.
        task: 'classification'; 'regression', whose targets `[batch, n]` are standardised; or
            'multilabel'. With 'auto', over 20 different fractions mean regression, and lists mean
            multilabel.
        regression: Makes the task a regression whose targets stay in their own unit.
        decimal: Their decimal mark, '.' or ','.
        thousands: The mark between thousands, if numbers have one.
        header: Whether a table names its columns; otherwise they are "1", "2" and so on.
        encoding: That of the files; by default it is detected, with a warning unless it is UTF-8.
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    files = run_files.files_for(text_classification_inputs, locals())
    text = text_field(input_columns, files, length, vocab_size, tokenizer, pad_id, token_types)
    batcher = Batcher if isinstance(text, TextField) else LengthBatcher
    reading, table = Reading(encoding, header), None
    if regression:
        target: Field[Any] = NumberField(label_column, decimal=decimal, thousands=thousands)
    else:
        if (task := known_task(task, files)) == "auto":
            table = reading.stored(require_a_source(source), text.columns, [label_column])
            task = infer_task(table.cells(label_column), is_a_table=False)
        target = target_field(task, label_column, (decimal, thousands))
    return read_task(
        Task([text], target, reading=reading, batcher=batcher),
        table or source,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=batch_size,
        seed=seed,
        files=files,
    )


def text_field(
    columns: str | Sequence[str],
    files: run_files.RunFiles,
    length: int,
    vocab_size: int,
    tokenizer: Tokenizer | None,
    pad_id: int,
    token_types: bool = False,
) -> TextField | PretrainedTextField:
    """Returns the field for a pretrained tokenizer, if the run has one or is given one."""
    saved = files.value(run_files.TOKENIZER)
    if not (is_pretrained(saved) if saved else tokenizer is not None):
        return TextField(columns, length=length, vocab_size=vocab_size)
    return PretrainedTextField(
        columns, length=length, tokenizer=tokenizer, pad_id=pad_id, token_types=token_types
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
    header: bool = True,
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
        header: Whether a table names its columns; otherwise they are "1", "2" and so on.
        encoding: That of the files; by default it is detected, with a warning unless it is UTF-8.
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    files = run_files.files_for(array_inputs, locals())
    columns = [] if input_columns is None else as_names(input_columns)
    label = label_column or "label"
    numbers = NumberField(label, decimal=decimal, thousands=thousands)
    task = Task(
        inputs=[ArrayField(columns, decimal=decimal, thousands=thousands)],
        target=numbers if regression else CategoryField(label),
        array_names=ArrayNames(columns, label_column),
        reading=Reading(encoding, header),
    )
    return read_task(
        task,
        source,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=batch_size,
        seed=seed,
        files=files,
    )
