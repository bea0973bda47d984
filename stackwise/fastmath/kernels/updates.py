"""The arithmetic of optimizers that takes most of their time."""

from typing import NamedTuple

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.types import Array


class AdamRates(NamedTuple):
    """The scalars of `adam`."""

    learning_rate: Array
    b1: Array
    b2: Array
    eps: Array
    decay: Array


@kernel
def adam(
    g: Array, w: Array, m: Array, v: Array, t: Array, rates: AdamRates, scales_decay: bool
) -> tuple[Array, Array, Array]:
    """Returns the new `(w, m, v)` after update number `t`; `optimizers.Adam` has the formula.

    With `scales_decay`, the learning rate multiplies the weight decay too, as in `AdamW`.
    """
    learning_rate, b1, b2, eps, decay = rates
    t = np.asarray(t).astype(np.float32)
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
    if scales_decay:
        return w - learning_rate * (direction + decay * w), m, v
    return (1 - decay) * w - learning_rate * direction, m, v


@kernel
def sum_of_squares(*arrays: Array) -> Array:
    """Returns the sum of the squares of all the numbers in the arrays."""
    return sum((np.sum(np.square(x)) for x in arrays), np.zeros((), np.float32))
