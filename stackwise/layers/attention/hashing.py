"""Locality-sensitive hashing: vectors that point the same way tend to share a bucket."""

import math
from collections.abc import Sequence

from stackwise import fastmath
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key

_MOST_BUCKETS_PER_FACTOR = 128


def hash_vecs(
    vecs: Array, n_buckets_in: int | Sequence[int], n_hashes: int, rng: Key
) -> tuple[Array, int]:
    """Puts each vector in the bucket `argmax([x @ r, -x @ r])`, for `n_hashes` random matrices `r`.

    Args:
        vecs: `[..., length, depth]`.
        n_buckets_in: An even number of buckets. A list of even numbers hashes once for each, which
            gives as many buckets as their product for the cost of their sum.
        n_hashes: The number of rounds.
        rng: The key that the matrices are drawn from.

    Returns:
        The buckets `[..., n_hashes, length]`, and how many there are in a round.
    """
    factors = bucket_factors(n_buckets_in)
    vecs = fastmath.stop_gradient(vecs)[..., None, :, :]
    buckets = np.zeros((), np.int32)
    for factor, key in zip(factors, fastmath.random.split(rng, len(factors)), strict=True):
        directions = fastmath.random.normal(key, (n_hashes, vecs.shape[-1], factor // 2))
        scores = np.matmul(vecs, directions)
        nearest = np.argmax(np.concatenate([scores, -scores], axis=-1), axis=-1)
        buckets = buckets * factor + nearest.astype(np.int32)
    return buckets, math.prod(factors)


def bucket_factors(n_buckets: int | Sequence[int]) -> tuple[int, ...]:
    """Returns `n_buckets` as a tuple of factors, and refuses any that is not even and positive."""
    factors = tuple(n_buckets) if isinstance(n_buckets, Sequence) else (n_buckets,)
    if not factors or any(factor < 2 or factor % 2 for factor in factors):
        raise ArgumentError(
            f"n_buckets must be an even number, or a list of them; got {n_buckets!r}."
        )
    return factors


def default_bucket_factors(length: int, chunk_len: int) -> tuple[int, ...]:
    """Returns factors for about two buckets per chunk, each small enough to be cheap."""
    factors, rest = [], 2 * max(1, length // chunk_len)
    while rest > _MOST_BUCKETS_PER_FACTOR:
        factors.append(32)
        rest = rest // 64 * 2  # Divides by 32, and rounds down to an even number.
    return (*factors, rest)
