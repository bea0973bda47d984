"""Trax's default vocabulary, which can spell any text and gives it back unchanged."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from stackwise.data import tokenizer
from stackwise.data.text_encoder.base import RESERVED_TOKENS, FileName, TextEncoder, write_lines
from stackwise.data.text_encoder.pieces import (
    ESCAPE_CHARS,
    escape_token,
    learn_pieces,
    split_greedily,
    unescape_token,
)
from stackwise.data.text_encoder.strings import native_to_unicode

_CACHE_SIZE = 2**18


class SubwordTextEncoder(TextEncoder):
    """Cuts a text into tokens, escapes each, and splits it into the longest pieces that fit.

    The file has one piece on each line, usually in quotes; the line's number, from 0, is its id.
    Without a file the vocabulary is empty, until `build_from_token_counts` fills it.

    >>> encoder = SubwordTextEncoder.build_from_generator(["the cat", "the hat"], 40)
    >>> encoder.decode_list(encoder.encode("the chat"))
    ['the_', 'c', 'hat_']
    """

    def __init__(self, filename: FileName | None = None) -> None:
        super().__init__()
        self.filename = filename
        self._set_pieces([])
        if filename is not None:
            self._load_from_file_object(_read_lines(filename))

    @property
    def vocab_size(self) -> int:
        """The number of pieces, the reserved ones included."""
        return len(self._all_subtoken_strings)

    @property
    def all_subtoken_strings(self) -> tuple[str, ...]:
        """The pieces, in the order of their ids."""
        return tuple(self._all_subtoken_strings)

    def encode(self, s: str) -> list[int]:
        """Returns the ids of a text, with no EOS."""
        return [i for token in tokenizer.encode(native_to_unicode(s)) for i in self._ids(token)]

    def encode_without_tokenizing(self, token_text: str) -> list[int]:
        """Returns the ids of a text taken as one token."""
        return list(self._ids(native_to_unicode(token_text)))

    def decode_list(self, ids: Iterable[int]) -> list[str]:
        """Returns each id's piece, or `''` if it has none: models may have spare outputs."""
        pieces = self._all_subtoken_strings
        return [pieces[i] if 0 <= i < len(pieces) else "" for i in ids]

    def dump(self) -> None:
        """Prints the pieces with their ids."""
        pieces = enumerate(self._all_subtoken_strings)
        print(", ".join(f"{i} : '{piece}'" for i, piece in pieces if piece))

    def store_to_file(self, filename: FileName, add_single_quotes: bool = True) -> None:
        """Writes the vocabulary. Without quotes, a piece loses the spaces at its end."""
        quote = "'" if add_single_quotes else ""
        write_lines(filename, (quote + piece + quote for piece in self._all_subtoken_strings))

    @classmethod
    def build_from_generator(
        cls,
        generator: Iterable[str],
        target_size: int,
        max_subtoken_length: int | None = None,
        reserved_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Learns about `target_size` pieces from texts, with a `min_count` from 1 to 1,000."""
        counts = count_tokens(generator)
        return cls.build_to_target_size(
            target_size, counts, 1, 1000, max_subtoken_length, reserved_tokens
        )

    @classmethod
    def build_to_target_size(
        cls,
        target_size: int,
        token_counts: Mapping[str, int],
        min_val: int,
        max_val: int,
        max_subtoken_length: int | None = None,
        reserved_tokens: Sequence[str] | None = None,
        num_iterations: int = 4,
    ) -> Self:
        """Bisects `min_count` from `min_val` to `max_val`, until the size is within 1% of its goal.

        If it never is, the closest vocabulary is returned.
        """
        if target_size < 1 or min_val > max_val:
            raise ValueError(
                "target_size must be positive, and min_val at most max_val; got "
                f"{target_size}, {min_val} and {max_val}."
            )
        tried = []
        while True:
            min_count = (min_val + max_val) // 2
            encoder = cls()
            tried.append(encoder)
            encoder.build_from_token_counts(
                token_counts, min_count, num_iterations, reserved_tokens, max_subtoken_length
            )
            surplus = encoder.vocab_size - target_size
            if abs(surplus) < target_size / 100 or min_val >= max_val or min_count < 2:
                return min(tried, key=lambda encoder: abs(encoder.vocab_size - target_size))
            if surplus > 0:
                min_val = min_count + 1
            else:
                max_val = min_count - 1

    def build_from_token_counts(
        self,
        token_counts: Mapping[str, int],
        min_count: int,
        num_iterations: int = 4,
        reserved_tokens: Sequence[str] | None = None,
        max_subtoken_length: int | None = None,
    ) -> None:
        """Replaces the pieces with the characters, and the strings that occur `min_count` times.

        Pieces are shorter than `max_subtoken_length`. The `reserved_tokens` get the first ids, and
        must begin with `<pad>` and `<EOS>`.
        """
        reserved = RESERVED_TOKENS if reserved_tokens is None else list(reserved_tokens)
        if reserved[: len(RESERVED_TOKENS)] != RESERVED_TOKENS:
            raise ValueError(f"reserved_tokens must begin with {RESERVED_TOKENS}; got {reserved}.")
        # A line break cannot be stored as a piece, so it is always escaped.
        alphabet = (set("".join([*token_counts, *reserved])) - set("\r\n")) | ESCAPE_CHARS
        pieces = learn_pieces(
            {escape_token(token, alphabet): count for token, count in token_counts.items()},
            alphabet,
            [escape_token(token, alphabet) for token in reserved],
            max(min_count, 1),
            num_iterations,
            None if max_subtoken_length is None else max_subtoken_length - 1,
        )
        self._set_pieces(pieces)

    def _load_from_file_object(self, f: Iterable[str]) -> None:
        self._set_pieces([_unquoted(line.rstrip()) for line in f])

    def _set_pieces(self, pieces: list[str]) -> None:
        self._all_subtoken_strings = pieces
        self._subtoken_string_to_id = {piece: i for i, piece in enumerate(pieces) if piece}
        self._max_subtoken_len = max([1, *map(len, pieces)])
        self._alphabet = set("".join(pieces)) | ESCAPE_CHARS
        self._cache: dict[str, list[int]] = {}

    def _ids(self, token: str) -> list[int]:
        if (ids := self._cache.get(token)) is not None:
            return ids
        piece_ids = self._subtoken_string_to_id
        escaped = escape_token(token, self._alphabet)
        pieces = split_greedily(escaped, piece_ids, self._max_subtoken_len)
        try:
            ids = [piece_ids[piece] for piece in pieces]
        except KeyError as error:
            raise ValueError(
                f"{self.filename or 'The vocabulary'} cannot spell {token!r}, for it lacks the "
                f"piece {error}. Is it a whole subword vocabulary, or of another vocab_type?"
            ) from error
        if len(self._cache) < _CACHE_SIZE:
            self._cache[token] = ids
        return ids

    def _join(self, tokens: list[str]) -> str:
        return tokenizer.decode(unescape_token(x) for x in "".join(tokens).split("_") if x)


def count_tokens(texts: Iterable[str]) -> collections.Counter[str]:
    """Counts the tokens of `tokenizer.encode` in the texts."""
    if isinstance(texts, (str, bytes)):
        raise TypeError("Expected a list of texts, and got one text. Pass `[text]`.")
    return collections.Counter(
        token for text in texts for token in tokenizer.encode(native_to_unicode(text))
    )


def _unquoted(line: str) -> str:
    is_quoted = line.startswith(("'", '"')) and line[-1] == line[0]
    return line[1:-1] if is_quoted else line


def _read_lines(filename: FileName) -> list[str]:
    """Splits only at `\\n`, since files from Trax may have any other character in a piece."""
    try:
        text = Path(filename).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{filename} is not UTF-8 text ({error}). Save it as UTF-8; if it is a SentencePiece "
            "model, pass vocab_type='sentencepiece'."
        ) from error
    lines = text.replace("\r", "").removesuffix("\n").split("\n")
    if len(lines) < 2:
        raise ValueError(
            f"{filename} must have one piece on each line, with `\\n` as the line end."
        )
    return lines
