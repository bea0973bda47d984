"""The settings that change how arrays are computed: optimizations, `jit`, and precision."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes
import numpy

from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Function

Precision: TypeAlias = Literal["float32", "bfloat16"]

# For the whole process.
_optimizations_are_on = True
_jit_is_disabled = False
# For one thread, inside a `with` block.
_precision: ContextVar[Precision] = ContextVar("precision", default="float32")

current_precision = _precision.get


def set_optimizations(enabled: bool) -> None:
    """Turns all optimizations on or off, for what is compiled from now on in this process.

    Results differ only by rounding, except that dropout draws other masks.
    """
    global _optimizations_are_on
    _optimizations_are_on = enabled


def optimizations_are_on() -> bool:
    """Tells whether optimizations may be used."""
    return _optimizations_are_on


def disable_jit() -> None:
    """Makes `jit` return its function uncompiled from now on, for debugging."""
    global _jit_is_disabled
    _jit_is_disabled = True


def jit_is_disabled() -> bool:
    """Tells whether `disable_jit` has been called."""
    return _jit_is_disabled


def checked_precision(name: Precision) -> Precision:
    """Returns `name` if it is that of a precision."""
    if name not in get_args(Precision):
        raise ValueError(f"precision must be 'float32' or 'bfloat16'; got {name!r}.")
    return name


@contextlib.contextmanager
def use_precision(name: Precision) -> Iterator[None]:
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
