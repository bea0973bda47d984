"""Variants of `CausalAttention` whose projections have fewer weights.

They map `[batch, length, d_feature]` to the same, and have the arguments of `CausalAttention`.
`sparsity` is the number of modules in a projection, by default `n_heads`.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

from stackwise.base import Fn, Layer
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Concatenate, Dup, Parallel, Select, Serial
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.layers.assert_shape import AssertFunction
from stackwise.layers.attention.dot_product import MultiHeadDotProduct
from stackwise.layers.attention.heads import MergeHeads, SplitIntoHeads, require_whole_heads
from stackwise.layers.attention.multi_head import ConfigurableAttention
from stackwise.layers.research.sparse_dense import (
    FactoredDense,
    LocallyConnectedDense,
    LocallyConvDense,
    LowRankDense,
    MultiplicativeModularSparseDense,
    in_modules,
    module_size,
    modules_joined,
)


def _causal_attention(
    title: str,
    projection: Callable[[], Layer],
    d_feature: int,
    n_heads: int,
    dropout: float,
    capacity: int,
    mode: Mode,
) -> Layer:
    """Makes the queries, the keys, the values and the output each with a new `projection()`."""
    require_whole_heads(d_feature, n_heads)
    core = MultiHeadDotProduct(n_heads, 1, dropout, capacity, mode)
    layer = ConfigurableAttention(
        projection(), projection(), projection(), projection(), core, n_heads
    )
    return declare(AssertFunction("bld->bld", layer), title=title)


@configurable("trax.layers", denylist=["mode"])
def MultiplicativeCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    sparsity: int | None = None,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention that projects with `FactoredDense`."""
    projection = partial(FactoredDense, sparsity or n_heads, d_feature, d_feature)
    options = d_feature, n_heads, dropout, max_inference_length, mode
    return _causal_attention("MultiplicativeCausalAttention", projection, *options)


@configurable("trax.layers", denylist=["mode"])
def MultiplicativeModularCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    sparsity: int | None = None,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention that projects with `MultiplicativeModularSparseDense`."""
    projection = partial(MultiplicativeModularSparseDense, sparsity or n_heads, d_feature)
    options = d_feature, n_heads, dropout, max_inference_length, mode
    return _causal_attention("MultiplicativeModularCausalAttention", projection, *options)


@configurable("trax.layers", denylist=["mode"])
def ModularCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    sparsity: int | None = None,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    kernel_size: int = 1,
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention that projects with `LocallyConnectedDense`."""
    n_modules = sparsity or n_heads

    def projection() -> Layer:
        layer = LocallyConnectedDense(n_modules, module_size(d_feature, n_modules), kernel_size)
        return AssertFunction("bld->bld", layer)

    options = d_feature, n_heads, dropout, max_inference_length, mode
    return _causal_attention("ModularCausalAttention", projection, *options)


@configurable("trax.layers", denylist=["mode"])
def ConvCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    sparsity: int | None = None,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    kernel_size: int = 1,
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention that projects each position by itself with `LocallyConvDense`."""
    n_modules = sparsity or n_heads

    def projection() -> Layer:
        layer = LocallyConvDense(n_modules, module_size(d_feature, n_modules), mode, kernel_size, 1)
        return AssertFunction("bld->bld", layer)

    options = d_feature, n_heads, dropout, max_inference_length, mode
    return _causal_attention("ConvCausalAttention", projection, *options)


@configurable("trax.layers", denylist=["mode"])
def LowRankCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    lowrank: int = 64,
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention that projects with `LowRankDense`, of the rank `lowrank`."""
    projection = partial(LowRankDense, d_feature, lowrank)
    options = d_feature, n_heads, dropout, max_inference_length, mode
    return _causal_attention("LowRankCausalAttention", projection, *options)


