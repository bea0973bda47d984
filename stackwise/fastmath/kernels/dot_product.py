"""Dot-product attention in several heads."""

import math

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.activations import softmax
from stackwise.fastmath.kernels.noise import dropout
from stackwise.fastmath.kernels.products import matmul
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.types import Array, Key


@kernel
def attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array = None,
    start: Array = None,
    rate: float = 0.0,
    key: Key = None,
) -> Array:
    """Computes `softmax(q @ k.T / sqrt(depth)) @ v` in each head, over the keys that a query sees.

    Args:
        queries: `[..., n_queries, n_heads, depth]`.
        keys: `[..., n_keys, n_shared, depth]`. Each head serves `n_heads / n_shared` consecutive
            heads of queries.
        values: `[..., n_keys, n_shared, value_depth]`.
        mask: Booleans that broadcast to `[..., n_heads, n_queries, n_keys]`; false hides a key.
        start: Makes attention causal: query `i` sees only the keys up to `start + i`.
        rate: That of dropout on the result of the softmax.
        key: The random key for that.

    Returns:
        `[..., n_queries, n_heads, value_depth]`. A query that sees no key gets zeros.
    """
    weights = attention_weights(queries, keys, mask, start)
    return weighted_values(dropout(weights, rate, key) if rate else weights, values)


def attention_weights(queries: Array, keys: Array, mask: Array, start: Array) -> Array:
    """Returns the result of the softmax in `attention`: `[..., n_heads, n_queries, n_keys]`."""
    scores, mask = attention_scores(queries, keys), combined_mask(queries, keys, mask, start)
    if mask is None:
        return softmax(scores)
    weights = softmax(np.where(mask, scores, -1e9))
    return np.where(np.any(mask, axis=-1, keepdims=True), weights, 0.0)


def attention_scores(queries: Array, keys: Array) -> Array:
    """Returns `q @ k.T / sqrt(depth)`: `[..., n_heads, n_queries, n_keys]`."""
    by_column = np.swapaxes(np.swapaxes(keys, -3, -2), -1, -2)
    return _by_group(np.swapaxes(queries, -3, -2), by_column) / math.sqrt(queries.shape[-1])


def combined_mask(queries: Array, keys: Array, mask: Array, start: Array) -> Array:
    """Returns booleans that tell which keys each query sees, or None if it sees all."""
    if start is None:
        return mask
    is_earlier = start + np.arange(queries.shape[-3])[:, None] >= np.arange(keys.shape[-3])
    return is_earlier if mask is None else np.logical_and(mask, is_earlier)


def weighted_values(weights: Array, values: Array) -> Array:
    """Returns the result of `attention`, given its weights."""
    return np.swapaxes(_by_group(weights, np.swapaxes(values, -3, -2)), -3, -2)


def _by_group(own: Array, shared: Array) -> Array:
    """Multiplies `[..., n_heads, rows, k]` by `[..., n_shared, k, n]`, without repeating that."""
    *batch, n_heads, n_rows, depth = own.shape
    n_shared = shared.shape[-3]
    if n_heads == n_shared:
        return matmul(own, shared)
    y = matmul(np.reshape(own, (*batch, n_shared, n_heads // n_shared * n_rows, depth)), shared)
    return np.reshape(y, (*y.shape[:-3], n_heads, n_rows, y.shape[-1]))
