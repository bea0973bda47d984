"""The functions of `scipy.special` that fastmath offers."""

import tensorflow as tf

from stackwise.fastmath.backends.tensorflow.conversion import as_inexact, promoted
from stackwise.fastmath.types import Array, Axes


def logsumexp(a: Array, axis: Axes, b: Array, keepdims: bool) -> Array:
    if b is None:
        return tf.reduce_logsumexp(as_inexact(a), axis, keepdims)
    a, b = promoted(as_inexact(a), b)
    a = tf.where(b == 0, tf.constant(-float("inf"), a.dtype), a)
    largest = tf.stop_gradient(tf.reduce_max(a, axis, keepdims=True))
    largest = tf.where(tf.math.is_finite(largest), largest, tf.zeros_like(largest))
    total = tf.reduce_sum(b * tf.exp(a - largest), axis, keepdims)
    return tf.math.log(total) + tf.reshape(largest, total.shape)


def expit(x: Array) -> Array:
    return tf.sigmoid(as_inexact(x))


def erf(x: Array) -> Array:
    return tf.math.erf(as_inexact(x))
