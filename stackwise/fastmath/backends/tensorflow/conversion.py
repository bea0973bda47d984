"""Turns values into tensors, with the dtypes that JAX would give them."""

import dataclasses
import functools
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from stackwise.fastmath.trees import nested_map, tree_leaves
from stackwise.fastmath.types import Array, DType, Tree

# The kinds of dtype, from the lowest to the highest. Combining two gives the higher.
_BOOLEAN, _INTEGER, _FLOAT, _COMPLEX = range(4)
_KINDS = {"b": _BOOLEAN, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "c": _COMPLEX}
_PYTHON_NUMBERS = (bool, int, float, complex)  # In the order of the kinds.
_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


@functools.cache
def narrowed(dtype: DType) -> np.dtype[Any]:
    """Returns the NumPy dtype that the backend computes in: 64 bits become 32, as in JAX."""
    exact = np.dtype(dtype.as_numpy_dtype if isinstance(dtype, tf.DType) else dtype)
    return np.dtype(_NARROWER.get(exact.name, exact))


@dataclasses.dataclass(frozen=True, eq=False)
class ScalarType:
    """Like `jax.numpy.float32`: both a dtype, and a function that converts arrays to it."""

    dtype: np.dtype[Any]

    def __call__(self, x: Any) -> Array:
        return as_tensor(x, narrowed(self.dtype))

    def __eq__(self, other: object) -> bool:
        return bool(self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.dtype.type)


def _kind(dtype: np.dtype[Any]) -> int | None:
    return _FLOAT if dtype == ml_dtypes.bfloat16 else _KINDS.get(dtype.kind)


def is_python_number(x: object) -> bool:
    """Tells whether `x` is a number without a dtype, which adapts to the arrays that it meets."""
    return type(x) in _PYTHON_NUMBERS


def is_array(x: object) -> bool:
    """Tells whether `x` is an array or a scalar of TensorFlow, NumPy or JAX."""
    return hasattr(x, "__array__") and hasattr(x, "dtype") and not isinstance(x, type)


def is_numeric(x: Any) -> bool:
    """Tells whether `x` is a number or an array of numbers, and not of strings or handles."""
    if isinstance(x, tf.Tensor):
        return bool(x.dtype.is_numeric or x.dtype.is_bool) and not x.dtype.is_quantized
    has_numpy_dtype = is_array(x) and isinstance(x.dtype, np.dtype)
    return is_python_number(x) or (has_numpy_dtype and _kind(x.dtype) is not None)


def is_inexact(x: Array) -> bool:
    """Tells whether a tensor holds floats or complex numbers, and so can have a gradient."""
    return bool(x.dtype.is_floating or x.dtype.is_complex)


def result_type(*values: Any) -> np.dtype[Any]:
    """Returns the dtype in which arrays, numbers or dtypes combine.

    Only those of the highest kind count: an int32 and a float16 give a float16.
    """
    dtypes = [narrowed(x.dtype if is_array(x) else x) for x in values if not is_python_number(x)]
    defaults = [narrowed(np.dtype(type(x))) for x in values if is_python_number(x)]
    kind = max(_kind(dtype) or _BOOLEAN for dtype in dtypes + defaults)
    highest = {dtype for dtype in dtypes if _kind(dtype) == kind}
    if len(highest) > 1 and kind == _FLOAT:
        return np.dtype(np.float32)
    return narrowed(np.result_type(*highest) if highest else _PYTHON_NUMBERS[kind])


def as_tensor(x: Any, dtype: DType = None) -> Array:
    """Converts an array, a number or nested lists of them. The default dtype is `narrowed`."""
    if isinstance(x, (tf.IndexedSlices, tf.Variable)):
        x = tf.convert_to_tensor(x)
    if isinstance(x, tf.Tensor):
        return tf.cast(x, narrowed(x.dtype) if dtype is None else dtype)
    if isinstance(x, (tuple, list)) and any(map(tf.is_tensor, tree_leaves(x))):
        dtype = result_type(*tree_leaves(x)) if dtype is None else dtype
        return tf.stack([as_tensor(item, dtype) for item in x])
    array = np.asarray(x)
    if _kind(array.dtype) is None:
        raise TypeError(f"Expected an array or a number; got the {type(x).__name__} {x!r}.")
    dtype = narrowed(array.dtype) if dtype is None else tf.as_dtype(dtype).as_numpy_dtype
    # A copy, since a tensor may share memory with its source, which its owner may overwrite.
    return tf.constant(np.array(x if is_python_number(x) else array, dtype))


def as_tensors(tree: Tree) -> Tree:
    """Converts each leaf but None."""
    return nested_map(as_tensor, tree)


def promoted(*values: Any) -> list[Array]:
    """Converts values to tensors of their common dtype."""
    values = tuple(x if is_python_number(x) else as_tensor(x) for x in values)
    dtype = result_type(*values)
    return [as_tensor(x, dtype) for x in values]


def as_inexact(x: Any) -> Array:
    """Converts to a tensor, and integers and booleans to float32."""
    return promoted(x, 0.0)[0]
