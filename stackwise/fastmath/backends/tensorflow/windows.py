"""Convolution and pooling, on `[batch, ..., channels]`."""

import functools

import numpy as np
import tensorflow as tf

from stackwise.fastmath.backends.protocol import Pooling
from stackwise.fastmath.backends.tensorflow.conversion import as_tensor
from stackwise.fastmath.types import Array, Pairs, Shape


def conv(
    x: Array, w: Array, strides: Shape, padding: Pairs, x_dilation: Shape, w_dilation: Shape
) -> Array:
    # TensorFlow cannot dilate inputs at all, nor filters when there are strides.
    x, w = _dilate(x, (1, *x_dilation, 1)), _dilate(w, (*w_dilation, 1, 1))
    return tf.nn.convolution(_pad(x, padding, 0), w, list(strides), "VALID")


def pool(kind: Pooling, x: Array, window: Shape, strides: Shape, padding: Pairs) -> Array:
    """Combines shifted slices, which unlike `tf.nn.pool` works for any rank and dtype.

    It reduces the last axis first, so that a tie's gradient goes to the first maximum, as in JAX.
    """
    lowest = -np.inf if x.dtype.is_floating else x.dtype.min
    identity, combine = (lowest, tf.maximum) if kind == "max" else (0, tf.add)
    x = _pad(x, padding, identity)
    for axis in range(len(window), 0, -1):
        size, stride = window[axis - 1], strides[axis - 1]
        n_starts = x.shape[axis] - size + 1
        shifts = [_slice_of_axis(axis, slice(i, i + n_starts, stride)) for i in range(size)]
        x = functools.reduce(combine, [x[index] for index in shifts])
    return x


def _slice_of_axis(axis: int, part: slice) -> tuple[slice, ...]:
    return *[slice(None)] * axis, part


def _pad(x: Array, padding: Pairs, fill: float) -> Array:
    """Pads the spatial axes; a negative amount crops."""
    pairs = [(0, 0), *padding, (0, 0)]
    if np.min(pairs) < 0:
        x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]
    if np.max(pairs) > 0:
        x = tf.pad(x, np.maximum(pairs, 0), constant_values=as_tensor(fill, x.dtype))
    return x


def _dilate(x: Array, dilation: Shape) -> Array:
    """Puts `gap - 1` zeros after each element of an axis, and then drops those after the last."""
    for axis, gap in enumerate(dilation):
        if gap > 1:
            interleaved = tf.stack([x, *[tf.zeros_like(x)] * (gap - 1)], axis + 1)
            shape = [*x.shape[:axis], x.shape[axis] * gap, *x.shape[axis + 1 :]]
            x = tf.reshape(interleaved, shape)[_slice_of_axis(axis, slice(1 - gap))]
    return x
