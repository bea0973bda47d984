"""BERT's WordPiece vocabulary.

It is written out here because the `tokenizers` library gives other ids than Trax for some text,
such as Greek capitals that end in a sigma, private-use characters and rare ideographs.
"""

import string
import unicodedata
from collections.abc import Container, Iterable

from stackwise.data.text_encoder.base import FileName, checked_ids, read_tokens
from stackwise.data.text_encoder.strings import native_to_unicode

_IDEOGRAPHS = (
    range(0x3400, 0x4DC0),
    range(0x4E00, 0xA000),
    range(0xF900, 0xFB00),
    range(0x20000, 0x2A6E0),
    range(0x2A700, 0x2CEB0),
    range(0x2F800, 0x2FA20),
)


def whitespace_tokenize(text: str) -> list[str]:
    """Splits a text at white space."""
    return text.split()


class BertBasicEncoder:
    """Cuts a text into words, punctuation marks and CJK ideographs, without control characters.

    `do_lower_case` also removes accents.
    """

    def __init__(self, do_lower_case: bool = True) -> None:
        self.do_lower_case = do_lower_case

    def tokenize(self, text: str) -> list[str]:
        """Returns the words."""
        text = "".join(c for c in native_to_unicode(text) if not _is_dropped(c))
        text = "".join(f" {c} " if _is_ideograph(c) else c for c in text)
        if self.do_lower_case:
            decomposed = unicodedata.normalize("NFD", text.lower())
            text = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
        return "".join(f" {c} " if _is_punctuation(c) else c for c in text).split()


def _is_dropped(character: str) -> bool:
    is_control = unicodedata.category(character) in ("Cc", "Cf") and character not in "\t\n\r"
    return is_control or character == "\N{REPLACEMENT CHARACTER}"


def _is_ideograph(character: str) -> bool:
    return not character.isascii() and any(ord(character) in block for block in _IDEOGRAPHS)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


class BertWordpieceTokenizer:
    """Splits each word greedily into the longest pieces; all but the first start with `##`.

    A word that is too long, or that cannot be split so, becomes `unk_token`.
    """

    def __init__(
        self, vocab: Container[str], unk_token: str = "[UNK]", max_input_chars_per_word: int = 200
    ) -> None:
        self.vocab = vocab
        self.unk_token = unk_token
        self.max_input_chars_per_word = max_input_chars_per_word

    def tokenize(self, text: str) -> list[str]:
        """Returns the pieces of the words between spaces."""
        return [piece for word in native_to_unicode(text).split() for piece in self._pieces(word)]

    def _pieces(self, word: str) -> list[str]:
        if len(word) > self.max_input_chars_per_word:
            return [self.unk_token]
        pieces: list[str] = []
        while word:
            prefix = "##" if pieces else ""
            longest_first = range(len(word), 0, -1)
            size = next((n for n in longest_first if prefix + word[:n] in self.vocab), 0)
            if not size:
                return [self.unk_token]
            pieces.append(prefix + word[:size])
            word = word[size:]
        return pieces


class BertEncoder:
    """The vocabulary in a BERT `vocab.txt`. It adds neither `[CLS]` nor `[SEP]`."""

    def __init__(self, vocab_file: FileName, do_lower_case: bool = True) -> None:
        self._vocab_file = vocab_file
        self._vocab = self.load_vocab(vocab_file)
        self._inv_vocab = {i: piece for piece, i in self._vocab.items()}
        self._basic_tokenizer = BertBasicEncoder(do_lower_case)
        self._wordpiece_tokenizer = BertWordpieceTokenizer(self._vocab)

    @property
    def vocab_size(self) -> int:
        """The number of lines in the file."""
        return max(self._inv_vocab) + 1

    def load_vocab(self, vocab_file: FileName) -> dict[str, int]:
        """Returns the id of each piece, which is the number of its line, from 0."""
        return {piece: i for i, piece in enumerate(read_tokens(vocab_file))}

    def tokenize(self, text: str) -> list[str]:
        """Returns the pieces of a text."""
        return self._wordpiece_tokenizer.tokenize(" ".join(self._basic_tokenizer.tokenize(text)))

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text."""
        try:
            return [self._vocab[piece] for piece in self.tokenize(text)]
        except KeyError as error:
            raise ValueError(
                f"{self._vocab_file} cannot spell {text!r}, and has no line [UNK]. Is it a BERT "
                "vocabulary?"
            ) from error

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the words and punctuation marks, with a space between each two."""
        pieces = [self._inv_vocab.get(i, "[UNK]") for i in checked_ids(ids, self.vocab_size)]
        return " ".join(pieces).replace(" ##", "")
