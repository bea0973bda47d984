"""Dropout, and a form that makes its mask with a cheap hash."""

import math

import numpy

from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.backends import active
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.types import Array, Key, Shape


@kernel
def dropout(x: Array, rate: float, key: Key, shared_axes: tuple[int, ...] = ()) -> Array:
    """Zeroes elements with probability `rate`, alike along `shared_axes`; scales up the rest."""
    is_kept = random.bernoulli(key, 1.0 - rate, _mask_shape(x, shared_axes))
    return _apply_mask(x, is_kept, rate)


def _mask_shape(x: Array, shared_axes: tuple[int, ...]) -> Shape:
    shape = list(x.shape)
    for axis in shared_axes:
        shape[axis] = 1
    return tuple(shape)


def _apply_mask(x: Array, is_kept: Array, rate: float) -> Array:
    return np.where(is_kept, x / (1.0 - rate), np.zeros_like(x))


def _has_32_bit_indices(x: Array, rate: float, key: Key, shared_axes: tuple[int, ...] = ()) -> bool:
    return math.prod(_mask_shape(x, shared_axes)) < 2**32


@faster_form(
    dropout,
    backend=None,
    applies=_has_32_bit_indices,
    supports={"gradient", "tangent", "vmap", "sharding"},
    draws_other_bits=True,
)
def hashed_dropout(x: Array, rate: float, key: Key, shared_axes: tuple[int, ...] = ()) -> Array:
    """Hashes each element's index to get the mask, for a tenth of the default generator's work."""
    bits = _hashed_bits(key, _mask_shape(x, shared_axes))
    return _apply_mask(x, bits >= numpy.uint32(int(rate * 2**32)), rate)


def _hashed_bits(key: Key, shape: Shape) -> Array:
    """Returns uint32s that are random enough for masks.

    Each is its own index, mixed by the shifts and multipliers of Chris Wellons's `triple32`. The
    key's second word enters halfway, or two keys would give the same bits at an offset.
    """
    word = numpy.uint32
    first, second = active().raw_key(key)
    x = np.arange(math.prod(shape), dtype=word) + first
    x = (x ^ x >> word(17)) * word(0xED5AD4BB) + second
    x = (x ^ x >> word(11)) * word(0xAC4C1B51)
    x = (x ^ x >> word(15)) * word(0x31848BAB)
    return np.reshape(x, shape)
