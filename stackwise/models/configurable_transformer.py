"""Transformers with a choice of attention, positions and feed-forward blocks.

Their inputs and outputs are those of `models.transformer`. `models.configurable_blocks` describes
the further arguments.
"""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.models.configurable_blocks import (
    ApplyAttentionLayer,
    AttentionSparsity,
    DecoderBlock,
    EncoderBlock,
    EncoderDecoderBlock,
    FeedForwardWithOptions,
    FFSparsity,
)
from stackwise.models.configurable_positions import (
    EmbeddingAndPositionalEncodings,
    PositionalEncoder,
    PosType,
    old_position_keywords,
)
from stackwise.models.parts import classifier_head, sequence_to_sequence

__all__ = [
    "ApplyAttentionLayer",
    "ConfigurableTransformer",
    "ConfigurableTransformerEncoder",
    "ConfigurableTransformerLM",
    "DecoderBlock",
    "EmbeddingAndPositionalEncodings",
    "EncoderBlock",
    "EncoderDecoderBlock",
    "FeedForwardWithOptions",
    "PositionalEncoder",
]


@configurable("trax.models")
@old_position_keywords
def ConfigurableTransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    max_len: int = 2048,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_dropout: float = 0.1,
    ff_chunk_size: int = 0,
    ff_use_sru: int | Sequence[int] = 0,
    ff_sparsity: FFSparsity = 0,
    ff_sparsity_type: str = "1inN",
    loss_sparsity_type: str = "mult",
    loss_sparsity: int = 0,
    loss_d_lowrank: int = 0,
    loss_sparsity_prob: float | None = None,
    attention_chunk_size: int = 0,
    attention_type: Callable[..., tl.Layer] = tl.CausalAttention,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
) -> tl.Serial:
    """A `TransformerLM` with more options."""

    def block() -> list[tl.Layer]:
        return DecoderBlock(
            d_model,
            d_ff,
            n_heads,
            dropout,
            dropout_shared_axes,
            mode,
            ff_activation,
            ff_dropout,
            ff_chunk_size,
            ff_use_sru,
            ff_sparsity,
            ff_sparsity_type,
            attention_chunk_size,
            attention_type,
        )

    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model),
        tl.Dropout(dropout, dropout_shared_axes, mode),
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
        [block() for _ in range(n_layers)],
        tl.LayerNorm(),
        tl.SparseDenseWithOptions(
            vocab_size,
            d_model,
            loss_sparsity_type,
            loss_sparsity,
            loss_d_lowrank,
            loss_sparsity_prob,
            mode,
        ),
    )


@configurable("trax.models")
@old_position_keywords
def ConfigurableTransformerEncoder(
    vocab_size: int,
    n_classes: int = 10,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    max_len: int = 2048,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_dropout: float = 0.1,
    ff_chunk_size: int = 0,
    ff_use_sru: int | Sequence[int] = 0,
    ff_sparsity: FFSparsity = 0,
    ff_sparsity_type: str = "1inN",
    attention_chunk_size: int = 0,
    attention_type: Callable[..., tl.Layer] = tl.Attention,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
) -> tl.Serial:
    """A `TransformerEncoder` with more options."""

    def block() -> list[tl.Layer]:
        return EncoderBlock(
            d_model,
            d_ff,
            n_heads,
            dropout,
            dropout_shared_axes,
            mode,
            ff_activation,
            ff_dropout,
            ff_chunk_size,
            ff_use_sru,
            ff_sparsity,
            ff_sparsity_type,
            attention_chunk_size,
            attention_type,
        )

    embedding, _, _ = EmbeddingAndPositionalEncodings(
        vocab_size,
        d_model,
        mode,
        dropout,
        dropout_shared_axes,
        max_len,
        pos_type=pos_type,
        pos_axial_shape=pos_axial_shape,
        pos_d_axial_embs=pos_d_axial_embs,
    )
    return tl.Serial(
        tl.Branch(embedding, tl.PaddingMask(0)),  # vectors, mask
        [block() for _ in range(n_layers)],
        classifier_head(n_classes),
    )


@configurable("trax.models")
@old_position_keywords
def ConfigurableTransformer(
    input_vocab_size: int,
    output_vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    n_encoder_layers: int = 6,
    n_decoder_layers: int = 6,
    n_heads: int = 8,
    max_len: int = 2048,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_dropout: float = 0.1,
    ff_chunk_size: int = 0,
    ff_use_sru: int | Sequence[int] = 0,
    ff_sparsity: FFSparsity = 0,
    ff_sparsity_type: str = "1inN",
    loss_sparsity_type: str = "mult",
    loss_sparsity: int = 0,
    loss_d_lowrank: int = 0,
    loss_sparsity_prob: float | None = None,
    attention_chunk_size: int = 0,
    encoder_attention_type: Callable[..., tl.Layer] = tl.Attention,
    encoder_decoder_attention_type: Callable[..., tl.Layer] = tl.CausalAttention,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
    enc_dec_attention_sparsity: AttentionSparsity = 0,
) -> tl.Serial:
    """A `Transformer` with more options.

    `encoder_decoder_attention_type` makes the decoder's self-attention.
    """
    # The first arguments of both `EncoderBlock` and `EncoderDecoderBlock`.
    block_args = (
        d_model,
        d_ff,
        n_heads,
        dropout,
        dropout_shared_axes,
        mode,
        ff_activation,
        ff_dropout,
        ff_chunk_size,
        ff_use_sru,
        ff_sparsity,
        ff_sparsity_type,
        attention_chunk_size,
    )
    source, target, n_logits = EmbeddingAndPositionalEncodings(
        input_vocab_size,
        d_model,
        mode,
        dropout,
        dropout_shared_axes,
        max_len,
        output_vocab_size,
        pos_type,
        pos_axial_shape,
        pos_d_axial_embs,
    )
    encoder = [EncoderBlock(*block_args, encoder_attention_type) for _ in range(n_encoder_layers)]
    decoder = [
        EncoderDecoderBlock(*block_args, encoder_decoder_attention_type, enc_dec_attention_sparsity)
        for _ in range(n_decoder_layers)
    ]
    head = tl.SparseDenseWithOptions(
        n_logits,
        d_model,
        loss_sparsity_type,
        loss_sparsity,
        loss_d_lowrank,
        loss_sparsity_prob,
        mode,
    )
    return sequence_to_sequence([source, encoder], target, decoder, head, mode)
