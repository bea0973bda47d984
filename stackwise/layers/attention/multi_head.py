"""Multi-head attention with its learnt projections."""

from typing import Literal, TypeAlias

from stackwise import validation
from stackwise.base import Layer
from stackwise.base.modes import Mode
from stackwise.base.traits import declare
from stackwise.combinators import Branch, Cache, Parallel, Select, Serial
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Tree
from stackwise.layers.assert_shape import AssertFunction
from stackwise.layers.attention.dot_product import MultiHeadDotProduct, PureAttention
from stackwise.layers.attention.heads import MergeHeads, SplitIntoHeads, require_whole_heads
from stackwise.layers.convolution import CausalDepthwiseConv
from stackwise.layers.core import Dense

ProjectionSparsity: TypeAlias = int | Literal["noop"] | None

_AXES = "The axes are b: batch, l: length, d: features; token ids are [batch, length]."


class PredictionCache(Cache):
    """A `Cache` that is active only in predict mode, where a decoder's source stays the same.

    In a view in another mode each call has a new source, so the layer runs every time.
    """

    traits = Cache.traits.replace(wraps_for_predicting=True)

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._name, self.mode = "Cache", "predict"

    def forward(self, inputs: Tree) -> Tree:
        return super().forward(inputs) if self.mode == "predict" else self.sublayer(inputs)


@configurable("trax.layers", denylist=["mode"])
def Attention(
    d_feature: int, n_heads: int = 1, dropout: float = 0.0, mode: Mode = "train"
) -> Layer:
    """Self-attention, from `(x, mask)` to `(result, mask)`.

    `x` is `[batch, length, d_feature]`, and the mask is that of `PaddingMask`.
    """
    attention = AttentionQKV(d_feature, n_heads=n_heads, dropout=dropout, mode=mode)
    layer = AssertFunction("bld,...->bld,...", Serial(Select([0, 0, 0]), attention), _AXES)
    return declare(layer, title="Attention")


@configurable("trax.layers")
def AttentionQKV(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: Mode = "train",
    cache_KV_in_predict: bool = False,
    q_sparsity: ProjectionSparsity = None,
    result_sparsity: ProjectionSparsity = None,
) -> Layer:
    """Attention from `(queries, keys, values, mask)` to `(result, mask)`.

    Queries, keys, values and the result each pass through a `Dense(d_feature)`.

    Args:
        d_feature: The depth of the projections, and of the result.
        n_heads: The number of heads, which divides `d_feature`.
        dropout: The rate of dropout on the attention weights.
        mode: 'train', 'eval' or 'predict'.
        cache_KV_in_predict: Whether predict mode projects the keys and values only once.
        q_sparsity: 'noop' leaves out the projection of the queries. A number makes it a
            `FactoredDense` and a causal `LocallyConvDense`, with that many modules.
        result_sparsity: The same for the projection of the result.
    """
    if not validation.waits_for_init:  # Splitting into heads checks it too.
        require_whole_heads(d_feature, n_heads)

    def projection(name: str, sparsity: ProjectionSparsity) -> Layer:
        if sparsity is None:
            return Dense(d_feature)
        if sparsity == "noop":
            return Serial([])
        if isinstance(sparsity, str):
            raise ArgumentError(f"{name} must be None, 'noop' or a number; got {sparsity!r}.")
        from stackwise.layers import research  # Which is imported only on first use.

        return Serial(
            research.FactoredDense(sparsity, d_feature, d_feature),
            research.LocallyConvDense(sparsity, d_feature // sparsity, mode, 3, 3),
        )

    def key_or_value() -> Layer:
        is_cached = cache_KV_in_predict and mode == "predict"
        return PredictionCache(Dense(d_feature)) if is_cached else Dense(d_feature)

    layer = Serial(
        Parallel(projection("q_sparsity", q_sparsity), key_or_value(), key_or_value()),
        PureAttention(n_heads=n_heads, dropout=dropout, mode=mode),
        projection("result_sparsity", result_sparsity),
    )
    return declare(AssertFunction("bnq,blk,blv,...->bnd,...", layer), title="AttentionQKV")


@configurable("trax.layers")
def ConfigurableAttention(
    q_layer: Layer,
    k_layer: Layer,
    v_layer: Layer,
    final_layer: Layer,
    qkv_attention_layer: Layer,
    n_heads: int = 1,
) -> Layer:
    """Self-attention on `[batch, length, depth]`, from given parts.

    The first three layers make queries, keys and values. `qkv_attention_layer` gets those with
    the heads merged into the batch axis, and `final_layer` gets its result with the heads joined.
    """
    layer = Serial(
        Branch(
            [q_layer, SplitIntoHeads(n_heads, merged_batch_and_head=True)],
            [k_layer, SplitIntoHeads(n_heads, merged_batch_and_head=True)],
            [v_layer, SplitIntoHeads(n_heads, merged_batch_and_head=True)],
        ),
        qkv_attention_layer,
        MergeHeads(n_heads, merged_batch_and_head=True),
        final_layer,
    )
    return AssertFunction("bld->bld", layer, _AXES)


@configurable("trax.layers", denylist=["mode"])
def CausalAttention(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    use_dconv: bool = False,
    mode: Mode = "train",
) -> Layer:
    """Self-attention on `[batch, length, d_feature]`, in which no position sees a later one.

    Args:
        d_feature: The depth of the input, the projections and the result.
        n_heads: The number of heads, which divides `d_feature`.
        dropout: The rate of dropout on the attention weights.
        max_inference_length: The number of positions that predict mode can remember.
        use_dconv: Whether a `CausalDepthwiseConv` follows the projections of the input.
        mode: 'train', 'eval' or 'predict'.
    """
    require_whole_heads(d_feature, n_heads)

    def projection() -> Layer:
        dense = Dense(d_feature)
        return Serial(dense, CausalDepthwiseConv(mode=mode)) if use_dconv else dense

    core = MultiHeadDotProduct(n_heads, 1, dropout, max_inference_length, mode)
    layer = ConfigurableAttention(
        projection(), projection(), projection(), Dense(d_feature), core, n_heads
    )
    return declare(AssertFunction("bld->bld", layer, _AXES), title="CausalAttention")
