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

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stackwise import layers as tl
from stackwise.combinators.serial import on_whole_sequences
from stackwise.config import configurable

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
    mode: str = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """A language model, from ids `[batch, length]` to logits `[batch, length, vocab_size]`.

    The logits at a position are for the token *at* that position, given the earlier ones, so the
    targets are the inputs themselves.
    """
    parts = _Parts(
        d_model, d_ff, n_heads, max_len, dropout, dropout_shared_axes, ff_activation, mode
    )
    return tl.Serial(
        tl.ShiftRight(mode=mode),
        parts.with_positions(tl.Embedding(vocab_size, d_model)),
        [parts.decoder_block() for _ in range(n_layers)],
        tl.LayerNorm(),
        tl.Dense(vocab_size),
    )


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
    mode: str = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """Causal blocks, from ids `[batch, length]` to `[batch, length, d_model]`, with no shift.

    Without `vocab_size`, the inputs are vectors `[batch, length, depth]`.
    """
    parts = _Parts(
        d_model, d_ff, n_heads, max_len, dropout, dropout_shared_axes, ff_activation, mode
    )
    embedding = tl.Dense(d_model) if vocab_size is None else tl.Embedding(vocab_size, d_model)
    return tl.Serial(
        parts.with_positions(embedding),
        [parts.decoder_block() for _ in range(n_layers)],
        tl.LayerNorm(),
    )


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
    mode: str = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """A classifier, from ids `[batch, length]` to logits `[batch, n_classes]`.

    Attention ignores the padding id 0; the final mean is over all positions, padding included.
    """
    parts = _Parts(
        d_model, d_ff, n_heads, max_len, dropout, dropout_shared_axes, ff_activation, mode
    )
    return tl.Serial(
        tl.Branch([], tl.PaddingMask(0)),  # ids, mask
        parts.with_positions(tl.Embedding(vocab_size, d_model)),  # vectors, mask
        [parts.encoder_block() for _ in range(n_layers)],
        tl.Select([0], n_in=2),  # vectors
        tl.LayerNorm(),
        tl.Mean(axis=1, keepdims=False),
        tl.Dense(n_classes),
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
    mode: str = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """An encoder and a decoder, from `(source ids, target ids)` to `(logits, target ids)`.

    The logits are `[batch, target length, output_vocab_size]`. Without `output_vocab_size`, source
    and target share one vocabulary and one embedding. The source's padding id is 0.
    """
    parts = _Parts(
        d_model, d_ff, n_heads, max_len, dropout, dropout_shared_axes, ff_activation, mode
    )
    source_embedding = target_embedding = tl.Embedding(input_vocab_size, d_model)
    if output_vocab_size is not None:
        target_embedding = tl.Embedding(output_vocab_size, d_model)

    encoder_parts = parts._replace(mode="eval" if mode == "predict" else mode)
    encoder = tl.Serial(
        encoder_parts.with_positions(source_embedding),
        [encoder_parts.encoder_block() for _ in range(n_encoder_layers)],
        tl.LayerNorm(),
    )
    on_whole_sequences(encoder)
    return tl.Serial(
        tl.Select([0, 1, 1]),  # source, target, target
        tl.Branch([], tl.PaddingMask(0)),  # source, mask, target, target
        tl.Cache(encoder) if mode == "predict" else encoder,  # encoded, mask, target, target
        tl.Select([2, 1, 0]),  # target, mask, encoded, target
        tl.ShiftRight(mode=mode),
        parts.with_positions(target_embedding),  # vectors, mask, encoded, target
        tl.Branch([], tl.EncoderDecoderMask()),
        [parts.encoder_decoder_block() for _ in range(n_decoder_layers)],
        tl.LayerNorm(),
        tl.Select([0], n_in=3),  # vectors, target
        tl.Dense(output_vocab_size or input_vocab_size),
    )


class _Parts(NamedTuple):
    """Makes the pieces of one Transformer."""

    d_model: int
    d_ff: int
    n_heads: int
    max_len: int
    dropout_rate: float
    dropout_shared_axes: Sequence[int] | None
    activation: Callable[[], tl.Layer]
    mode: str

    def with_positions(self, embedding: tl.Layer) -> list[tl.Layer]:
        positions = tl.PositionalEncoding(max_len=self.max_len, mode=self.mode)
        return [embedding, self.dropout(), positions]

    def decoder_block(self) -> list[tl.Layer]:
        """Acts on: vectors."""
        return [self.residual(self.attention(tl.CausalAttention)), self.feed_forward()]

    def encoder_block(self) -> list[tl.Layer]:
        """Acts on: vectors, mask."""
        return [self.residual(self.attention(tl.Attention)), self.feed_forward()]

    def encoder_decoder_block(self) -> list[tl.Layer]:
        """Acts on: vectors, mask, encoded source."""
        self_attention, feed_forward = self.decoder_block()
        cross_attention = self.residual(
            tl.Select([0, 2, 2, 1, 2]),  # queries, keys, values, mask, encoded
            self.attention(tl.AttentionQKV, cache_KV_in_predict=True),  # vectors, mask, encoded
        )
        return [self_attention, cross_attention, feed_forward]

    def attention(self, kind: Callable[..., tl.Layer], **options: bool) -> tl.Layer:
        return kind(
            self.d_model, n_heads=self.n_heads, dropout=self.dropout_rate, mode=self.mode, **options
        )

    def feed_forward(self) -> tl.Layer:
        hidden = [tl.Dense(self.d_ff), self.activation(), self.dropout()]
        return self.residual(*hidden, tl.Dense(self.d_model))

    def residual(self, *layers: tl.Layer) -> tl.Layer:
        return tl.Residual(tl.LayerNorm(), layers, self.dropout())

    def dropout(self) -> tl.Layer:
        return tl.Dropout(self.dropout_rate, self.dropout_shared_axes, self.mode)
