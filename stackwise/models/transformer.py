"""Transformers, with layer normalisation at the start of each residual block.

The models share these arguments:

- `d_model`: the depth of the vectors that pass from block to block.
- `d_ff`: the width of the hidden layer in each feed-forward block.
- `n_heads`: the number of attention heads, which divides `d_model`.
- `max_len`: the length of the longest sequence.
- `dropout`, `dropout_shared_axes`: the arguments of every `Dropout`.
- `mode`: 'train', 'eval' or 'predict'.
- `ff_activation`: makes the activation layer of the feed-forward blocks.
"""

import dataclasses
from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.models.parts import (
    Parts,
    classifier_head,
    sequence_to_sequence,
    whole_sequence_mode,
)

__all__ = ["Transformer", "TransformerDecoder", "TransformerEncoder", "TransformerLM"]


@configurable("trax.models")
def TransformerLM(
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
) -> tl.Serial:
    """A language model, from ids `[batch, length]` to logits `[batch, length, vocab_size]`.

    The logits at a position are for the token *at* that position, given the earlier ones, so the
    targets are the inputs themselves.
    """
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    stack = parts.causal_stack(vocab_size, max_len, n_layers)
    return tl.Serial(tl.ShiftRight(mode=mode), stack, tl.Dense(vocab_size))


@configurable("trax.models")
def TransformerDecoder(
    vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    max_len: int = 2048,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """Causal blocks, from ids `[batch, length]` to `[batch, length, d_model]`, with no shift.

    Without `vocab_size`, the inputs are vectors `[batch, length, depth]`.
    """
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return tl.Serial(parts.causal_stack(vocab_size, max_len, n_layers))


@configurable("trax.models")
def TransformerEncoder(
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
) -> tl.Serial:
    """A classifier, from ids `[batch, length]` to logits `[batch, n_classes]`.

    Attention ignores the padding id 0; the final mean is over all positions, padding included.
    """
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return tl.Serial(
        tl.Branch([], tl.PaddingMask(0)),  # ids, mask
        parts.embedding(vocab_size),  # vectors, mask
        parts.positions(max_len),
        [parts.encoder_block() for _ in range(n_layers)],
        classifier_head(n_classes),
    )


@configurable("trax.models")
def Transformer(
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
) -> tl.Serial:
    """An encoder and a decoder, from `(source ids, target ids)` to `(logits, target ids)`.

    The logits are `[batch, target length, output_vocab_size]`. Without `output_vocab_size`, source
    and target share one vocabulary and one embedding. The source's padding id is 0.
    """
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    source_embedding = target_embedding = tl.Embedding(input_vocab_size, d_model)
    if output_vocab_size is not None:
        target_embedding = tl.Embedding(output_vocab_size, d_model)
    encoder_parts = dataclasses.replace(parts, mode=whole_sequence_mode(mode))
    encoder = [
        [source_embedding, encoder_parts.dropout(), encoder_parts.positions(max_len)],
        *(encoder_parts.encoder_block() for _ in range(n_encoder_layers)),
    ]
    return sequence_to_sequence(
        encoder,
        [target_embedding, parts.dropout(), parts.positions(max_len)],
        [parts.encoder_decoder_block() for _ in range(n_decoder_layers)],
        tl.Dense(output_vocab_size or input_vocab_size),
        mode,
    )
