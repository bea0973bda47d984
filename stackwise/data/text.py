"""Plain text as training data. Tokens are the text's UTF-8 bytes, so there are 256 of them."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np

from stackwise import fastmath
from stackwise._text_files import decode_text
from stackwise.config import configurable
from stackwise.data.inputs import Inputs
from stackwise.data.positions import Example


@configurable("trax.data")
def text_inputs(
    path: str | os.PathLike[str] | None = None,
    *,
    length: int = 64,
    batch_size: int = 16,
    held_out: float = 0.1,
    max_eval_batches: int = 200,
    seed: int | None = None,
) -> Inputs:
    """Returns batches `(ids, ids, weights)` of `[batch_size, length]`, for a language model.

    Training windows start at random places, and the stream can resume where a checkpoint left it.
    Of several processes, each takes its own rows. The evaluation stream is a list of evenly spaced
    windows that cover the held-out text.

    Args:
        path: A text file, which is read whole: UTF-8, or UTF-16 or UTF-32 with a byte-order mark.
            Lines end in `\\n` afterwards. By default, the Python reference manual that comes with
            the standard library, without its tables.
        length: The number of bytes in a window.
        batch_size: The number of windows in a batch.
        held_out: The share of the text, at its end, that is kept for evaluation.
        max_eval_batches: If covering the held-out text takes more batches, windows leave gaps.
        seed: Chooses the training windows; by default it comes from NumPy's global generator.
    """

    def as_batch(windows: np.ndarray) -> Example:
        return windows, windows, np.ones(windows.shape, np.float32)

    return _windows(path, length, batch_size, held_out, max_eval_batches, seed, as_batch)


@configurable("trax.data")
def text_pair_inputs(
    path: str | os.PathLike[str] | None = None,
    *,
    length: int = 64,
    batch_size: int = 32,
    held_out: float = 0.1,
    max_eval_batches: int = 200,
    seed: int | None = None,
) -> Inputs:
    """Returns batches `(first, second)`, in which each row of `second` continues that of `first`.

    They suit a Siamese model with `TripletLoss`. The arguments are those of `text_inputs`.
    """

    def as_batch(windows: np.ndarray) -> Example:
        return windows[:, :length], windows[:, length:]

    return _windows(path, 2 * length, batch_size, held_out, max_eval_batches, seed, as_batch)


def _windows(
    path: str | os.PathLike[str] | None,
    length: int,
    batch_size: int,
    held_out: float,
    max_eval_batches: int,
    seed: int | None,
    as_batch: Callable[[np.ndarray], Example],
) -> Inputs:
    sizes = {"length": length, "batch_size": batch_size, "max_eval_batches": max_eval_batches}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")
    if not 0 < held_out < 1:
        raise ValueError(f"held_out must lie strictly between 0 and 1; got {held_out}.")
    text = np.frombuffer(_read(path).encode(), np.uint8)
    training, evaluation = np.split(text, [int(len(text) * (1 - held_out))])
    if min(len(training), len(evaluation)) < length:
        n_needed = math.ceil(length / min(held_out, 1 - held_out))
        raise ValueError(
            f"{path or 'The text'} has {len(text)} bytes, but training and evaluating on windows "
            f"of {length} takes {n_needed}. Use a longer text, or shorter windows."
        )

    n_own, remainder = divmod(batch_size, fastmath.process_count())
    first_row = n_own * fastmath.process_index()
    share = slice(None) if remainder else slice(first_row, first_row + n_own)

    def batch_at(part: np.ndarray, starts: np.ndarray) -> Example:
        return as_batch(part[starts[:, None] + np.arange(length)].astype(np.int32))

    def draw(generator: np.random.Generator) -> Example:
        return batch_at(
            training, generator.integers(len(training) - length + 1, size=batch_size)[share]
        )

    n_batches = min(max_eval_batches, math.ceil(len(evaluation) / length / batch_size))
    starts = np.linspace(0, len(evaluation) - length, n_batches * batch_size).astype(np.int64)
    # A batch takes its windows from all over the text, since neighbours make poor negatives.
    evaluation_batches = [batch_at(evaluation, starts[i::n_batches]) for i in range(n_batches)]
    seed = np.random.randint(2**31) if seed is None else seed
    return Inputs(lambda _: _RandomBatches(draw, seed), lambda _: evaluation_batches)


def _read(path: str | os.PathLike[str] | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # Some topics are the same text under two names, which must not be held out and trained on.
        manual = "\n".join(dict.fromkeys(topics.values()))
        # Once a small model starts one of the manual's ASCII tables, it samples nothing else.
        return re.sub(r"(?m)^ *[|+].*[|+]\n", "", manual)
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise FileNotFoundError(f"{file} {problem}. Give the path of one text file.")
    return decode_text(file.read_bytes(), str(file))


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
