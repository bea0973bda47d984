"""Texts, as the ids of a tokenizer that is trained on them."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from stackwise.data.bpe import Tokenizer, tokenizer_from, train_bpe
from stackwise.data.fields.base import Field, Json, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.rows import Row, require_whole_characters

_N_TEXTS_TO_CHECK = 200
_MOST_CHARACTERS_TO_FIT = 2**16  # Of each text, so that no one text outweighs the others.
_TOKENS_BEFORE_A_CUT = 100
_SHORTEST_PADDING = 16


@register_field
class TextField(Field[str]):
    """Joins the texts of its columns, and encodes them as int32 `[batch, length]` that 0 pads.

    Args:
        columns: The columns whose texts are joined, a line each.
        length: The number of tokens at which a text is cut.
        vocab_size: The greatest number of token ids.
    """

    kind = "text"
    file_name = "tokenizer.json"
    tokenizer: Tokenizer

    def __init__(self, columns: str | Sequence[str], *, length: int, vocab_size: int) -> None:
        super().__init__(columns)
        if not self.columns:
            raise ValueError("No column of texts is named. Give `input_columns`.")
        self.length, self.vocab_size = length, vocab_size

    def parse(self, row: Row) -> str:
        """Returns the joined text."""
        return "\n".join(text_in(row, column) for column in self.columns)

    def fit(self, values: Sequence[str]) -> Json:
        """Trains a tokenizer that ignores letter case, and returns its `tokenizer.json`."""
        tokenizer = train_bpe(self.texts_to_fit(values), self.vocab_size, lowercase=True)
        return json.loads(tokenizer.to_str())

    def texts_to_fit(self, values: Sequence[str]) -> Iterator[str]:
        """Returns the start of each text, and refuses a column that has none."""
        if not any(values):
            raise ValueError(f"All the texts in {self.columns} are empty. Is it the right column?")
        return (text[:_MOST_CHARACTERS_TO_FIT] for text in values)

    def load(self, learned: Json) -> None:
        """Makes the tokenizer."""
        self.tokenizer = tokenizer_from(learned)

    def describe(self) -> str:
        """Returns the size of the vocabulary."""
        return f"{self.tokenizer.get_vocab_size():,} tokens"

    def check(self, values: Sequence[str]) -> None:
        """Warns if most texts leave no room for padding."""
        last_ids = self.encode(values[:_N_TEXTS_TO_CHECK])[:, -1]
        if np.count_nonzero(last_ids) > len(last_ids) / 2:
            warnings.warn(
                f"Most texts are cut at length={self.length} tokens. Raise it.", stacklevel=2
            )

    def encode(self, values: Sequence[str]) -> np.ndarray:
        """Returns the ids of each text, cut or padded to `length`."""
        ids = np.zeros((len(values), self.length), np.int32)
        for row, text in zip(ids, values, strict=True):
            tokens = self.first_ids(text)
            row[: len(tokens)] = tokens
        return ids

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns the texts of ids `[batch, length]`, as the tokenizer normalises them."""
        texts = (self.tokenizer.decode(ids[ids != 0].tolist()) for ids in outputs)
        return [{"prediction": text.strip()} for text in texts]

    def first_ids(self, text: str) -> list[int]:
        """Returns up to `length` ids, and tokenizes little more of a long text than they take."""
        n_ids = self.length + _TOKENS_BEFORE_A_CUT  # A cut changes the tokens just before it.
        n_characters = 8 * n_ids
        while True:
            ids = self.tokenizer.encode(text[:n_characters]).ids
            if len(ids) >= n_ids or n_characters >= len(text):
                return ids[: self.length]
            n_characters *= 4


def text_in(row: Row, column: str) -> str:
    """Returns a cell's text, without the spaces around it. A number counts as text."""
    cell = row.cells[column]
    if not (isinstance(cell, (str, int)) or (isinstance(cell, float) and math.isfinite(cell))):
        raise ValueError(f"{row.place}: {column!r} holds no text. Mend or remove the row.")
    require_whole_characters(row, column)
    return str(cell).strip()


def padded_lengths(longest: int) -> list[int]:
    """Returns the few lengths that batches are padded to, since each is compiled apart.

    >>> padded_lengths(100)
    [16, 32, 64, 100]
    """
    powers = (2**i for i in range(longest.bit_length()))
    return [*(x for x in powers if _SHORTEST_PADDING <= x < longest), longest]


def padded_ids(rows: Sequence[list[int] | np.ndarray], longest: int) -> np.ndarray:
    """Returns rows of ids as one array, of the first of `padded_lengths` that holds them all."""
    needed = max(map(len, rows))
    ids = np.zeros((len(rows), next(x for x in padded_lengths(longest) if x >= needed)), np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return ids
