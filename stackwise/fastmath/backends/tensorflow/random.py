"""Random numbers with the same bits as JAX's; see `threefry`."""

import functools
import math

import numpy as np
import tensorflow as tf

from stackwise.fastmath.backends.numpy.threefry import encipher
from stackwise.fastmath.backends.tensorflow.conversion import as_tensor, narrowed
from stackwise.fastmath.backends.tensorflow.numpy import finfo
from stackwise.fastmath.types import Array, DType, Function, Key, Shape


def _threefry(key: Key, counters: Array) -> Array:
    """Maps `uint32[2]` and `uint32[n]` to `uint32[n, 2]`."""
    return tf.stack(encipher(key, counters), axis=-1)


@functools.cache
def _traced_threefry() -> Function:
    """Traces `_threefry` once, since inlining it would add 200 nodes to a graph for each use."""
    specs = tf.TensorSpec([2], tf.uint32), tf.TensorSpec([None], tf.uint32)
    function: Function = tf.function(_threefry, autograph=False).get_concrete_function(*specs)
    return function


def make_key(seed: int) -> Key:
    low = tf.cast(seed, tf.uint32) if tf.is_tensor(seed) else int(seed) % 2**32
    return as_tensor([0, low], tf.uint32)


def raw_key(key: Key) -> Key:
    key = as_tensor(key)
    if key.shape != (2,) or not key.dtype.is_integer:
        raise TypeError(
            f"A random key is a uint32[2]; got {key.dtype.name}{list(key.shape)}. Make one with "
            "`fastmath.random.get_prng(seed)`."
        )
    return tf.cast(key, tf.uint32)


def split(key: Key, num: int) -> Array:
    key, counters = raw_key(key), tf.cast(tf.range(num), tf.uint32)
    return tf.reshape(_traced_threefry()(key, counters), [num, 2])


def fold_in(key: Key, data: Array) -> Key:
    return tf.reshape(_traced_threefry()(raw_key(key), make_key(data)[1:]), [2])


def _bits(key: Key, shape: Shape) -> Array:
    words = split(key, math.prod(shape))
    return tf.reshape(words[:, 0] ^ words[:, 1], shape)


def uniform(key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
    dtype = narrowed(dtype)
    info = finfo(dtype)
    n_bits = 8 if info.nmant < 8 else info.bits
    mantissa = (_bits(key, shape) & (2**n_bits - 1)) >> (n_bits - info.nmant)
    fraction = tf.cast(tf.cast(mantissa, tf.float32) / 2.0**info.nmant, dtype)
    low, high = as_tensor(low, dtype), as_tensor(high, dtype)
    return tf.maximum(low, fraction * (high - low) + low)


def randint(key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
    """Reduces 64 random bits modulo the span, in 32-bit steps that wrap around as JAX's do."""
    limits = np.iinfo(narrowed(dtype))
    low = tf.clip_by_value(as_tensor(low, tf.int64), limits.min, limits.max)
    span = tf.maximum(tf.minimum(as_tensor(high, tf.int64), limits.max + 1) - low, 1)
    high_word, low_word = (tf.cast(_bits(half, shape), tf.int64) % span for half in split(key, 2))
    multiplier = (2**16 % span) ** 2 % 2**32 % span
    return tf.cast(low + (high_word * multiplier + low_word) % 2**32 % span, limits.dtype)


def normal(key: Key, shape: Shape, dtype: DType) -> Array:
    dtype = narrowed(dtype)
    above_minus_one = -1.0 + float(finfo(dtype).epsneg)
    return _normal_from_uniform(uniform(key, shape, dtype, above_minus_one, 1.0))


def truncated_normal(key: Key, low: float, high: float, shape: Shape) -> Array:
    ends = [as_tensor(end, tf.float32) for end in (low, high)]
    uniform_ends = [tf.math.erf(end / 2**0.5) for end in ends]
    draws = _normal_from_uniform(uniform(key, shape, tf.float32, *uniform_ends))
    return tf.clip_by_value(draws, *ends)


def _normal_from_uniform(x: Array) -> Array:
    """Computes `sqrt(2) * erfinv(x)`, in float64 because float32 loses digits in the tails."""
    return tf.cast(2**0.5 * tf.math.erfinv(tf.cast(x, tf.float64)), x.dtype)
