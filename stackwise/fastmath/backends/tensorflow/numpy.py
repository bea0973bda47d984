"""`tf.experimental.numpy`, made to behave like `jax.numpy`.

The module's `__getattr__` serves TensorFlow's functions, wrapped to compute in 32 bits. A function
is defined here if TensorFlow lacks it, or gives it other arguments or another gradient than JAX.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy
import tensorflow as tf
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stackwise.fastmath.backends.tensorflow import indexing
from stackwise.fastmath.backends.tensorflow import linalg as linalg
from stackwise.fastmath.backends.tensorflow.conversion import (
    ScalarType,
    as_tensor,
    is_array,
    narrowed,
    promoted,
    result_type,
)
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Array, DType, Function, Shape

_tnp = tf.experimental.numpy
_SCALAR_TYPES = {"bfloat16", "float16", "float32", "float64", "bool_"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_PRODUCTS = ("dot", "inner", "outer", "tensordot")

ndarray = tf.Tensor
finfo: Function = ml_dtypes.finfo


def __getattr__(name: str) -> Any:
    if name in _SCALAR_TYPES:
        return ScalarType(numpy.dtype(getattr(numpy, name, name)))
    original = getattr(numpy, name, None)
    if name in ("newaxis", "broadcast_shapes") or isinstance(original, (type, float)):
        return original
    if name.startswith("_") or not callable(getattr(_tnp, name, None)):
        raise AttributeError(f"The 'tensorflow-numpy' backend has no `numpy.{name}`.")
    return _in_32_bits(name)


def __dir__() -> list[str]:
    return sorted({*dir(_tnp), *globals()} & {*dir(numpy)} | _SCALAR_TYPES)


@functools.cache
def _in_32_bits(name: str) -> Function:
    """Wraps TensorFlow's function so that it promotes operands and narrows results as JAX does."""
    # NumPy's elementwise functions give their number of operands as `nin`.
    n_operands = 2 if name in _PRODUCTS else getattr(getattr(numpy, name, None), "nin", 0)

    def function(*args: Any, **kwargs: Any) -> Any:
        operands = promoted(*args[:n_operands]) if n_operands else []
        args, kwargs = nested_map(_as_argument, ((*operands, *args[n_operands:]), kwargs))
        result = getattr(_tnp, name)(*args, **kwargs)
        if operands and operands[0].dtype == tf.bfloat16 and result.dtype.is_floating:
            return as_tensor(result, tf.bfloat16)  # TensorFlow does not count it among the floats.
        return nested_map(lambda y: as_tensor(y) if tf.is_tensor(y) else y, result)

    function.__name__ = name
    return function


def _as_argument(x: object) -> object:
    """Converts a value to a type that `tf.experimental.numpy` accepts."""
    if isinstance(x, tf.TensorShape):
        return tuple(x)
    if isinstance(x, ScalarType):
        return x.dtype
    if isinstance(x, numpy.integer):  # It may be an axis or a size.
        return int(x)
    return as_tensor(x) if is_array(x) else x


# Dtypes and shapes


def asarray(a: Array, dtype: DType = None, copy: bool | None = None) -> Array:
    return as_tensor(a, None if dtype is None else narrowed(dtype))


array = astype = asarray
promote_types = result_type


def issubdtype(dtype: DType, kind: DType) -> bool:
    is_generic_float = kind in (numpy.floating, numpy.inexact, numpy.number)
    return numpy.issubdtype(dtype, kind) or (is_generic_float and dtype == tf.bfloat16)


def shape(a: Array) -> Shape:
    return tuple(a.shape if hasattr(a, "shape") else as_tensor(a).shape)


def ndim(a: Array) -> int:
    return len(shape(a))


def size(a: Array, axis: int | None = None) -> int:
    return math.prod(shape(a)) if axis is None else shape(a)[axis]


# Piecewise functions, with JAX's choice of gradient where the pieces meet


def maximum(x1: Array, x2: Array) -> Array:
    return _sharing_ties(_tnp.maximum, *promoted(x1, x2))


def minimum(x1: Array, x2: Array) -> Array:
    return _sharing_ties(_tnp.minimum, *promoted(x1, x2))


def _sharing_ties(choose: Function, x: Array, y: Array) -> Array:
    """Computes `choose(x, y)`, and gives each half of the gradient where they are equal."""
    if not x.dtype.is_floating:
        return choose(x, y)
    return tf.where(x == y, 0.5 * x + 0.5 * y, choose(x, y))


def clip(a: Array, min: Array = None, max: Array = None) -> Array:
    a = as_tensor(a) if min is None else maximum(a, min)
    return a if max is None else minimum(a, max)


def abs(x: Array) -> Array:
    x = as_tensor(x)
    if x.dtype.is_floating:
        return tf.where(x == 0, x + 0.0, tf.abs(x))  # Adding 0.0 turns -0.0 into 0.0.
    return x if x.dtype.is_unsigned or x.dtype.is_bool else tf.abs(x)


absolute = abs


