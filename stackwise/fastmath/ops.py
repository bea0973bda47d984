"""Array operations that NumPy's API lacks, on the backend in use."""

from collections.abc import Iterator, Sequence
from typing import Any

from stackwise.fastmath.backends import active
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Array, Axes, Index, Tree


def logsumexp(a: Array, axis: Axes = None, b: Array = None, keepdims: bool = False) -> Array:
    """Computes `log(sum(b * exp(a)))` without overflow."""
    return active().special.logsumexp(a, axis=axis, b=b, keepdims=keepdims)


def expit(x: Array) -> Array:
    """Computes `1 / (1 + exp(-x))`."""
    return active().special.expit(x)


sigmoid = expit


def erf(x: Array) -> Array:
    """Computes the error function."""
    return active().special.erf(x)


def lt(x: Array, y: Array) -> Array:
    """Computes `x < y`."""
    return active().numpy.less(x, y)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """Returns the `k` largest values along the last axis, largest first, and their indices."""
    return active().top_k(x, k)


def sort_key_val(keys: Array, values: Array, dimension: int = -1) -> tuple[Array, Array]:
    """Sorts `keys` along an axis, stably, and moves `values` in the same way."""
    np = active().numpy
    order = np.argsort(keys, axis=dimension, stable=True)
    return np.take_along_axis(keys, order, dimension), np.take_along_axis(values, order, dimension)


def index_update(x: Array, idx: Index, y: Array) -> Array:
    """Returns a copy of `x` with `y` at `x[idx]`."""
    return active().index_apply("set", x, idx, y)


def index_add(x: Array, idx: Index, y: Array) -> Array:
    """Returns a copy of `x` with `y` added at `x[idx]`, once for each time an index occurs."""
    return active().index_apply("add", x, idx, y)


def index_min(x: Array, idx: Index, y: Array) -> Array:
    """Returns a copy of `x` with `minimum(x[idx], y)` at `x[idx]`."""
    return active().index_apply("min", x, idx, y)


def index_max(x: Array, idx: Index, y: Array) -> Array:
    """Returns a copy of `x` with `maximum(x[idx], y)` at `x[idx]`."""
    return active().index_apply("max", x, idx, y)


def dynamic_slice(
    operand: Array, start_indices: Sequence[Array], slice_sizes: Sequence[int]
) -> Array:
    """Returns a block whose start may be traced. The start is clamped so that the block fits."""
    return active().dynamic_slice(operand, start_indices, slice_sizes)


def dynamic_slice_in_dim(
    operand: Array, start_index: Array, slice_size: int, axis: int = 0
) -> Array:
    """Like `dynamic_slice`, along one axis."""
    sizes = list(operand.shape)
    sizes[axis] = slice_size
    return dynamic_slice(operand, _start_indices(operand, start_index, axis), sizes)


def dynamic_update_slice(operand: Array, update: Array, start_indices: Sequence[Array]) -> Array:
    """Returns a copy with `update` written at a start that is treated as in `dynamic_slice`."""
    return active().dynamic_update_slice(operand, update, start_indices)


def dynamic_update_slice_in_dim(
    operand: Array, update: Array, start_index: Array, axis: int
) -> Array:
    """Like `dynamic_update_slice`, along one axis."""
    return dynamic_update_slice(operand, update, _start_indices(operand, start_index, axis))


def _start_indices(operand: Array, start: Array, axis: int) -> list[Array]:
    starts = [0 * start] * len(operand.shape)  # JAX wants every index in one dtype.
    starts[axis] = start
    return starts


def dataset_as_numpy(dataset: Any, batch_size: int | None = None) -> Iterator[Tree]:
    """Yields the examples of a `tf.data.Dataset` as NumPy arrays; `batch_size` changes nothing."""
    for example in dataset:
        yield nested_map(lambda tensor: tensor.numpy(), example)
