"""An encoder-decoder whose decoder reads the encoded source as the start of its own sequence."""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.models.configurable_blocks import DecoderBlock, EncoderBlock, FFSparsity, flat_mask
from stackwise.models.configurable_positions import (
    EmbeddingAndPositionalEncodings,
    PosType,
    old_position_keywords,
)
from stackwise.models.parts import whole_sequence_mode
from stackwise.models.research.joining import (
    ConcatWithPadding,
    ConcatWithPadding2,
    StripFromConcatenateWithPadding,
    encoder_for,
)
from stackwise.models.research.row_by_row import RowByRow

__all__ = [
    "ConcatWithPadding",
    "ConcatWithPadding2",
    "StripFromConcatenateWithPadding",
    "Transformer2",
]


@configurable("trax.models")
@old_position_keywords
def Transformer2(
    input_vocab_size: int,
    output_vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    n_encoder_layers: int = 6,
    n_decoder_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    ff_dropout: float = 0.1,
    ff_chunk_size: int = 0,
    ff_use_sru: int | Sequence[int] = 0,
    ff_sparsity: FFSparsity = 0,
    ff_sparsity_type: str = "1inN",
    attention_chunk_size: int = 0,
    encoder_attention_type: Callable[..., tl.Layer] = tl.Attention,
    n_encoder_attention_layers: int = 1,
    decoder_attention_type: Callable[..., tl.Layer] = tl.CausalAttention,
    n_decoder_attention_layers: int = 2,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
) -> tl.Serial:
    """Maps `(source ids, target ids)` to `(logits, target ids)`, with no cross-attention.

    A causal decoder reads the encoded source and then the target. So the source's padding must be
    at its end, and in predict mode the decoder's caches need room for both.
    `n_encoder_attention_layers` and `n_decoder_attention_layers` count the attention layers in each
    block. `models.transformer` and `models.configurable_blocks` describe the other arguments.
    """

    def blocks(
        kind: Callable[..., list[tl.Layer]], n_blocks: int, mode: Mode, *attention: object
    ) -> list[tl.Layer]:
        options = (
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
        return [layer for _ in range(n_blocks) for layer in kind(*options, *attention)]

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
    encoder = blocks(
        EncoderBlock,
        n_encoder_layers,
        whole_sequence_mode(mode),
        encoder_attention_type,
        n_encoder_attention_layers,
    )
    decoder = blocks(
        DecoderBlock, n_decoder_layers, mode, decoder_attention_type, n_decoder_attention_layers
    )
    concat, strip = ConcatWithPadding(mode), StripFromConcatenateWithPadding(mode)
    return tl.Serial(
        tl.Select([0, 0, 1, 1]),  # source, source, target, target
        tl.Branch([], tl.PaddingMask(0)),  # source, mask, source, target, target
        encoder_for([concat, strip], [source, encoder, tl.LayerNorm()], mode),
        tl.Select([1, 0]),  # mask, encoded, source, target, target
        flat_mask(),
        tl.Select([3, 1, 0, 2]),  # target, encoded, mask, source, target
        tl.ShiftRight(mode=mode),
        target,
        tl.Select([1, 0]),  # encoded, vectors, mask, source, target
        concat,  # joined, source, target
        [RowByRow(layer, mode) for layer in decoder],
        tl.LayerNorm(),
        tl.Select([0, 1, 2, 2]),
        strip,  # vectors, target
        tl.Dense(n_logits),
    )
