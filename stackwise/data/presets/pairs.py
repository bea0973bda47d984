"""Inputs from pairs of texts: one to be turned into the other, or two that match."""

from collections.abc import Sequence

import gin

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.batchers import GroupBatcher, PairBatcher, SequenceBatcher
from stackwise.data.bpe import Tokenizer
from stackwise.data.fields import (
    GroupField,
    MatchField,
    SequenceField,
    TargetSequenceField,
    TextPairField,
)
from stackwise.data.file_inputs import FileInputs
from stackwise.data.presets.labelled import text_field
from stackwise.data.readers.meanings import truth_in
from stackwise.data.readers.rows import abridged, as_names
from stackwise.data.readers.sources import Reading, Source, StoredRows, require_a_source
from stackwise.data.task import Task, read_task
from stackwise.validation import require_positive


@configurable("trax.data")
def seq2seq_inputs(
    source: Source = gin.REQUIRED,
    *,
    input_columns: str | Sequence[str] = "source",
    label_column: str = "target",
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 32,
    length: int = 128,
    vocab_size: int = 4000,
    tokenizer: Tokenizer | None = None,
    header: bool = True,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(source ids, target ids, weights)`, bucketed by length, for `Transformer`.

    Each side trains its own tokenizer, whose tokens are bytes if the texts are short; or both use
    `tokenizer`, such as T5's. A text ends with the id 1, and 0 pads it. The other arguments are
    those of `text_classification_inputs`; the label column has the texts to write.
    """
    files = run_files.files_for(seq2seq_inputs, locals())
    require_positive(length=length)
    task = Task(
        [SequenceField(input_columns, length=length, vocab_size=vocab_size, tokenizer=tokenizer)],
        TargetSequenceField(
            label_column, length=length, vocab_size=vocab_size, tokenizer=tokenizer
        ),
        reading=Reading(encoding, header),
        batcher=SequenceBatcher,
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


@configurable("trax.data")
def matching_inputs(
    source: Source = gin.REQUIRED,
    *,
    input_columns: str | Sequence[str] = "text",
    label_column: str | None = None,
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 64,
    length: int = 128,
    vocab_size: int = 8000,
    tokenizer: Tokenizer | None = None,
    pad_id: int = 0,
    header: bool = True,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(ids, ids of matching texts)`, for a Siamese model with `TripletLoss`.

    The other arguments are those of `text_classification_inputs`.

    Args:
        input_columns: Two columns whose texts match, such as duplicate questions; or one column.
        label_column: With two columns, one that says by 1 or 0 whether they match; without it all
            do. With one column it names each text's group, and is `label` by default.
    """
    files = run_files.files_for(matching_inputs, locals())
    require_positive(length=length)
    if len(columns := as_names(input_columns)) not in (1, 2):
        raise ValueError(f"Name one column of texts, or two; got {abridged(columns)}.")
    reading, rows = Reading(encoding, header), require_a_source(source)
    are_texts = isinstance(rows, (list, tuple)) and all(isinstance(row, str) for row in rows)
    if are_texts and files.purpose == "prediction":  # A run of pairs takes single texts too.
        columns = columns[:1]
    texts = TextPairField(text_field(columns, files, length, vocab_size, tokenizer, pad_id))
    if len(columns) == 1:
        task = Task([texts], GroupField(label_column or "label"), None, reading, GroupBatcher)
    else:
        task = Task([texts], MatchField(label_column or []), None, reading, PairBatcher)
    table = None
    if len(columns) == 2 and label_column is None and files.purpose != "prediction":
        _refuse_an_unnamed_label(table := reading.stored(rows, columns, []))
    return read_task(
        task,
        table or rows,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=batch_size,
        seed=seed,
        files=files,
    )


def _refuse_an_unnamed_label(table: StoredRows) -> None:
    """Taking pairs that are marked as different for matches would spoil the model."""
    for name in table.counts:
        if set(map(truth_in, table.cells(name))) == {True, False}:
            raise ValueError(
                f"The column {name!r} may say which pairs match. If it does, pass --label-column "
                f"{name!r}. If all the pairs match, pass --label-column ''."
            )
