"""Stages that drop examples."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage, as_tuple
from stackwise.data.streams.positions import Example, filtered


def length_function(keys: Sequence[int] | None, axis: int) -> Callable[[Example], int]:
    """Returns the function that measures an example for `FilterByLength`."""

    def length(example: Example) -> int:
        if not isinstance(example, (tuple, list)):
            return int(np.shape(example)[axis])
        if keys is None:
            arrays = [x for x in example[:2] if np.ndim(x)]  # A scalar label has no length.
        else:
            arrays = [example[key] for key in keys]
        return max(int(np.shape(array)[axis]) for array in arrays)

    return length


@configurable("trax.data")
def FilterByLength(
    max_length: int | None,
    min_length: int | None = 0,
    length_keys: Sequence[int] | None = None,
    length_axis: int = 0,
) -> Stage:
    """Keeps examples whose length is from `min_length` to `max_length`, both included.

    The length is the greatest size along `length_axis` of the arrays at `length_keys`, by default
    the first two. A limit of None is no limit.
    """
    length = length_function(length_keys, length_axis)
    least, most = min_length or 0, math.inf if max_length is None else max_length
    return lambda stream: filtered(lambda x: least <= length(x) <= most, stream)


@configurable("trax.data")
def FilterEmptyExamples(axes: Sequence[int] | None = None, debug: bool = False) -> Stage:
    """Drops examples with an empty array at one of the places `axes`, by default at any.

    With `debug`, it prints them.
    """

    def is_kept(example: Example) -> bool:
        arrays = as_tuple(example)
        is_empty = any(np.size(arrays[i]) == 0 for i in axes or range(len(arrays)))
        if is_empty and debug:
            print(f"FilterEmptyExamples drops {example}")
        return not is_empty

    return lambda stream: filtered(is_kept, stream)
