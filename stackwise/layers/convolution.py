"""Convolutions."""

from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array
from stackwise.fastmath.windows import Padding
from stackwise.layers.initializers import (
    DEFAULT_BIAS,
    DEFAULT_KERNEL,
    Initializer,
    LeCunNormalInitializer,
    draw,
)
from stackwise.validation import require_size, require_sizes

__all__ = ["CausalConv", "CausalDepthwiseConv", "Conv", "Conv1d"]

_ALONG_ONE_AXIS = ("NWC", "WIO", "NWC")


@configurable("trax.layers")
class Conv(Layer):
    """A convolution, by default from `[batch, height, width, channels]` to `filters` channels.

    Further leading axes count as batch axes. The weights are `(w, b)`, or just `w` without a bias.

    Args:
        filters: The number of output channels.
        kernel_size: The window's size along each spatial axis.
        strides: The window's step along each; by default 1.
        padding: 'VALID', 'SAME', or a `(before, after)` pair per spatial axis.
        dimension_numbers: The axes of the input, of `w` and of the output; see `fastmath.conv`.
        kernel_initializer: Draws `w`; by default from a normal with variance `1 / fan_in`.
        bias_initializer: Draws `b`.
        use_bias: Whether to add `b`.
    """

    traits = STOCK
    weight_names = ("kernel", "bias")

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: Padding = "VALID",
        dimension_numbers: Sequence[str] = ("NHWC", "HWIO", "NHWC"),
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = DEFAULT_BIAS,
        use_bias: bool = True,
    ) -> None:
        super().__init__()
        self._filters = require_size("filters", filters)
        self._kernel_size = require_sizes("kernel_size", kernel_size)
        self._strides = require_sizes("strides", strides or (1,) * len(kernel_size))
        self._padding, self._axes = padding, tuple(dimension_numbers)
        kernel_axes = self._axes[1]
        if len(kernel_axes) != len(kernel_size) + 2:
            raise ArgumentError(
                f"kernel_size {self._kernel_size} does not suit the axes '{kernel_axes}'. Pass "
                "`dimension_numbers`, or use `Conv1d`."
            )
        self._kernel_initializer = kernel_initializer or LeCunNormalInitializer(
            kernel_axes.index("O"), kernel_axes.index("I"), 1.0
        )
        self._bias_initializer, self._use_bias = bias_initializer, use_bias

    def forward(self, x: Array) -> Array:
        w, b = self.weights if self._use_bias else (self.weights, None)
        extra = self._extra_axes(x.shape)
        if extra:
            y = self._convolve(np.reshape(x, (-1, *x.shape[len(extra) + 1 :])), w)
            y = np.reshape(y, (*extra, -1, *y.shape[1:]))
        else:
            y = self._convolve(x, w)
        return y if b is None else y + b

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        input_axes, kernel_axes, output_axes = self._axes
        shape = input_signature.shape[len(self._extra_axes(input_signature.shape)) :]
        sizes = {"I": shape[input_axes.index("C")], "O": self._filters}
        spatial_sizes = iter(self._kernel_size)
        w_shape = [sizes[axis] if axis in sizes else next(spatial_sizes) for axis in kernel_axes]
        # The bias broadcasts against the output. As in Trax, it has no leading axis of size 1.
        n_after = len(output_axes) - 1 - output_axes.index("C")
        b_shape = [self._filters] + [1] * n_after if self._filters > 1 else []
        w_key, b_key = fastmath.random.split(self.rng)
        w = draw(self._kernel_initializer, w_shape, w_key)
        self.weights = (w, draw(self._bias_initializer, b_shape, b_key)) if self._use_bias else w

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        return ("".join("o" if axis == "O" else "i" for axis in self._axes[1]),)

    def _convolve(self, x: Array, w: Array) -> Array:
        return fastmath.conv(x, w, self._strides, self._padding, self._axes)

    def _extra_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the sizes of the axes that come before those in `dimension_numbers`."""
        input_axes, _, output_axes = self._axes
        n_extra = len(shape) - len(input_axes)
        if n_extra < 0 or (n_extra and not input_axes[0] == output_axes[0] == "N"):
            raise ValueError(
                f"Expected the axes '{input_axes}' (N: batch, C: channels), but got {shape}. For "
                "a single channel, add its axis with `x[..., None]`."
            )
        return shape[:n_extra]


@configurable("trax.layers")
def Conv1d(
    filters: int,
    kernel_size: int,
    stride: int = 1,
    padding: Padding = "VALID",
    kernel_initializer: Initializer | None = None,
    bias_initializer: Initializer = DEFAULT_BIAS,
    use_bias: bool = True,
) -> Conv:
    """A `Conv` along the length of `[batch, length, channels]`."""
    return Conv(
        filters,
        (kernel_size,),
        (stride,),
        padding,
        _ALONG_ONE_AXIS,
        kernel_initializer,
        bias_initializer,
        use_bias,
    )


@configurable("trax.layers")
class CausalConv(Conv):
    """A `Conv1d` that keeps the length, and in which no position sees a later one.

    In predict mode, the state remembers the last inputs of the previous call.
    """

    traits = STOCK.replace(state="cache")

    def __init__(
        self,
        filters: int,
        kernel_width: int = 3,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = DEFAULT_BIAS,
        use_bias: bool = True,
        *,
        mode: Mode = "train",
    ) -> None:
        strides = None
        super().__init__(
            filters,
            (kernel_width,),
            strides,
            "VALID",
            _ALONG_ONE_AXIS,
            kernel_initializer,
            bias_initializer,
            use_bias,
        )
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        return super().forward(_with_past_prepended(self, x, self._kernel_size[0] - 1))


def _with_past_prepended(layer: "CausalConv | CausalDepthwiseConv", x: Array, n_past: int) -> Array:
    """Puts `n_past` earlier positions before `x`: zeros, or in predict mode the last inputs.

    In predict mode it also stores the last `n_past` positions as the layer's state.
    """
    is_continued = layer.mode == "predict" and not is_empty(layer.state)
    zeros = np.zeros((*x.shape[:-2], n_past, x.shape[-1]), np.result_type(x))
    padded = np.concatenate([layer.state if is_continued else zeros, x], axis=-2)
    if layer.mode == "predict":
        layer.state = padded[..., x.shape[-2] :, :]
    return padded


@configurable("trax.layers")
class CausalDepthwiseConv(Layer):
    """Computes `y[t] = sum_j w[j] * x[t - j]` for each channel of `[batch, length, depth]`.

    The weights are `w`, of `[kernel_size, depth]`. In predict mode, the state remembers the last
    inputs of the previous call.
    """

    traits = STOCK.replace(state="cache")
    weight_names = ("kernel",)

    def __init__(
        self,
        kernel_size: int = 3,
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        use_bfloat16: bool = False,
        *,
        mode: Mode = "train",
    ) -> None:
        super().__init__()
        self._kernel_size = require_size("kernel_size", kernel_size)
        self._kernel_initializer, self._use_bfloat16 = kernel_initializer, use_bfloat16
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        _, length, _ = x.shape
        n_past = self._kernel_size - 1
        padded = _with_past_prepended(self, x, n_past)
        shifted = (padded[:, n_past - j : n_past - j + length] for j in range(self._kernel_size))
        return sum(w * past_x for w, past_x in zip(self.weights, shifted, strict=True))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        shape = (self._kernel_size, input_signature.shape[-1])
        self.weights = draw(self._kernel_initializer, shape, self.rng, self._use_bfloat16)
