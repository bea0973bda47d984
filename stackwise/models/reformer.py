"""Reformers (Kitaev et al., 2020): Transformers of reversible blocks, for long sequences.

The blocks act on two copies of the vectors, which update each other in turn, so gradients store no
activations for each block. `models.transformer` and `models.configurable_blocks` describe the
arguments.
"""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.models.configurable_blocks import FFSparsity, flat_mask
from stackwise.models.configurable_positions import (
    EmbeddingAndPositionalEncodings,
    PositionalEncoder,
    PosType,
    old_position_keywords,
)
from stackwise.models.parts import as_encoder
from stackwise.models.reformer_blocks import (
    ALONG_POSITIONS,
    AttentionTypes,
    DecoderBlock,
    EncoderBlock,
    EncoderDecoderBlock,
    in_turn,
    mean_of_streams,
)

__all__ = ["DecoderBlock", "EncoderBlock", "EncoderDecoderBlock", "Reformer", "ReformerLM"]


@configurable("trax.models")
@old_position_keywords
def ReformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    d_attention_key: int = 64,
    d_attention_value: int = 64,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    attention_type: AttentionTypes = tl.SelfAttention,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = (),
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
    ff_activation: Callable[[], tl.Layer] = tl.FastGelu,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_sparsity: FFSparsity = 0,
    loss_sparsity_type: str = "mult",
    loss_sparsity: int = 0,
    loss_d_lowrank: int = 0,
    loss_sparsity_prob: float | None = None,
    attention_chunk_size: int = 0,
    mode: Mode = "train",
) -> tl.Serial:
    """A language model like `TransformerLM`, from ids `[batch, length]` to logits for those ids.

    `d_attention_key` and `d_attention_value` are the depths in each head. If `attention_type` is a
    list, the blocks take its entries in turn.
    """
    blocks = [
        DecoderBlock(
            d_model,
            d_ff,
            d_attention_key,
            d_attention_value,
            n_heads,
            attention_type=kind,
            dropout=dropout,
            ff_activation=ff_activation,
            ff_dropout=dropout,
            ff_use_sru=ff_use_sru,
            ff_chunk_size=ff_chunk_size,
            ff_sparsity=ff_sparsity,
            attention_chunk_size=attention_chunk_size,
            mode=mode,
        )
        for kind in in_turn(attention_type, n_layers)
    ]
    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model),
        tl.Dropout(dropout, ALONG_POSITIONS, mode),
        PositionalEncoder(
            mode,
            dropout,
            max_len,
            pos_type,
            pos_axial_shape,
            pos_d_axial_embs,
            pos_start_from_zero_prob,
            pos_max_offset_to_add,
        ),
        tl.Dup(),
        tl.ReversibleSerial(blocks),
        tl.Concatenate(),
        tl.LayerNorm(),
        tl.Dropout(dropout, ALONG_POSITIONS, mode),
        tl.SparseDenseWithOptions(
            vocab_size,
            2 * d_model,
            loss_sparsity_type,
            loss_sparsity,
            loss_d_lowrank,
            loss_sparsity_prob,
            mode,
        ),
    )


@configurable("trax.models")
@old_position_keywords
def Reformer(
    input_vocab_size: int,
    output_vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    n_encoder_layers: int = 6,
    n_decoder_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_dropout: float | None = None,
    mode: Mode = "train",
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_sparsity: FFSparsity = 0,
    *,
    exact_cross_attention: bool | None = None,
) -> tl.Serial:
    """A model like `Transformer`, from `(source ids, target ids)` to `(logits, target ids)`.

    Source and target may differ in length. `ff_dropout` is `dropout` by default. Set the options of
    its `SelfAttention` and `EncDecAttention` layers with gin.

    **Pass `exact_cross_attention=True` for new models**: see `exact` in `EncDecAttention`.
    """
    if ff_dropout is None:
        ff_dropout = dropout
    source, target, n_logits = EmbeddingAndPositionalEncodings(
        input_vocab_size,
        d_model,
        mode,
        dropout,
        ALONG_POSITIONS,
        max_len,
        output_vocab_size,
        pos_type,
        pos_axial_shape,
        pos_d_axial_embs,
    )
    encoder = [
        EncoderBlock(
            d_model,
            d_ff,
            n_heads,
            tl.SelfAttention,
            dropout,
            ff_activation,
            ff_dropout,
            ff_use_sru,
            ff_chunk_size,
            ff_sparsity,
            mode=mode,
        )
        for _ in range(n_encoder_layers)
    ]
    decoder = [
        EncoderDecoderBlock(
            d_model,
            d_ff,
            n_heads,
            dropout,
            ff_activation,
            ff_dropout,
            mode,
            ff_use_sru,
            ff_chunk_size,
            ff_sparsity,
            exact_cross_attention=exact_cross_attention,
        )
        for _ in range(n_decoder_layers)
    ]
    return tl.Serial(
        tl.Select([0, 1, 1]),  # source, target, target
        tl.Branch([], [tl.PaddingMask(0), flat_mask()]),  # source, mask, target, target
        as_encoder([source, _on_two_copies(encoder)], mode),  # encoded, mask, target, target
        tl.Select([2, 0, 1]),  # target, encoded, mask, target
        tl.ShiftRight(mode=mode),
        target,
        _on_two_copies(decoder),  # vectors, encoded, mask, target
        tl.Select([0], n_in=3),  # vectors, target
        tl.Dense(n_logits),
    )


def _on_two_copies(blocks: Sequence[Sequence[tl.Layer]]) -> list[tl.Layer]:
    """Runs reversible blocks on two copies of the vectors, and normalises the mean of the two."""
    return [
        tl.Dup(),
        tl.ReversibleSerial(blocks),
        mean_of_streams(),
        tl.LayerNorm(),
    ]
