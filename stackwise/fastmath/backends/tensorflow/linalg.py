"""The part of `numpy.linalg` that the backend has; `tf.experimental.numpy` has none."""

import tensorflow as tf

from stackwise.fastmath.backends.tensorflow.conversion import as_inexact, promoted
from stackwise.fastmath.types import Array, Axes


def cholesky(a: Array) -> Array:
    return tf.linalg.cholesky(as_inexact(a))


def det(a: Array) -> Array:
    return tf.linalg.det(as_inexact(a))


def inv(a: Array) -> Array:
    return tf.linalg.inv(as_inexact(a))


def norm(
    x: Array, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Array:
    x = as_inexact(x)
    if ord in (None, "fro"):
        return tf.sqrt(tf.reduce_sum(tf.square(tf.abs(x)), axis, keepdims))
    return tf.norm(x, ord, (0, 1) if axis is None and x.ndim == 2 else axis, keepdims)


def qr(a: Array) -> tuple[Array, Array]:
    q, r = tf.linalg.qr(as_inexact(a))
    return q, r


def slogdet(a: Array) -> tuple[Array, Array]:
    sign, logarithm = tf.linalg.slogdet(as_inexact(a))
    return sign, logarithm


def solve(a: Array, b: Array) -> Array:
    a, b = promoted(as_inexact(a), b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    batch = tf.broadcast_static_shape(a.shape[:-2], b.shape[:-2])
    return tf.linalg.solve(*(tf.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))
