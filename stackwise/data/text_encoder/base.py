"""The base class of vocabularies, and those that need no file."""

import os
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from stackwise.data.text_encoder.strings import native_to_unicode
from stackwise.storage import local_path
from stackwise.text_files import decode_text

FileName: TypeAlias = str | os.PathLike[str]

PAD = "<pad>"
EOS = "<EOS>"
RESERVED_TOKENS = [PAD, EOS]
RESERVED_TOKENS_BYTES = [token.encode() for token in RESERVED_TOKENS]
NUM_RESERVED_TOKENS = len(RESERVED_TOKENS)
PAD_ID = RESERVED_TOKENS.index(PAD)
EOS_ID = RESERVED_TOKENS.index(EOS)


def strip_ids(ids: Iterable[int], ids_to_strip: Container[int]) -> list[int]:
    """Returns `ids` without any of `ids_to_strip` at its end."""
    stripped = list(ids)
    while stripped and stripped[-1] in ids_to_strip:
        stripped.pop()
    return stripped


def read_tokens(filename: FileName) -> list[str]:
    """Returns a file's lines, stripped. An empty line counts, since a line's place is its id."""
    text = decode_text(local_path(filename, "A vocabulary").read_bytes(), str(filename))
    if not text.strip():
        raise ValueError(f"{filename} is empty. A vocabulary has one token on each line.")
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def write_lines(filename: FileName, lines: Iterable[str]) -> None:
    """Writes UTF-8, with the same line ends on every system."""
    path = local_path(filename, "A vocabulary")
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


class TextEncoder:
    """The base class, which itself reads integers separated by spaces.

    The first `num_reserved_ids` ids stand for no text: 0 is padding, and 1 ends a sequence.
    """

    def __init__(self, num_reserved_ids: int = NUM_RESERVED_TOKENS) -> None:
        self._num_reserved_ids = num_reserved_ids

    @property
    def num_reserved_ids(self) -> int:
        """How many ids stand for no text."""
        return self._num_reserved_ids

    @property
    def vocab_size(self) -> int:
        """The number of ids, the reserved ones included."""
        raise NotImplementedError(f"{type(self).__name__} has no fixed vocabulary.")

    def encode(self, s: str) -> Any:
        """Returns the ids of a text, with no EOS."""
        return [int(number) + self._num_reserved_ids for number in s.split()]

    def decode(self, ids: Iterable[int], strip_extraneous: bool = False) -> str:
        """Returns the text of `ids`. `strip_extraneous` drops the reserved ids at their end."""
        if strip_extraneous:
            ids = strip_ids(ids, range(self._num_reserved_ids))
        return self._join(self.decode_list(ids))

    def decode_list(self, ids: Iterable[int]) -> list[Any]:
        """Returns what each id stands for."""
        return [self._reserved_name(i) or str(i - self._num_reserved_ids) for i in ids]

    def _join(self, tokens: list[Any]) -> str:
        return " ".join(tokens)

    def _reserved_name(self, id_: int) -> str | None:
        if not 0 <= id_ < self._num_reserved_ids:
            return None
        return RESERVED_TOKENS[id_] if id_ < NUM_RESERVED_TOKENS else f"ID_{id_}"


class ByteTextEncoder(TextEncoder):
    """Gives each byte of a text's UTF-8 form the id `byte + num_reserved_ids`."""

    @property
    def vocab_size(self) -> int:
        """256, and the reserved ids."""
        return 256 + self._num_reserved_ids

    def encode(self, s: str) -> list[int]:
        """Returns the ids of a text, with no EOS."""
        return [byte + self._num_reserved_ids for byte in native_to_unicode(s).encode()]

    def decode_list(self, ids: Iterable[int]) -> list[bytes]:
        """Returns the byte, or the reserved name, of each id."""
        return [self._bytes_of(i) for i in checked_ids(ids, self.vocab_size)]

    def _bytes_of(self, id_: int) -> bytes:
        name = self._reserved_name(id_)
        return name.encode() if name else bytes([id_ - self._num_reserved_ids])

    def _join(self, tokens: list[bytes]) -> str:
        return b"".join(tokens).decode(errors="replace")


class RealEncoder:
    """Reads and writes real numbers separated by spaces."""

    def encode(self, s: str) -> list[float]:
        """Returns the numbers in a text."""
        return [float(number) for number in s.split()]

    def decode(self, ids: Iterable[float], strip_extraneous: bool = False) -> str:
        """Returns the text of the numbers. There is nothing for `strip_extraneous` to strip."""
        return " ".join(map(str, ids))


def checked_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    """Returns `ids` as a list of integers, and refuses any that is not in the vocabulary."""
    integers = [int(i) for i in ids]
    if unknown := [i for i in integers if not 0 <= i < vocab_size]:
        raise ValueError(
            f"The id {unknown[0]} is not in the vocabulary, whose ids are 0 to {vocab_size - 1}. "
            "Decode with the vocabulary and the number of reserved ids that were used to encode."
        )
    return integers
