"""Trains tokenizers with Hugging Face's `tokenizers`."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

from stackwise.data.readers.text_files import text_pieces
from stackwise.extras import import_extra, install_advice

_PADDING, _END_OF_TEXT = "<pad>", "<eos>"  # Ids 0 and 1, as in Trax's vocabularies.
_UNUSED_BYTE = "\xff"  # UTF-8 never has it.


class Encoding(Protocol):
    """A text as tokens."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def offsets(self) -> list[tuple[int, int]]:
        """Where each token starts and ends in the text."""


class Tokenizer(Protocol):
    """What Stackwise needs of a tokenizer. Hugging Face's `tokenizers.Tokenizer` is one."""

    def encode(self, sequence: str, *, add_special_tokens: bool = True) -> Encoding: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def get_vocab_size(self) -> int: ...
    def to_str(self) -> str:
        """Returns the content of its `tokenizer.json`."""


def train_tokenizer(
    texts: str | os.PathLike[str] | Iterable[str],
    vocab_size: int,
    *,
    lowercase: bool = False,
    encoding: str | None = None,
) -> Tokenizer:
    """Returns a `tokenizers.Tokenizer` with up to `vocab_size` ids. It needs the extra `hf`.

    It merges pairs of bytes, so it can encode any text. Id 0 is `<pad>`, for padding, and id 1 is
    `<eos>`, to end a text. No text is encoded as them, and decoding leaves them out.

    Args:
        texts: Strings, or the path of a text file or of a folder of them.
        vocab_size: At least 257.
        lowercase: Whether to ignore letter case, and the forms of characters and of spaces.
            Without it, decoding gives the text back.
        encoding: That of the files; by default it is detected.
    """
    if isinstance(texts, (str, os.PathLike)):
        texts = text_pieces(texts, encoding)
    content = json.loads(train_bpe(texts, vocab_size, lowercase=lowercase).to_str())
    # The token that had id 1 moves to the unused byte's id, so all others keep theirs.
    ids = content["model"]["vocab"]
    ids["!"], ids[_END_OF_TEXT] = ids.pop(_UNUSED_BYTE), ids["!"]
    return tokenizer_from(content)


def train_bpe(texts: Iterable[str], vocab_size: int, *, lowercase: bool = False) -> Tokenizer:
    """Like `train_tokenizer`, without `<eos>`, for inputs that end no text.

    Its ids must stay as they are: a `Loop` that resumes trains its inputs' tokenizer again.
    """
    if not isinstance(vocab_size, int) or vocab_size < 257:
        raise ValueError(f"vocab_size must be at least 257, for the bytes; got {vocab_size!r}.")
    library = _import_tokenizers()
    byte_level, normalizers = library.pre_tokenizers.ByteLevel, library.normalizers
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=lowercase)
    removals = [library.decoders.Replace(token, "") for token in (_PADDING, _END_OF_TEXT)]
    tokenizer.decoder = library.decoders.Sequence([*removals, library.decoders.ByteLevel()])
    if lowercase:
        single_spaces = normalizers.Replace(library.Regex(r"\s+"), " ")
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Lowercase(), single_spaces]
        )
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_PADDING],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # The padding token stays in the vocabulary only, or the text "<pad>" would be encoded as it.
    return tokenizer_from(json.loads(tokenizer.to_str()) | {"added_tokens": []})


def tokenizer_from(content: object) -> Tokenizer:
    """Returns the tokenizer that a `tokenizer.json` describes, set to cut and pad nothing."""
    library = _import_tokenizers()
    try:
        tokenizer = library.Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # The library raises no narrower class.
        raise ValueError(f"tokenizer.json is damaged ({error}). Restore it.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return cast(Tokenizer, tokenizer)


def _import_tokenizers() -> Any:
    """Returns the module `tokenizers`, in a version that can train."""
    library = import_extra("tokenizers", "hf")
    if not hasattr(library, "trainers"):
        raise ImportError(
            f"tokenizers {library.__version__} has another interface, and cannot train; it must "
            f"be below 1.0. {install_advice('hf')}"
        )
    return library
