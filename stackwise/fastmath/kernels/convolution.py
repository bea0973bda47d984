"""Convolution."""

from stackwise.fastmath.backends import active
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.types import Array, Pairs, Shape


@kernel
def convolve(
    x: Array, w: Array, strides: Shape, padding: Pairs, x_dilation: Shape, w_dilation: Shape
) -> Array:
    """Slides `[..., channels, filters]` over `[batch, ..., channels]`; see `fastmath.conv`."""
    return active().conv(x, w, strides, padding, x_dilation, w_dilation)
