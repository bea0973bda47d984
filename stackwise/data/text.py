"""Plain text as training data. Tokens are the text's UTF-8 bytes, or those of a tokenizer."""

import codecs
import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.bpe import Tokenizer, tokenizer_from, train_bpe
from stackwise.data.file_inputs import FileInputs
from stackwise.data.fingerprints import Fingerprint, SplitData, hex_digest
from stackwise.data.readers.text_files import text_pieces
from stackwise.data.streams.orders import permutation, seed_or_random
from stackwise.data.streams.positions import Example
from stackwise.data.streams.spooling import LazySequence, spooled_bytes
from stackwise.validation import require_positive

_BYTES_AT_ONCE = 2**16
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json")


@configurable("trax.data")
def text_inputs(
    path: str | os.PathLike[str] | None = None,
    *,
    length: int = 64,
    batch_size: int = 16,
    held_out: float = 0.1,
    max_eval_batches: int = 200,
    seed: int | None = None,
    vocab_size: int | None = None,
    tokenizer: Tokenizer | None = None,
    next_token: bool = False,
    in_passes: bool = False,
    encoding: str | None = None,
) -> FileInputs:
    """Returns batches `(ids, ids, weights)` of `[batch_size, length]`, for a language model.

    Training windows start at random places, and the stream can resume where a checkpoint left it.
    Of several processes, each takes its own rows. The evaluation batches are evenly spaced
    windows that cover the held-out text.

    Args:
        path: A text file or a folder of them, of any size. Lines end in `\\n` afterwards. By
            default, the Python reference manual that comes with the standard library.
        length: The number of tokens in a window.
        batch_size: The number of windows in a batch.
        held_out: The share of the text, at its end, that is kept for evaluation.
        max_eval_batches: If covering the held-out text takes more batches, windows leave gaps.
        seed: Chooses the training windows; by default it comes from NumPy's global generator.
        vocab_size: Trains a tokenizer with up to so many ids. By default tokens are the 256 bytes.
        tokenizer: In place of that, a `tokenizers.Tokenizer`.
        next_token: Makes the targets the ids one place later, as `GPT2` and `Llama` need them.
        in_passes: Trains on all of the text before any of it comes again. Each pass cuts it into
            windows from a random offset, and shuffles them.
        encoding: That of the files; by default it is detected, with a warning unless it is UTF-8.
    """
    if vocab_size is not None and tokenizer is not None:
        raise ValueError("Give vocab_size, which trains a tokenizer, or a tokenizer; not both.")

    def as_batch(windows: np.ndarray) -> Example:
        targets = windows[:, -length:]
        return windows[:, :length], targets, np.ones(targets.shape, np.float32)

    require_positive(length=length, batch_size=batch_size, max_eval_batches=max_eval_batches)
    corpus = _Corpus(path, held_out, encoding)
    if tokenizer is not None:
        corpus.tokenize(lambda _: tokenizer)
    elif vocab_size is not None:
        corpus.tokenize(lambda texts: train_bpe(texts, vocab_size))
    window_length = length + 1 if next_token else length
    stride = length if in_passes else None
    return corpus.inputs(window_length, batch_size, max_eval_batches, seed, as_batch, stride)


@configurable("trax.data")
def text_pair_inputs(
    path: str | os.PathLike[str] | None = None,
    *,
    length: int = 64,
    batch_size: int = 32,
    held_out: float = 0.1,
    max_eval_batches: int = 200,
    seed: int | None = None,
    encoding: str | None = None,
) -> FileInputs:
    """Returns batches `(first, second)`, in which each row of `second` continues that of `first`.

    They suit a Siamese model with `TripletLoss`. The arguments are those of `text_inputs`.
    """

    def as_batch(windows: np.ndarray) -> Example:
        return windows[:, :length], windows[:, length:]

    require_positive(length=length, batch_size=batch_size, max_eval_batches=max_eval_batches)
    corpus = _Corpus(path, held_out, encoding)
    return corpus.inputs(2 * length, batch_size, max_eval_batches, seed, as_batch)


