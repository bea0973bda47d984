"""Attention in which each chunk of queries sees only nearby chunks of keys."""

import math

from stackwise import fastmath
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Key

_FORBIDDEN = 1e9  # Subtracted from the score of a key that the query may not see.
_LAST_RESORT = 1e5  # Subtracted from the score of a key that counts only if there is no other.


def length_normalized(x: Array, epsilon: float = 1e-6) -> Array:
    """Computes `x / sqrt(mean(x**2) + epsilon)` over the last axis."""
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def look_adjacent(x: Array, n_chunks_before: int, n_chunks_after: int, *, axis: int = 0) -> Array:
    """Joins each chunk in `[n_chunks, chunk_len, ...]` with its neighbours, wrapping at the ends.

    >>> look_adjacent(np.reshape(np.arange(6), (3, 2)), 1, 0).tolist()
    [[4, 5, 0, 1], [0, 1, 2, 3], [2, 3, 4, 5]]
    """
    shifts = range(n_chunks_before, -n_chunks_after - 1, -1)
    return np.concatenate([np.roll(x, n, axis) if n else x for n in shifts], axis + 1)


def mask_self_attention(
    dots: Array,
    q_info: Array,
    kv_info: Array,
    causal: bool = True,
    exclude_self: bool = True,
    masked: bool = False,
) -> Array:
    """Lowers the scores `dots` of the keys that a query is not to see.

    Args:
        dots: `[..., n_queries, n_keys]`.
        q_info: The positions of the queries, `[..., n_queries, 1]`.
        kv_info: The positions of the keys, `[..., 1, n_keys]`.
        causal: Whether to hide later positions.
        exclude_self: Whether a position sees itself only if it may see nothing else.
        masked: Whether to hide the keys whose position is negative, which marks padding.
    """
    if causal:
        dots = np.where(q_info < kv_info, dots - _FORBIDDEN, dots)
    if exclude_self:
        dots = np.where(q_info == kv_info, dots - _LAST_RESORT, dots)
    if masked:
        dots = np.where(kv_info < 0, dots - _FORBIDDEN, dots)
    return dots


def apply_broadcasted_dropout(vecs: Array, dropout_rate: float, rng: Key | None) -> Array:
    """Applies dropout that zeroes the same features in every vector."""
    return _dropout(vecs, dropout_rate, rng, n_own_axes=1)


def attend(
    q: Array,
    k: Array = None,
    v: Array = None,
    q_chunk_len: int | None = None,
    kv_chunk_len: int | None = None,
    n_chunks_before: int = 0,
    n_chunks_after: int = 0,
    mask_fn: Function | None = None,
    q_info: Array = None,
    kv_info: Array = None,
    dropout: float = 0.0,
    rng: Key | None = None,
) -> tuple[Array, Array]:
    """Computes `softmax(q @ k.T / sqrt(depth)) @ v`, chunk by chunk.

    Args:
        q: `[..., n_queries, depth]`.
        k: `[..., n_keys, depth]`; by default `length_normalized(q)`.
        v: `[..., n_keys, d_value]`.
        q_chunk_len: The number of queries in a chunk; None makes one chunk. The last may be short.
        kv_chunk_len: The number of keys in a chunk; by default `q_chunk_len`.
        n_chunks_before: How many chunks of keys before its own a query sees; see `look_adjacent`.
        n_chunks_after: How many after its own.
        mask_fn: Called like `mask_self_attention`, with the first three arguments.
        q_info: What `mask_fn` is told of each query, `[..., n_queries]`; by default its position.
        kv_info: The same for the keys.
        dropout: The rate of dropout on the softmax's result, which is the same in every chunk.
        rng: The key for that dropout.

    Returns:
        The results `[..., n_queries, d_value]`, which are zeros for a query that may see no key,
        and the logarithms of the softmax's denominators, `[..., n_queries]`.
    """
    if v is None:
        raise ValueError("`attend` needs the values `v`.")
    *leading, n_queries, depth = q.shape
    n_keys = v.shape[-2]
    q_info = np.arange(n_queries) if q_info is None else q_info
    if kv_info is None:
        kv_info = q_info if k is None else np.arange(n_keys)
    k = length_normalized(q) if k is None else k
    query_size, key_size = q_chunk_len or n_queries, kv_chunk_len or q_chunk_len or n_keys

    def windows(x: Array) -> Array:
        """Maps `[..., n_keys, d]` to what each chunk sees, `[..., n_chunks, window, d]`."""
        chunks = _in_chunks(x, key_size)
        return look_adjacent(chunks, n_chunks_before, n_chunks_after, axis=len(chunks.shape) - 3)

    def transposed_windows(x: Array) -> Array:
        return np.swapaxes(windows(x), -1, -2)

    dots = kernels.matmul(_in_chunks(q, query_size), transposed_windows(k / math.sqrt(depth)))
    if mask_fn is not None:
        q_info_chunks = _in_chunks(q_info[..., None], query_size)
        dots = mask_fn(dots, q_info_chunks, transposed_windows(kv_info[..., None]))
    if n_keys % key_size:  # The last chunk of keys is padded.
        is_padding = transposed_windows(np.ones((n_keys, 1), np.int32)) == 0
        dots = np.where(is_padding, dots - _FORBIDDEN, dots)

    log_totals = fastmath.logsumexp(dots, axis=-1, keepdims=True)
    weights = _dropout(kernels.softmax(dots), dropout, rng, n_own_axes=2)
    results = kernels.matmul(weights, windows(v))
    results = np.where(log_totals < -_FORBIDDEN / 2, np.zeros_like(results), results)
    return (
        np.reshape(results, (*leading, -1, v.shape[-1]))[..., :n_queries, :],
        np.reshape(log_totals, (*leading, -1))[..., :n_queries],
    )


def _in_chunks(x: Array, size: int) -> Array:
    """Maps `[..., length, depth]` to `[..., n_chunks, size, depth]`, padding with zeros."""
    *leading, length, depth = x.shape
    if length % size:
        x = np.pad(x, [(0, 0)] * len(leading) + [(0, -length % size), (0, 0)])
    return np.reshape(x, (*leading, -1, size, depth))


def _dropout(x: Array, rate: float, rng: Key | None, n_own_axes: int) -> Array:
    """Applies dropout that is the same along all but the last `n_own_axes` axes."""
    if not rate:
        return x
    if rng is None:
        raise ValueError("Dropout needs a random key; pass `rng`.")
    return kernels.dropout(x, rate, rng, tuple(range(len(x.shape) - n_own_axes)))
