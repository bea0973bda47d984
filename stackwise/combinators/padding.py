"""The padding masks that `Scan`, `Bidirectional` and the recurrent layers take."""

from stackwise import shapes
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array


def real_positions(mask: Array, x: Array) -> Array:
    """Returns booleans `[batch, length]` from the mask of `x`, which is 0 or false at padding."""
    size = tuple(np.shape(x)[:2])
    if len(size) < 2 or tuple(np.shape(mask)) not in (size, (size[0], 1, 1, size[1])):
        raise ValueError(
            f"The mask {shapes.describe(mask)} does not fit the sequences {shapes.describe(x)}. "
            "It is the last input: [batch, length], or [batch, 1, 1, length] from `PaddingMask`."
        )
    return np.reshape(mask, size).astype(bool)


def padding_replaced(x: Array, is_real: Array, filler: Array = 0) -> Array:
    """Returns `x` with `filler` at the padding. `is_real` has the first axes of `x`."""
    if tuple(np.shape(x)[: len(is_real.shape)]) != tuple(is_real.shape):
        raise ValueError(
            f"With a mask, each output and carry needs a row per sequence; got "
            f"{shapes.describe(x)} for a batch of {is_real.shape[0]}."
        )
    new_axes = (1,) * (len(x.shape) - len(is_real.shape))
    is_real = np.reshape(is_real, (*is_real.shape, *new_axes))
    return np.where(is_real, x, filler).astype(x.dtype)
