"""The blocks of the configurable Transformers, which the Reformers also use.

Besides the arguments in `models.transformer`, they share these:

- `attention_type`: makes the self-attention layers. It is called like `SelfAttention`, or else
  like `CausalAttention`; set its other options with gin or `functools.partial`.
- `attention_chunk_size`: how many examples attention handles at a time; 0 for all.
- `ff_dropout`: the rate of dropout on the hidden layer of the feed-forward blocks.
- `ff_chunk_size`: how many positions a feed-forward block handles at a time; 0 for all.
- `ff_use_sru`: the number of `SRU`s, of 32 units each, that run beside each feed-forward block; or
  the pair `(number of SRUs, units of each)`.
- `pos_type`, and the other arguments that start with `pos_`: see `PositionalEncoder`.
- Arguments with `sparsity` or `lowrank` in their names must keep their defaults, because the
  sparse layers are not supported.
"""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers
from stackwise.fastmath.types import Array, Tree
from stackwise.models.parts import Parts

__all__ = [
    "ApplyAttentionLayer",
    "DecoderBlock",
    "EncoderBlock",
    "EncoderDecoderBlock",
    "FeedForwardWithOptions",
]


def FeedForwardWithOptions(
    d_model: int,
    d_ff: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_chunk_size: int,
    ff_use_sru: int | Sequence[int],
    ff_sparsity: int,
    center_layernorm: bool,
    mode: Mode,
    use_bfloat16: bool = False,
    ff_sparsity_type: str = "1inN",
) -> list[Layers]:
    """A feed-forward block on `[batch, length, d_model]`, without its residual connection."""
    _refuse_sparsity(ff_sparsity=ff_sparsity)
    hidden = [
        tl.Dense(d_ff, use_bfloat16=use_bfloat16),
        tl.Dropout(ff_dropout, shared_axes=[-2], mode=mode),
        ff_activation(),
        tl.Dense(d_model, use_bfloat16=use_bfloat16),
    ]
    block: Layers = [
        tl.LayerNorm(center=center_layernorm),
        hidden,
        tl.Dropout(dropout, dropout_shared_axes, mode),
    ]
    if ff_chunk_size > 0:
        block = tl.BatchLeadingAxes(
            tl.Chunk(tl.Serial(block), ff_chunk_size), n_last_axes_to_keep=1
        )
    if ff_use_sru:
        n_srus, n_units = ff_use_sru if isinstance(ff_use_sru, Sequence) else (ff_use_sru, 32)
        block = tl.Residual(
            tl.LayerNorm(center=center_layernorm),
            tl.Dense(n_units),
            [tl.SRU(n_units, mode=mode) for _ in range(n_srus)],
            tl.Dense(d_model),
            shortcut=block,
        )
    return [block]


def ApplyAttentionLayer(
    attention_type: Callable[..., tl.Layer],
    d_model: int,
    n_heads: int,
    d_qk: int,
    d_v: int,
    causal: bool,
    masked: bool,
    attention_dropout: float,
    output_dropout: float,
    attention_chunk_size: int,
    mode: Mode,
) -> tl.Layer:
    """Makes an attention layer by calling `attention_type` with the arguments that it takes.

    It is first called like `SelfAttention`, and after a `TypeError` like `CausalAttention`. Its
    signature cannot decide that, because a wrapper may take `**kwargs`.

    Raises:
        TypeError: If both calls raise one. The message gives both reasons.
    """
    try:
        attention = attention_type(
            n_heads=n_heads,
            d_qk=d_qk,
            d_v=d_v,
            causal=causal,
            masked=masked,
            output_dropout=output_dropout,
            attention_dropout=attention_dropout,
            mode=mode,
        )
    except TypeError as first_error:
        try:
            attention = attention_type(
                d_model, n_heads=n_heads, dropout=attention_dropout, mode=mode
            )
        except TypeError as second_error:
            raise TypeError(
                "attention_type failed with both sets of arguments.\n"
                f"  Called like SelfAttention: {_first_line(first_error)}\n"
                f"  Called like CausalAttention: {_first_line(second_error)}"
            ) from second_error
    if attention_chunk_size < 1:
        return attention
    return _ChunkedAttention(attention, attention_chunk_size, mode)


def _first_line(error: Exception) -> str:
    """Leaves out the lines that gin appends, which would blame a missing binding."""
    return str(error).partition("\n")[0]


