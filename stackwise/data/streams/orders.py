"""Seeded orders of examples, whose memory does not grow with their number."""

from collections.abc import Callable, Sequence

import numpy as np

from stackwise.data.streams.digests import digests, split_at, threshold_for
from stackwise.data.streams.positions import Example
from stackwise.data.streams.spooling import LazySequence

_LONGEST_LISTED_ORDER = 2**16


def seed_or_random(seed: int | None) -> int:
    """Returns `seed`, or for None one from NumPy's global generator."""
    return np.random.randint(2**31) if seed is None else seed


def permutation(n: int, *seeds: int) -> Sequence[int]:
    """Returns the numbers below `n`, in a random order. A long order is computed item by item."""
    generator = np.random.default_rng(seeds)
    if n <= _LONGEST_LISTED_ORDER:
        return list(generator.permutation(n).tolist())
    n_half_bits = ((n - 1).bit_length() + 1) // 2
    round_keys = generator.integers(2**63, size=6).tolist()

    def permuted(i: int) -> int:
        # A Feistel network permutes all numbers of `2 * n_half_bits` bits. Applying it until the
        # result is below `n` ("cycle walking") permutes the numbers below `n`.
        while True:
            left, right = divmod(i, 1 << n_half_bits)
            for key in round_keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 % 2**64
                mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93 % 2**64
                left, right = right, left ^ (mixed >> (64 - n_half_bits))
            i = (left << n_half_bits) | right
            if i < n:
                return i

    return LazySequence(n, permuted)


def split(
    examples: Sequence[Example],
    held_out: float = 0.1,
    *,
    seed: int = 0,
    key: Callable[[Example], object] | None = None,
) -> tuple[Sequence[Example], Sequence[Example]]:
    """Returns examples to train on, and the share `held_out` of them, at random, to evaluate on.

    Without a `key`, an example's side depends on its place and on their number, so it suits only
    data that never changes. With one, it depends on `key(example)`, such as a text or a user's id:
    equal keys share a side, and keep it when examples are added or sorted. The share is then
    approximate.

    >>> [len(part) for part in split(range(10), 0.2)]
    [8, 2]
    """
    if key is not None:
        keys = digests((seed, key(example)) for example in examples)
        return split_at(examples, keys, threshold_for(keys, held_out))
    n = len(examples)
    n_held_out = max(1, round(n * held_out))
    if not 0 < held_out < 1 or n_held_out >= n:
        raise ValueError(
            f"Cannot hold out {held_out} of {n} example(s). held_out must lie strictly between 0 "
            "and 1, and leave some to train on."
        )
    order = permutation(n, seed)
    return (
        LazySequence(n - n_held_out, lambda i: examples[order[n_held_out + i]]),
        LazySequence(n_held_out, lambda i: examples[order[i]]),
    )
