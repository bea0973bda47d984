"""T5, and its later form with gated feed-forward blocks, which Flan-T5 has.

The models take `Transformer`'s arguments, those of `DistanceBiases`, and:

- `d_head`: the depth of an attention head, which need not be `d_model / n_heads`.
- `epsilon`: the `epsilon` of each `RMSNorm`.
- `is_gated`: whether the feed-forward blocks have a gate, as `GatedFeedForward` does.

Their parts are named `Encoder`, `Decoder`, `Block` and `Head`. The padding id is 0.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.models.parts import as_encoder, whole_sequence_mode

__all__ = ["T5", "T5Encoder"]


@configurable("trax.models")
def T5(
    vocab_size: int,
    *,
    d_model: int = 512,
    d_ff: int = 2048,
    n_encoder_layers: int = 6,
    n_decoder_layers: int = 6,
    n_heads: int = 8,
    d_head: int = 64,
    n_buckets: int = 32,
    max_distance: int = 128,
    dropout: float = 0.0,
    epsilon: float = 1e-6,
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    is_gated: bool = False,
    tie_embeddings: bool = True,
    scale_outputs: bool = True,
    max_inference_length: int = 512,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps `(source ids, target ids)` to `(logits, target ids)`, as `Transformer` does.

    With `tie_embeddings` the head uses the embedding's table, and with `scale_outputs` its inputs
    are divided by `sqrt(d_model)`. Sequences may have any length.
    """
    parts = _Parts(d_model, d_ff, n_heads, d_head, dropout, epsilon, ff_activation, is_gated, mode)
    biases = functools.partial(tl.DistanceBiases, n_heads, n_buckets, max_distance)
    embedding = tl.Embedding(vocab_size, d_model)
    head = tl.TiedLogits(embedding) if tie_embeddings else tl.Dense(vocab_size, use_bias=False)
    decoder = tl.Serial(
        tl.ShiftRight(mode=mode),
        embedding,
        parts.drop(),  # vectors, mask, encoded
        biases(is_causal=True),
        tl.Select([1, 2, 3, 0]),  # vectors, mask, encoded, biases
        [parts.decoder_block(max_inference_length) for _ in range(n_decoder_layers)],
        tl.Select([0], n_in=4),
        tl.RMSNorm(epsilon),
        parts.drop(),
        name="Decoder",
    )
    encoder_parts = dataclasses.replace(parts, mode=whole_sequence_mode(mode))
    encoder = encoder_parts.encoder(embedding, biases(), n_encoder_layers)
    return tl.Serial(
        tl.Select([0, 1, 1]),  # source, target, target
        declare(as_encoder(encoder, mode), title="Encoder"),  # encoded, mask, target, target
        tl.Select([2, 1, 0]),  # target, mask, encoded, target
        decoder,  # vectors, target
        _Scale(d_model**-0.5) if scale_outputs else None,
        declare(head, title="Head"),
        name="T5",
    )


