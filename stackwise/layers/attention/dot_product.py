"""Scaled dot-product attention: the part of attention that has no weights.

Each layer computes `softmax(q @ k.T / sqrt(depth)) @ v` over the keys that a query may see, and
gives zeros for a query that may see none. In training, `dropout` applies to the softmax's result.
In 'viz' mode, that result is kept as the layer's state.
"""

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.attention.heads import heads_as_rows, in_heads, rows_as_heads
from stackwise.layers.attention.limits import enforce_limit
from stackwise.validation import require_dropout_rate


class _DotProduct(Layer):
    """The base of these layers, which holds the dropout rate and the mode."""

    def __init__(self, n_in: int, n_out: int, dropout: float, mode: Mode) -> None:
        super().__init__(n_in, n_out)
        self._dropout = require_dropout_rate("dropout", dropout)
        self.mode = checked_mode(mode)

    def _attend(
        self, q: Array, k: Array, v: Array, *, mask: Array = None, start: Array = None
    ) -> Array:
        """Is `kernels.attention`, on queries, keys and values of `[..., length, heads, depth]`."""
        if self.mode == "viz":
            self.state = self._as_shown(kernels.attention_weights(q, k, mask, start))
        rate = self._dropout if self.mode == "train" else 0.0
        return kernels.attention(q, k, v, mask, start, rate, self.rng if rate else None)

    def _as_shown(self, weights: Array) -> Array:
        """Maps `[..., heads, n_queries, n_keys]` to the state of 'viz' mode."""
        return weights


@configurable("trax.layers")
class DotProductAttention(_DotProduct):
    """Attention in one head, from `(queries, keys, values, mask)` to `[..., n_queries, depth]`.

    The mask broadcasts to `[..., n_queries, n_keys]`, and is true where a query may look.
    """

    traits = STOCK.replace(state="cache")

    def __init__(self, dropout: float = 0.0, mode: Mode = "train") -> None:
        super().__init__(n_in=4, n_out=1, dropout=dropout, mode=mode)

    def forward(self, inputs: Tree) -> Array:
        *arrays, mask = inputs
        mask = np.expand_dims(np.atleast_2d(mask != 0), -3)
        return np.squeeze(self._attend(*(rows_as_heads(x, 1) for x in arrays), mask=mask), -2)

    def _as_shown(self, weights: Array) -> Array:
        return heads_as_rows(weights)


@configurable("trax.layers")
class PureAttention(_DotProduct):
    """Attention in `n_heads` heads, from `(queries, keys, values, mask)` to `(result, mask)`.

    The arrays are `[batch, length, depth]`; the mask is `[batch, 1, n_queries or 1, n_keys]`.
    """

    traits = STOCK.replace(state="cache")

    def __init__(self, n_heads: int = 1, dropout: float = 0.0, mode: Mode = "train") -> None:
        super().__init__(n_in=4, n_out=2, dropout=dropout, mode=mode)
        self._n_heads = n_heads
        declare(self, weights_assume=f"n_heads = {n_heads}")

    def forward(self, inputs: Tree) -> Tree:
        *arrays, mask = inputs
        if len(mask.shape) != 4:  # Another rank could broadcast examples against heads.
            raise ValueError(
                f"The mask must be [batch, 1, n_queries or 1, n_keys]; got {mask.shape}. "
                "`PaddingMask` makes one from token ids."
            )
        y = self._attend(*(in_heads(x, self._n_heads) for x in arrays), mask=mask != 0)
        return np.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3])), mask


