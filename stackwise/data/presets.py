"""Inputs for classifiers and regressions, from tables, arrays and any iterable."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import gin
import numpy as np

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.bpe import tokenizer_from, train_tokenizer
from stackwise.data.file_inputs import FileInputs
from stackwise.data.labels import Labels, label_ids, numbers_in
from stackwise.data.readers.arrays import is_array_file, pick_arrays, read_arrays
from stackwise.data.readers.tables import Row, as_names, respelt, table_rows
from stackwise.data.streams.orders import split
from stackwise.data.streams.positions import Example, grouped, mapped
from stackwise.data.streams.sources import cycled
from stackwise.data.streams.spooling import LazySequence, spooled

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Examples: TypeAlias = Sequence[tuple[Any, Any, Any]]  # Features, label, and cells to show.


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
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    reader, columns = _Reader(label_column, batch_size), as_names(input_columns)

    def text_of(row: Row) -> str:
        if bad := [x for x in columns if not isinstance(row.cells[x], (str, int, float))]:
            raise ValueError(f"{row.place}: {bad[0]!r} holds no text. Mend or remove the row.")
        return "\n".join(str(row.cells[name]).strip() for name in columns)

    parts = [reader.rows(each, columns, text_of) for each in reader.sources(source, eval_source)]
    training, evaluation = reader.divided(parts, held_out)

    def new_tokenizer() -> Any:
        if not any(text for text, _, _ in training):
            raise ValueError(f"All the texts in {columns} are empty. Is it the right column?")
        texts = (text for text, _, _ in training)
        return json.loads(train_tokenizer(texts, vocab_size, lowercase=True).to_str())

    tokenizer = tokenizer_from(reader.files.kept(run_files.TOKENIZER, new_tokenizer))

    def encoded(texts: Sequence[str]) -> np.ndarray:
        ids = np.zeros((len(texts), length), np.int32)
        for row, text in zip(ids, texts, strict=True):
            tokens = tokenizer.encode(text).ids[:length]
            row[: len(tokens)] = tokens
        return ids

    n_cut = int(np.count_nonzero(encoded([text for text, _, _ in evaluation[:200]])[:, -1]))
    if 2 * n_cut > min(200, len(evaluation)):
        warnings.warn(f"Most texts are cut at length={length} tokens. Raise it.", stacklevel=2)
    return reader.inputs(training, evaluation, encoded, seed, tokenizer)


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
    decimal: str = ".",
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(inputs, labels, weights)` of numbers or images.

    Floats become float32. So do bytes, divided by 255; an image `[height, width]` of them gets an
    axis of channels. Other integers stay so.

    Args:
        source: What `read_arrays` takes, a table, a pair of arrays, or an iterable of dicts or of
            `(inputs, label)`. Arrays named like `x_test` or `t10k-images` are evaluated on.
        input_columns: The columns of a table, by default all but the label's; or an array's name.
        label_column: By default `label`; for arrays also `y`, `labels` or `targets`.
        eval_source: The data to evaluate on.
        held_out: Without such data, the share of `source` to evaluate on; always the same rows.
        batch_size: The number of examples in a batch.
        regression: Whether labels are numbers to predict, `[batch, n]`, instead of categories.
        decimal: A table's decimal mark, '.' or ','.
        seed: Decides the order; by default it comes from NumPy's global generator.
    """
    if decimal not in (".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
    reader = _Reader(label_column or "label", batch_size, regression, decimal)
    named = None if input_columns is None else as_names(input_columns)
    shapes: set[tuple[int, ...]] = set()

    def features_of(row: Row) -> np.ndarray:
        if not columns:
            others = [name for name in row.cells if name != reader.label_column]
            if "" in others:
                raise ValueError(f"{row.place}: a column has no name. Give `input_columns`.")
            columns.extend(reader.files.kept(run_files.COLUMNS, lambda: others))
        cells = respelt(row.cells, columns, row.place).cells
        values = [numbers_in(cells[name], name, row.place, decimal) for name in columns]
        x = values[0] if len(values) == 1 and values[0].ndim else np.hstack(values).astype(float)
        shapes.add(x.shape)
        if len(shapes) > 1:
            raise ValueError(f"{row.place}: the inputs' shapes differ, {shapes}. Make them one.")
        return x

    columns: list[str] = list(named or reader.files.value(run_files.COLUMNS) or ())
    parts: list[Examples] = []
    for each in reader.sources(source, eval_source):
        if isinstance(each, Path) and (each.is_dir() or is_array_file(each)):
            if len(named or ()) > 1:
                raise ValueError(f"input_columns must name one array; got {named}.")
            wanted = [named[0] if named else None, label_column][: 1 + reader.has_labels]
            found = pick_arrays(read_arrays(each), wanted, str(each))
        elif isinstance(each, tuple) and all(hasattr(x, "shape") for x in each):
            found = [[np.asarray(x) for x in each]]
        else:
            parts.append(reader.rows(each, columns, features_of))
            continue
        place = str(each) if isinstance(each, Path) else "the arrays"
        parts += [reader.arrays(arrays, place) for arrays in found]
    return reader.inputs(*reader.divided(parts, held_out), _as_inputs, seed)


def _as_inputs(examples: Sequence[np.ndarray]) -> np.ndarray:
    x = np.stack(examples)
    if x.dtype == np.uint8:
        return (x[..., None] if x.ndim == 3 else x).astype(np.float32) / np.float32(255)
    x = x[:, None] if x.ndim == 1 else x
    return x.astype(np.int32 if x.dtype.kind in "iu" else np.float32)


@dataclasses.dataclass
class _Reader:
    """Reads examples once, checks each, and makes batches of them."""

    label_column: str
    batch_size: int
    regression: bool = False
    decimal: str = "."
    files: run_files.RunFiles = dataclasses.field(default_factory=run_files.current_files)
    labels: Labels = dataclasses.field(default_factory=Labels)

    @property
    def has_labels(self) -> bool:
        return self.files.purpose != "prediction"

    def sources(self, source: Source | None, eval_source: Source | None) -> list[Any]:
        if source is None:
            raise ValueError("There is no data to read. Pass --data, or set `source`.")
        has_both = eval_source is not None and self.files.purpose == "training"
        return [
            Path(x).expanduser() if isinstance(x, (str, os.PathLike)) else x
            for x in [source, eval_source][: 1 + has_both]
        ]

    def rows(self, source: Any, columns: list[str], features: Callable[[Row], Any]) -> Examples:
        names = columns + [self.label_column] * self.has_labels
        rows = (
            table_rows(source, names) if isinstance(source, Path) else self._items(source, columns)
        )
        examples = spooled(
            (features(row), self._label(row.cells[self.label_column], row.place), None)
            if self.has_labels
            else (features(row), None, row.cells)
            for row in rows
        )
        if not examples:
            raise ValueError(f"{source if isinstance(source, Path) else 'The data'} has no rows.")
        return examples

    def _items(self, items: Iterable[Any], columns: list[str]) -> Iterator[Row]:
        names = [*(columns or ["inputs"]), self.label_column]
        for i, item in enumerate(items):
            if isinstance(item, Mapping):
                yield respelt(item, [*columns, self.label_column], f"example {i}")
            elif isinstance(item, (tuple, list)) and len(item) == len(names):
                yield Row(f"example {i}", dict(zip(names, item, strict=True)))
            else:
                raise ValueError(f"example {i} must be a dict, or a tuple of {names}.")

    def arrays(self, arrays: list[np.ndarray], place: str) -> Examples:
        x, y = arrays[0], arrays[-1]
        if (
            len(arrays) != 1 + self.has_labels
            or not (x.ndim and x.size)
            or x.shape[:1] != y.shape[:1]
        ):
            found = [list(array.shape) for array in arrays]
            raise ValueError(f"{place}: inputs and labels need a row per example; got {found}.")
        for i in range(len(x)):
            if x.dtype.kind not in "biu":
                numbers_in(x[i], "inputs", f"{place}, row {i}", self.decimal)
            if self.has_labels:
                self._label(y[i], f"{place}, row {i}")
        return LazySequence(
            len(x), lambda i: (x[i], _bare(y[i]) if self.has_labels else None, {"row": i})
        )

    def _label(self, label: Any, place: str) -> Any:
        if self.regression:
            return numbers_in(label, self.label_column, place, self.decimal)
        self.labels.add(label := _bare(label), place)
        return label

    def divided(self, parts: list[Examples], held_out: float) -> tuple[Examples, Examples]:
        """Returns the examples to train on, and those to evaluate on."""
        if self.files.purpose != "training":
            return (), parts[-1]
        return (parts[0], parts[-1]) if len(parts) > 1 else split(parts[0], held_out)

    def inputs(
        self,
        training: Examples,
        evaluation: Examples,
        encoded: Callable[[Sequence[Any]], np.ndarray],
        seed: int | None,
        tokenizer: Any = None,
    ) -> FileInputs:
        size = self.batch_size
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"batch_size must be a positive integer; got {size!r}.")
        names = [] if self.regression else self.files.kept(run_files.LABELS, self.labels.names)
        self.labels.require_among(names)
        ids = {name.casefold(): i for i, name in enumerate(names)}

        def batch_of(examples: Examples) -> Example:
            features, labels, _ = zip(*examples, strict=True)
            if not self.has_labels:
                return (encoded(features),)
            if self.regression:
                y = np.asarray(labels, np.float32).reshape(len(labels), -1)
            else:
                y = label_ids(labels, ids)
            return encoded(features), y, np.ones(y.shape, np.float32)

        order = np.random.randint(2**31) if seed is None else seed
        inputs = FileInputs(
            lambda _: mapped(batch_of, grouped(cycled(training, order), size)),
            LazySequence(
                -(-len(evaluation) // size),
                lambda i: batch_of(evaluation[i * size : (i + 1) * size]),
            ),
            self.files,
            tokenizer,
        )
        inputs.cells = LazySequence(len(evaluation), lambda i: evaluation[i][2])
        return inputs


def _bare(label: Any) -> Any:
    """Takes a label out of an array or a tensor of one element."""
    is_wrapped = hasattr(label, "shape") and np.size(array := np.asarray(label)) == 1
    return array.item() if is_wrapped else label
