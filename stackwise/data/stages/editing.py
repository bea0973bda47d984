"""Stages that change each example."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage, as_tuple
from stackwise.data.streams.positions import Example, Stream, mapped


def _editing_stage(
    keys: Mapping[int, Any] | Sequence[int], edit: Callable[[int, Any], Any]
) -> Stage:
    """Returns a stage that applies `edit(key, array)` at `keys`. A bare array has the key 0."""

    def edited(example: Example) -> Example:
        if not isinstance(example, (tuple, list)):
            return edited((example,))[0]
        return tuple(edit(i, array) if i in keys else array for i, array in enumerate(example))

    return lambda stream: mapped(edited, stream)


def add_loss_weights(generator: Stream, id_to_mask: int | None = None) -> Iterator[Example]:
    """Turns `(inputs, targets)` into `(inputs, targets, weights)`.

    The weights are float32 ones, or those that the example has already, with zeros where the
    target is `id_to_mask`.
    """

    def with_weights(example: Example) -> Example:
        if not isinstance(example, (tuple, list)) or len(example) not in (2, 3):
            if id_to_mask is not None:
                raise ValueError("id_to_mask needs examples of (inputs, targets[, weights]).")
            return example
        inputs, targets = example[:2]
        if len(example) == 3:
            weights = np.asarray(example[2], np.float32)
        else:
            weights = np.ones(np.shape(targets), np.float32)
        if id_to_mask is not None:
            weights = weights * np.not_equal(targets, id_to_mask)
        return inputs, targets, weights

    return mapped(with_weights, generator)


@configurable("trax.data")
def AddLossWeights(id_to_mask: int | None = None) -> Stage:
    """The stage for `add_loss_weights`."""
    return lambda stream: add_loss_weights(stream, id_to_mask)


@configurable("trax.data")
def Dup() -> Stage:
    """Copies the first array: `(a, b)` becomes `(a, a, b)`."""
    return lambda stream: mapped(lambda x: (as_tuple(x)[0], *as_tuple(x)), stream)


@configurable("trax.data")
def CastTo(
    dtype: DTypeLike = np.int32, indices: Sequence[int] = (0, 1), debug: bool = False
) -> Stage:
    """Converts the arrays at `indices` to `dtype`. With `debug`, it prints each conversion."""

    def cast(key: int, array: ArrayLike) -> np.ndarray:
        if debug:
            print(f"CastTo converts item {key} from {np.asarray(array).dtype}")
        return np.asarray(array).astype(dtype)

    return _editing_stage(indices, cast)


@configurable("trax.data")
def AppendValue(val: Mapping[int, Any] | None = None) -> Stage:
    """Appends `val[key]` to the array at each key."""
    values = val or {}
    return _editing_stage(values, lambda key, array: np.append(array, values[key], axis=-1))


@configurable("trax.data")
def PadToLength(
    len_map: Mapping[int, int] | None = None,
    pad_value: int | Mapping[int, int] = 0,
    multiple: bool = False,
) -> Stage:
    """Pads the first axis of the array at each key to `len_map[key]`, or to a multiple of it.

    `pad_value` is one value, or one per key. Longer arrays stay as they are.
    """
    if len_map is None:
        raise ValueError("PadToLength needs len_map, such as {0: 64} for the first array.")
    lengths = len_map

    def pad(key: int, array: np.ndarray) -> np.ndarray:
        n_missing = -len(array) % lengths[key] if multiple else max(0, lengths[key] - len(array))
        value = pad_value[key] if isinstance(pad_value, Mapping) else pad_value
        widths = [(0, n_missing)] + [(0, 0)] * (np.ndim(array) - 1)
        return np.pad(array, widths, constant_values=value)

    return _editing_stage(lengths, pad)


@configurable("trax.data")
def TruncateToLength(len_map: Mapping[int, Sequence[int]] | None = None) -> Stage:
    """Cuts the array at each key to at most the shape `len_map[key]`. It always yields tuples."""
    shapes = len_map or {}
    truncate = _editing_stage(shapes, lambda key, array: array[tuple(map(slice, shapes[key]))])
    return lambda stream: truncate(mapped(as_tuple, stream))
