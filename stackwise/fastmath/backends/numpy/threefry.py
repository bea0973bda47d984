"""JAX's default random generator, in NumPy, so that a seed means the same on every backend.

It is Threefry-2x32 with 20 rounds (Salmon et al., 2011, "Parallel random numbers: as easy as 1, 2,
3"). Element `i` of a draw comes from enciphering the counter `(0, i)` with the key.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from stackwise.fastmath.types import Array, DType, Function, Key, Shape

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_CHUNK_SIZE = 2**15  # Small enough to stay in the processor's cache through all the rounds.


def encipher(key: Any, counters: Any, wrap: Function = lambda word: word) -> tuple[Any, Any]:
    """Returns two words per counter. Python's integers need a `wrap` that cuts them to 32 bits."""
    words = [key[0], key[1], key[0] ^ key[1] ^ _PARITY]
    a, b = words[0], wrap(counters + words[1])
    for i in range(1, 6):
        for distance in _ROTATIONS[(i - 1) % 2]:
            a = wrap(a + b)
            b = a ^ wrap(b << distance | b >> (32 - distance))
        a, b = wrap(a + words[i % 3]), wrap(b + words[(i + 1) % 3] + i)
    return a, b


def fold_in(key: Key, data: int) -> Key:
    """Enciphers `data`, in Python's integers: for one counter they are far faster than NumPy."""
    words = encipher(np.asarray(key).tolist(), int(data), lambda word: word & 0xFFFFFFFF)
    return np.array(words, np.uint32)


def split(key: Key, num: int) -> Array:
    return np.array([fold_in(key, i) for i in range(num)], np.uint32).reshape(num, 2)


def _bits(key: Key, shape: Shape) -> np.ndarray:
    key, bits = np.asarray(key), np.arange(math.prod(shape), dtype=np.uint32)
    for start in range(0, len(bits), _CHUNK_SIZE):
        chunk = bits[start : start + _CHUNK_SIZE]
        np.bitwise_xor(*encipher(key, chunk), out=chunk)
    return bits.reshape(shape)


def uniform(key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
    """Draws at most 32 bits per number, as JAX does unless it computes in 64."""
    info = ml_dtypes.finfo(dtype if np.dtype(dtype).itemsize < 4 else np.float32)
    n_bits = 8 if info.nmant < 8 else info.bits
    mantissa = (_bits(key, shape) & (2**n_bits - 1)) >> (n_bits - info.nmant)
    fraction = np.asarray(mantissa.astype(np.float32) / 2.0**info.nmant, dtype)
    low, high = np.asarray(low, dtype), np.asarray(high, dtype)
    return np.asarray(np.maximum(low, fraction * (high - low) + low))


def randint(key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
    """Reduces 64 random bits modulo the span, in 32-bit steps that wrap around as JAX's do."""
    span = np.maximum(np.asarray(high, np.int64) - low, 1)
    high_word, low_word = (_bits(half, shape).astype(np.int64) % span for half in split(key, 2))
    multiplier = (2**16 % span) ** 2 % 2**32 % span  # JAX's stand-in for `2**32 % span`.
    return np.asarray(low + (high_word * multiplier + low_word) % 2**32 % span, dtype)
