"""Stages that group examples into batches, and take them apart."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stackwise.config import configurable
from stackwise.data.stages.filtering import length_function
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import (
    Example,
    StageState,
    Stream,
    flat_mapped,
    grouped,
    mapped,
    run_stateful,
)
from stackwise.validation import require_size


def pad_to_max_dims(
    tensors: Sequence[np.ndarray],
    boundary: int | Sequence[int | None] | None = None,
    strict_pad_on_len: bool = False,
) -> np.ndarray:
    """Stacks arrays after padding each axis with zeros to its greatest size, or further.

    Few distinct shapes mean few compilations. So with a `boundary`, a size under half of it is
    padded to a power of two, and a larger one to the boundary, if it is not beyond. With
    `strict_pad_on_len`, or one boundary per axis, each size is padded to a multiple of its own.
    """
    arrays = [np.asarray(tensor) for tensor in tensors]
    if len({array.ndim for array in arrays}) != 1:
        raise ValueError(f"Cannot batch arrays of different ranks: {[a.shape for a in arrays]}.")
    sizes = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    boundaries = boundary if isinstance(boundary, Sequence) else [boundary] * len(sizes)
    if len(boundaries) != len(sizes):
        raise ValueError(f"Give one boundary for each of the {len(sizes)} axes; got {boundary}.")
    is_strict = strict_pad_on_len or isinstance(boundary, Sequence)
    shape = [_padded_size(*pair, is_strict) for pair in zip(sizes, boundaries, strict=True)]
    batch = np.zeros((len(arrays), *shape), np.result_type(*{array.dtype for array in arrays}))
    for i, array in enumerate(arrays):
        batch[i, ...][tuple(slice(size) for size in array.shape)] = array
    return batch


def _padded_size(size: int, boundary: int | None, is_strict: bool) -> int:
    if boundary is None:
        return size
    if is_strict:
        return math.ceil(size / boundary) * boundary
    if 2 * size < boundary:
        return 1 << max(size - 1, 0).bit_length()  # The next power of two.
    return max(size, boundary)


def _stack(
    examples: Sequence[Example], boundary: int | None = None, strict: bool = False
) -> Example:
    if not isinstance(examples[0], (tuple, list)):
        return pad_to_max_dims(examples, boundary, strict)
    return tuple(pad_to_max_dims(part, boundary, strict) for part in zip(*examples, strict=True))


def batch(generator: Stream, batch_size: int) -> Iterator[Example]:
    """Stacks every `batch_size` examples, padding them with zeros. Leftovers are dropped."""
    return mapped(_stack, grouped(generator, require_size("batch_size", batch_size)))


@configurable("trax.data")
def Batch(batch_size: int) -> Stage:
    """The stage for `batch`."""
    return lambda stream: batch(stream, batch_size)


def Group(size: int) -> Stage:
    """Like `Batch`, but yields tuples of the examples themselves, for a later stage to stack."""
    return lambda stream: grouped(stream, size)


def bucket_by_length(
    generator: Stream,
    length_fn: Callable[[Example], int],
    boundaries: Sequence[int],
    batch_sizes: Sequence[int],
    strict_pad_on_len: bool = False,
) -> Iterator[Example]:
    """Batches examples of similar length together. Leftovers are dropped.

    Bucket `i` takes lengths up to `boundaries[i]`, and gives batches of `batch_sizes[i]`, padded
    as in `pad_to_max_dims`. One more batch size serves examples beyond the last boundary.
    """

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        buckets = state["buckets"]
        for example in source:
            i = bisect.bisect_left(boundaries, length_fn(example))
            if i >= len(batch_sizes):
                raise ValueError(
                    f"No bucket takes an example of length {length_fn(example)}. Give one more "
                    "batch size than there are boundaries, or use `FilterByLength` first."
                )
            buckets[i].append(example)
            if len(buckets[i]) == batch_sizes[i]:
                full, buckets[i] = buckets[i], []
                boundary = boundaries[i] if i < len(boundaries) else None
                yield _stack(full, boundary, strict_pad_on_len)

    kind = f"buckets up to {list(boundaries)} of sizes {list(batch_sizes)}"
    return run_stateful(run, generator, kind=kind, state={"buckets": [[] for _ in batch_sizes]})


@configurable("trax.data")
def BucketByLength(
    boundaries: Sequence[int],
    batch_sizes: Sequence[int],
    length_keys: Sequence[int] | None = None,
    length_axis: int = 0,
    strict_pad_on_len: bool = False,
) -> Stage:
    """The stage for `bucket_by_length`, with lengths as in `FilterByLength`."""
    length = length_function(length_keys, length_axis)
    return lambda stream: bucket_by_length(
        stream, length, boundaries, batch_sizes, strict_pad_on_len
    )


@configurable("trax.data")
def UnBatch() -> Stage:
    """Yields the examples of each batch one by one."""

    def rows(arrays: Example) -> Stream:
        return zip(*arrays, strict=True) if isinstance(arrays, (tuple, list)) else arrays

    return lambda stream: flat_mapped(rows, stream)