@configurable("trax.models")
def T5Encoder(
    vocab_size: int,
    *,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    d_head: int = 64,
    n_buckets: int = 32,
    max_distance: int = 128,
    dropout: float = 0.0,
    epsilon: float = 1e-6,
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    is_gated: bool = False,
    take_mean: bool = False,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps ids `[batch, length]` to vectors `[batch, length, d_model]`.

    With `take_mean` it gives their mean over the tokens that are no padding: `[batch, d_model]`.
    """
    parts = _Parts(d_model, d_ff, n_heads, d_head, dropout, epsilon, ff_activation, is_gated, mode)
    biases = tl.DistanceBiases(n_heads, n_buckets, max_distance)
    encoder = parts.encoder(tl.Embedding(vocab_size, d_model), biases, n_layers)
    return tl.Serial(
        tl.Serial(encoder, name="Encoder"),  # vectors, mask
        tl.Fn("Head", _mean_of_tokens, traits=STOCK) if take_mean else tl.Select([0], n_in=2),
        name="T5Encoder",
    )


@dataclasses.dataclass(frozen=True)
class _Parts:
    """The settings of the blocks, with methods that make new layers from them."""

    d_model: int
    d_ff: int
    n_heads: int
    d_head: int
    dropout: float
    epsilon: float
    activation: Callable[[], tl.Layer]
    is_gated: bool
    mode: Mode

    def encoder(self, embedding: tl.Layer, biases: tl.Layer, n_layers: int) -> Layers:
        """Maps ids to `(vectors, mask)`."""
        return [
            tl.Branch([embedding, self.drop()], tl.PaddingMask(0)),  # vectors, mask
            biases,
            tl.Select([1, 2, 0]),  # vectors, mask, biases
            [self.encoder_block() for _ in range(n_layers)],
            tl.Select([0, 1], n_in=3),
            tl.RMSNorm(self.epsilon),
            self.drop(),
        ]

    def encoder_block(self) -> tl.Layer:
        """Acts on `(vectors, mask, biases)`."""
        return tl.Serial(
            self.residual(tl.Select([0, 2, 1, 1, 2]), self.self_attention()),
            self.residual(self.feed_forward()),
            name="Block",
        )

    def decoder_block(self, max_inference_length: int) -> tl.Layer:
        """Acts on `(vectors, mask, encoded source, biases)`."""
        causal = self.self_attention(is_causal=True, max_inference_length=max_inference_length)
        return tl.Serial(
            self.residual(tl.Select([0, 3, 1, 2, 3]), causal),
            self.residual(tl.Select([0, 2, 2, 1, 2]), self.cross_attention()),
            self.residual(self.feed_forward()),
            name="Block",
        )

    def self_attention(self, is_causal: bool = False, max_inference_length: int = 0) -> tl.Layer:
        return tl.DistanceAttention(
            self.d_model,
            self.n_heads,
            d_head=self.d_head,
            is_causal=is_causal,
            dropout=self.dropout,
            max_inference_length=max_inference_length,
            mode=self.mode,
        )

    def cross_attention(self) -> tl.Layer:
        """Maps `(vectors, encoded, encoded, mask)` to `(vectors, mask)`."""
        dense = functools.partial(tl.Dense, self.n_heads * self.d_head, use_bias=False)
        return tl.Serial(
            tl.Parallel(
                # Unlike `PureAttention`, T5 does not divide its scores by this.
                tl.Serial(dense(), _Scale(math.sqrt(self.d_head)), name="Queries"),
                tl.Serial(dense(), name="Keys"),
                tl.Serial(dense(), name="Values"),
            ),
            tl.PureAttention(self.n_heads, self.dropout, self.mode),
            tl.Serial(tl.Dense(self.d_model, use_bias=False), name="Output"),
            name="CrossAttention",
        )

    def feed_forward(self) -> tl.Layer:
        dense = functools.partial(tl.Dense, use_bias=False)
        hidden: Layers = [dense(self.d_ff), self.activation()]
        if self.is_gated:
            hidden = [tl.Branch(hidden, dense(self.d_ff)), tl.Multiply()]
        return tl.Serial(hidden, self.drop(), dense(self.d_model), name="FeedForward")

    def residual(self, *layers: tl.Layer) -> tl.Layer:
        return tl.Residual(tl.RMSNorm(self.epsilon), layers, self.drop())

    def drop(self) -> tl.Layer:
        return tl.Dropout(self.dropout, mode=self.mode)


def _Scale(factor: float) -> tl.Layer:
    times = functools.partial(_times, factor=factor)
    return tl.Fn("Scale", times, traits=STOCK.replace(is_positionwise=True))


def _times(x: Array, factor: float) -> Array:
    return x * factor


def _mean_of_tokens(vectors: Array, mask: Array) -> Array:
    weights = mask[:, 0, 0, :, None].astype(np.float32)
    return np.sum(vectors * weights, axis=1) / np.maximum(np.sum(weights, axis=1), 1.0)