def logaddexp(x1: Array, x2: Array) -> Array:
    x1, x2, _ = promoted(x1, x2, 0.0)
    larger = maximum(x1, x2)
    gap = tf.where(x1 == x2, tf.zeros_like(larger), minimum(x1, x2) - larger)  # Not inf - inf.
    return larger + tf.math.log1p(tf.exp(gap))


def nan_to_num(x: Array, nan: float = 0.0) -> Array:
    x = as_tensor(x)
    if not x.dtype.is_floating:
        return x
    return tf.clip_by_value(tf.where(x != x, as_tensor(nan, x.dtype), x), x.dtype.min, x.dtype.max)


# Searching, sorting and summing


def argmax(a: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    return _arg_reduce("argmax", a, axis, keepdims)


def argmin(a: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    return _arg_reduce("argmin", a, axis, keepdims)


def _arg_reduce(
    name: Literal["argmax", "argmin"], a: Array, axis: int | None, keepdims: bool
) -> Array:
    indices = _in_32_bits(name)(a, axis)
    if keepdims:
        return expand_dims(indices, range(ndim(a)) if axis is None else axis)
    return indices


def argsort(a: Array, axis: int = -1, *, stable: bool = True) -> Array:
    return tf.ensure_shape(tf.argsort(as_tensor(a), axis, stable=True), shape(a))


def cumsum(a: Array, axis: int | None = None, dtype: DType = None) -> Array:
    a, _ = promoted(a, 0)  # Booleans become integers.
    return _in_32_bits("cumsum")(a, axis, dtype)


# Rearranging


def reshape(a: Array, shape: Any) -> Array:
    return tf.reshape(as_tensor(a), shape if numpy.iterable(shape) else [shape])


def concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    if axis is None:
        return concatenate([tf.reshape(x, [-1]) for x in promoted(*arrays)])
    return tf.concat(promoted(*arrays), axis)


def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    ary = as_tensor(ary)
    if numpy.ndim(indices_or_sections) == 0:
        return list(tf.split(ary, int(indices_or_sections), axis))
    before = [slice(None)] * normalize_axis_index(axis, ary.ndim)
    cuts = [None, *map(int, indices_or_sections), None]
    return [ary[*before, start:end] for start, end in itertools.pairwise(cuts)]


def expand_dims(a: Array, axis: int | Sequence[int]) -> Array:
    sizes = list(shape(a))
    for position in sorted(normalize_axis_tuple(axis, len(sizes) + numpy.size(axis))):
        sizes.insert(position, 1)
    return tf.reshape(as_tensor(a), sizes)


def pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Array = 0) -> Array:
    array = as_tensor(array)
    pairs = numpy.broadcast_to(pad_width, (array.ndim, 2))
    if mode == "constant":
        return tf.pad(array, pairs, constant_values=as_tensor(constant_values, array.dtype))
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"The 'tensorflow-numpy' backend cannot pad with mode={mode!r}.")
    for axis, pair in enumerate(pairs):
        sources = numpy.pad(numpy.arange(array.shape[axis]), pair, mode)  # type: ignore[call-overload]
        array = take(array, sources, axis)
    return array


def tril(m: Array, k: int = 0) -> Array:
    m = as_tensor(m)
    return tf.where(_diagonal_numbers(m) <= k, m, tf.zeros((), m.dtype))


def triu(m: Array, k: int = 0) -> Array:
    m = as_tensor(m)
    return tf.where(_diagonal_numbers(m) >= k, m, tf.zeros((), m.dtype))


def _diagonal_numbers(m: Array) -> Array:
    """Returns `column - row` for each element of a matrix."""
    return tf.range(m.shape[-1]) - tf.range(m.shape[-2])[:, None]


def take(a: Array, indices: Array, axis: int | None = None, mode: str | None = None) -> Array:
    a, indices = as_tensor(a), as_tensor(indices)
    if axis is None:
        a, axis = tf.reshape(a, [-1]), 0
    if mode in ("clip", "wrap"):
        n = a.shape[axis]
        indices = tf.cast(indices, tf.int32) if indices.dtype.is_integer else indices
        indices = clip(indices, 0, n - 1) if mode == "clip" else indices % n
    before = [slice(None)] * normalize_axis_index(axis, a.ndim)
    return indexing.gather(a, (*before, indices), _fill_value(a, mode))


def take_along_axis(arr: Array, indices: Array, axis: int = -1, mode: str | None = None) -> Array:
    arr, indices = as_tensor(arr), as_tensor(indices)
    if arr.ndim != indices.ndim:
        raise ValueError(
            f"The indices need {arr.ndim} axes, as the array has; got {shape(indices)}."
        )
    index = list(numpy.indices(shape(arr), sparse=True))
    index[axis] = tf.maximum(indices, 0) if mode == "clip" else indices
    return indexing.gather(arr, tuple(index), _fill_value(arr, mode))


def _fill_value(a: Array, mode: str | None) -> Any:
    """Returns what JAX gives for an index out of range, or None if `mode` rules that out."""
    if mode in ("clip", "wrap"):
        return None
    if a.dtype.is_integer:
        return a.dtype.max if a.dtype.is_unsigned else a.dtype.min
    return True if a.dtype.is_bool else math.nan
