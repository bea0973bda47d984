"""Transformers whose blocks start out doing nothing (ReZero, Bachlechner et al., 2020).

Each residual branch is scaled by a learnt number that starts at 0. Otherwise the models, and their
arguments, are those of `models.transformer`.
"""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import portable
from stackwise.combinators.serial import Layers, flatten_layers
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key
from stackwise.models.parts import Parts, classifier_head, sequence_to_sequence

__all__ = [
    "ReZeroTransformer",
    "ReZeroTransformerDecoder",
    "ReZeroTransformerEncoder",
    "ReZeroTransformerLM",
    "ResidualZero",
]


def ResidualZero(*layers: Layers, shortcut: Layers = None) -> tl.Serial:
    """Computes `shortcut(x) + a * layers(x)`, with a trainable scalar `a` that starts at 0."""
    flat = flatten_layers(layers)
    branch = flat[0] if len(flat) == 1 else tl.Serial(flat)
    return tl.Residual(branch, tl.Weights(_zeros), tl.Multiply(), shortcut=shortcut)


@portable
def _zeros(shape: Sequence[int], rng: Key) -> Array:
    return np.zeros(shape, np.float32)


class _ReZeroParts(Parts):
    """`Parts` whose residual blocks are `ResidualZero`s."""

    def residual(self, *layers: tl.Layer) -> tl.Layer:
        return ResidualZero(tl.LayerNorm(), layers, self.dropout())

    def feed_forward(self) -> tl.Layer:
        dropout = self.dropout()  # One layer in both places, as Trax's checkpoints have it.
        return ResidualZero(tl.LayerNorm(), self.two_dense_layers(dropout), dropout)

    def encoder_decoder_block(self) -> list[tl.Layer]:
        self_attention = self.residual(self.attention(tl.CausalAttention))
        # Unlike in the other blocks, this feed-forward block has two separate dropout layers.
        return [self_attention, self.cross_attention(), super().feed_forward()]


@configurable("trax.models")
def ReZeroTransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """A `TransformerLM` with `ResidualZero` blocks."""
    parts = _ReZeroParts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    stack = parts.causal_stack(vocab_size, max_len, n_layers)
    return tl.Serial(tl.ShiftRight(mode=mode), stack, tl.Dense(vocab_size))


@configurable("trax.models")
def ReZeroTransformerDecoder(
    vocab_size: int | None = None,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """A `TransformerDecoder` with `ResidualZero` blocks."""
    parts = _ReZeroParts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return tl.Serial(parts.causal_stack(vocab_size, max_len, n_layers))


@configurable("trax.models")
def ReZeroTransformerEncoder(
    vocab_size: int,
    n_classes: int = 10,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Serial:
    """A `TransformerEncoder` with `ResidualZero` blocks."""
    parts = _ReZeroParts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    return tl.Serial(
        tl.Branch([*parts.embedding(vocab_size), parts.positions(max_len)], tl.PaddingMask(0)),
        [parts.encoder_block() for _ in range(n_layers)],
        classifier_head(n_classes),
    )


@configurable("trax.models")
def ReZeroTransformer(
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
) -> tl.Serial:
    """A `Transformer` with `ResidualZero` blocks."""
    parts = _ReZeroParts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    source = parts.embedding(input_vocab_size)
    target = source if output_vocab_size is None else parts.embedding(output_vocab_size)
    return sequence_to_sequence(
        [
            source,
            parts.positions(max_len),
            [parts.encoder_block() for _ in range(n_encoder_layers)],
        ],
        [target, parts.positions(max_len)],
        [parts.encoder_decoder_block() for _ in range(n_decoder_layers)],
        tl.Dense(output_vocab_size or input_vocab_size),
        mode,
    )
