"""Texts, as the ids of a pretrained model's own tokenizer."""

import json
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.data.fields.base import Field, Json
from stackwise.data.fields.registry import register_field
from stackwise.data.fields.text import TextField, text_in
from stackwise.data.readers.rows import Row

_MOST_CHARACTERS_PER_TOKEN = 256  # So that little more of a long text is tokenized than is kept.


@register_field
class PretrainedTextField(Field[list[str]]):
    """Encodes texts as int32 `[batch, length]`, with the special tokens that the model expects.

    Two columns are encoded as a pair; of more, all but the first are joined. A batch is padded to
    the next of 16, 24, 32, 48, 64 and so on. The run's `tokenizer.json` has the padding id.

    Args:
        columns: The columns of the texts.
        length: The number of tokens at which a text is cut, special ones included.
        tokenizer: For a new run, the model's tokenizer.
        pad_id: For a new run, the id that the model takes for padding.
        token_types: Whether to give `[batch, 2, length]`: the ids, and which text each is from.
    """

    kind = "text"
    file_name = TextField.file_name
    tokenizer: Any  # A `tokenizers.Tokenizer`.

    def __init__(
        self,
        columns: str | Sequence[str],
        *,
        length: int,
        tokenizer: Tokenizer | None = None,
        pad_id: int = 0,
        token_types: bool = False,
    ) -> None:
        super().__init__(columns)
        self.length, self._pad_id, self._token_types = length, pad_id, token_types
        self._given = tokenizer
        self._has_warned = False

    def parse(self, row: Row) -> list[str]:
        """Returns the one or two texts."""
        first, *others = (text_in(row, column) for column in self.columns)
        return [first, "\n".join(others)] if others else [first]

    def fit(self, values: Sequence[list[str]]) -> Json:
        """Returns the given tokenizer's `tokenizer.json`."""
        assert self._given is not None
        return with_padding(self._given, self._pad_id)

    def load(self, learned: Json) -> None:
        """Makes the tokenizer."""
        self._pad_id = learned["padding"]["pad_id"]
        self.tokenizer = tokenizer_from(learned)
        self._cutter = cast(Any, tokenizer_from(learned))
        self._cutter.enable_truncation(self.length)

    def describe(self) -> str:
        """Returns the size of the vocabulary."""
        return f"{self.tokenizer.get_vocab_size():,} pretrained tokens"

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Returns the ids, and warns of the first text that is cut."""
        encodings = list(map(self.encoding, values))
        length = _padded_length(max(map(len, encodings)), self.length)
        for encoding in encodings:
            encoding.pad(length, pad_id=self._pad_id)
        rows = [(x.ids, x.type_ids) if self._token_types else x.ids for x in encodings]
        return np.array(rows, np.int32)

    def encoding(self, texts: list[str]) -> Any:
        """Returns a row's `tokenizers.Encoding`, cut but not padded."""
        n_characters = _MOST_CHARACTERS_PER_TOKEN * self.length
        encoding = self._cutter.encode(*(text[:n_characters] for text in texts))
        if not self._has_warned and len(encoding) == self.length:
            self._has_warned = True
            warnings.warn(
                f"Texts in {self.columns[0]!r} are cut at length={self.length} tokens, such as "
                f"{reprlib.repr(texts[0])}.",
                stacklevel=2,
            )
        return encoding


def with_padding(tokenizer: Tokenizer, pad_id: int) -> Json:
    """Returns a `tokenizer.json` that pads each batch with an id."""
    copy: Any = tokenizer_from(json.loads(tokenizer.to_str()))
    copy.enable_padding(pad_id=pad_id, pad_token=copy.id_to_token(pad_id) or "")
    return json.loads(copy.to_str())


def is_pretrained(saved_tokenizer: Json) -> bool:
    """Tells whether a run's `tokenizer.json`, if it has one, is this field's."""
    return bool(saved_tokenizer and saved_tokenizer.get("padding"))


def _padded_length(needed: int, longest: int) -> int:
    """Returns the next power of two, or three quarters of it, from 16 to `longest`.

    >>> [_padded_length(n, 100) for n in (1, 17, 25, 96, 97)]
    [16, 24, 32, 96, 100]
    """
    power = 1 << (max(needed, 16) - 1).bit_length()
    return min(longest, power * 3 // 4 if 16 < needed <= power * 3 // 4 else power)
