"""Gives `tf.Tensor` the operators and methods of a JAX array, for the whole process.

TensorFlow's own switch for this, `experimental_enable_numpy_behavior`, changes what valid code
computes, such as the functions of a `tf.data` pipeline. These additions give a meaning to what
would otherwise be an error.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy
import tensorflow as tf

from stackwise.fastmath.backends.tensorflow import indexing
from stackwise.fastmath.backends.tensorflow import numpy as np
from stackwise.fastmath.backends.tensorflow.conversion import (
    as_tensor,
    is_numeric,
    narrowed,
    result_type,
)
from stackwise.fastmath.types import Array, Function, Index, Shape

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_ON_BOOLEANS = {"add": tf.logical_or, "mul": tf.logical_and}
_METHODS = """
    all any argmax argmin argsort astype clip cumprod cumsum dot max mean min prod ravel round std
    sum take var
""".split()  # noqa: SIM905


@functools.cache
def extend_tensors() -> None:
    """Adds the operators and methods to TensorFlow's classes, on the first call only."""
    tensor = tf.Tensor
    for name in _ARITHMETIC:
        for method in (f"__{name}__", f"__r{name}__"):
            original = getattr(tensor, method)
            setattr(tensor, method, _with_promotion(original, _ON_BOOLEANS.get(name)))
    for name in _COMPARISONS:
        setattr(tensor, f"__{name}__", _with_promotion(getattr(tensor, f"__{name}__")))
    tensor.__truediv__ = _with_float_division(tensor.__truediv__)
    tensor.__lshift__ = _with_promotion(tf.bitwise.left_shift)
    tensor.__rshift__ = _with_promotion(tf.bitwise.right_shift)
    tensor.__matmul__ = _with_promotion(tf.experimental.numpy.matmul)
    tensor.__rmatmul__ = _with_promotion(lambda y, x: tf.experimental.numpy.matmul(x, y))
    tensor.__pos__ = lambda x: x
    tensor.__getitem__ = _with_array_indices(tensor.__getitem__)
    tensor.__iter__ = _with_iteration_in_graphs(tensor.__iter__)
    tensor.__len__ = _with_length_in_graphs(tensor.__len__)

    for name in _METHODS:
        setattr(tensor, name, _as_method(name, getattr(np, name)))
    tensor.reshape = _as_method("reshape", lambda x, *shape: np.reshape(x, _from_varargs(shape)))
    tensor.flatten = tensor.ravel
    # NumPy's functions of these names call them too, so they must keep the dtype.
    tensor.transpose = lambda x, *axes: tf.experimental.numpy.transpose(
        x, _from_varargs(axes or [None])
    )
    tensor.swapaxes = tf.experimental.numpy.swapaxes
    tensor.squeeze = tf.experimental.numpy.squeeze
    tensor.repeat = tf.experimental.numpy.repeat
    tensor.tolist = lambda x: numpy.asarray(x).tolist()
    tensor.item = lambda x: numpy.asarray(x).item()
    tensor.T = property(tf.transpose)
    tensor.size = property(lambda x: math.prod(x.shape) if x.shape.is_fully_defined() else None)
    tensor.at = property(_At)

    tf.TensorShape.__add__ = _with_negative_sizes(tf.TensorShape.__add__, is_reflected=False)
    tf.TensorShape.__radd__ = _with_negative_sizes(tf.TensorShape.__radd__, is_reflected=True)
    tf.DType.dtype = property(_numpy_dtype)  # With this, NumPy takes `x.dtype` as a dtype.


def _with_promotion(operator: Function, on_booleans: Function | None = None) -> Function:
    """Makes a binary operator convert its operands to their common dtype, by JAX's rules."""

    def apply(x: Array, y: Any) -> Array:
        is_tensor = isinstance(y, tf.Tensor)
        if not (is_tensor and x.dtype == y.dtype) and is_numeric(x) and is_numeric(y):
            dtype = result_type(x, y)
            if not is_tensor and dtype == narrowed(x.dtype):
                dtype = x.dtype  # Only other code makes 64-bit tensors, and it needs their bits.
            x, y = as_tensor(x, dtype), as_tensor(y, dtype)
        if on_booleans and x.dtype.is_bool:
            return on_booleans(x, y)
        return operator(x, y)

    return apply


def _with_float_division(divide: Function) -> Function:
    """Converts small integers first, or the 256 in `pixels / 256` would have to fit a uint8."""

    def apply(x: Array, y: Any) -> Array:
        is_small = x.dtype.is_bool or (x.dtype.is_integer and x.dtype.size < 4)
        return divide(as_tensor(x, tf.float32) if is_small else x, y)

    return apply


def _with_array_indices(getitem: Function) -> Function:
    def apply(x: Array, index: Index) -> Array:
        if indexing.needs_gather(index) and x.shape.is_fully_defined():
            return indexing.gather(x, index)
        return getitem(x, index)

    return apply


def _has_length_in_graph(x: Array) -> bool:
    return not tf.executing_eagerly() and bool(x.shape.rank) and x.shape[0] is not None


def _with_iteration_in_graphs(iterate: Function) -> Function:
    def apply(x: Array) -> Iterator[Array]:
        items: Iterator[Array] = iter(tf.unstack(x)) if _has_length_in_graph(x) else iterate(x)
        return items

    return apply


def _with_length_in_graphs(length: Function) -> Function:
    return lambda x: x.shape[0] if _has_length_in_graph(x) else length(x)


def _as_method(name: str, function: Function) -> Function:
    def method(x: Array, *args: Any, **kwargs: Any) -> Array:
        if "out" in kwargs or "order" in kwargs:  # The caller is NumPy, as in `numpy.sum(x)`.
            return getattr(numpy.asarray(x), name)(*args, **kwargs)
        return function(x, *args, **kwargs)

    return method


def _from_varargs(sizes: Any) -> Any:
    """Returns `(2, 3)` for the arguments of both `f(2, 3)` and `f((2, 3))`."""
    return sizes[0] if len(sizes) == 1 else sizes


def _with_negative_sizes(add: Function, is_reflected: bool) -> Function:
    """Allows `x.shape[:2] + (-1,)`, which no `TensorShape` can hold."""

    def join(shape: tf.TensorShape, other: object) -> tf.TensorShape | Shape:
        if isinstance(other, tuple) and any(isinstance(n, int) and n < 0 for n in other):
            return (*other, *shape) if is_reflected else (*shape, *other)
        return add(shape, other)

    return join


def _numpy_dtype(dtype: tf.DType) -> numpy.dtype[Any]:
    if not dtype.is_numpy_compatible:
        raise AttributeError("dtype")
    exact: numpy.dtype[Any] = numpy.dtype(dtype.as_numpy_dtype)
    return exact


class _At:
    """What `x.at` and `x.at[index]` return."""

    def __init__(self, x: Array, index: Index = ()) -> None:
        self.set, self.add, self.min, self.max = (
            functools.partial(indexing.index_apply, operation, x, index)
            for operation in ("set", "add", "min", "max")
        )
        self._x = x

    def __getitem__(self, index: Index) -> "_At":
        return _At(self._x, index)
