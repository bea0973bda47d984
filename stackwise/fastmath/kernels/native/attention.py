"""The native form of `attention`."""

import dataclasses
import math
from collections.abc import Sequence

import numpy

from stackwise.fastmath.backends import active
from stackwise.fastmath.backends.jax.lazy import jnp
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.dot_product import (
    attention,
    attention_scores,
    attention_weights,
    combined_mask,
    weighted_values,
)
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form, or_empty
from stackwise.fastmath.kernels.native.rows import softmax_statistics
from stackwise.fastmath.kernels.noise import hashed_dropout
from stackwise.fastmath.settings import current_precision
from stackwise.fastmath.types import Array, Key
from stackwise.shapes import ShapeDtype


def _suits(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array = None,
    start: Array = None,
    rate: float = 0.0,
    key: Key = None,
) -> bool:
    arrays = queries, keys, values
    if not (are_floats(*arrays) and all(x.ndim == 4 for x in arrays) and numpy.ndim(start) == 0):
        return False
    (batch, n_queries, n_heads, depth), (_, n_keys, n_shared, _) = queries.shape, keys.shape
    scores = batch, n_heads, n_queries, n_keys
    sizes = zip(numpy.shape(mask)[::-1], scores[::-1], strict=False)
    return (
        keys.shape == (batch, n_keys, n_shared, depth)
        and values.shape[:3] == keys.shape[:3]
        and n_heads % n_shared == 0
        and numpy.ndim(mask) <= 4
        and all(size in (1, whole) for size, whole in sizes)
        and isinstance(rate, (int, float))
        and (not rate or math.prod(scores) < 2**32)  # The limit of `hashed_dropout`.
        and current_precision() == "float32"
    )


@native_form(attention, _suits)
def native_attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array = None,
    start: Array = None,
    rate: float = 0.0,
    key: Key = None,
) -> Array:
    """Takes memory linear in the length, and skips the keys that causality hides."""
    return _Attention(rate)(
        queries,
        keys,
        values,
        or_empty(None if mask is None else jnp.array(mask, bool, ndmin=4), bool),
        or_empty(None if start is None else jnp.asarray(start, numpy.int32), numpy.int32),
        or_empty(active().raw_key(key)[:2] if rate else None, numpy.uint32),
    )


@dataclasses.dataclass(frozen=True)
class _Attention(Operation):
    rate: float

    def plain(self, queries: Array, keys: Array, values: Array, *others: Array) -> Sequence[Array]:
        mask, start, key = (x if x.size else None for x in others)
        weights = attention_weights(queries, keys, mask, start)
        y = weighted_values(
            hashed_dropout(weights, self.rate, key) if self.rate else weights, values
        )
        scores, mask = attention_scores(queries, keys), combined_mask(queries, keys, mask, start)
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        return y, softmax_statistics(scores, axis=2)

    def native(self, *arrays: Array) -> Sequence[Array]:
        # A cache has no axis of heads. If one were added on the way here, XLA would copy the cache.
        queries, *shared = arrays[:3]
        shared = [jnp.squeeze(x, 2) if x.shape[2] == 1 else x for x in shared]
        inputs = queries, *shared, *arrays[3:]
        return call("attention", inputs, self.shapes(*arrays), numpy.float64(self.rate))

    def shapes(self, queries: Array, keys: Array, values: Array, *_: Array) -> Sequence[ShapeDtype]:
        batch, length, n_heads, _depth = queries.shape
        y = ShapeDtype((batch, length, n_heads, values.shape[-1]))
        return y, ShapeDtype((batch, n_heads, 2, length))

    def saved(self, *results: Array) -> Sequence[Array]:
        return results

    def gradients(self, is_wanted: Sequence[bool], *arrays: Array) -> Sequence[Array]:
        return call("attention_gradients", arrays, arrays[:3], numpy.float64(self.rate))
