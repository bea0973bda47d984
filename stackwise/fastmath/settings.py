"""The settings that change how arrays are computed, apart from the choice of backend.

Each is read when a function is traced, so a compiled function keeps those of its first call.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import ml_dtypes
import numpy

from stackwise.fastmath.backends import active
from stackwise.fastmath.types import TRANSFORMATIONS, Array, Function, Transformation

T = TypeVar("T")
Precision: TypeAlias = Literal["float32", "bfloat16"]

# For the whole process.
_optimizations_are_on = True
_jit_is_disabled = False
# For one thread, inside a `with` block.
_precision: ContextVar[Precision] = ContextVar("precision", default="float32")
_optimizations_are_suspended: ContextVar[bool] = ContextVar("suspended", default=False)
_transformations: ContextVar[tuple[Transformation, ...]] = ContextVar("transformations", default=())


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def set_optimizations(enabled: bool) -> None:
    """Turns all optimizations on or off, for what is compiled from now on in this process.

    Results differ only by rounding, except that dropout draws other masks.
    """
    global _optimizations_are_on
    _optimizations_are_on = enabled


@contextlib.contextmanager
def without_optimizations() -> Iterator[None]:
    """Turns all optimizations off inside a `with` block, for this thread only."""
    with _setting(_optimizations_are_suspended, True):
        yield


def optimizations_are_on() -> bool:
    """Tells whether optimizations may be used."""
    return _optimizations_are_on and not _optimizations_are_suspended.get()


@contextlib.contextmanager
def under(transformation: Transformation) -> Iterator[None]:
    """Declares that what this thread traces inside a `with` block undergoes a transformation.

    Kernels then use only the forms that support it. Blocks nest, and their declarations add up.

    - 'gradient': first derivatives in reverse mode.
    - 'tangent': forward mode, and higher derivatives in any mode.
    - 'vmap': vectorisation.
    - 'sharding': XLA partitions the program among devices. Inside `shard_map` it does not.
    - 'export': sizes may be symbolic, and the program may run on another kind of device.
    """
    if transformation not in TRANSFORMATIONS:
        raise ValueError(
            f"transformation must be one of {sorted(TRANSFORMATIONS)}; got {transformation!r}."
        )
    with _setting(_transformations, (*_transformations.get(), transformation)):
        yield


def declared_transformations() -> tuple[Transformation, ...]:
    """Returns the transformations of the enclosing `under` blocks."""
    return _transformations.get()


def disable_jit() -> None:
    """Makes `jit` return its function uncompiled from now on, for debugging."""
    global _jit_is_disabled
    _jit_is_disabled = True


def jit_is_disabled() -> bool:
    """Tells whether `disable_jit` has been called."""
    return _jit_is_disabled


def checked_precision(name: Precision) -> Precision:
    """Returns `name`, or raises if there is no such precision."""
    if name not in get_args(Precision):
        raise ValueError(f"precision must be 'float32' or 'bfloat16'; got {name!r}.")
    return name


@contextlib.contextmanager
def use_precision(name: Precision) -> Iterator[None]:
    """With 'bfloat16', the stock layers multiply matrices and convolve in 16 bits in this block.

    Weights, the arrays on the stack, normalisation, softmax and losses stay float32, so no loss
    scaling is needed. A compiled function keeps the precision that it was first traced in.
    """
    with _setting(_precision, checked_precision(name)):
        yield


def current_precision() -> Precision:
    """Returns the precision of the innermost `use_precision` block, or else 'float32'."""
    return _precision.get()


def in_compute_dtype(multiply: Function, a: Array, b: Array, *options: Any) -> Array:
    """Returns `multiply(a, b, *options)` in its usual dtype, computed in the current precision."""
    np = active().numpy
    if current_precision() == "float32" or np.result_type(a, b) != numpy.float32:
        return multiply(a, b, *options)
    a, b = (np.asarray(x).astype(ml_dtypes.bfloat16) for x in (a, b))
    return multiply(a, b, *options).astype(numpy.float32)
