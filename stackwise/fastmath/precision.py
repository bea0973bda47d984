"""The precision in which matrix products and convolutions are computed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy

from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Function

_precision = ContextVar("precision", default="float32")
current_precision = _precision.get


def checked_precision(name: str) -> str:
    """Returns `name` if it is that of a precision."""
    if name not in ("float32", "bfloat16"):
        raise ValueError(f"precision must be 'float32' or 'bfloat16'; got {name!r}.")
    return name


@contextlib.contextmanager
def use_precision(name: str) -> Iterator[None]:
    """With 'bfloat16', the stock layers multiply matrices and convolve in 16 bits in this block.

    Weights, the arrays on the stack, normalisation, softmax and losses stay float32, so no loss
    scaling is needed. A compiled function keeps the precision that it was first traced in.
    """
    token = _precision.set(checked_precision(name))
    try:
        yield
    finally:
        _precision.reset(token)


def in_compute_dtype(multiply: Function, a: Array, b: Array, *options: Any) -> Array:
    """Returns `multiply(a, b, *options)` in its usual dtype, computed in the current precision."""
    np = active().numpy
    if current_precision() == "float32" or np.result_type(a, b) != numpy.float32:
        return multiply(a, b, *options)
    a, b = (np.asarray(x).astype(ml_dtypes.bfloat16) for x in (a, b))
    return multiply(a, b, *options).astype(numpy.float32)
