"""Span corruption: hiding random spans of a sequence, for a model to fill in."""

from collections.abc import Iterator

import numpy as np

from stackwise.config import configurable
from stackwise.data.stages.pipelines import Serial, Stage
from stackwise.data.stages.sequences import generate_sequential_chunks
from stackwise.data.streams.positions import (
    Example,
    RandomGenerator,
    StageState,
    Stream,
    mapped,
    random_generator_for,
    run_stateful,
)


def random_spans_noise_mask(
    length: int,
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
    seed1: int | None = None,
    seed2: int | None = None,
    example: object = None,
) -> np.ndarray:
    """Returns booleans `[length]` in which clean and noisy spans alternate, a clean one first.

    `round(length * noise_density)` places are noise, but at least one, and at least one is clean.
    They make `round(n_noisy / mean_noise_span_length)` spans, but at least one, and no more than
    the clean places can separate. Every such mask is equally likely.

    `seed1` fixes the lengths of the noisy spans and `seed2` those of the clean ones. Without seeds
    they come from NumPy's global generator. `example` is ignored.
    """
    return _noise_mask(length, noise_density, mean_noise_span_length, seed1, seed2, np.random)


def _noise_mask(
    length: int,
    noise_density: float,
    mean_noise_span_length: float,
    seed1: int | None,
    seed2: int | None,
    generator: RandomGenerator,
) -> np.ndarray:
    if not 0 <= noise_density <= 1 or mean_noise_span_length < 1:
        raise ValueError(
            "noise_density must be from 0 to 1, and mean_noise_span_length at least 1; got "
            f"{noise_density} and {mean_noise_span_length}."
        )
    if length < 2:
        return np.zeros(length, bool)
    n_noisy = min(max(round(length * noise_density), 1), length - 1)
    n_spans = min(max(round(n_noisy / mean_noise_span_length), 1), length - n_noisy)
    if seed1 is not None:
        generator = np.random.RandomState(seed1)
    noisy_lengths = _random_parts(n_noisy, n_spans, generator)
    if seed2 is not None:
        generator = np.random.RandomState(seed2)
    clean_lengths = _random_parts(length - n_noisy, n_spans, generator)
    alternating_lengths = np.column_stack([clean_lengths, noisy_lengths]).ravel()
    return np.repeat([False, True] * n_spans, alternating_lengths)


def _random_parts(total: int, n_parts: int, generator: RandomGenerator) -> np.ndarray:
    """Returns `n_parts` positive integers that add up to `total`."""
    is_cut = generator.permutation(total - 1) < n_parts - 1
    return np.diff(np.flatnonzero(is_cut) + 1, prepend=0, append=total)


@configurable("trax.data")
def generate_random_noise_mask(
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
    seed1: int | None = None,
    seed2: int | None = None,
) -> Stage:
    """Turns `ids` into `(ids, is_noise)`, with a mask from `random_spans_noise_mask`."""
    options = noise_density, mean_noise_span_length, seed1, seed2

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        return ((ids, _noise_mask(len(ids), *options, state["generator"])) for ids in source)

    def add_masks(stream: Stream) -> Iterator[Example]:
        source = iter(stream)
        state = {"generator": random_generator_for(source)}
        return run_stateful(run, source, kind="noise masks", state=state)

    return add_masks


@configurable("trax.data")
def consume_noise_mask(vocab_size: int = 32100) -> Stage:
    """Turns `(ids, is_noise)` into the `(inputs, targets)` of span corruption.

    The inputs have a sentinel in place of each noisy span, and the targets in place of each clean
    one. Sentinels count down from `vocab_size - 1`.
    """

    def with_sentinels(ids: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
        starts_span = is_hidden & ~np.pad(is_hidden, (1, 0))[:-1]
        replaced = np.where(starts_span, vocab_size - np.cumsum(starts_span), ids)
        return np.asarray(replaced[starts_span | ~is_hidden])

    def corrupted(example: Example) -> Example:
        ids, mask = example
        is_noise = np.asarray(mask, bool)
        return with_sentinels(ids, is_noise), with_sentinels(ids, ~is_noise)

    return lambda stream: mapped(corrupted, stream)


@configurable("trax.data")
def MLM(
    vocab_size: int | None = None,
    max_length: int | None = None,
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
) -> Stage:
    """Cuts sequences into chunks, and hides random spans of each as `consume_noise_mask` does."""
    if vocab_size is None:
        raise ValueError("MLM needs vocab_size, from whose end it takes the sentinels.")
    return Serial(
        generate_sequential_chunks(max_length),
        generate_random_noise_mask(noise_density, mean_noise_span_length),
        consume_noise_mask(vocab_size),
    )
