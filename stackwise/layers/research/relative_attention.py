"""Attention whose scores depend on the distance from query to key, as in Transformer-XL.

Queries are `[batch, n_queries, d_feature]`, and keys and values `[batch, n_keys, d_feature]`. Both
span the same stretch of text, so one length must be a whole multiple, `f`, of the other. With `T`
for `total_kv_pooling`, the number of tokens that a key stands for, the distance from query `i` to
key `j` is:

| Lengths | Distance | With the causal mask, `i` sees `j` if |
| --- | --- | --- |
| Equal | `(j - i) * T` | `j <= i` |
| More keys | `(j - f * i) * T` | `j // f <= i` |
| More queries | `f * j - i` | `j <= i // f` |

These layers have no cache, and refuse predict mode.
"""

from functools import partial

import numpy

from stackwise.base import Fn, Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Branch, Parallel, Select, Serial
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.dot_product import attention_scores, weighted_values
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.assert_shape import AssertFunction
from stackwise.layers.attention.grouped import rotary_rates
from stackwise.layers.attention.heads import in_heads, require_whole_heads
from stackwise.layers.attention.limits import enforce_limit
from stackwise.layers.core import Dense, Weights
from stackwise.layers.initializers import RandomNormalInitializer
from stackwise.validation import require_dropout_rate, require_size


@configurable("trax.layers")
def RelativeAttentionWrapper(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: Mode = "train",
    context_bias_layer: Layer | None = None,
    location_bias_layer: Layer | None = None,
    total_pooling: int | None = None,
) -> Serial:
    """Causal relative self-attention on `[batch, length, d_feature]`.

    It is a `RelativeAttentionLMLayer` that is made like `CausalAttention`. By default its biases
    are its own, and a position stands for one token. `max_inference_length` has no effect.
    """
    own_context_bias, own_location_bias = get_rel_att_inputs(d_feature, n_heads)
    attention = RelativeAttentionLMLayer(
        d_feature,
        context_bias_layer or own_context_bias,
        location_bias_layer or own_location_bias,
        1 if total_pooling is None else total_pooling,
        n_heads=n_heads,
        dropout=dropout,
        mode=mode,
    )
    return Serial(Select([0, 0, 0]), attention)


