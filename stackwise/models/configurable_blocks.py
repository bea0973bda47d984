"""The blocks of the configurable Transformers, which the Reformers also use.

Besides the arguments in `models.transformer`, they share these:

- `attention_type`: makes the self-attention layers. It is called like `SelfAttention`, or else
  like `CausalAttention`; set its other options with gin or `functools.partial`.
- `attention_chunk_size`: how many examples attention handles at a time; 0 for all.
- `ff_dropout`: the rate of dropout on the hidden layer of the feed-forward blocks; None for
  `dropout`.
- `ff_chunk_size`: how many positions a feed-forward block handles at a time; 0 for all.
- `ff_use_sru`: the number of `SRU`s, of 32 units each, that run beside each feed-forward block; or
  the pair `(number of SRUs, units of each)`.
- `pos_type`, and the other arguments that start with `pos_`: see `PositionalEncoder`.
- `ff_sparsity`, `ff_sparsity_type`: if the first is not 0, the feed-forward blocks are sparse, and
  ignore `ff_activation` and `ff_dropout`. The type '1inN' makes a `SparseFF`, and `ff_sparsity` is
  its `n_elements_in_block`; or that and `d_lowrank`; or those, `temperature` and `quant_prob`; in a
  tuple, or in a string such as '32 64'. With 'Block' or 'Switch', it is the `n_experts` of a
  `BlockSparseFF` or a `SwitchSparseFF`. Any other type leaves the blocks dense.
- `loss_sparsity_type`, `loss_sparsity`, `loss_d_lowrank`, `loss_sparsity_prob`: for the layer that
  makes the logits; see `SparseDenseWithOptions`.
- `enc_dec_attention_sparsity`: the pair `(q_sparsity, result_sparsity)` of the `AttentionQKV` that
  attends to the source. A number `n` above 0 stands for `(n, 'noop')`.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers
from stackwise.config.registry import suggestion
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.attention.multi_head import ProjectionSparsity
from stackwise.models.parts import Parts

__all__ = [
    "ApplyAttentionLayer",
    "DecoderBlock",
    "EncoderBlock",
    "EncoderDecoderBlock",
    "FeedForwardWithOptions",
]

FFSparsity: TypeAlias = int | tuple[float, ...] | list[float] | str
AttentionSparsity: TypeAlias = int | tuple[ProjectionSparsity, ProjectionSparsity]

_FF_SPARSITY_TYPES = ["1inN", "Block", "Switch"]


def FeedForwardWithOptions(
    d_model: int,
    d_ff: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    ff_activation: Callable[[], tl.Layer],
    ff_dropout: float | None,
    ff_chunk_size: int,
    ff_use_sru: int | Sequence[int],
    ff_sparsity: FFSparsity,
    center_layernorm: bool,
    mode: Mode,
    use_bfloat16: bool = False,
    ff_sparsity_type: str = "1inN",
) -> list[Layers]:
    """A feed-forward block on `[batch, length, d_model]`, without its residual connection."""
    kind = _checked_sparsity_type(ff_sparsity_type) if ff_sparsity else None
    block: Layers = [tl.LayerNorm(center=center_layernorm)]
    if kind == "1inN":  # It has its own dropout and chunks.
        sparse = tl.SparseFF(
            d_ff,
            **_sparse_ff_options(ff_sparsity, d_ff),
            use_bfloat16=use_bfloat16,
            mode=mode,
            dropout_rate=dropout,
            dropout_shared_axes=dropout_shared_axes,
            ff_chunk_size=ff_chunk_size,
        )
        block = [block, sparse]
    else:
        hidden: Layers
        if kind in ("Block", "Switch"):
            experts = tl.BlockSparseFF if kind == "Block" else tl.SwitchSparseFF
            hidden = experts(d_ff, cast(int, ff_sparsity), mode=mode)  # Which checks the number.
        else:
            hidden = [
                tl.Dense(d_ff, use_bfloat16=use_bfloat16),
                tl.Dropout(
                    dropout if ff_dropout is None else ff_dropout, shared_axes=[-2], mode=mode
                ),
                ff_activation(),
                tl.Dense(d_model, use_bfloat16=use_bfloat16),
            ]
        block = _in_chunks(
            [block, hidden, tl.Dropout(dropout, dropout_shared_axes, mode)], ff_chunk_size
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


def _checked_sparsity_type(kind: str) -> str:
    """Returns `kind`. An unknown one leaves the block dense, so a near miss gets a warning."""
    if kind not in _FF_SPARSITY_TYPES and (advice := suggestion(str(kind), _FF_SPARSITY_TYPES)):
        warnings.warn(f"ff_sparsity_type={kind!r} gives dense blocks.{advice}", stacklevel=3)
    return kind


def _sparse_ff_options(ff_sparsity: FFSparsity, d_ff: int) -> dict[str, Any]:
    """Returns the arguments of `SparseFF` that `ff_sparsity` stands for."""
    problem = (
        "ff_sparsity must be the number of units in a block; or that and d_lowrank; or those, "
        f"temperature and quant_prob. Got {ff_sparsity!r}."
    )
    numbers: Sequence[float]
    if isinstance(ff_sparsity, str):
        try:
            numbers = [int(word) if word.isdigit() else float(word) for word in ff_sparsity.split()]
        except ValueError as error:
            raise ArgumentError(problem) from error
    elif isinstance(ff_sparsity, (tuple, list)):
        numbers = ff_sparsity
    else:
        numbers = [ff_sparsity]
    if len(numbers) not in (1, 2, 4) or numbers[0] < 1:
        raise ArgumentError(problem)
    names = "n_elements_in_block", "d_lowrank", "temperature", "quant_prob"
    return {"d_lowrank": d_ff // numbers[0]} | dict(zip(names, numbers, strict=False))


def _in_chunks(layers: Layers, n_positions: int) -> Layers:
    if n_positions <= 0:
        return layers
    return tl.BatchLeadingAxes(tl.Chunk(tl.Serial(layers), n_positions), n_last_axes_to_keep=1)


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
    except ArgumentError:  # A `TypeError` too, but about a value: the call itself fitted.
        raise
    except TypeError as first_error:
        try:
            attention = attention_type(
                d_model, n_heads=n_heads, dropout=attention_dropout, mode=mode
            )
        except ArgumentError:
            raise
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
    ff_sparsity: FFSparsity,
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
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity, ff_sparsity_type)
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
    ff_sparsity: FFSparsity,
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
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity, ff_sparsity_type)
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
    ff_sparsity: FFSparsity,
    ff_sparsity_type: str,
    attention_chunk_size: int,
    attention_type: Callable[..., tl.Layer],
    enc_dec_attention_sparsity: AttentionSparsity = 0,
) -> list[tl.Layer]:
    """A `DecoderBlock` that also attends to a source, on the stack `(vectors, mask, source)`."""
    q_sparsity, result_sparsity = _as_pair(enc_dec_attention_sparsity)
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return [
        parts.residual(_self_attention(parts, attention_type, attention_chunk_size, causal=True)),
        parts.cross_attention(q_sparsity=q_sparsity, result_sparsity=result_sparsity),
        _feed_forward(parts, ff_dropout, ff_chunk_size, ff_use_sru, ff_sparsity, ff_sparsity_type),
    ]


def _as_pair(sparsity: AttentionSparsity) -> Sequence[ProjectionSparsity]:
    if isinstance(sparsity, (tuple, list)):
        return sparsity
    return (sparsity, "noop") if sparsity else (None, None)


def flat_mask() -> tl.Layer:
    """Maps the mask from `PaddingMask` to `[batch, length]`."""
    return tl.Fn("RemoveAxes12", _without_axes_1_and_2, traits=STOCK)


def _without_axes_1_and_2(mask: Array) -> Array:
    return mask[:, 0, 0, :]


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
    parts: Parts,
    dropout: float,
    chunk_size: int,
    use_sru: int | Sequence[int],
    sparsity: FFSparsity,
    sparsity_type: str,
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
        ff_sparsity_type=sparsity_type,
    )
    return tl.Residual(block)
