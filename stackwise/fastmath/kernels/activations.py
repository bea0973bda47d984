"""Softmax and GELU."""

import math

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.ops import erf
from stackwise.fastmath.transforms import stop_gradient
from stackwise.fastmath.types import Array


@kernel
def softmax(x: Array, axis: int = -1) -> Array:
    """Computes `exp(x) / sum(exp(x))` along an axis, without overflow."""
    exponentials = np.exp(x - stop_gradient(np.max(x, axis=axis, keepdims=True)))
    return exponentials / np.sum(exponentials, axis=axis, keepdims=True)


@kernel
def gelu(x: Array) -> Array:
    """Computes `x / 2 * (1 + erf(x / sqrt(2)))`."""
    return 0.5 * x * (1.0 + erf(x / math.sqrt(2.0)))
