"""Vocabularies that are plain lists, of words or of class labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stackwise.data.text_encoder.base import (
    NUM_RESERVED_TOKENS,
    RESERVED_TOKENS,
    FileName,
    TextEncoder,
    checked_ids,
    read_tokens,
    write_lines,
)
from stackwise.data.text_encoder.strings import native_to_unicode


class TokenTextEncoder(TextEncoder):
    """Gives each word between spaces its place in a list.

    Args:
        vocab_filename: A file with one word on each line, the reserved ones included; or `None`.
        reverse: Whether ids are in the opposite order to the words.
        vocab_list: The words, if there is no file. `<pad>` and `<EOS>` are put in front of them.
        replace_oov: The word that stands for all unknown ones, which are otherwise refused.
        num_reserved_ids: Only sets the property of that name.
    """

    def __init__(
        self,
        vocab_filename: FileName | None,
        reverse: bool = False,
        vocab_list: Iterable[str] | None = None,
        replace_oov: str | None = None,
        num_reserved_ids: int = NUM_RESERVED_TOKENS,
    ) -> None:
        super().__init__(num_reserved_ids)
        if vocab_filename:
            tokens = read_tokens(vocab_filename)
        elif vocab_list is not None:
            tokens = RESERVED_TOKENS + [word for word in vocab_list if word not in RESERVED_TOKENS]
        else:
            raise ValueError("TokenTextEncoder needs vocab_filename or vocab_list.")
        self._id_to_token = dict(enumerate(tokens))
        self._token_to_id = {token: i for i, token in enumerate(tokens)}
        self._order = -1 if reverse else 1  # The step of a slice.
        self._replace_oov = replace_oov

    @property
    def vocab_size(self) -> int:
        """The number of words, the reserved ones included."""
        return len(self._id_to_token)

    def encode(self, s: str) -> list[int]:
        """Returns the ids of a text, with no EOS."""
        return [self._id(word) for word in native_to_unicode(s).split()][:: self._order]

    def decode(self, ids: Iterable[int], strip_extraneous: bool = False) -> str:
        """Returns the text of `ids`. As in Trax, `strip_extraneous` has no effect here."""
        return super().decode(ids)

    def decode_list(self, ids: Iterable[int]) -> list[str]:
        """Returns the word of each id, or `ID_<id>` if there is none."""
        return [self._id_to_token.get(int(i), f"ID_{i}") for i in ids][:: self._order]

    def store_to_file(self, filename: FileName) -> None:
        """Writes a file for `vocab_filename`."""
        write_lines(filename, self._id_to_token.values())

    def _id(self, word: str) -> int:
        known = word if word in self._token_to_id else self._replace_oov
        if known not in self._token_to_id:
            raise KeyError(f"{word!r} is not in the vocabulary. Set replace_oov to a word that is.")
        return self._token_to_id[known]


class ClassLabelEncoder(TextEncoder):
    """Gives a label its place in a list, or in a file with one label on each line."""

    def __init__(
        self, class_labels: Sequence[str] | None = None, class_labels_fname: FileName | None = None
    ) -> None:
        super().__init__(num_reserved_ids=0)
        if class_labels_fname:
            class_labels = read_tokens(class_labels_fname)
        if class_labels is None or not len(class_labels):
            raise ValueError(f"{type(self).__name__} needs class_labels or class_labels_fname.")
        self._class_labels = list(class_labels)

    @property
    def vocab_size(self) -> int:
        """The number of labels."""
        return len(self._class_labels)

    def encode(self, s: str) -> Any:
        """Returns the label's id."""
        if s not in self._class_labels:
            raise ValueError(f"{s!r} is not one of the labels {self._class_labels}.")
        return self._class_labels.index(s)

    def decode(self, ids: Any, strip_extraneous: bool = False) -> str:
        """Returns the label of one id, which may be in a list or an array."""
        if np.size(ids) != 1:
            raise ValueError(f"Expected one id; got {np.size(ids)}. `decode_list` takes several.")
        return self.decode_list(np.ravel(ids))[0]

    def decode_list(self, ids: Iterable[int]) -> list[str]:
        """Returns the label of each id."""
        return [self._class_labels[i] for i in checked_ids(ids, self.vocab_size)]


class OneHotClassLabelEncoder(ClassLabelEncoder):
    """Encodes a label as a list with one entry for each class."""

    def encode(self, label_str: str, on_value: float = 1, off_value: float = 0) -> list[float]:
        """Returns `on_value` at the label's place, and `off_value` at the others."""
        label_id = super().encode(label_str)
        return [on_value if i == label_id else off_value for i in range(self.vocab_size)]

    def decode(self, ids: Any, strip_extraneous: bool = False) -> str:
        """Returns the label with the greatest entry."""
        if np.size(ids) != self.vocab_size:
            raise ValueError(f"Expected {self.vocab_size} entries; got {np.size(ids)}.")
        return super().decode(np.argmax(ids))
