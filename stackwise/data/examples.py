"""A task's rows once they are parsed, with the fields that encode them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stackwise.data.batchers import Batch, Batcher, Rows
from stackwise.data.bpe import Tokenizer
from stackwise.data.fields import Field, PretrainedTextField, TableField, TextField, TextPairField
from stackwise.data.readers.rows import abridged, shortened
from stackwise.data.streams.spooling import LazySequence

_MOST_LINES = 40


class Examples:
    """The rows to train on, and the others: those to evaluate on or to predict for.

    Both are given as functions, since restoring a run's position may split the rows anew.

    Attributes:
        batcher: Has the fields, and makes the batches.
        labelled_batches: The other rows, in batches for the loss.
        input_batches: Only their inputs, in the order of the rows.
    """

    def __init__(
        self,
        batcher: Batcher,
        training: Callable[[], Rows],
        others: Callable[[], Rows],
        left_out: Mapping[str, str],
    ) -> None:
        self.batcher = batcher
        self._training, self._others, self._left_out = training, others, left_out
        self.labelled_batches = _Batches(others, lambda x: batcher.eval_batches(x, training()))
        self.input_batches = _Batches(others, batcher.input_batches)

    @property
    def training(self) -> Rows:
        """The rows to train on."""
        return self._training()

    @property
    def others(self) -> Rows:
        """The other rows."""
        return self._others()

    @property
    def targets(self) -> Sequence[Any]:
        """The target field's value in each of the other rows, unless they are for prediction."""
        return values_at(len(self.batcher.inputs), self.others)

    @property
    def cells(self) -> Sequence[dict[str, Any]]:
        """In prediction, the cells of each row, by column."""
        rows = self.others
        return LazySequence(len(rows), lambda i: rows[i][1] or {})

    @property
    def tokenizer(self) -> Tokenizer | None:
        """That of the first input that is text."""
        fields = (x.text if isinstance(x, TextPairField) else x for x in self.batcher.inputs)
        return next(
            (x.tokenizer for x in fields if isinstance(x, (TextField, PretrainedTextField))), None
        )

    def epoch(self) -> tuple[int, int]:
        """Returns the number of examples in one pass over the training rows, and in one batch."""
        return self.batcher.epoch(self.training)

    def describe(self) -> str:
        """Returns a short table of the columns and their kinds, and the numbers of rows."""
        lines = [_line(x, x.kind) for field in self.batcher.inputs for x in _parts_of(field)]
        left_out = [(name or "''", "left out", why) for name, why in self._left_out.items()]
        lines = [("column", "kind", ""), *_shortened(lines), *_shortened(left_out)]
        if (target := self.batcher.target).columns:
            lines.append(_line(target, f"target: {target.kind}".removesuffix(": ")))
        names = [shortened(" ".join(name.split())) for name, _, _ in lines]
        widths = max(map(len, names)), max(len(kind) for _, kind, _ in lines)
        table = [
            f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {details}".rstrip()
            for name, (_, kind, details) in zip(names, lines, strict=True)
        ]
        counts = f"{len(self.training):,} rows to train on, and {len(self.others):,} held out."
        return "\n".join([*table, f"{counts} {self.batcher.describe(self.training)}".rstrip()])


class _Batches(Sequence[Batch]):
    """The batches of some rows, which are made again if the rows are others."""

    def __init__(self, rows: Callable[[], Rows], batch: Callable[[Rows], Sequence[Batch]]) -> None:
        self._rows, self._batch = rows, batch
        self._latest: tuple[Rows, Sequence[Batch]] | None = None

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches())

    def __getitem__(self, index: Any) -> Any:
        return self._batches()[index]

    def _batches(self) -> Sequence[Batch]:
        rows = self._rows()
        if self._latest is None or self._latest[0] is not rows:
            self._latest = rows, self._batch(rows)
        return self._latest[1]


def values_at(field_index: int, rows: Rows) -> Sequence[Any]:
    """Returns one field's value in each row."""
    return LazySequence(len(rows), lambda i: rows[i][0][field_index])


def _parts_of(field: Field[Any]) -> list[Field[Any]]:
    return field.fields if isinstance(field, TableField) else [field]


def _line(field: Field[Any], kind: str) -> tuple[str, str, str]:
    if len(field.columns) > 2:
        return f"{len(field.columns):,} columns", kind, abridged(field.columns)
    return ", ".join(field.columns), kind, field.describe()


def _shortened(lines: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    if len(lines) <= _MOST_LINES:
        return lines
    more = f"{len(lines) - _MOST_LINES:,} more", "", "see kinds.json in the run's folder"
    return [*lines[:_MOST_LINES], more]