class _Corpus(SplitData):
    """A text's tokens, in temporary files: those to train on, and the held-out end."""

    unit = "bytes"

    def __init__(
        self, path: str | os.PathLike[str] | None, held_out: float, encoding: str | None
    ) -> None:
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must lie strictly between 0 and 1; got {held_out}.")
        super().__init__([path])
        self._path, self._held_out = path, held_out
        self._tokenizer: Tokenizer | None = None
        self._files = run_files.current_files()
        self._is_for_training = self._files.purpose == "training"
        text = spooled_bytes(piece.encode() for piece in text_pieces(path, encoding))
        n_training = int(len(text) * (1 - held_out)) if self._is_for_training else 0
        self._training, self._evaluation = text[:n_training], text[n_training:]
        self._training_bytes = self._training
        sizes = len(self._training), len(self._evaluation)
        content = [hex_digest(self._training), hex_digest(self._evaluation)]
        self.fingerprint = Fingerprint("end", float(held_out), None, *sizes, content)
        if path is not None:
            _warn_of_a_table(Path(path).expanduser())

    def split_like(self, saved: Fingerprint) -> None:
        """Does nothing, since every run holds out the end."""

    def holds_out_nothing_trained(self, saved: Fingerprint) -> bool:
        """Tells whether the training text still starts with the run's, as after appending."""
        start = self._training_bytes[: saved.n_training]
        return saved.content is not None and hex_digest(start) == saved.content[0]

    def tokenize(self, make_tokenizer: Callable[[Iterator[str]], Tokenizer]) -> None:
        """Replaces the bytes with ids. A new run makes its tokenizer from the training text."""
        content = self._files.get_or_create(
            run_files.TOKENIZER,
            lambda: json.loads(make_tokenizer(_decoded_pieces(self._training)).to_str()),
        )
        self._tokenizer = tokenizer_from(content)
        self._training = _token_ids(self._training, self._tokenizer)
        self._evaluation = _token_ids(self._evaluation, self._tokenizer)

    def inputs(
        self,
        length: int,
        batch_size: int,
        max_eval_batches: int,
        seed: int | None,
        as_batch: Callable[[np.ndarray], Example],
        stride: int | None = None,
    ) -> FileInputs:
        """Returns the batches `as_batch(windows)`, for windows of tokens `[batch_size, length]`.

        With a `stride`, training goes in passes, whose windows start so far apart.
        """
        self._require_a_window(length)
        own_rows = _rows_of_this_process(batch_size)
        n_eval_batches = math.ceil(len(self._evaluation) / length / batch_size)
        if self._is_for_training:
            n_eval_batches = min(n_eval_batches, max_eval_batches)
        last_start = len(self._evaluation) - length
        eval_starts = np.linspace(0, last_start, n_eval_batches * batch_size).astype(np.int64)

        def batch_at(tokens: np.ndarray, starts: np.ndarray) -> Example:
            return as_batch(tokens[starts[:, None] + np.arange(length)].astype(np.int32))

        n_starts = len(self._training) - length + 1
        passes = _Passes(n_starts, stride) if stride else None

        def train_batch(seed: int, n: int) -> Example:
            if passes is None:
                starts = np.random.default_rng([seed, n]).integers(n_starts, size=batch_size)
            else:
                windows = range((n - 1) * batch_size, n * batch_size)
                starts = np.array([passes.start_of(seed, i) for i in windows])
            return batch_at(self._training, starts[own_rows])

        def eval_batch(i: int) -> Example:
            # Its windows come from all over the text, since neighbours make poor negatives.
            return batch_at(self._evaluation, eval_starts[i::n_eval_batches])

        train_seed = seed_or_random(seed)
        return FileInputs(
            lambda _: _RandomBatches(train_batch, train_seed),
            LazySequence(n_eval_batches, eval_batch),
            self._files,
            self._tokenizer,
            data=self if self._is_for_training else None,
        )

    def _require_a_window(self, length: int) -> None:
        """Refuses a text of which a split that is in use is shorter than `length`."""
        n_fewest, least_share = len(self._evaluation), 1.0
        if self._is_for_training:
            n_fewest = min(n_fewest, len(self._training))
            least_share = min(self._held_out, 1 - self._held_out)
        if n_fewest < length:
            raise ValueError(
                f"{self._path or 'The text'} has {len(self._training) + len(self._evaluation)} "
                f"{'tokens' if self._tokenizer else 'bytes'}, but training and evaluating on "
                f"windows of {length} takes {math.ceil(length / least_share)}. Use a longer text, "
                "or shorter windows."
            )


