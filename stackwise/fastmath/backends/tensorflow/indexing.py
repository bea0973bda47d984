"""Reads and writes parts of tensors, by NumPy's rules for indices."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from stackwise.fastmath.backends.protocol import IndexOperation
from stackwise.fastmath.backends.tensorflow.conversion import as_tensor, is_array
from stackwise.fastmath.types import Array, Index

_SCATTERS = {
    "set": tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "min": tf.tensor_scatter_nd_min,
    "max": tf.tensor_scatter_nd_max,
}


def needs_gather(index: Index) -> bool:
    """Tells whether `index` has arrays, which TensorFlow refuses unless it is one boolean mask."""
    if isinstance(index, tuple):
        return any(isinstance(item, list) or _has_axes(item) for item in index)
    return _has_axes(index) and not (tf.is_tensor(index) and index.dtype.is_bool)


def _has_axes(item: Index) -> bool:
    return is_array(item) and bool(np.ndim(item))


def gather(x: Array, index: Index, fill: Array = None) -> Array:
    """Returns `x[index]`. An index out of range gives `fill`, or else the nearest element."""
    items = _one_item_per_axis(index, x.shape)
    axes = [i for i, item in enumerate(items) if tf.is_tensor(item)]
    x = x[tuple(slice(None) if i in axes else item for i, item in enumerate(items))]
    if not axes:
        return x
    shape = np.broadcast_shapes(*(tuple(items[i].shape) for i in axes))
    positions = tf.stack([tf.broadcast_to(items[i], shape) for i in axes], axis=-1)
    sizes = tf.constant([x.shape[i] for i in axes])
    positions = tf.where(positions < 0, positions + sizes, positions)
    clamped = tf.clip_by_value(positions, 0, sizes - 1)

    # [*indexed axes, *other axes] -> [*shape, *other axes]
    others = [i for i in range(x.ndim) if i not in axes]
    rows = tf.gather_nd(tf.transpose(x, axes + others), tf.reshape(clamped, [-1, len(axes)]))
    result = tf.reshape(rows, [*shape, *rows.shape[1:]])
    if fill is not None:
        is_inside = tf.reshape(tf.reduce_all(positions == clamped, -1), shape + (1,) * len(others))
        result = tf.where(is_inside, result, as_tensor(fill, x.dtype))

    # NumPy puts the new axes where the indexed ones were if those were adjacent, and else in front.
    are_adjacent = axes[-1] - axes[0] < len(axes)
    if not are_adjacent:
        return result
    order = list(range(len(shape), result.ndim))
    order[axes[0] : axes[0]] = range(len(shape))
    return tf.transpose(result, order)


def _one_item_per_axis(index: Index, shape: Sequence[int]) -> list[Index]:
    """Returns slices, Nones and int32 tensors, with masks and the ellipsis spelled out."""
    given: list[Index] = [
        item if item is None or item is Ellipsis or isinstance(item, slice) else as_tensor(item)
        for item in (index if isinstance(index, tuple) else (index,))
    ]
    items: list[Index] = []
    for item in given:
        if item is Ellipsis:
            items.extend([slice(None)] * (len(shape) - sum(map(_n_axes_used, given))))
        elif not tf.is_tensor(item):
            items.append(item)
        elif item.dtype.is_integer:
            items.append(tf.cast(item, tf.int32))
        else:
            items.extend(_mask_to_indices(item, shape[sum(map(_n_axes_used, items)) :]))
    return items


def _n_axes_used(item: Index) -> int:
    if tf.is_tensor(item) and item.dtype.is_bool:
        return int(item.ndim)
    return int(item is not None and item is not Ellipsis)


def _mask_to_indices(mask: Array, sizes: Sequence[int]) -> list[Array]:
    if not mask.dtype.is_bool or (known := tf.get_static_value(mask)) is None:
        raise IndexError(
            f"An index holds integers, or booleans that are not traced; got {mask.dtype.name}. To "
            "select by a traced mask, use `where`."
        )
    if mask.shape != sizes[: mask.ndim]:
        raise IndexError(f"A mask of shape {mask.shape} does not fit axes of sizes {sizes}.")
    return [as_tensor(indices) for indices in np.nonzero(known)]


def index_apply(operation: IndexOperation, x: Array, index: Index, y: Array) -> Array:
    x = as_tensor(x)
    size = math.prod(x.shape)
    # Updates that are out of range go to a spare element at the end, which is then dropped.
    positions = gather(tf.reshape(tf.range(size), x.shape), index, fill=size)
    updates = tf.broadcast_to(as_tensor(y, x.dtype), positions.shape)
    flat = tf.pad(tf.reshape(x, [-1]), [(0, 1)])
    flat = _SCATTERS[operation](flat, tf.reshape(positions, [-1, 1]), tf.reshape(updates, [-1]))
    return tf.reshape(flat[:-1], x.shape)


def dynamic_slice(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    x = as_tensor(x)
    return tf.ensure_shape(tf.slice(x, _corner(x.shape, starts, sizes), list(sizes)), sizes)


def dynamic_update_slice(x: Array, update: Array, starts: Sequence[Array]) -> Array:
    x = as_tensor(x)
    update = as_tensor(update, x.dtype)
    before = _corner(x.shape, starts, update.shape)
    padding = tf.stack([before, as_tensor(np.subtract(x.shape, update.shape)) - before], axis=1)
    is_updated = tf.pad(tf.ones(update.shape, tf.bool), padding)
    return tf.ensure_shape(tf.where(is_updated, tf.pad(update, padding), x), x.shape)


def _corner(shape: Sequence[int], starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    """As in JAX, a negative start counts from the end, and is then clamped so the block fits."""
    if len(sizes) != len(shape) or any(np.greater(sizes, shape)):
        raise ValueError(f"A block of {tuple(sizes)} does not fit in an array of {tuple(shape)}.")
    corner, extents = as_tensor(starts, tf.int32), as_tensor(shape, tf.int32)
    corner = tf.where(corner < 0, corner + extents, corner)
    return tf.clip_by_value(corner, 0, extents - as_tensor(sizes, tf.int32))
