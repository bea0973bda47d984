"""The blocks, and the overall structures, that all kinds of Transformer share."""

import dataclasses
from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import declare
from stackwise.combinators.serial import Layers
from stackwise.layers.attention.multi_head import PredictionCache


@dataclasses.dataclass(frozen=True)
class Parts:
    """A Transformer's settings, with methods that make new layers from them.

    Below, `vectors` are `[batch, length, d_model]`. A block leaves the stack's shapes as they are.
    """

    d_model: int
    d_ff: int
    n_heads: int
    dropout_rate: float
    dropout_shared_axes: Sequence[int] | None
    activation: Callable[[], tl.Layer]
    mode: Mode

    def embedding(self, vocab_size: int | None) -> list[tl.Layer]:
        """Embeds ids; without `vocab_size`, projects vectors."""
        size = self.d_model
        layer = tl.Dense(size) if vocab_size is None else tl.Embedding(vocab_size, size)
        return [layer, self.dropout()]

    def positions(self, max_len: int) -> tl.Layer:
        return tl.PositionalEncoding(max_len=max_len, mode=self.mode)

    def causal_stack(self, vocab_size: int | None, max_len: int, n_layers: int) -> Layers:
        """Maps ids to normalised vectors, each of which depends on no later id."""
        return [
            self.embedding(vocab_size),
            self.positions(max_len),
            [self.decoder_block() for _ in range(n_layers)],
            tl.LayerNorm(),
        ]

    def decoder_block(self) -> list[tl.Layer]:
        """Causal self-attention and a feed-forward block, on `vectors`."""
        return [self.residual(self.attention(tl.CausalAttention)), self.feed_forward()]

    def encoder_block(self) -> list[tl.Layer]:
        """Self-attention and a feed-forward block, on the stack `(vectors, mask)`."""
        return [self.residual(self.attention(tl.Attention)), self.feed_forward()]

    def encoder_decoder_block(self) -> list[tl.Layer]:
        """A decoder block with cross-attention, on the stack `(vectors, mask, encoded source)`."""
        self_attention, feed_forward = self.decoder_block()
        return [self_attention, self.cross_attention(), feed_forward]

    def cross_attention(self, **options: object) -> tl.Layer:
        """Attention to the source, on the stack `(vectors, mask, encoded source)`."""
        attention = self.attention(tl.AttentionQKV, cache_KV_in_predict=True, **options)
        return self.residual(
            tl.Select([0, 2, 2, 1, 2]),  # queries, keys, values, mask, encoded
            attention,  # vectors, mask, encoded
        )

    def attention(self, kind: Callable[..., tl.Layer], **options: object) -> tl.Layer:
        return kind(
            self.d_model, n_heads=self.n_heads, dropout=self.dropout_rate, mode=self.mode, **options
        )

    def feed_forward(self) -> tl.Layer:
        return self.residual(*self.two_dense_layers(self.dropout()))

    def two_dense_layers(self, dropout: tl.Layer) -> list[tl.Layer]:
        return [tl.Dense(self.d_ff), self.activation(), dropout, tl.Dense(self.d_model)]

    def residual(self, *layers: tl.Layer) -> tl.Layer:
        """Computes `x + dropout(layers(layer_norm(x)))`."""
        return tl.Residual(tl.LayerNorm(), layers, self.dropout())

    def dropout(self) -> tl.Layer:
        return tl.Dropout(self.dropout_rate, self.dropout_shared_axes, self.mode)


def whole_sequence_mode(mode: Mode) -> Mode:
    """Returns the mode for an encoder, which gets its whole input even while a decoder predicts."""
    return "eval" if mode == "predict" else mode


def as_encoder(layers: Layers, mode: Mode) -> tl.Layer:
    """Joins the layers of an encoder. A model built for predict mode runs them only once."""
    encoder = declare(tl.Serial(layers), sees_whole_sequences=True)
    return PredictionCache(encoder) if mode == "predict" else encoder


def classifier_head(n_classes: int) -> Layers:
    """Maps `(vectors, mask)` to logits `[batch, n_classes]`, by the mean over all positions."""
    return [
        tl.Select([0], n_in=2),
        tl.LayerNorm(),
        tl.Mean(axis=1, keepdims=False),
        tl.Dense(n_classes),
    ]


def sequence_to_sequence(
    encoder: Layers, target_embedding: Layers, decoder_blocks: Layers, head: tl.Layer, mode: Mode
) -> tl.Serial:
    """Maps `(source ids, target ids)` to `(logits, target ids)`.

    Args:
        encoder: Maps `(source ids, mask)` to `(vectors, mask)`; a `LayerNorm` is added.
        target_embedding: Maps ids to vectors with positions.
        decoder_blocks: Act on `(vectors, mask, encoded source)`.
        head: Maps vectors to logits.
        mode: 'train', 'eval' or 'predict'.
    """
    return tl.Serial(
        tl.Select([0, 1, 1]),  # source, target, target
        tl.Branch([], tl.PaddingMask(0)),  # source, mask, target, target
        as_encoder([encoder, tl.LayerNorm()], mode),  # encoded, mask, target, target
        tl.Select([2, 1, 0]),  # target, mask, encoded, target
        tl.ShiftRight(mode=mode),
        target_embedding,  # vectors, mask, encoded, target
        tl.Branch([], tl.EncoderDecoderMask()),
        decoder_blocks,
        tl.LayerNorm(),
        tl.Select([0], n_in=3),  # vectors, target
        head,
    )