def _warn_of_a_table(path: Path) -> None:
    """Warns if a file is named as a table is, or if all those in a folder are."""
    files = [x for x in path.rglob("[!.]*") if x.is_file()] if path.is_dir() else [path]
    if all(x.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES) for x in files):
        warnings.warn(
            f"{path} looks like a table, but these inputs read it as running text: its rows, "
            "columns and labels mean nothing to them. Give plain text; or for a table, use "
            "`text_classification_inputs` or `array_inputs`, or a pipeline from `read_table`.",
            stacklevel=2,
        )


def _rows_of_this_process(batch_size: int) -> slice:
    """Returns this process's share of a batch, or all of it if the shares would be unequal."""
    n_rows, remainder = divmod(batch_size, fastmath.process_count())
    first_row = n_rows * fastmath.process_index()
    return slice(None) if remainder else slice(first_row, first_row + n_rows)


def _token_ids(text: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Returns the int32 ids of UTF-8 bytes, in a temporary file."""
    encodings = (tokenizer.encode(x, add_special_tokens=False) for x in _decoded_pieces(text))
    return spooled_bytes(np.asarray(x.ids, np.int32).tobytes() for x in encodings).view(np.int32)


def _decoded_pieces(text: np.ndarray) -> Iterator[str]:
    """Decodes UTF-8 bytes in long pieces. They end before a space, so that no token is cut."""
    # The text is valid, but the start of the held-out split may cut a character in two.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    rest = ""
    for start in range(0, len(text), _BYTES_AT_ONCE):
        piece = rest + decoder.decode(text[start : start + _BYTES_AT_ONCE].tobytes())
        last_space = piece.rfind(" ")
        end = last_space if last_space > 0 else len(piece)
        yield piece[:end]
        rest = piece[end:]
    yield rest


class _Passes:
    """Windows that start `stride` apart, with a new offset and a new order in each pass."""

    def __init__(self, n_starts: int, stride: int) -> None:
        self._stride, self._n_windows = stride, max(1, n_starts // stride)
        self._n_offsets = n_starts - (self._n_windows - 1) * stride
        self._plan = functools.lru_cache(maxsize=1)(self._offset_and_order)

    def start_of(self, seed: int, i: int) -> int:
        """Returns where window `i` starts, counting from 0 through all passes."""
        n_passes, place = divmod(i, self._n_windows)
        offset, order = self._plan(seed, n_passes)
        return offset + self._stride * order[place]

    def _offset_and_order(self, seed: int, n_passes: int) -> tuple[int, Sequence[int]]:
        offset = np.random.default_rng([seed, n_passes, 1]).integers(self._n_offsets)
        return int(offset), permutation(self._n_windows, seed, n_passes)


class _RandomBatches:
    """An endless stream whose n-th batch depends only on the seed and on n."""

    def __init__(self, draw: Callable[[int, int], Example], seed: int) -> None:
        self._draw, self._seed, self._n_batches = draw, seed, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        self._n_batches += 1
        return self._draw(self._seed, self._n_batches)

    def get_state(self) -> dict[str, int]:
        return {"seed": int(self._seed), "position": self._n_batches}

    def set_state(self, state: dict[str, int]) -> None:
        self._seed, self._n_batches = state["seed"], state["position"]