@configurable("trax.layers", denylist=["mode"])
def MultiplicativeConvCausalAttention(
    d_feature: int,
    n_heads: int = 1,
    sparsity: int | None = None,
    length_kernel_size: int = 3,
    dropout: float = 0.0,
    force_no_dropout: bool = False,
    max_inference_length: int = 2048,
    share_qk: bool = False,
    output_layer_type: Literal["none", "mult", "conv", "multconv"] = "none",
    v_concat_type: Literal["none", "original", "fixed"] = "none",
    mode: Mode = "train",
) -> Layer:
    """Causal self-attention with the sparse projections of "Sparse is Enough".

    One `FactoredDense` gives `f`. From that, a `LocallyConvDense` each makes the queries and the
    keys, across three neighbouring modules, and the values, within each module.

    Args:
        d_feature: The depth of the input and the result.
        n_heads: The number of heads, which divides `d_feature`.
        sparsity: The number of modules, which divides it too; by default `n_heads`.
        length_kernel_size: How many positions each convolution reads.
        dropout: The rate of dropout on the attention weights.
        force_no_dropout: Whether to ignore `dropout`, which models always pass.
        max_inference_length: The number of positions that predict mode can remember.
        share_qk: Whether the keys are the queries.
        output_layer_type: What follows attention: nothing, a `FactoredDense`, a convolution, or
            both.
        v_concat_type: What the values are made from: `f`; `f` followed by the input ('original');
            or each module of `f` followed by that module of the input ('fixed').
        mode: 'train', 'eval' or 'predict'.
    """
    require_whole_heads(d_feature, n_heads)
    n_modules = sparsity or n_heads
    size = module_size(d_feature, n_modules)
    factored = partial(FactoredDense, n_modules, d_feature, d_feature)

    def convolution(kernel_size: int = 3) -> Layer:
        return LocallyConvDense(n_modules, size, mode, kernel_size, length_kernel_size)

    def heads(kernel_size: int) -> list[Layer]:
        return [convolution(kernel_size), SplitIntoHeads(n_heads, merged_batch_and_head=True)]

    outputs: dict[str, list[Callable[[], Layer]]] = {
        "none": [],
        "mult": [factored],
        "conv": [convolution],
        "multconv": [factored, convolution],
    }
    if output_layer_type not in outputs:
        raise ArgumentError(
            f"output_layer_type must be one of {list(outputs)}; got {output_layer_type!r}."
        )
    values = [_joined(v_concat_type, n_modules), heads(1)]
    queries_keys_values: Layers
    if share_qk:
        queries_keys_values = [Select([0, 0, 1]), heads(3), Dup(), Parallel([], [], values)]
    else:
        queries_keys_values = [Select([0, 0, 0, 1]), Parallel(heads(3), heads(3), values)]
    rate = 0.0 if force_no_dropout else dropout
    layer = Serial(
        Dup(),
        factored(),  # f, input
        queries_keys_values,
        MultiHeadDotProduct(n_heads, 1, rate, max_inference_length, mode),
        MergeHeads(n_heads, merged_batch_and_head=True),
        [make() for make in outputs[output_layer_type]],
    )
    return declare(AssertFunction("bld->bld", layer), title="MultiplicativeConvCausalAttention")


def _joined(v_concat_type: str, n_modules: int) -> list[Layer]:
    """Maps `(f, input)` to what the values are made from."""
    if v_concat_type == "none":
        return [Select([0], n_in=2)]
    if v_concat_type == "original":
        return [Concatenate(2, axis=-1)]
    if v_concat_type == "fixed":
        split = partial(in_modules, n_modules=n_modules)
        return [
            Parallel(Fn("InModules", split, traits=STOCK), Fn("InModules", split, traits=STOCK)),
            Concatenate(2, axis=-1),
            Fn("JoinModules", modules_joined, traits=STOCK),
        ]
    raise ValueError(f"v_concat_type must be 'none', 'original' or 'fixed'; got {v_concat_type!r}.")
