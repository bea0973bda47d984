"""Checks made when a layer is called: of its inputs, and of whether a cache is full."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.types import Array


def enforce_limit(position: Array, limit: int, outputs: Array, problem: str) -> Array:
    """Returns `outputs` if `position <= limit`, and otherwise raises `ValueError(problem)`.

    Compiled code cannot raise, so there the outputs become NaN instead of silently wrong.
    """
    if limit >= 0 and is_traced(position):
        return np.where(position <= limit, outputs, np.nan)
    if limit < 0 or int(position) > limit:
        raise ValueError(problem)
    return outputs


def require_sequences(x: Array, mask: Array = None) -> None:
    """Raises a `ValueError` unless `x` is `[batch, length, depth]` and `mask` `[batch, length]`."""
    if len(x.shape) != 3:
        raise ValueError(
            f"Expected [batch, length, depth], but got {x.shape}. Token ids must be "
            "[batch, length], and pass through an `Embedding` first."
        )
    if mask is not None and tuple(mask.shape) != tuple(x.shape[:2]):
        raise ValueError(
            f"The mask must be [batch, length], here {tuple(x.shape[:2])}; got {mask.shape}. "
            "Make it with `ids != 0`."
        )
