"""Operations on sliding windows: convolution and pooling.

`padding` is 'VALID' (none), 'SAME' (enough for `ceil(size / stride)` outputs, the odd element going
last), or one `(before, after)` pair per spatial axis.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy

from stackwise.fastmath import kernels
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import in_compute_dtype
from stackwise.fastmath.types import Array, Pairs, Shape

Padding: TypeAlias = str | Sequence[Sequence[int]]


def conv(
    inp: Array,
    fltr: Array,
    window_strides: Sequence[int],
    padding: Padding,
    dimension_numbers: Sequence[str],
    filter_dilation: Sequence[int] | None = None,
    *,
    input_dilation: Sequence[int] | None = None,
) -> Array:
    """Slides the filters over the input without flipping them, as in `lax.conv_general_dilated`.

    `dimension_numbers` spells the axes of the input, the filters and the output, such as
    `('NHWC', 'HWIO', 'NHWC')`. Per-axis arguments follow the filters' order of the spatial axes.
    A dilation of `d` puts `d - 1` zeros between neighbouring elements.
    """
    np = active().numpy
    input_axes, filter_axes, output_axes = dimension_numbers
    spatial = "".join(axis for axis in filter_axes if axis not in "IO")
    x = np.transpose(inp, [input_axes.index(axis) for axis in f"N{spatial}C"])
    w = np.transpose(fltr, [filter_axes.index(axis) for axis in f"{spatial}IO"])
    if x.shape[-1] != w.shape[-2]:
        raise ValueError(f"The filters take {w.shape[-2]} channels; the input has {x.shape[-1]}.")
    ones = (1,) * len(spatial)
    x_dilation, w_dilation = tuple(input_dilation or ones), tuple(filter_dilation or ones)
    sizes, window = dilated(x.shape[1:-1], x_dilation), dilated(w.shape[:-2], w_dilation)
    pairs = _padding_pairs(padding, sizes, window, window_strides)
    dtype = np.result_type(x, w)
    x, w = x.astype(dtype), w.astype(dtype)
    y = in_compute_dtype(
        kernels.convolve, x, w, tuple(window_strides), pairs, x_dilation, w_dilation
    )
    return np.transpose(y, [f"N{spatial}C".index(axis) for axis in output_axes])


def dilated(sizes: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Returns the sizes that axes have once they are dilated."""
    return [(size - 1) * gap + 1 for size, gap in zip(sizes, dilation, strict=True)]


def max_pool(
    x: Array, pool_size: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> Array:
    """Takes the maximum of each window of `[batch, ..., channels]`. Strides default to 1."""
    window, strides, pairs = _pooling_geometry(x.shape, pool_size, strides, padding)
    return kernels.max_pool(active().numpy.asarray(x), window, strides, pairs)


def sum_pool(
    x: Array, pool_size: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> Array:
    """Like `max_pool`, with the sum."""
    window, strides, pairs = _pooling_geometry(x.shape, pool_size, strides, padding)
    return active().pool("sum", active().numpy.asarray(x), window, strides, pairs)


def avg_pool(
    x: Array, pool_size: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> Array:
    """Like `max_pool`, with the mean of the elements that are not padding."""
    sums = sum_pool(x, pool_size, strides, padding)
    if padding == "VALID":
        return sums / float(math.prod(pool_size))
    ones = numpy.ones((1, *x.shape[1:-1], 1), numpy.float32)
    return sums / sum_pool(ones, pool_size, strides, padding)


def _pooling_geometry(
    shape: Shape, window: Sequence[int], strides: Sequence[int] | None, padding: Padding
) -> tuple[Shape, Shape, Pairs]:
    """Checks a pooling's options, and returns its window, strides and padding for each axis."""
    if len(shape) != len(window) + 2:
        raise ValueError(
            f"A pool size of {tuple(window)} takes [batch, {len(window)} spatial axes, channels]; "
            f"got {shape}."
        )
    strides = tuple(strides or (1,) * len(window))
    return tuple(window), strides, _padding_pairs(padding, shape[1:-1], window, strides)


def _padding_pairs(
    padding: Padding, sizes: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> Pairs:
    if len(strides) != len(window):
        raise ValueError(f"strides needs {len(window)} entries, one per axis; got {strides}.")
    if not isinstance(padding, str):
        pairs = [(before, after) for before, after in padding]
    elif padding.upper() == "VALID":
        pairs = [(0, 0)] * len(window)
    elif padding.upper() == "SAME":
        axes = zip(sizes, window, strides, strict=True)
        totals = [max(0, (n - 1) // stride * stride + k - n) for n, k, stride in axes]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        raise ValueError(f"padding must be 'VALID', 'SAME' or pairs of numbers; got {padding!r}.")
    if any(n + sum(pair) < k for n, pair, k in zip(sizes, pairs, window, strict=True)):
        raise ValueError(
            f"The window {tuple(window)} is larger than the input's {tuple(sizes)}, which leaves "
            "no output. Use a smaller window, or padding='SAME'."
        )
    return pairs
