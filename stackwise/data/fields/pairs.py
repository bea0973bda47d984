"""Texts that are to be matched, and the two ways to say which of them belong together."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from stackwise.data.fields.base import Field, Json
from stackwise.data.fields.categories import label_name
from stackwise.data.fields.pretrained_text import PretrainedTextField
from stackwise.data.fields.registry import register_field
from stackwise.data.fields.text import TextField, padded_ids, text_in
from stackwise.data.readers.meanings import truth_in
from stackwise.data.readers.rows import Row
from stackwise.data.streams.digests import digest
from stackwise.data.streams.spooling import LazySequence


@register_field
class TextPairField(Field[list[str]]):
    """Encodes the texts of one or two columns with one tokenizer, as `[batch, n_columns, length]`.

    Attributes:
        text: The field of a single text, which was given. The columns are taken from it.
    """

    kind = "text"
    has_ordered_columns = False
    file_name = TextField.file_name

    def __init__(self, text: TextField | PretrainedTextField) -> None:
        super().__init__(text.columns)
        self.text = text

    def parse(self, row: Row) -> list[str]:
        """Returns each column's text."""
        return [text_in(row, column) for column in self.columns]

    def fit(self, values: Sequence[list[str]]) -> Json:
        """Trains the tokenizer on all the texts."""
        return self.text.fit(self._all_texts(values))

    def load(self, learned: Json) -> None:
        """Makes the tokenizer."""
        self.text.load(learned)

    def describe(self) -> str:
        """Returns the size of the vocabulary."""
        return self.text.describe()

    def check(self, values: Sequence[list[str]]) -> None:
        """Warns if most texts are cut."""
        self.text.check(self._all_texts(values))

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Returns the ids."""
        texts = self._all_texts(values)
        if isinstance(self.text, TextField):
            ids = padded_ids(list(map(self.text.first_ids, texts)), self.text.length)
        else:
            ids = self.text.encode(texts)
        return ids.reshape(len(values), len(self.columns), -1)

    def _all_texts(self, values: Sequence[list[str]]) -> Sequence[Any]:
        """Returns each text as a value of `text`, for which a list would be a pair."""
        n, as_value = len(self.columns), str if isinstance(self.text, TextField) else _alone
        return LazySequence(n * len(values), lambda i: as_value(values[i // n][i % n]))


def _alone(text: str) -> list[str]:
    return [text]


@register_field
class MatchField(Field[bool]):
    """Says whether the two texts of a row match. Without a column, all do."""

    kind = "match"

    def parse(self, row: Row) -> bool:
        """Returns the cell's truth value."""
        if not self.columns:
            return True
        cell = row.cells[self.columns[0]]
        if (truth := truth_in(cell)) is None:
            raise ValueError(
                f"{row.place}: {self.columns[0]!r} holds {reprlib.repr(cell)}. Write 1 or true "
                "where the two texts match, and 0 or false where they do not."
            )
        return truth

    def encode(self, values: Sequence[bool]) -> np.ndarray:
        """Returns them as an array."""
        return np.array(values, bool)


@register_field
class GroupField(Field[str]):
    """Names a text's group, whose texts all match. Unlike labels, groups may be new at any time."""

    kind = "group"

    def parse(self, row: Row) -> str:
        """Returns the group's name, for which case and spacing do not count."""
        return label_name(row.cells[self.columns[0]], row.place).casefold()

    def encode(self, values: Sequence[str]) -> np.ndarray:
        """Returns a uint64 for each, which is the same for the same group."""
        return np.frombuffer(b"".join(map(digest, values)), "<u8")
