"""The Terraformer (Jaszczur et al., 2021): a reversible `Transformer2` with sparse layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.models.configurable_blocks import FFSparsity, flat_mask
from stackwise.models.configurable_positions import (
    EmbeddingAndPositionalEncodings,
    PosType,
    old_position_keywords,
)
from stackwise.models.reformer_blocks import (
    ALONG_POSITIONS,
    AttentionTypes,
    DecoderBlock,
    EncoderBlock,
    in_turn,
    mean_of_streams,
)
from stackwise.models.research.joining import (
    ConcatWithPadding,
    ConcatWithPadding2,
    StripFromConcatenateWithPadding,
    encoder_for,
)
from stackwise.models.research.row_by_row import RowByRow

__all__ = ["ConfigurableTerraformer", "Reformer2"]


class _Block(NamedTuple):
    """Reversible layers, and the depth of the two streams that come out of them."""

    layers: Layers
    depth: int


@configurable("trax.models")
@old_position_keywords
def ConfigurableTerraformer(
    input_vocab_size: int | None,
    output_vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    d_attention_key: int | None = None,
    d_attention_value: int | None = None,
    n_encoder_layers: int = 6,
    n_decoder_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    encoder_attention_type: Callable[..., tl.Layer] = tl.SelfAttention,
    encoder_decoder_attention_type: AttentionTypes = tl.SelfAttention,
    pos_type: PosType | None = "fixed-base",
    pos_axial_shape: Sequence[int] | None = (),
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_dropout: float | None = None,
    ff_sparsity: FFSparsity = 0,
    loss_sparsity_type: str = "mult",
    loss_sparsity: int = 0,
    loss_d_lowrank: int = 0,
    loss_sparsity_prob: float | None = None,
    attention_chunk_size: int = 0,
    n_layers_forget: int = 0,
    forget_dense: bool = True,
    n_decoder_attention_layers: int = 2,
    use_bfloat16: bool = False,
    reversible_encoder: bool = False,
    use_two_swaps_per_encoder_block: bool = True,
    center_layernorm: bool = True,
    half_before_layer: int | None = None,
    double_after_layer: int | None = None,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps `(source ids, target ids)` to `(logits, target ids)`, with the blocks of a Reformer.

    A causal decoder reads the encoded source and then the target. So the source's padding must be
    at its end, and in predict mode the decoder's caches need room for both. `models.transformer`
    and `models.configurable_blocks` describe the arguments that are not listed here.

    Args:
        input_vocab_size: With None, the inputs are `(vectors, mask [batch, length], target ids)`.
        d_attention_key: The depth of a decoder head's keys; by default `d_model // n_heads`.
        d_attention_value: The same for its values.
        encoder_decoder_attention_type: Makes the decoder's attention. The blocks take the entries
            of a list in turn.
        ff_dropout: By default `dropout`.
        n_layers_forget: After every so many blocks, the activations are stored, and a new
            reversible stack begins. 0 makes one stack.
        forget_dense: Whether, between two stacks, both streams become a `Dense` of their mean.
        n_decoder_attention_layers: The number of attention layers in each block of the decoder.
        use_bfloat16: Whether embeddings, feed-forward blocks and the last layer are stored so.
        reversible_encoder: Whether both of the encoder's streams go on to the decoder, in place of
            a normalised `Dense` of their mean.
        use_two_swaps_per_encoder_block: If false, the streams change places in each encoder block.
        center_layernorm: Whether the blocks' `LayerNorm`s subtract the mean.
        half_before_layer: All before this block of the decoder, counted from 0, has half of
            `d_model`, `d_ff` and the heads' depths. None or 0 halves nothing.
        double_after_layer: All after this block has twice those. None or 0 doubles nothing.
    """
    if d_model % (2 * n_heads):
        raise ArgumentError(f"n_heads ({n_heads}) must divide half of d_model ({d_model}).")
    d_head = d_model // n_heads
    sizes = d_model, d_ff, d_attention_key or d_head, d_attention_value or d_head
    options: dict[str, Any] = {
        "n_heads": n_heads,
        "dropout": dropout,
        "ff_activation": ff_activation,
        "ff_dropout": dropout if ff_dropout is None else ff_dropout,
        "ff_use_sru": ff_use_sru,
        "ff_chunk_size": ff_chunk_size,
        "ff_sparsity": ff_sparsity,
        "attention_chunk_size": attention_chunk_size,
        "center_layernorm": center_layernorm,
        "use_bfloat16": use_bfloat16,
        "mode": mode,
    }

    def scaled(n_halves: int) -> tuple[int, int, int, int]:
        a, b, c, d = (size * n_halves // 2 for size in sizes)
        return a, b, c, d

    def stack(blocks: list[_Block]) -> tl.Layer:
        return _stack(blocks, n_layers_forget, forget_dense)

    n_halves = 1 if half_before_layer else 2
    d_source, d_source_ff, _, _ = scaled(n_halves)
    source, target, n_logits = EmbeddingAndPositionalEncodings(
        input_vocab_size,
        d_source,
        mode,
        dropout,
        ALONG_POSITIONS,
        max_len,
        output_vocab_size,
        pos_type,
        pos_axial_shape,
        pos_d_axial_embs,
        pos_start_from_zero_prob,
        pos_max_offset_to_add,
        use_bfloat16,
    )
    encoder_block = functools.partial(
        EncoderBlock,
        d_source,
        d_source_ff,
        attention_type=encoder_attention_type,
        use_two_swaps_per_block=use_two_swaps_per_encoder_block,
        **options,
    )
    encoder = [
        tl.Dup(),
        stack([_Block(encoder_block(), d_source) for _ in range(n_encoder_layers)]),
    ]
    if not reversible_encoder:
        projection = tl.Dense(d_source, use_bfloat16=use_bfloat16)
        encoder += [mean_of_streams(), projection, tl.LayerNorm()]

    decoder, depth = [], d_source
    for i, kind in enumerate(in_turn(encoder_decoder_attention_type, n_decoder_layers)):
        block = DecoderBlock(
            *scaled(n_halves),
            attention_type=kind,
            n_attention_layers=n_decoder_attention_layers,
            **options,
        )
        decoder.append(_Block(block, depth))
        for is_widened in (i + 1 == half_before_layer, 0 < i == double_after_layer):
            if is_widened:
                n_halves, depth = 2 * n_halves, 2 * depth
                decoder.append(_Block(tl.ReversibleConcatenatePair(), depth))

    concat = ConcatWithPadding2(mode) if reversible_encoder else ConcatWithPadding(mode)
    strip = StripFromConcatenateWithPadding(mode)
    if reversible_encoder:
        join = [tl.Select([0, 1, 4, 2, 3]), concat]
    else:
        join = [tl.Select([0, 3, 1, 2]), concat, tl.Dup()]
    return tl.Serial(
        _embed_source(
            source, has_ids=input_vocab_size is not None
        ),  # vectors, mask, source, target
        tl.Serial(tl.Serial(), tl.Serial()),  # Keeps Trax's layout of weights and state.
        tl.Select([0, 1, 2, 3, 3]),
        tl.Parallel([], [], [], [tl.ShiftRight(mode=mode), target]),
        encoder_for([concat, strip], encoder, mode),  # encoded, mask, source, vectors, target
        join,  # joined, joined, source, target
        RowByRow(stack(decoder), mode) if decoder else stack([]),
        mean_of_streams(),
        tl.LayerNorm(),
        tl.Select([0, 1, 2, 2]),
        strip,  # vectors, target
        tl.SparseDenseWithOptions(
            n_logits,
            depth,
            loss_sparsity_type,
            loss_sparsity,
            loss_d_lowrank,
            loss_sparsity_prob,
            mode,
            use_bfloat16=use_bfloat16,
        ),
    )


@configurable("trax.models")
@functools.wraps(ConfigurableTerraformer, assigned=(), updated=())
def Reformer2(*args: Any, **kwargs: Any) -> tl.Serial:
    """The earlier name of `ConfigurableTerraformer`. Gin's bindings of either name apply."""
    return ConfigurableTerraformer(*args, **kwargs)


def _embed_source(embedder: tl.Layer, has_ids: bool) -> tl.Layer:
    """Maps the model's inputs to `(vectors, mask, source ids, target ids)`."""
    declare(embedder, sees_whole_sequences=True)
    if has_ids:
        parts = tl.Parallel(embedder, [tl.PaddingMask(0), flat_mask()])
        return tl.AssertFunction("bl,bt->bld,bl,bl,bt", tl.Serial(tl.Select([0, 0, 0, 1]), parts))
    parts = tl.Parallel(embedder, [], tl.Fn("MaskAsIds", _as_ids, traits=STOCK))
    return tl.AssertFunction("blf,bl,bt->bld,bl,bl,bt", tl.Serial(tl.Select([0, 1, 1, 2]), parts))


def _as_ids(mask: Array) -> Array:
    return (mask != 0).astype(np.int32)


def _stack(blocks: list[_Block], n_per_stack: int, has_dense: bool) -> tl.Layer:
    """Puts the blocks in `ReversibleSerial`s of `n_per_stack` each. The last may have one more."""
    if not n_per_stack or len(blocks) <= n_per_stack + 1:
        return tl.ReversibleSerial([block.layers for block in blocks])
    first, rest = blocks[:n_per_stack], blocks[n_per_stack:]
    forget = [mean_of_streams(), tl.Dense(first[-1].depth), tl.Dup()] if has_dense else []
    return tl.Serial(
        _stack(first, 0, has_dense), tl.Serial(forget), _stack(rest, n_per_stack, has_dense)
    )
