"""Weights in 16 bits, which are updated in float32 and rounded back."""

import ml_dtypes
import numpy

from stackwise.base.compiled import problems
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

ROUNDED_AWAY = (
    "Most of the update to an array of bfloat16 or float16 weights was lost in rounding. Keep the "
    "weights in float32, and train with precision='bfloat16' for speed."
)
_NARROW = (ml_dtypes.bfloat16, numpy.float16)


def in_full_precision(x: Array) -> Array:
    """Turns 16-bit floats into float32."""
    x = np.asarray(x)
    return x.astype(np.float32) if x.dtype in _NARROW else x


def rounded_like(old: Array, new: Array) -> Array:
    """Returns updated weights in the dtype of the old ones. Counts it if that undoes the update."""
    rounded = new.astype(np.result_type(old))
    if rounded.dtype in _NARROW and problems.are_counted():
        sizes = np.abs(new - in_full_precision(old))
        lost = np.where(rounded == old, sizes, 0.0)
        problems.add({ROUNDED_AWAY: np.sum(lost) > 0.5 * np.sum(sizes)})
    return rounded
