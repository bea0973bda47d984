"""The native form of `convolve`, for images."""

import dataclasses
from collections.abc import Sequence

import numpy

from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.convolution import convolve
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form
from stackwise.fastmath.types import Array, Pairs, Shape
from stackwise.shapes import ShapeDtype

_MAX_WEIGHTS = 2**18  # More would not stay in a core's cache.


def _suits(
    x: Array, w: Array, strides: Shape, padding: Pairs, x_dilation: Shape, w_dilation: Shape
) -> bool:
    are_images = are_floats(x, w) and x.ndim == 4 and x_dilation == w_dilation == (1, 1)
    return are_images and min(strides) > 0 and w.size <= _MAX_WEIGHTS


@native_form(convolve, _suits)
def native_convolve(
    x: Array, w: Array, strides: Shape, padding: Pairs, x_dilation: Shape, w_dilation: Shape
) -> Array:
    """Takes both gradients in one pass, and transposes no image for them."""
    return _Convolve(strides, tuple(padding))(x, w)


@dataclasses.dataclass(frozen=True)
class _Convolve(Operation):
    strides: Shape
    padding: tuple[tuple[int, int], ...]

    def plain(self, x: Array, w: Array) -> Sequence[Array]:
        return [convolve(x, w, self.strides, list(self.padding), (1, 1), (1, 1))]

    def native(self, x: Array, w: Array) -> Sequence[Array]:
        return call("convolve", (x, w, self._geometry), self.shapes(x, w))

    def shapes(self, x: Array, w: Array) -> Sequence[ShapeDtype]:
        axes = zip(x.shape[1:3], self.padding, w.shape[:2], self.strides, strict=True)
        sizes = [(size + sum(pair) - window) // stride + 1 for size, pair, window, stride in axes]
        return [ShapeDtype((x.shape[0], *sizes, w.shape[3]))]

    def gradients(
        self, is_wanted: Sequence[bool], x: Array, w: Array, dy: Array
    ) -> Sequence[Array]:
        wanted = zip((x, w), is_wanted, strict=True)
        shapes = [ShapeDtype(array.shape if wants else (0,)) for array, wants in wanted]
        return call("convolution_gradients", (x, w, self._geometry, dy), shapes)

    @property
    def _geometry(self) -> numpy.ndarray:
        return numpy.array([*self.strides, *(before for before, _ in self.padding)], numpy.int32)
