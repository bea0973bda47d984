"""Limits that depend on values, such as whether a cache is full."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.types import Array


def enforce_limit(position: Array, limit: int, outputs: Array, problem: str) -> Array:
    """Returns `outputs` if `position <= limit`, and otherwise raises a `ValueError`.

    Compiled code cannot raise, so there the outputs become NaN instead of silently wrong.
    """
    if limit >= 0 and is_traced(position):
        return np.where(position <= limit, outputs, np.nan)
    if limit < 0 or int(position) > limit:
        raise ValueError(problem)
    return outputs
