"""Signatures: the shapes and dtypes of arrays, without their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

__all__ = [
    "ShapeDtype",
    "assert_same_shape",
    "assert_shape_equals",
    "signature",
    "splice_signatures",
]

# One `ShapeDtype`, or tuples, lists and dicts of them, nested like the arrays they describe.
Signature: TypeAlias = Any


class ShapeDtype:
    """The shape and dtype of one array."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Sequence[int], dtype: Any = np.float32) -> None:
        is_tensorflow_shape = hasattr(shape, "as_list")
        if not isinstance(shape, (tuple, list)) and not is_tensorflow_shape:
            raise TypeError(f"A shape is a tuple or list of sizes, such as (2, 3); got {shape!r}.")
        self.shape = tuple(shape)
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShapeDtype):
            return NotImplemented
        return (self.shape, self._dtype_name) == (other.shape, other._dtype_name)

    def __hash__(self) -> int:
        return hash((self.shape, self._dtype_name))

    def __repr__(self) -> str:
        return f"ShapeDtype{{shape:{self.shape}, dtype:{self.dtype}}}"

    def __len__(self) -> int:
        """Returns 1, the number of stack items that this signature describes."""
        return 1

    def as_tuple(self) -> tuple[tuple[int, ...], Any]:
        """Returns `(shape, dtype)`."""
        return self.shape, self.dtype

    def replace(self, **kwargs: Any) -> ShapeDtype:
        """Returns a copy with another `shape=` or `dtype=`."""
        fields: dict[str, Any] = {"shape": self.shape, "dtype": self.dtype, **kwargs}
        return ShapeDtype(**fields)

    @property
    def _dtype_name(self) -> str:
        try:
            return str(np.dtype(self.dtype).name)
        except TypeError:  # A dtype that only a backend knows, such as that of typed random keys.
            return str(self.dtype)


def signature(obj: Any) -> Signature:
    """Returns the signature of an array, or of tuples, lists and dicts of arrays.

    >>> signature(np.zeros((2, 3), np.int32))
    ShapeDtype{shape:(2, 3), dtype:int32}
    """
    if obj is None or isinstance(obj, ShapeDtype):
        return obj
    if isinstance(obj, (tuple, list)):
        items = [signature(item) for item in obj]
        if hasattr(obj, "_fields"):  # A named tuple.
            return type(obj)(*items)
        return items if isinstance(obj, list) else tuple(items)
    if isinstance(obj, dict):
        return {key: signature(item) for key, item in obj.items()}
    if hasattr(obj, "shape") and hasattr(obj, "dtype"):
        is_tensorflow = hasattr(obj.dtype, "as_numpy_dtype")
        dtype = np.dtype(obj.dtype.as_numpy_dtype) if is_tensorflow else obj.dtype
        return ShapeDtype(tuple(obj.shape), dtype)
    if isinstance(obj, (int, float, complex)):
        return ShapeDtype((), np.result_type(obj))
    raise TypeError(f"Only arrays and numbers have a signature; got a {type(obj).__name__}.")


def splice_signatures(*sigs: Signature) -> Signature:
    """Joins signatures into that of one stack: a tuple, or the item itself if there is only one."""
    items = [item for sig in sigs for item in (sig if isinstance(sig, (tuple, list)) else [sig])]
    return items[0] if len(items) == 1 else tuple(items)


def assert_shape_equals(array: Any, shape: Sequence[int]) -> None:
    """Raises an `AssertionError` unless `array` has the given shape."""
    if tuple(array.shape) != tuple(shape):
        raise AssertionError(f"Invalid shape {tuple(array.shape)}; expected {tuple(shape)}.")


def assert_same_shape(array1: Any, array2: Any) -> None:
    """Raises an `AssertionError` unless both arrays have the same shape."""
    assert_shape_equals(array1, array2.shape)


def describe(obj: Any) -> str:
    """Returns shapes in the short form that messages use: `(float32[2,3], int32[2])`."""
    if isinstance(obj, (tuple, list)):
        return f"({', '.join(map(describe, obj))})"
    if isinstance(obj, dict):
        return "{" + ", ".join(f"{key}: {describe(item)}" for key, item in obj.items()) + "}"
    if hasattr(obj, "shape") and hasattr(obj, "dtype"):
        return f"{signature(obj)._dtype_name}[{','.join(map(str, obj.shape))}]"
    return type(obj).__name__
