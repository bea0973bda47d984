"""The reversible blocks of the Reformers; `models.configurable_blocks` describes the arguments.

Each is a list of layers for a `ReversibleSerial`, whose stack starts with two arrays of vectors.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Array
from stackwise.models.configurable_blocks import (
    ApplyAttentionLayer,
    FeedForwardWithOptions,
    FFSparsity,
)
from stackwise.models.parts import whole_sequence_mode

__all__ = ["DecoderBlock", "EncoderBlock", "EncoderDecoderBlock"]

ALONG_POSITIONS = (-2,)  # Dropout has one mask for all positions, so masks stay small.

AttentionTypes: TypeAlias = Callable[..., tl.Layer] | Sequence[Callable[..., tl.Layer]]


def DecoderBlock(
    d_model: int,
    d_ff: int,
    d_attention_key: int,
    d_attention_value: int,
    n_heads: int,
    attention_type: Callable[..., tl.Layer],
    dropout: float,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_use_sru: int | Sequence[int],
    ff_chunk_size: int,
    ff_sparsity: FFSparsity,
    attention_chunk_size: int,
    n_attention_layers: int = 1,
    n_feedforward_layers: int = 1,
    center_layernorm: bool = True,
    use_bfloat16: bool = False,
    mode: Mode = "train",
) -> list[list[tl.Layer]]:
    """Causal self-attention and then feed-forward layers, on the stack `(vectors, vectors)`."""

    def attention() -> tl.Layer:
        layer = ApplyAttentionLayer(
            attention_type,
            d_model,
            n_heads,
            d_qk=d_attention_key,
            d_v=d_attention_value,
            causal=True,
            masked=False,
            attention_dropout=dropout,
            output_dropout=dropout,
            attention_chunk_size=attention_chunk_size,
            mode=mode,
        )
        return _attention_half(layer, center_layernorm, "ReversibleHalfResidualDecoderAttn")

    def feed_forward() -> tl.Layer:
        layers = FeedForwardWithOptions(
            d_model,
            d_ff,
            dropout,
            ALONG_POSITIONS,
            ff_activation,
            ff_dropout,
            ff_chunk_size,
            ff_use_sru,
            ff_sparsity,
            center_layernorm,
            mode,
            use_bfloat16,
        )
        return tl.ReversibleHalfResidual(layers, name="ReversibleHalfResidualDecoderFF")

    attention_layers = [[attention(), tl.ReversibleSwap()] for _ in range(n_attention_layers)]
    ff_layers = [[feed_forward(), tl.ReversibleSwap()] for _ in range(n_feedforward_layers)]
    return attention_layers + ff_layers


def EncoderBlock(
    d_model: int,
    d_ff: int,
    n_heads: int,
    attention_type: Callable[..., tl.Layer],
    dropout: float,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_sparsity: FFSparsity = 0,
    attention_chunk_size: int = 0,
    center_layernorm: bool = True,
    use_bfloat16: bool = False,
    use_two_swaps_per_block: bool = True,
    mode: Mode = "train",
) -> list[tl.Layer]:
    """Self-attention and a feed-forward layer, on the stack `(vectors, vectors, mask)`.

    The mask is `[batch, length]`. Without `use_two_swaps_per_block`, the two arrays of vectors come
    out swapped.
    """
    mode = whole_sequence_mode(mode)
    d_head = d_model // n_heads
    attention = ApplyAttentionLayer(
        attention_type,
        d_model,
        n_heads,
        d_qk=d_head,
        d_v=d_head,
        causal=False,
        masked=True,
        attention_dropout=dropout,
        output_dropout=dropout,
        attention_chunk_size=attention_chunk_size,
        mode=mode,
    )
    if attention.n_out == 2:  # `Attention` takes a mask with four axes, and hands it on.
        with_axes = tl.Parallel([], tl.Fn("InsertAxes12", _with_axes_1_and_2, traits=STOCK))
        attention = tl.Serial(with_axes, attention, tl.Select([0], n_in=2))
    feed_forward = FeedForwardWithOptions(
        d_model,
        d_ff,
        dropout,
        ALONG_POSITIONS,
        ff_activation,
        ff_dropout,
        ff_chunk_size,
        ff_use_sru,
        ff_sparsity,
        center_layernorm,
        mode,
        use_bfloat16,
    )
    layers = [
        _attention_half(attention, center_layernorm, "ReversibleHalfResidualEncoderAttn"),
        tl.ReversibleSwap(),
        tl.ReversibleHalfResidual(feed_forward, name="ReversibleHalfResidualEncoderFF"),
    ]
    if use_two_swaps_per_block:
        layers.append(tl.ReversibleSwap())
    return layers


def EncoderDecoderBlock(
    d_model: int,
    d_ff: int,
    n_heads: int,
    dropout: float,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    mode: Mode,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_sparsity: FFSparsity = 0,
    *,
    exact_cross_attention: bool | None = None,
) -> list[tl.Layer]:
    """Causal self-attention, attention to a source, and a feed-forward layer.

    The stack is `(vectors, vectors, encoded source, mask)`, with the source's mask
    `[batch, length]`. `exact_cross_attention` is the `exact` of `EncDecAttention`.
    """
    # Passing None would override a gin binding.
    exactness = {} if exact_cross_attention is None else {"exact": exact_cross_attention}

    def attention(kind: Callable[..., tl.Layer], **options: bool) -> tl.Layer:
        d_qk = d_v = d_model // n_heads
        layer = kind(
            n_heads,
            d_qk,
            d_v,
            attention_dropout=dropout,
            output_dropout=dropout,
            mode=mode,
            **options,
        )
        return _attention_half(layer)

    def feed_forward() -> tl.Layer:
        layers = FeedForwardWithOptions(
            d_model,
            d_ff,
            dropout,
            ALONG_POSITIONS,
            ff_activation,
            ff_dropout,
            ff_chunk_size,
            ff_use_sru,
            ff_sparsity,
            center_layernorm=True,
            mode=mode,
        )
        return tl.ReversibleHalfResidual(layers)

    halves = [
        attention(tl.SelfAttention, causal=True),
        attention(tl.EncDecAttention, **exactness),
        feed_forward(),
    ]
    return [layer for half in halves for layer in (half, tl.ReversibleSwap())]


def in_turn(attention_type: AttentionTypes, n_layers: int) -> list[Callable[..., tl.Layer]]:
    """Returns the attention type of each block, going round and round if there are several."""
    kinds = list(attention_type) if isinstance(attention_type, Sequence) else [attention_type]
    if not kinds or n_layers % len(kinds):
        raise ArgumentError(
            f"n_layers ({n_layers}) must be a multiple of the number of attention types "
            f"({len(kinds)})."
        )
    return kinds * (n_layers // len(kinds))


def mean_of_streams() -> tl.Layer:
    """Maps the two arrays of vectors to their mean."""
    return tl.Fn("XYAvg", _average, traits=STOCK)


def _average(a: Array, b: Array) -> Array:
    return (a + b) / 2


def _attention_half(attention: tl.Layer, center: bool = True, name: str | None = None) -> tl.Layer:
    norm = tl.LayerNorm(center=center)
    return tl.ReversibleHalfResidual(norm, attention_layer=attention, name=name)


def _with_axes_1_and_2(mask: Array) -> Array:
    return mask[:, None, None, :]
