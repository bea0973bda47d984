"""Transposed convolution."""

import math
from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath.types import Array
from stackwise.fastmath.windows import Padding, dilated
from stackwise.layers.convolution import Conv
from stackwise.layers.initializers import DEFAULT_BIAS, Initializer

__all__ = ["ConvTranspose"]


@configurable("trax.layers")
class ConvTranspose(Conv):
    """Upsamples: a `Conv` over the input with `stride - 1` zeros between its elements.

    With 'SAME' padding each axis grows by the factor `stride`; with 'VALID', by a further
    `max(0, kernel_size - stride)`. `rhs_dilation` dilates the kernel. The spelling of
    `kernel_initialzer` is Trax's.
    """

    traits = STOCK

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: Padding = "VALID",
        rhs_dilation: Sequence[int] | None = None,
        dimension_numbers: Sequence[str] = ("NHWC", "HWIO", "NHWC"),
        kernel_initialzer: Initializer | None = None,
        bias_initializer: Initializer = DEFAULT_BIAS,
    ) -> None:
        super().__init__(
            filters,
            kernel_size,
            strides,
            padding,
            dimension_numbers,
            kernel_initialzer,
            bias_initializer,
            use_bias=True,
        )
        self._dilation = tuple(rhs_dilation or (1,) * len(kernel_size))

    def _convolve(self, x: Array, w: Array) -> Array:
        padding = self._padding
        if padding in ("SAME", "VALID"):
            axes = zip(dilated(self._kernel_size, self._dilation), self._strides, strict=True)
            padding = [_padding_pair(size, stride, padding == "SAME") for size, stride in axes]
        elif isinstance(padding, str):
            raise ValueError(f"padding must be 'VALID', 'SAME' or pairs; got {padding!r}.")
        ones = (1,) * len(self._strides)
        return fastmath.conv(
            x, w, ones, padding, self._axes, self._dilation, input_dilation=self._strides
        )


def _padding_pair(kernel_size: int, stride: int, is_same: bool) -> tuple[int, int]:
    """Returns the padding before and after one dilated axis, for 'SAME' or else 'VALID'."""
    total = kernel_size + stride - 2 + (0 if is_same else max(0, kernel_size - stride))
    before = math.ceil(total / 2) if is_same and stride < kernel_size else kernel_size - 1
    return before, total - before
