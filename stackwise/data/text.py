"""Plain text as training data. Tokens are the text's UTF-8 bytes, or those of a tokenizer."""

import codecs
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.bpe import Tokenizer, tokenizer_from, train_tokenizer
from stackwise.data.file_inputs import FileInputs
from stackwise.data.readers.text_files import text_pieces
from stackwise.data.streams.positions import Example
from stackwise.data.streams.spooling import LazySequence, spooled_bytes

_BYTES_AT_ONCE = 2**16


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
    tokenizer: Any = None,
    next_token: bool = False,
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
    """
    if vocab_size is not None and tokenizer is not None:
        raise ValueError("Give vocab_size, which trains a tokenizer, or a tokenizer; not both.")

    def as_batch(windows: np.ndarray) -> Example:
        targets = windows[:, -length:]
        return windows[:, :length], targets, np.ones(targets.shape, np.float32)

    _require_sizes(length=length, batch_size=batch_size, max_eval_batches=max_eval_batches)
    text = _Text(path, held_out)
    if vocab_size is not None or tokenizer is not None:
        text.tokenize(tokenizer, vocab_size or 0)
    return text.windows(length + next_token, batch_size, max_eval_batches, seed, as_batch)


@configurable("trax.data")
def text_pair_inputs(
    path: str | os.PathLike[str] | None = None,
    *,
    length: int = 64,
    batch_size: int = 32,
    held_out: float = 0.1,
    max_eval_batches: int = 200,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(first, second)`, in which each row of `second` continues that of `first`.

    They suit a Siamese model with `TripletLoss`. The arguments are those of `text_inputs`.
    """

    def as_batch(windows: np.ndarray) -> Example:
        return windows[:, :length], windows[:, length:]

    _require_sizes(length=length, batch_size=batch_size, max_eval_batches=max_eval_batches)
    return _Text(path, held_out).windows(2 * length, batch_size, max_eval_batches, seed, as_batch)


def _require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")


class _Text:
    """The tokens to train on and those to evaluate on, in temporary files."""

    def __init__(self, path: str | os.PathLike[str] | None, held_out: float) -> None:
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must lie strictly between 0 and 1; got {held_out}.")
        self._name, self._held_out = path or "The text", held_out
        self._tokenizer: Tokenizer | None = None
        self._files = run_files.current_files()
        self._trains = self._files.purpose == "training"
        text = spooled_bytes(piece.encode() for piece in text_pieces(path))
        self._parts = np.split(text, [int(len(text) * (1 - held_out)) * self._trains])

    def tokenize(self, given: Any, vocab_size: int) -> None:
        def new_tokenizer() -> Any:
            tokenizer = given or train_tokenizer(_decoded(self._parts[0]), vocab_size)
            return json.loads(tokenizer.to_str())

        self._tokenizer = tokenizer_from(self._files.kept(run_files.TOKENIZER, new_tokenizer))

        def ids(piece: str) -> bytes:
            assert self._tokenizer is not None
            encoding = self._tokenizer.encode(piece, add_special_tokens=False)
            return np.asarray(encoding.ids, np.int32).tobytes()

        self._parts = [spooled_bytes(map(ids, _decoded(x))).view(np.int32) for x in self._parts]

    def windows(
        self,
        length: int,
        batch_size: int,
        max_eval_batches: int,
        seed: int | None,
        as_batch: Callable[[np.ndarray], Example],
    ) -> FileInputs:
        training, evaluation = self._parts
        if len(evaluation) < length or (self._trains and len(training) < length):
            least_share = min(self._held_out, 1 - self._held_out) if self._trains else 1
            raise ValueError(
                f"{self._name} has {len(training) + len(evaluation)} "
                f"{'tokens' if self._tokenizer else 'bytes'}, but training and evaluating on "
                f"windows of {length} takes {math.ceil(length / least_share)}. Use a longer text, "
                "or shorter windows."
            )
        n_own, remainder = divmod(batch_size, fastmath.process_count())
        first_row = n_own * fastmath.process_index()
        share = slice(None) if remainder else slice(first_row, first_row + n_own)

        def batch_at(part: np.ndarray, starts: np.ndarray) -> Example:
            return as_batch(part[starts[:, None] + np.arange(length)].astype(np.int32))

        def draw(generator: np.random.Generator) -> Example:
            starts = generator.integers(len(training) - length + 1, size=batch_size)
            return batch_at(training, starts[share])

        n = math.ceil(len(evaluation) / length / batch_size)
        n = min(n, max_eval_batches) if self._trains else n
        starts = np.linspace(0, len(evaluation) - length, n * batch_size).astype(np.int64)
        # A batch takes its windows from all over the text, since neighbours make poor negatives.
        batches = LazySequence(n, lambda i: batch_at(evaluation, starts[i::n]))
        order = np.random.randint(2**31) if seed is None else seed
        return FileInputs(
            lambda _: _RandomBatches(draw, order), batches, self._files, self._tokenizer
        )


def _decoded(text: np.ndarray) -> Iterator[str]:
    """Yields long pieces, which end before a space where they can, so that no token is cut."""
    # Where the held-out part begins, a character may be cut.
    decoder, rest = codecs.getincrementaldecoder("utf-8")("ignore"), ""
    for start in range(0, len(text), _BYTES_AT_ONCE):
        piece = rest + decoder.decode(text[start : start + _BYTES_AT_ONCE].tobytes())
        end = piece.rfind(" ", 1) % (len(piece) + 1)
        rest = piece[end:]
        yield piece[:end]
    yield rest


class _RandomBatches:
    """An endless stream whose n-th batch depends only on the seed and on n."""

    def __init__(self, draw: Callable[[np.random.Generator], Example], seed: int) -> None:
        self._draw, self._seed, self._position = draw, seed, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        self._position += 1
        return self._draw(np.random.default_rng([self._seed, self._position]))

    def get_state(self) -> dict[str, int]:
        return {"seed": int(self._seed), "position": self._position}

    def set_state(self, state: dict[str, int]) -> None:
        self._seed, self._position = state["seed"], state["position"]
