"""Tasks whose endless batches are made up, from NumPy's and Python's global generators."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import gin
import numpy as np
from numpy.typing import DTypeLike

from stackwise.config import configurable
from stackwise.data.inputs import Inputs
from stackwise.data.stages.batching import pad_to_max_dims
from stackwise.data.streams.positions import Example, Position


class _RandomStream:
    """The endless results of `draw`, whose position is the state of the global generators."""

    def __init__(self, draw: Callable[[], Example]) -> None:
        self._draw = draw

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        return self._draw()

    def get_state(self) -> Position:
        return {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}

    def set_state(self, state: Position) -> None:
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])


@configurable("trax.data")
def random_inputs(
    input_shape: Sequence[int] = gin.REQUIRED,
    input_dtype: DTypeLike = np.int32,
    input_range: tuple[float, float] = (0, 255),
    output_shape: Sequence[int] = gin.REQUIRED,
    output_dtype: DTypeLike = np.int32,
    output_range: tuple[float, float] = (0, 9),
) -> Inputs:
    """Batches `(inputs, targets)` of uniform noise. The shapes include the batch axis.

    If the inputs are integers, so are all draws, and a range includes both its ends. Otherwise
    they are real numbers below the upper end, which are then converted to their dtype.
    """

    def noise(shape: Sequence[int], dtype: DTypeLike, limits: tuple[float, float]) -> np.ndarray:
        low, high = limits
        if np.issubdtype(input_dtype, np.integer):
            return np.random.randint(int(low), int(high) + 1, shape).astype(dtype)
        return np.random.uniform(low, high, shape).astype(dtype)

    def draw_batch() -> Example:
        inputs = noise(input_shape, input_dtype, input_range)
        return inputs, noise(output_shape, output_dtype, output_range)

    return Inputs(lambda _: _RandomStream(draw_batch))


@configurable("trax.data")
def sequence_copy_inputs(
    vocab_size: int = gin.REQUIRED,
    batch_size: int = gin.REQUIRED,
    train_length: int = gin.REQUIRED,
    eval_min_length: int = gin.REQUIRED,
    eval_max_length: int = gin.REQUIRED,
    reverse: bool = False,
    pad_to_multiple: int = 32,
) -> Inputs:
    """Batches `(ids, ids, weights)` in which a language model must repeat a word: `0 w 0 w`.

    The word's ids are from 1 to `vocab_size - 2`, and only its second copy, which `reverse` turns
    round, has weight. Its length is below `train_length`; in evaluation it is from
    `eval_min_length` to below `eval_max_length`, unless the two are equal.
    """

    def copy(words: np.ndarray) -> Example:
        zeros = np.zeros((batch_size, 1), words.dtype)
        ids = np.hstack([zeros, words, zeros, words[:, ::-1] if reverse else words])
        return ids, ids, np.hstack([zeros, 0 * words, zeros, np.ones(words.shape)])

    train_lengths, eval_lengths = range(1, train_length), range(eval_min_length, eval_max_length)
    if eval_min_length == eval_max_length:
        eval_lengths = range(eval_min_length, eval_min_length + 1)
    return _copy_task(copy, vocab_size, batch_size, train_lengths, eval_lengths, pad_to_multiple)


@configurable("trax.data")
def simple_sequence_copy_inputs(
    vocab_size: int = gin.REQUIRED,
    batch_size: int = gin.REQUIRED,
    train_length: int = gin.REQUIRED,
    eval_min_length: int = gin.REQUIRED,
    eval_max_length: int = gin.REQUIRED,
    pad_to_multiple: int = 32,
) -> Inputs:
    """Batches `(w, w, weights)`, for a model that must copy its input.

    The ids are from 1 to `vocab_size - 2`. The length is at most `train_length`; in evaluation it
    is from `eval_min_length` to `eval_max_length`, both included.
    """

    def copy(words: np.ndarray) -> Example:
        return words, words, np.ones(words.shape)

    train_lengths = range(1, train_length + 1)
    eval_lengths = range(eval_min_length, eval_max_length + 1)
    return _copy_task(copy, vocab_size, batch_size, train_lengths, eval_lengths, pad_to_multiple)


def _copy_task(
    as_batch: Callable[[np.ndarray], Example],
    vocab_size: int,
    batch_size: int,
    train_lengths: range,
    eval_lengths: range,
    pad_to_multiple: int,
) -> Inputs:
    """Returns the batches `as_batch(words)`, for random words `[batch_size, length]`."""
    if vocab_size < 3:
        raise ValueError(f"vocab_size must be at least 3; got {vocab_size}.")
    if not train_lengths:
        raise ValueError("train_length leaves no room for a word. Make it larger.")
    if not eval_lengths:
        raise ValueError("eval_min_length must not exceed eval_max_length.")

    def draw_batch(lengths: range) -> Example:
        words = np.random.randint(1, vocab_size - 1, (batch_size, random.choice(lengths)))
        return tuple(_pad_and_stack(rows, pad_to_multiple) for rows in as_batch(words))

    return Inputs(
        lambda _: _RandomStream(lambda: draw_batch(train_lengths)),
        lambda _: _RandomStream(lambda: draw_batch(eval_lengths)),
    )


@configurable("trax.data")
def addition_input_stream(
    vocab_size: int = gin.REQUIRED,
    batch_size: int = gin.REQUIRED,
    min_length: int = gin.REQUIRED,
    max_length: int = gin.REQUIRED,
    pad_to_multiple: int = 32,
    encdec: bool = False,
) -> Iterator[Example]:
    """Batches `(ids, ids, weights)` of `= a + b = sum`, in which only the sum has weight.

    With `encdec`, they are `(a + b, sum, weights)`. Numbers are in base `vocab_size - 3`, lowest
    digit first, and digit `d` has the id `d + 1`. `+` is `base + 1`, and `=` is `base + 2`.
    `a` has at least `(min_length - 1) // 2` digits, and `a + b` at most `max_length` ids.
    """
    if vocab_size < 5 or not 3 <= min_length <= max_length:
        raise ValueError(
            "Addition needs vocab_size >= 5 and 3 <= min_length <= max_length; got "
            f"{vocab_size}, {min_length} and {max_length}."
        )
    base = vocab_size - 3
    plus, equals = base + 1, base + 2
    fewest_digits = (min_length - 1) // 2

    def draw_example() -> Example:
        n_first = np.random.randint(fewest_digits, (max_length + fewest_digits + 1) // 2)
        n_second = np.random.randint(1, max_length - n_first)
        a, b = (random_number_lower_endian(n, base) for n in (n_first, n_second))
        total = lower_endian_to_number(a, base) + lower_endian_to_number(b, base)
        question = [*np.add(a, 1), plus, *np.add(b, 1)]
        answer = [*np.add(number_to_lower_endian(total, base), 1)]
        if encdec:
            return question, answer, [1] * len(answer)
        ids = [equals, *question, equals, *answer]
        return ids, ids, [0] * (len(ids) - len(answer)) + [1] * len(answer)

    def draw_batch() -> Example:
        examples = [draw_example() for _ in range(batch_size)]
        return tuple(_pad_and_stack(rows, pad_to_multiple) for rows in zip(*examples, strict=True))

    return _RandomStream(draw_batch)


@configurable("trax.data")
def addition_inputs(
    vocab_size: int = gin.REQUIRED,
    batch_size: int = gin.REQUIRED,
    train_length: int = gin.REQUIRED,
    eval_min_length: int = gin.REQUIRED,
    eval_max_length: int = gin.REQUIRED,
    pad_to_multiple: int = 32,
    encdec: bool = False,
) -> Inputs:
    """The batches of `addition_input_stream`; training has the lengths 3 to `train_length`."""

    def batches(shortest: int, longest: int) -> Iterator[Example]:
        return addition_input_stream(
            vocab_size, batch_size, shortest, longest, pad_to_multiple, encdec
        )

    return Inputs(
        lambda _: batches(3, train_length), lambda _: batches(eval_min_length, eval_max_length)
    )


def lower_endian_to_number(l: Sequence[int], base: int) -> int:  # noqa: E741
    """Returns the number whose digits, lowest first, are `l`."""
    return sum(int(digit) * int(base) ** place for place, digit in enumerate(l))


def number_to_lower_endian(n: int, base: int) -> list[int]:
    """Returns the digits of `n`, lowest first."""
    if n < 0 or base < 2:
        raise ValueError(f"Digits need n >= 0 and base >= 2; got {n} and {base}.")
    digits = []
    while n >= base:
        n, digit = divmod(n, base)
        digits.append(digit)
    return [*digits, n]


def random_number_lower_endian(length: int, base: int) -> list[int]:
    """Returns `length` random digits, lowest first. The highest is not 0, unless it is alone."""
    lower_digits = [np.random.randint(base) for _ in range(length - 1)]
    return [*lower_digits, np.random.randint(0 if length == 1 else 1, base)]


@configurable("trax.data")
def sine_inputs(
    batch_size: int = gin.REQUIRED,
    length: int = gin.REQUIRED,
    max_phase: float = 2 * math.pi,
    min_period: float = 0.1,
    max_period: float = 10.0,
) -> Inputs:
    """Batches `(series, actions, series, weights)` of `[batch_size, length]`; actions are 0.

    A series is `sin((t - phase) / period)`, with a uniform phase and a log-uniform period.
    """

    def draw_batch() -> Example:
        lows, highs = (0, math.log(min_period)), (max_phase, math.log(max_period))
        phases, log_periods = np.hsplit(np.random.uniform(lows, highs, (batch_size, 2)), 2)
        series = np.sin((np.arange(length) - phases) / np.exp(log_periods))
        return series, np.zeros(series.shape, np.int32), series, np.ones(series.shape)

    return Inputs(lambda _: _RandomStream(draw_batch))


def _pad_and_stack(rows: Sequence[np.ndarray], multiple: int) -> np.ndarray:
    return pad_to_max_dims(rows, multiple, strict_pad_on_len=True)
