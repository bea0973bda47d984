"""Stages that turn text into ids, with a vocabulary named by its type and its file."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import Example, Stream, mapped
from stackwise.data.text_encoder import (
    BertEncoder,
    ByteTextEncoder,
    SubwordTextEncoder,
    native_to_unicode,
)
from stackwise.data.text_encoder.base import FileName
from stackwise.data.text_encoder.sentence_piece import SentencePieceEncoder
from stackwise.data.text_encoder.subword import count_tokens
from stackwise.storage import local_path

Keys: TypeAlias = Collection[int | str] | None
VocabType: TypeAlias = Literal["subword", "char", "sentencepiece", "bert", "bert-lowercase"]
Vocabulary: TypeAlias = BertEncoder | ByteTextEncoder | SentencePieceEncoder | SubwordTextEncoder

_LOADERS: dict[VocabType, Callable[[Path], Vocabulary]] = {
    "subword": SubwordTextEncoder,
    "sentencepiece": SentencePieceEncoder,
    "bert": lambda path: BertEncoder(path, do_lower_case=False),
    "bert-lowercase": BertEncoder,
}
_HOW_TO_GET_A_VOCABULARY = (
    "Stackwise downloads no vocabularies: copy one of Trax's from gs://trax-ml/vocabs/ and give "
    "its folder as vocab_dir, or make your own with `data.build_subword_vocab`."
)
_HOW_TO_GET_PIECES = (
    "Stackwise downloads no vocabularies: copy T5's, which is Trax's default, from "
    "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model, or make your own with "
    "`sentencepiece.SentencePieceTrainer.train(input='text.txt', model_prefix='pieces', "
    "vocab_size=32000, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)`."
)


def tokenize(
    stream: Stream,
    keys: Keys = None,
    vocab_type: VocabType = "subword",
    vocab_file: FileName | None = None,
    vocab_dir: FileName | None = None,
    n_reserved_ids: int = 0,
) -> Iterator[Example]:
    """Replaces texts with int64 arrays of their ids. It appends no EOS.

    Args:
        stream: Texts, as `str` or as UTF-8 `bytes`; or tuples or dicts that hold some.
        keys: The places of the texts in a tuple or dict; by default all.
        vocab_type: `subword`, `char` (UTF-8 bytes), `sentencepiece`, `bert` or `bert-lowercase`.
        vocab_file: A local file. `char` needs none.
        vocab_dir: Its folder; by default the current one.
        n_reserved_ids: This is added to every id.

    >>> next(tokenize([("hi", 1)], keys=[0], vocab_type="char"))
    (array([104, 105]), 1)
    """
    if isinstance(stream, (str, bytes)):
        raise TypeError("Expected a stream of texts, and got one text. Pass `[text]`.")
    vocabulary = _load_vocabulary(vocab_type, vocab_file, vocab_dir)

    def ids(text: str) -> np.ndarray:
        return np.array(vocabulary.encode(text), np.int64) + n_reserved_ids

    return mapped(lambda example: _convert_at_keys(example, keys, ids), stream)


@configurable("trax.data")
def Tokenize(
    keys: Keys = None,
    vocab_type: VocabType = "subword",
    vocab_file: FileName | None = None,
    vocab_dir: FileName | None = None,
    n_reserved_ids: int = 0,
) -> Stage:
    """The stage for `tokenize`."""
    return lambda stream: tokenize(stream, keys, vocab_type, vocab_file, vocab_dir, n_reserved_ids)


def detokenize(
    x: ArrayLike,
    vocab_type: VocabType = "subword",
    vocab_file: FileName | None = None,
    vocab_dir: FileName | None = None,
    n_reserved_ids: int = 0,
) -> str:
    """Returns the text of the ids `[length]`, leaving out those below `n_reserved_ids`."""
    ids = np.asarray(x)
    if ids.ndim != 1 or np.any(ids % 1):
        raise ValueError(
            f"detokenize takes one sequence of integers; got {ids.dtype}{list(ids.shape)}. "
            "Decode a batch row by row, and take the argmax of scores first."
        )
    unshifted = [int(i) - n_reserved_ids for i in ids if not 0 <= i < n_reserved_ids]
    return _load_vocabulary(vocab_type, vocab_file, vocab_dir).decode(unshifted)


def vocab_size(
    vocab_type: VocabType = "subword",
    vocab_file: FileName | None = None,
    vocab_dir: FileName | None = None,
    n_reserved_ids: int = 0,
) -> int:
    """Returns the number of ids, `n_reserved_ids` included."""
    return _load_vocabulary(vocab_type, vocab_file, vocab_dir).vocab_size + n_reserved_ids


def build_subword_vocab(
    texts: Iterable[str], vocab_file: FileName, *, target_size: int = 8192
) -> int:
    """Learns a subword vocabulary from texts, writes it to `vocab_file`, and returns its size.

    The size is as near to `target_size` as the texts allow. Ids 0 and 1 are padding and EOS. Any
    text, even one with unseen characters, comes back unchanged from `tokenize` and `detokenize`.
    """
    path = local_path(vocab_file, "A vocabulary")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (counts := count_tokens(texts)):
        raise ValueError("There is no text to learn from. Has the stream been used up?")
    n_characters = sum((len(token) + 1) * n for token, n in counts.items())
    # No more than `target_size` pieces can each occur as often as this.
    highest_min_count = n_characters // max(target_size, 1)
    encoder = SubwordTextEncoder.build_to_target_size(
        target_size, counts, 1, highest_min_count + 1, max_subtoken_length=32
    )
    encoder.store_to_file(path)
    return encoder.vocab_size


def sentencepiece_tokenize(
    stream: Stream, spm_path: FileName | None = None, extra_ids: int = 0
) -> Iterator[np.ndarray]:
    """Yields the ids of each text, or of each tuple's first item, by the model in `spm_path`.

    `<extra_id_n>` has the n-th id from the end of `extra_ids` more that follow the model's own.
    """
    vocabulary = load_sentencepiece(spm_path, extra_ids)
    texts = mapped(lambda example: example[0] if isinstance(example, tuple) else example, stream)
    return mapped(lambda text: np.array(vocabulary.encode(text), np.int64), texts)


@configurable("trax.data")
def SentencePieceTokenize(spm_path: FileName | None = None, extra_ids: int = 0) -> Stage:
    """The stage for `sentencepiece_tokenize`."""
    return lambda stream: sentencepiece_tokenize(stream, spm_path, extra_ids)


@configurable("trax.data")
def ConvertToUnicode(keys: Keys = None) -> Stage:
    """Decodes the UTF-8 bytes at `keys`, by default all. It drops invalid ones, with a warning."""
    return lambda stream: mapped(lambda x: _convert_at_keys(x, keys, native_to_unicode), stream)


def load_sentencepiece(spm_path: FileName | None, extra_ids: int = 0) -> SentencePieceEncoder:
    """Reads a local SentencePiece model, or raises an error that tells how to get one."""
    if spm_path is None:
        raise ValueError(f"Give spm_path, the path of a local model. {_HOW_TO_GET_PIECES}")
    return SentencePieceEncoder(_local_file(spm_path, None, _HOW_TO_GET_PIECES), extra_ids)


def _convert_at_keys(example: Example, keys: Keys, convert: Callable[[Any], Any]) -> Example:
    """Converts a bare text, or the items of a tuple or dict that `keys` names; for None, all."""
    if isinstance(example, (tuple, list)):
        return tuple(_convert_at_keys(dict(enumerate(example)), keys, convert).values())
    if not isinstance(example, Mapping):
        return convert(example)
    if keys and not any(key in example for key in keys):
        raise ValueError(f"keys={keys!r} names no item of an example, which has {list(example)}.")
    return {key: convert(x) if keys is None or key in keys else x for key, x in example.items()}


def _load_vocabulary(kind: VocabType, file: FileName | None, folder: FileName | None) -> Vocabulary:
    if kind == "char":
        return ByteTextEncoder(num_reserved_ids=0)
    if kind not in _LOADERS:
        raise ValueError(f"vocab_type must be one of {['char', *_LOADERS]}; got {kind!r}.")
    if file is None:
        raise ValueError("Give vocab_file, the path of a local file. There is no default.")
    return _LOADERS[kind](_local_file(file, folder, _HOW_TO_GET_A_VOCABULARY))


def _local_file(file: FileName, folder: FileName | None, remedy: str) -> Path:
    name = os.path.join(folder or "", file)  # noqa: PTH118 - a `Path` would spoil a URL.
    if "://" in name:
        raise ValueError(
            f"Stackwise downloads no vocabularies. Copy {name} to this machine, for example with "
            "`gsutil cp`, and name the copy."
        )
    path = Path(name).expanduser()
    if not path.is_file():
        raise _MissingVocabulary(f"There is no file {path.absolute()}. {remedy}")
    return path


class _MissingVocabulary(FileNotFoundError, ValueError):
    """Trax raises a `ValueError` for a vocabulary that is not there."""
