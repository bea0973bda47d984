"""The native form of `dense`."""

import dataclasses
from collections.abc import Sequence

import ml_dtypes
import numpy

from stackwise.fastmath.backends.jax.lazy import jnp
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form, or_empty
from stackwise.fastmath.kernels.products import dense
from stackwise.fastmath.settings import current_precision
from stackwise.fastmath.types import Array
from stackwise.shapes import ShapeDtype

_WEIGHT_DTYPES = (numpy.float32, ml_dtypes.bfloat16, numpy.int8)


def _suits(x: Array, w: Array, bias: Array = None, is_transposed: bool = False) -> bool:
    if not (are_floats(x) and w.size and w.dtype in _WEIGHT_DTYPES and x.ndim == w.ndim == 2):
        return False
    n_in, n_out = w.shape[::-1] if is_transposed else w.shape
    has_a_plain_bias = bias is None or (bias.shape == (n_out,) and bias.dtype in _WEIGHT_DTYPES)
    return bool(x.shape[1] == n_in and has_a_plain_bias and current_precision() == "float32")


@native_form(dense, _suits)
def native_dense(x: Array, w: Array, bias: Array = None, is_transposed: bool = False) -> Array:
    """Widens narrow weights as it reads them, and computes all gradients in one parallel call."""
    return _Dense(is_transposed)(x, w, or_empty(bias).astype(numpy.float32))


@dataclasses.dataclass(frozen=True)
class _Dense(Operation):
    is_transposed: bool

    def plain(self, x: Array, w: Array, bias: Array) -> Sequence[Array]:
        return [dense(x, w, bias if bias.size else None, self.is_transposed)]

    def native(self, *arrays: Array) -> Sequence[Array]:
        return call("dense", arrays, self.shapes(*arrays), self.is_transposed)

    def shapes(self, x: Array, w: Array, bias: Array) -> Sequence[ShapeDtype]:
        return [ShapeDtype((x.shape[0], w.shape[0 if self.is_transposed else 1]))]

    def gradients(
        self, is_wanted: Sequence[bool], x: Array, w: Array, bias: Array, dy: Array
    ) -> Sequence[Array]:
        wants_x, wants_w, wants_bias = is_wanted
        sums_for_free = wants_w and not self.is_transposed
        wanted = (x, wants_x), (w, wants_w), (bias, wants_bias and sums_for_free)
        shapes = [ShapeDtype(array.shape if wants else (0,)) for array, wants in wanted]
        dx, dw, dbias = call("dense_gradients", (x, w, dy), shapes, self.is_transposed)
        return dx, dw.astype(w.dtype), dbias if sums_for_free or not bias.size else jnp.sum(dy, 0)
