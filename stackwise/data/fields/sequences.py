"""Texts that a model reads or writes exactly, as an encoder-decoder does."""

import json
import reprlib
import warnings
from collections.abc import Sequence

import numpy as np

from stackwise.data.bpe import Tokenizer, train_tokenizer
from stackwise.data.fields.base import Json, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.fields.text import TextField, padded_ids
from stackwise.data.streams.spooling import sample_of

EOS_ID = 1
_SHORT = 64  # In bytes.
_ONLY_BYTES = 257
_N_TEXTS_TO_CHECK = 200


@register_field
class SequenceField(TextField):
    """Like `TextField`, but keeps case and spacing, and ends each text with the id 1.

    If nearly all the training texts have at most 64 bytes, the tokens are bytes, with which a model
    learns spelling best. A batch is padded to a power of two.

    A given `tokenizer` is used in place of training one. Like T5's, it must pad with the id 0, and
    add nothing to a text but the id 1 at its end.
    """

    _has_warned = False

    def __init__(
        self,
        columns: str | Sequence[str],
        *,
        length: int,
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        super().__init__(columns, length=length, vocab_size=vocab_size)
        if tokenizer is not None and (
            tokenizer.encode("").ids not in ([], [EOS_ID]) or tokenizer.decode([0, EOS_ID])
        ):
            raise ValueError(
                "The tokenizer must pad with the id 0, end texts with the id 1, and add no other "
                "id. Use that of a T5, or one from `train_tokenizer`."
            )
        self._given = tokenizer

    def fit(self, values: Sequence[str]) -> Json:
        """Trains the tokenizer unless one was given, and returns its `tokenizer.json`."""
        if self._given is not None:
            return json.loads(self._given.to_str())
        sample = sample_of(values)
        are_short = np.quantile([len(text.encode()) for text in sample], 0.95) <= _SHORT
        size = _ONLY_BYTES if are_short else self.vocab_size
        return json.loads(train_tokenizer(self.texts_to_fit(sample), size).to_str())

    def load(self, learned: Json) -> None:
        """Makes the tokenizer, without its step that ends a text, since `ids` does that."""
        super().load(learned | {"post_processor": None})

    def check(self, values: Sequence[str]) -> None:
        """Does nothing, since `ids` warns of the first text that is cut."""

    def ids(self, text: str) -> np.ndarray:
        """Returns a text's ids and its end, `[n]`, with `n` at most `length`."""
        ids = self.first_ids(text)
        if ids[-1:] == [EOS_ID]:  # The text spells out its end, as in "</s>".
            ids.pop()
        if len(ids) == self.length and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Texts in {self.columns[0]!r} are cut at length={self.length} tokens, such as "
                f"{reprlib.repr(text)}. To keep them whole, train with a greater length.",
                stacklevel=2,
            )
        return np.array([*ids[: self.length - 1], EOS_ID], np.int32)

    def encode(self, values: Sequence[str]) -> np.ndarray:
        """Returns the ids of each text."""
        return padded_ids([self.ids(text) for text in values], self.length)


@register_field
class TargetSequenceField(SequenceField):
    """The texts that a model writes. They have a tokenizer of their own."""

    file_name = "target_tokenizer.json"

    def check(self, values: Sequence[str]) -> None:
        """Warns of a text that the tokenizer cannot give back, as T5's cannot one with a brace."""
        for text in values[:_N_TEXTS_TO_CHECK]:
            ids = self.first_ids(text)
            if len(ids) < self.length and (written := self.tokenizer.decode(ids)).strip() != text:
                warnings.warn(
                    f"The tokenizer turns {reprlib.repr(text)} in {self.columns[0]!r} into "
                    f"{reprlib.repr(written)}, so the model cannot write it exactly. If that "
                    "matters, replace the characters that it lacks.",
                    stacklevel=2,
                )
                return

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns the texts of ids `[batch, length]`, and warns if one has not ended."""
        if not (outputs == EOS_ID).any(axis=1).all() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A prediction has not ended after length={self.length} tokens, and is cut there.",
                stacklevel=2,
            )
        return super().decode(outputs)
