"""Layers that make `[batch, length, d_model]` shorter or longer by the factor `shorten_factor`.

Each ignores the arguments that it does not know, so `HourglassLM` can make any of them alike.
"""

from collections.abc import Callable, Sequence
from functools import partial

from stackwise.base import Fn, Layer
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.combinators import Add, Branch, Residual, Select, Serial
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.attention.limits import require_sequences
from stackwise.layers.core import Dense, Dropout
from stackwise.layers.normalization import LayerNorm
from stackwise.layers.pooling import AvgPool
from stackwise.layers.research.relative_attention import RelativeAttentionLMLayer
from stackwise.validation import require_size


@configurable("trax.layers")
def AveragePooling(shorten_factor: int, *args: object, **kwargs: object) -> Layer:
    """Takes the mean of each `shorten_factor` consecutive vectors, and drops any remainder."""
    window = (require_size("shorten_factor", shorten_factor),)
    return AvgPool(window, window, "VALID")


@configurable("trax.layers")
def LinearPooling(
    shorten_factor: int,
    d_model: int,
    *args: object,
    dropout: float = 0.0,
    mode: Mode = "train",
    **kwargs: object,
) -> Serial:
    """Lays each `shorten_factor` consecutive vectors side by side, for a `Dense(d_model)`."""
    return Serial(JoinPositions(shorten_factor), Dense(d_model), Dropout(dropout, mode=mode))


@configurable("trax.layers")
def LinearUpsampling(
    shorten_factor: int,
    d_model: int,
    *args: object,
    dropout: float = 0.0,
    mode: Mode = "train",
    **kwargs: object,
) -> Serial:
    """Maps each vector to `shorten_factor` consecutive ones, by one `Dense`."""
    split = SplitPositions(shorten_factor)
    return Serial(Dense(shorten_factor * d_model), Dropout(dropout, mode=mode), split)


@configurable("trax.layers")
def NaiveUpsampling(shorten_factor: int, d_model: int, *args: object, **kwargs: object) -> Layer:
    """Repeats each vector `shorten_factor` times."""
    return _resampler("NaiveUpsampling", _repeated, shorten_factor)


@configurable("trax.layers")
def NoUpsampling(shorten_factor: int, d_model: int, *args: object, **kwargs: object) -> Layer:
    """Gives zeros of `shorten_factor` times the length."""
    return _resampler("NoUpsampling", _longer_zeros, shorten_factor)


def JoinPositions(factor: int) -> Layer:
    """Reshapes `[batch, length, depth]` to `[batch, length / factor, factor * depth]`."""
    return _resampler("JoinPositions", _joined, factor)


def SplitPositions(factor: int) -> Layer:
    """Undoes `JoinPositions`."""
    return _resampler("SplitPositions", _split, factor)


def _resampler(name: str, resample: Callable[..., Array], factor: int) -> Layer:
    return Fn(name, partial(resample, factor=require_size("shorten_factor", factor)), traits=STOCK)


def _repeated(x: Array, factor: int) -> Array:
    return np.repeat(x, factor, axis=1)


def _longer_zeros(x: Array, factor: int) -> Array:
    return np.zeros_like(_repeated(x, factor))


def _joined(x: Array, factor: int) -> Array:
    require_sequences(x)
    batch, length, depth = x.shape
    if length % factor:
        raise ValueError(f"The length must be a multiple of {factor}; got {length}. Pad the input.")
    return np.reshape(x, (batch, length // factor, factor * depth))


def _split(x: Array, factor: int) -> Array:
    require_sequences(x)
    batch, length, depth = x.shape
    return np.reshape(x, (batch, length * factor, depth // factor))


def FeedForwardBlock(
    d_model: int,
    d_ff: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    mode: Mode,
    activation: Callable[[], Layer],
) -> list[Layer]:
    """Returns `Dense(d_ff)`, the activation, dropout and `Dense(d_model)`."""
    return [Dense(d_ff), activation(), Dropout(dropout, dropout_shared_axes, mode), Dense(d_model)]


@configurable("trax.layers")
def AttentionResampling(
    shorten_factor: int,
    d_model: int,
    is_upsampling: bool,
    d_ff: int,
    n_heads: int,
    dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    mode: Mode,
    ff_activation: Callable[[], Layer],
    context_bias_layer: Layer,
    location_bias_layer: Layer,
    total_pooling: int,
    resampling_fn: Callable[..., Layers],
) -> list[Layer]:
    """A Transformer block in which the resampled vectors attend causally to the original ones.

    `resampling_fn` makes the resampling layer, as `AveragePooling` does. If `is_upsampling`, there
    is a second input, of the greater length. It is added to the resampled vectors, and also stays
    on the stack. The biases and `total_pooling` go to the `RelativeAttentionLMLayer`.
    """
    drop = partial(Dropout, dropout, dropout_shared_axes, mode)
    attention = RelativeAttentionLMLayer(
        d_model,
        context_bias_layer,
        location_bias_layer,
        total_pooling,
        n_heads=n_heads,
        dropout=dropout,
        mode=mode,
    )
    feed_forward = FeedForwardBlock(
        d_model, d_ff, dropout, dropout_shared_axes, mode, ff_activation
    )
    add_skip = [Serial(Select([0, 2, 1, 2]), Add())] if is_upsampling else []
    return [
        LayerNorm(),
        Branch([resampling_fn(shorten_factor, d_model, mode=mode), LayerNorm()], []),
        *add_skip,  # resampled, original, and any skip
        Residual(Select([0, 1, 1]), attention, drop()),
        Residual(LayerNorm(), feed_forward, drop()),
    ]
