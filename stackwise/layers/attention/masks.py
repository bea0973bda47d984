"""Layers that say which positions attention may look at."""

from functools import partial

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.assert_shape import AssertFunction


@configurable("trax.layers")
def PaddingMask(pad: int = 0) -> Layer:
    """Maps ids `[batch, length]` to booleans `[batch, 1, 1, length]`, false at padding."""
    return AssertFunction(
        "bl->b11l", Fn(f"PaddingMask({pad})", partial(_padding_mask, pad=pad), traits=STOCK)
    )


def _padding_mask(ids: Array, pad: int) -> Array:
    return (ids != pad)[:, None, None, :]


@configurable("trax.layers")
def EncoderDecoderMask() -> PureLayer:
    """Repeats the encoder's `PaddingMask` for each position of the decoder.

    It maps `([batch, n_queries, depth], mask)` to float32 `[batch, 1, n_queries, n_keys]`.
    """
    return Fn("EncoderDecoderMask", _encoder_decoder_mask, traits=STOCK)


def _encoder_decoder_mask(decoder_input: Array, mask: Array) -> Array:
    batch, n_queries, _ = decoder_input.shape
    mask = np.reshape(mask, (batch, 1, 1, mask.shape[-1])).astype(np.float32)
    return np.broadcast_to(mask, (batch, 1, n_queries, mask.shape[-1]))