class _ChunkedAttention(tl.Serial):
    """Runs attention on `chunk_size` examples at a time, as `Chunk` does.

    Attention that keeps state for each example gets the whole batch instead.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, attention: tl.Layer, chunk_size: int, mode: Mode) -> None:
        super().__init__(tl.Chunk(attention, chunk_size).sublayers, name="Serial")
        self._attention = attention
        self.mode = checked_mode(mode)

    def forward(self, xs: Tree) -> Tree:
        # LSH attention limits its memory by itself, with `n_parallel_heads`.
        if self.mode == "predict" or isinstance(self._attention, tl.LSHSelfAttention):
            return self._attention(xs)
        return super().forward(xs)


def DecoderBlock(
    d_model: int,
    d_ff: int,
    n_heads: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    mode: Mode,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_chunk_size: int,
    ff_use_sru: int | Sequence[int],
    ff_sparsity: int,
    ff_sparsity_type: str,
    attention_chunk_size: int,
    attention_type: Callable[..., tl.Layer],
    n_attention_layers: int = 1,
    n_feedforward_layers: int = 1,
) -> list[tl.Layer]:
    """Residual causal self-attention and feed-forward layers, on `[batch, length, d_model]`."""
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    attention_layers = [
        parts.residual(_self_attention(parts, attention_type, attention_chunk_size, causal=True))
        for _ in range(n_attention_layers)
    ]
    feed_forward_layers = [
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity)
        for _ in range(n_feedforward_layers)
    ]
    return attention_layers + feed_forward_layers


def EncoderBlock(
    d_model: int,
    d_ff: int,
    n_heads: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    mode: Mode,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_chunk_size: int,
    ff_use_sru: int | Sequence[int],
    ff_sparsity: int,
    ff_sparsity_type: str,
    attention_chunk_size: int,
    attention_type: Callable[..., tl.Layer],
    n_attention_layers: int = 1,
    n_feedforward_layers: int = 1,
) -> list[tl.Layer]:
    """Like `DecoderBlock`, but not causal, on the stack `(vectors, mask from PaddingMask)`."""
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)

    def attention() -> tl.Layer:
        layer = _self_attention(parts, attention_type, attention_chunk_size, causal=False)
        if (layer.n_in, layer.n_out) != (2, 1):
            return layer
        # `SelfAttention` and its like take a mask `[batch, length]`, and do not hand it on.
        return tl.Serial(tl.Select([0, 1, 1]), tl.Parallel([], flat_mask()), layer)

    attention_layers = [parts.residual(attention()) for _ in range(n_attention_layers)]
    feed_forward_layers = [
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity)
        for _ in range(n_feedforward_layers)
    ]
    return attention_layers + feed_forward_layers


def EncoderDecoderBlock(
    d_model: int,
    d_ff: int,
    n_heads: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    mode: Mode,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float,
    ff_chunk_size: int,
    ff_use_sru: int | Sequence[int],
    ff_sparsity: int,
    ff_sparsity_type: str,
    attention_chunk_size: int,
    attention_type: Callable[..., tl.Layer],
    enc_dec_attention_sparsity: int = 0,
) -> list[tl.Layer]:
    """A `DecoderBlock` that also attends to a source, on the stack `(vectors, mask, source)`."""
    _refuse_sparsity(enc_dec_attention_sparsity=enc_dec_attention_sparsity)
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return [
        parts.residual(_self_attention(parts, attention_type, attention_chunk_size, causal=True)),
        parts.cross_attention(),
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity),
    ]


def flat_mask() -> tl.Layer:
    """Maps the mask from `PaddingMask` to `[batch, length]`."""
    return tl.Fn("RemoveAxes12", _without_axes_1_and_2, traits=STOCK)


def _without_axes_1_and_2(mask: Array) -> Array:
    return mask[:, 0, 0, :]


def logits_layer(vocab_size: int, sparsity: int, d_lowrank: int, prob: float | None) -> tl.Layer:
    """Maps vectors to logits."""
    _refuse_sparsity(loss_sparsity=sparsity, loss_d_lowrank=d_lowrank, loss_sparsity_prob=prob)
    return tl.AssertFunction("...d->...v", tl.Dense(vocab_size))


def _refuse_sparsity(**options: object) -> None:
    """Raises a `NotImplementedError` if any of the options is switched on."""
    for name, value in options.items():
        if value:
            raise NotImplementedError(
                f"{name}={value!r} is not supported, as Stackwise has no sparse layers. Leave it "
                "out to get dense ones."
            )


def _self_attention(
    parts: Parts, attention_type: Callable[..., tl.Layer], chunk_size: int, causal: bool
) -> tl.Layer:
    d_head = parts.d_model // parts.n_heads
    return ApplyAttentionLayer(
        attention_type,
        parts.d_model,
        parts.n_heads,
        d_qk=d_head,
        d_v=d_head,
        causal=causal,
        masked=not causal,
        attention_dropout=parts.dropout_rate,
        output_dropout=parts.dropout_rate,
        attention_chunk_size=chunk_size,
        mode=parts.mode,
    )


def _feed_forward(
    parts: Parts, dropout: float, chunk_size: int, use_sru: int | Sequence[int], sparsity: int
) -> tl.Layer:
    block = FeedForwardWithOptions(
        parts.d_model,
        parts.d_ff,
        parts.dropout_rate,
        parts.dropout_shared_axes,
        parts.activation,
        ff_dropout=dropout,
        ff_chunk_size=chunk_size,
        ff_use_sru=use_sru,
        ff_sparsity=sparsity,
        center_layernorm=True,
        mode=parts.mode,
    )
    return tl.Residual(block)
