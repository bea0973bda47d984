"""Softmax."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.transforms import stop_gradient
from stackwise.fastmath.types import Array


@kernel
def softmax(x: Array, axis: int = -1) -> Array:
    """Computes `exp(x) / sum(exp(x))` along an axis, without overflow."""
    exponentials = np.exp(x - stop_gradient(np.max(x, axis=axis, keepdims=True)))
    return exponentials / np.sum(exponentials, axis=axis, keepdims=True)
