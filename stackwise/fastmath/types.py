"""Names for the values that pass through fastmath."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

# An array's class depends on the backend and on tracing, so no static type covers it.
Array: TypeAlias = Any
# An array, or tuples, lists and dicts of trees.
Tree: TypeAlias = Any
# A random key: two uint32 numbers.
Key: TypeAlias = Any
DType: TypeAlias = Any
# Whatever may stand in the brackets of `x[...]`.
Index: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Pairs: TypeAlias = list[tuple[int, int]]  # The padding before and after each spatial axis.
Axes: TypeAlias = int | tuple[int, ...] | None
Function: TypeAlias = Callable[..., Any]

BackendName: TypeAlias = Literal["jax", "tensorflow-numpy", "numpy"]
Device: TypeAlias = Literal["cpu", "gpu", "tpu"]
# What a faster form of a kernel may or may not work under; `settings.under` describes each.
Transformation: TypeAlias = Literal["gradient", "tangent", "vmap", "sharding", "export"]
TRANSFORMATIONS: frozenset[Transformation] = frozenset(get_args(Transformation))