def get_rel_att_inputs(d_model: int, n_heads: int) -> tuple[Weights, Weights]:
    """Returns the layers of the context bias and the location bias, which attention may share.

    Each holds `[1, n_heads, 1, d_model / n_heads]`.
    """
    shape = (1, require_size("n_heads", n_heads), 1, d_model // n_heads)
    initializer = RandomNormalInitializer(1e-6)
    return Weights(initializer, shape), Weights(initializer, shape)


@configurable("trax.layers")
def RelativeAttentionLMLayer(
    d_feature: int,
    context_bias_layer: Layer,
    location_bias_layer: Layer,
    total_kv_pooling: int,
    separate_cls: bool = False,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: Mode = "train",
) -> Layer:
    """A `RelativeAttentionLayer` with the causal mask, from `(queries, keys, values)`."""
    attention = _with_projections(
        RelativeAttention(separate_cls, n_heads, dropout, mode),
        PositionalEmbeddings(d_feature, separate_cls, total_kv_pooling),
        [context_bias_layer, location_bias_layer],
        d_feature,
        n_heads,
    )
    layer = Serial(CreateAttentionMaskLayer(), attention, Select([0], n_in=2))
    return declare(AssertFunction("bnq,blk,blv->bnd", layer), title="RelativeAttentionLMLayer")


@configurable("trax.layers")
def RelativeAttentionLayer(
    d_feature: int,
    context_bias_layer: Layer,
    location_bias_layer: Layer,
    total_kv_pooling: int,
    separate_cls: bool,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: Mode = "train",
) -> Layer:
    """Relative attention from `(queries, keys, values, mask)` to `(result, mask)`.

    Queries, keys, values, the distances' vectors and the result each pass a `Dense(d_feature)`.

    Args:
        d_feature: The depth of the projections, and of the result. It must be even.
        context_bias_layer: The first result of `get_rel_att_inputs`.
        location_bias_layer: The second.
        total_kv_pooling: The number of tokens that a key stands for.
        separate_cls: Whether position 0 is a class token, which has no distance from any other.
            The lengths must then be equal.
        n_heads: The number of heads, which divides `d_feature`.
        dropout: The rate of dropout on the attention weights.
        mode: 'train' or 'eval'.
    """
    return _with_projections(
        RelativeAttention(separate_cls, n_heads, dropout, mode),
        PositionalEmbeddings(d_feature, separate_cls, total_kv_pooling, is_causal=False),
        [context_bias_layer, location_bias_layer],
        d_feature,
        n_heads,
    )


def _with_projections(
    core: Layer, distances: Layer, biases: list[Layer], d_feature: int, n_heads: int
) -> Layer:
    require_whole_heads(d_feature, n_heads)
    layer = Serial(
        Branch(distances, Select([0]), Select([1])),  # distances, queries, keys, values, mask
        Parallel(*(Dense(d_feature) for _ in range(4))),
        biases,
        core,  # result, mask
        Dense(d_feature),
    )
    checked = AssertFunction("bnq,blk,blv,...->bnd,...", layer)
    return declare(checked, title="RelativeAttentionLayer")


class RelativeAttention(Layer):
    """The part of `RelativeAttentionLayer` that has no weights.

    It maps `(w, u, p, q, k, v, mask)` to `(result, mask)`. Here `w` is the location bias and `u`
    the context bias; `p` has a row for each distance, as from `PositionalEmbeddings`; and the mask
    is `[batch, 1, n_queries or 1, n_keys]`. In each head, the score of query `i` for key `j` is
    `((q[i] + u) @ k[j] + (q[i] + w) @ p[distance]) / sqrt(depth)`. With `separate_cls`, the second
    term is 0 if `i` or `j` is. In 'viz' mode, the attention weights are kept as the state.
    """

    traits = STOCK.replace(state="cache")

    def __init__(
        self, separate_cls: bool, n_heads: int = 1, dropout: float = 0.0, mode: Mode = "train"
    ) -> None:
        super().__init__(n_in=7, n_out=2)
        self._separate_cls, self._n_heads = separate_cls, require_size("n_heads", n_heads)
        self._dropout = require_dropout_rate("dropout", dropout)
        self.mode = checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        refuse_predict_mode("Relative attention", self.mode)
        location_bias, context_bias, distances, *arrays, mask = inputs
        if len(mask.shape) != 4:  # Another rank could broadcast examples against heads.
            raise ValueError(
                f"The mask must be [batch, 1, n_queries or 1, n_keys]; got {mask.shape}. "
                "`PaddingMask` or `CreateAttentionMaskLayer` makes one."
            )
        p, q, k, v = (in_heads(x, self._n_heads) for x in (distances[None], *arrays))
        u, w = (np.swapaxes(bias, 1, 2) for bias in (context_bias, location_bias))
        is_seen, n_queries, n_keys = mask != 0, q.shape[1], k.shape[1]

        location_scores = _by_key(attention_scores(q + w, p), n_keys)
        if self._separate_cls:
            has_distance = (np.arange(n_queries)[:, None] > 0) & (np.arange(n_keys) > 0)
            location_scores = np.where(has_distance, location_scores, 0.0)
        scores = attention_scores(q + u, k) + location_scores
        weights = kernels.softmax(np.where(is_seen, scores, -1e9))
        if self.mode == "viz":
            self.state = weights
        if self.mode == "train" and self._dropout:
            weights = kernels.dropout(weights, self._dropout, self.rng)
        y = weighted_values(weights, v)

        if len(distances) == n_keys:
            sees_later = np.any(is_seen & ~_causal_mask(n_queries, n_keys)).astype(np.int32)
            problem = (
                "The mask shows later keys, whose distances have no vectors. Hide them, or use "
                "`PositionalEmbeddings(..., is_causal=False)`."
            )
            y = enforce_limit(sees_later, 0, y, problem)
        return np.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3])), mask


def _by_key(scores: Array, n_keys: int) -> Array:
    """Maps scores `[..., n_queries, n_distances]` to `[..., n_queries, n_keys]`.

    Each query's keys start a fixed step further left than the previous query's. Reading the matrix
    in rows that are shorter by that step lines them up, with no gather.
    """
    *batch, n_queries, n_distances = scores.shape
    factor, is_upsampling = calc_funnel_ratio(n_keys, n_queries)
    query_step, key_step = (1, factor) if is_upsampling else (factor, 1)
    length = max(n_queries, n_keys)
    if n_distances != 2 * length - 1 and not n_distances == n_queries == n_keys:
        raise ValueError(
            f"{n_distances} distances do not fit {n_queries} queries and {n_keys} keys. "
            "`PositionalEmbeddings` makes their vectors."
        )
    padded = np.pad(scores, [(0, 0)] * (len(batch) + 1) + [(0, 1)])  # So that a row has all keys.
    flat = np.reshape(padded, (*batch, -1))[..., length - 1 :]
    width = n_distances + 1 - query_step
    rows = np.reshape(flat[..., : n_queries * width], (*batch, n_queries, width))
    return rows[..., :length:key_step]


