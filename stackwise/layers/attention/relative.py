"""Self-attention as in T5, whose scores have a learnt bias for each distance."""

import math

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Branch, Serial
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.dot_product import attention_scores, weighted_values
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.attention.dot_product import DotProductCausalAttention
from stackwise.layers.attention.heads import (
    MergeHeads,
    SplitIntoHeads,
    heads_as_rows,
    require_whole_heads,
    rows_as_heads,
)
from stackwise.layers.core import Dense
from stackwise.layers.initializers import DEFAULT_KERNEL, draw
from stackwise.validation import require_size


@configurable("trax.layers")
class DistanceBiases(Layer):
    """Takes no input, and gives `DistanceAttention` its biases: `[n_heads, 2 * max_distance + 1]`.

    Column `max_distance + d` is for a key that comes `d` positions after its query. The weights are
    `[n_buckets, n_heads]`, with half of the buckets for each direction, or if `is_causal` all for
    earlier keys. Half of a direction's buckets hold one distance each, and the others hold ranges
    that grow geometrically up to `max_distance`.
    """

    traits = STOCK
    weight_names = ("table",)

    def __init__(
        self, n_heads: int, n_buckets: int = 32, max_distance: int = 128, *, is_causal: bool = False
    ) -> None:
        super().__init__(n_in=0)
        self._shape = require_size("n_buckets", n_buckets), require_size("n_heads", n_heads)
        self._n_each_way = n_buckets if is_causal else n_buckets // 2
        if not 0 < self._n_each_way // 2 < max_distance:
            raise ArgumentError(
                f"Each direction needs from 2 to 2 * max_distance - 1 buckets; got "
                f"{self._n_each_way}, with max_distance={max_distance}."
            )
        self._max_distance, self._is_causal = max_distance, is_causal
        declare(self, weights_assume=f"max_distance = {max_distance}")

    def forward(self, inputs: Tree) -> Array:
        return np.transpose(np.take(self.weights, self._buckets(), axis=0)).astype(np.float32)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = draw(DEFAULT_KERNEL, self._shape, self.rng)

    def _buckets(self) -> numpy.ndarray:
        """Returns each column's bucket. Rounding decides some, so it is in float32, as T5's is."""
        n, n_exact = self._n_each_way, self._n_each_way // 2
        offsets = numpy.arange(-self._max_distance, self._max_distance + 1)
        distances = numpy.abs(offsets)
        ratios = numpy.maximum(distances, n_exact).astype(numpy.float32) / n_exact
        shares = numpy.log(ratios) / math.log(self._max_distance / n_exact)
        far = numpy.minimum(n_exact + (shares * (n - n_exact)).astype(int), n - 1)
        buckets = numpy.where(distances < n_exact, distances, far)
        return buckets if self._is_causal else buckets + n * (offsets > 0)


@configurable("trax.layers", denylist=["mode"])
def DistanceAttention(
    d_feature: int,
    n_heads: int,
    *,
    d_head: int | None = None,
    is_causal: bool = False,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: Mode = "train",
) -> Serial:
    """Self-attention with the scores `q @ k.T + bias`, from `(x, biases, mask)` to its result.

    `x` is `[batch, length, d_feature]`, the biases are those of `DistanceBiases`, and the mask is
    that of `PaddingMask`. If `is_causal` it takes no mask, and in predict mode each call continues
    the sequence. Its parts and its other arguments are those of `GroupedQueryAttention`.
    """
    if d_head is None:
        require_whole_heads(d_feature, n_heads)
    depth = n_heads * d_head if d_head else d_feature

    def heads(name: str) -> Layer:
        split = SplitIntoHeads(n_heads, merged_batch_and_head=True)
        return Serial(Dense(depth, use_bias=False), split, name=name)

    return Serial(
        Branch(heads("Queries"), heads("Keys"), heads("Values")),
        BiasedDotProduct(is_causal, dropout, max_inference_length, mode),
        Serial(
            MergeHeads(n_heads, merged_batch_and_head=True),
            Dense(d_feature, use_bias=False),
            name="Output",
        ),
        name="DistanceAttention",
    )


class BiasedDotProduct(DotProductCausalAttention):
    """The core of `DistanceAttention`: it takes `(queries, keys, values, biases)`, and the mask.

    The first three, and the result, are `[batch * n_heads, length, depth]`.
    """

    traits = DotProductCausalAttention.traits

    def __init__(self, is_causal: bool, dropout: float, capacity: int, mode: Mode) -> None:
        super().__init__(dropout, capacity, mode)
        self._is_causal, self._n_in = is_causal, 4 if is_causal else 5

    def forward(self, inputs: Tree) -> Array:
        queries, keys, values, biases, *masks = inputs
        start = 0
        if self._is_causal and self.mode == "predict":
            queries, keys, values, start = self._with_cache(queries, keys, values)
        n_heads, reach = biases.shape[0], biases.shape[1] // 2
        offsets = np.arange(keys.shape[1]) - (start + np.arange(queries.shape[1]))[:, None]
        q, k, v = (rows_as_heads(x, n_heads) for x in (queries, keys, values))

        scores = attention_scores(q * math.sqrt(q.shape[-1]), k)  # Which divides by that again.
        scores = scores + np.take(biases, np.clip(offsets, -reach, reach) + reach, axis=1)
        is_seen = offsets <= 0 if self._is_causal else masks[0] != 0
        weights = kernels.softmax(np.where(is_seen, scores, -1e9))
        if self.mode == "viz":
            self.state = weights
        if self.mode == "train" and self._dropout:
            weights = kernels.dropout(weights, self._dropout, self.rng)
        return heads_as_rows(np.swapaxes(weighted_values(weights, v), -3, -2))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self._is_causal:
            super().init_weights_and_state(input_signature[:3])