@configurable("trax.layers", denylist=["mode"])
class DotProductCausalAttention(_DotProduct):
    """Attention in one head, in which a position sees itself and earlier ones.

    It maps `(queries, keys, values)`, each `[batch, length, depth]`, to `[batch, length, depth]`.
    In predict mode each call continues the sequence. The state is then `(keys, values, length so
    far)`, with room for `max_inference_length` positions; going beyond that raises an error, or
    gives NaN under `jit`.
    """

    traits = STOCK.replace(state="cache", has_sized_cache=True, can_rewind=True)
    max_positions = None  # Its cache can be made to fit.
    # Of the queries' rows, `_n_sharing` consecutive ones share a row of keys and values. And
    # `_n_heads` are the heads of one example. That changes no result, but undoing `SplitIntoHeads`
    # lets XLA drop its transposition, and that of `MergeHeads`.
    _n_heads = _n_sharing = 1

    def __init__(
        self, dropout: float = 0.0, max_inference_length: int = 2048, mode: Mode = "train"
    ) -> None:
        super().__init__(n_in=3, n_out=1, dropout=dropout, mode=mode)
        self._capacity = max_inference_length

    def forward(self, inputs: Tree) -> Array:
        queries, keys, values = inputs
        if self.mode == "predict":
            queries, keys, values, start = self._with_cache(queries, keys, values)
            return self._attend_rows(queries, keys, values, self._n_sharing, start)
        n_heads = max(self._n_heads, self._n_sharing)
        return self._attend_rows(queries, keys, values, n_heads, start=0)

    def _attend_rows(self, q: Array, k: Array, v: Array, n_heads: int, start: Array) -> Array:
        """Attends with each `n_heads` rows of the queries as the heads of one example."""
        k, v = (rows_as_heads(x, n_heads // self._n_sharing) for x in (k, v))
        y = self._attend(rows_as_heads(q, n_heads), k, v, start=start)
        return heads_as_rows(np.swapaxes(y, -3, -2))

    def _as_shown(self, weights: Array) -> Array:
        return heads_as_rows(weights)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self.mode == "predict":
            self.state = self._empty_cache(*input_signature[1:])

    def fit_cache_to(self, n_positions: int) -> None:
        """Sizes the next cache for a sequence of that length."""
        self._capacity = n_positions

    def rewound(self, state: Tree, position: Array) -> Tree:
        """Returns the state after `position` positions. No query sees the later keys."""
        return *state[:2], position

    def _with_cache(self, queries: Array, new_keys: Array, new_values: Array) -> Tree:
        """Appends to the cache; returns the queries, its keys and values, and its former length."""
        cache = self._empty_cache(new_keys, new_values) if is_empty(self.state) else self.state
        keys, values, start = cache
        if keys.shape[0] != new_keys.shape[0]:  # An unused cache can serve any batch size.
            problem = "The batch size changed within a sequence. Call `init` to start a new one."
            queries = enforce_limit(start, 0, queries, problem)
            keys, values, _ = self._empty_cache(new_keys, new_values)
        length = new_keys.shape[1]
        problem = (
            f"The cache holds max_inference_length={self._capacity} positions and is full. Raise "
            "that, or call `init` to start a new sequence."
        )
        queries = enforce_limit(start, self._capacity - length, queries, problem)
        keys = fastmath.dynamic_update_slice_in_dim(keys, new_keys.astype(keys.dtype), start, 1)
        values = fastmath.dynamic_update_slice_in_dim(
            values, new_values.astype(values.dtype), start, 1
        )
        self.state = (keys, values, start + length)
        return queries, keys, values, start

    def _empty_cache(self, keys: Array, values: Array) -> Tree:
        caches = [
            np.zeros((x.shape[0], self._capacity, x.shape[2]), np.result_type(x.dtype))
            for x in (keys, values)
        ]
        return (*caches, np.zeros((), np.int32))


class MultiHeadDotProduct(DotProductCausalAttention):
    """`DotProductCausalAttention` for a layer that has split its arrays into `n_heads` heads.

    `n_sharing` heads of queries share each head of keys and values, which is cached once.
    """

    traits = DotProductCausalAttention.traits

    def __init__(
        self, n_heads: int, n_sharing: int, dropout: float, capacity: int, mode: Mode
    ) -> None:
        super().__init__(dropout, capacity, mode)
        self._name, self._n_heads, self._n_sharing = "DotProductCausalAttention", n_heads, n_sharing
