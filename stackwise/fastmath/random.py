"""Random numbers from explicit keys: one key always gives the same numbers on one backend.

Keys are raw `uint32[2]` arrays, so that they can be summed across devices and saved. JAX's typed
keys are accepted as well.
"""

from collections.abc import Sequence

import numpy as np

from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, DType, Key

__all__ = [
    "bernoulli",
    "fold_in",
    "get_prng",
    "normal",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]


def get_prng(seed: int) -> Key:
    """Returns the key for an integer seed."""
    return active().make_key(seed)


def split(prng: Key, num: int = 2) -> Array:
    """Returns `num` new keys, as a `[num, 2]` array."""
    return active().split(prng, num)


def fold_in(rng: Key, data: Array) -> Key:
    """Returns a new key that depends on `rng` and on the integer `data`."""
    return active().fold_in(rng, data)


def uniform(
    key: Key,
    shape: Sequence[int] = (),
    dtype: DType = np.float32,
    minval: Array = 0.0,
    maxval: Array = 1.0,
) -> Array:
    """Draws floats uniformly from `[minval, maxval)`."""
    return active().uniform(key, tuple(shape), dtype, minval, maxval)


def randint(
    key: Key, shape: Sequence[int], minval: Array, maxval: Array, dtype: DType = np.int32
) -> Array:
    """Draws integers uniformly from `[minval, maxval)`."""
    return active().randint(key, tuple(shape), dtype, minval, maxval)


def normal(key: Key, shape: Sequence[int] = (), dtype: DType = np.float32) -> Array:
    """Draws from the standard normal distribution."""
    return active().normal(key, tuple(shape), dtype)


def truncated_normal(key: Key, lower: float, upper: float, shape: Sequence[int] = ()) -> Array:
    """Draws float32 numbers from the standard normal distribution, cut to `[lower, upper]`."""
    return active().truncated_normal(key, lower, upper, tuple(shape))


def bernoulli(key: Key, p: Array = 0.5, shape: Sequence[int] | None = None) -> Array:
    """Draws booleans that are true with probability `p`; the default shape is that of `p`."""
    return uniform(key, np.shape(p) if shape is None else shape) < p