def refuse_predict_mode(name: str, mode: Mode) -> None:
    """Raises a `ValueError` in predict mode, for which what is called `name` has no cache."""
    if mode == "predict":
        raise ArgumentError(
            f"{name} has no cache, so it cannot run in predict mode or in `generate`. Decode the "
            "model in eval mode, with `autoregressive_sample(..., eval_mode=True)`."
        )


def PositionalEmbeddings(
    d_feature: int, separate_cls: bool, total_kv_pooling: int, *, is_causal: bool = True
) -> Serial:
    """Maps `(queries, keys)` to `[n_distances, d_feature]`: sines, and then cosines, of distances.

    The angles are `distance * 10000**(-2c / d_feature)`. With `n` for the greater length, the
    distances take `2n - 1` equal steps around 0; for equal lengths and `is_causal`, only the `n` up
    to 0. See `RelativeAttentionLayer` for the other arguments.
    """
    if d_feature % 2:
        raise ArgumentError(f"The depth must be even, for sines and cosines; got {d_feature}.")
    distances = partial(
        _distances,
        pooling=require_size("total_kv_pooling", total_kv_pooling),
        separate_cls=separate_cls,
        is_causal=is_causal,
    )
    return Serial(
        Fn("Distances", distances, traits=STOCK),
        Fn("Sinusoids", partial(_sinusoids, depth=d_feature), traits=STOCK),
    )


def _distances(
    queries: Array, keys: Array, pooling: int, separate_cls: bool, is_causal: bool
) -> Array:
    n_queries, n_keys = queries.shape[1], keys.shape[1]
    if separate_cls and n_queries != n_keys:
        raise ValueError(
            f"separate_cls needs as many queries as keys; got {n_queries} and {n_keys}. Pool the "
            "class token with the others, and pass separate_cls=False."
        )
    factor, is_upsampling = calc_funnel_ratio(n_keys, n_queries)
    length = max(n_queries, n_keys)
    steps = np.arange(1 - length, 1 if is_causal and factor == 1 else length, dtype=np.float32)
    return steps if is_upsampling else steps * pooling


def _sinusoids(distances: Array, depth: int) -> Array:
    angles = distances[:, None] * rotary_rates(10000.0, depth).astype(numpy.float32)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)


def calc_funnel_ratio(keys_len: int, queries_len: int) -> tuple[int, bool]:
    """Returns the greater length divided by the other, and whether that of the queries is it."""
    shorter, longer = sorted((keys_len, queries_len))
    if shorter < 1 or longer % shorter:
        raise ArgumentError(
            f"One length must be a multiple of the other; got {queries_len} queries and {keys_len} "
            "keys. Pad the longer sequence."
        )
    return longer // shorter, queries_len > keys_len


def CreateAttentionMaskLayer() -> Layer:
    """Puts the causal mask, `[batch, 1, n_queries, n_keys]`, below `(queries, keys, values)`."""
    mask = Fn("CausalMask", _mask_for, traits=STOCK)
    layer = Branch(Select([0]), Select([1]), Select([2]), mask)
    return AssertFunction("bnq,blk,blv->bnq,blk,blv,b1nl", layer)


def _mask_for(queries: Array, keys: Array) -> Array:
    mask = _causal_mask(queries.shape[1], keys.shape[1])
    return np.broadcast_to(mask, (queries.shape[0], 1, *mask.shape))


def _causal_mask(n_queries: int, n_keys: int) -> Array:
    factor, is_upsampling = calc_funnel_ratio(n_keys, n_queries)
    i, j = np.arange(n_queries)[:, None], np.arange(n_keys)
    return j <= i // factor if is_upsampling else j // factor <= i


def ShiftRightCls(cls_id: int) -> Layer:
    """Moves `[batch, length, ...]` later by one position, and puts `cls_id` first."""
    traits = STOCK.replace(shifts_input=True)
    shift = Fn("ShiftRightCls", partial(_shift_in, first=cls_id), traits=traits)
    return AssertFunction("bl...->bl...", shift)


def _shift_in(x: Array, first: int) -> Array:
    return np.concatenate([np.full_like(x[:, :1], first), x[:, :-1]], axis=1)
