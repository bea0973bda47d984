"""The native forms of the kernels that make one pass over their input."""

import dataclasses
from collections.abc import Sequence

import numpy

from stackwise.fastmath.backends.jax.lazy import jnp
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.activations import gelu
from stackwise.fastmath.kernels.losses import cross_entropy
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form, or_empty
from stackwise.fastmath.kernels.normalization import layer_norm
from stackwise.fastmath.types import Array
from stackwise.shapes import ShapeDtype


def _suits_gelu(x: Array) -> bool:
    return are_floats(x)


@native_form(gelu, _suits_gelu)
def native_gelu(x: Array) -> Array:
    return _Gelu()(x)


@dataclasses.dataclass(frozen=True)
class _Gelu(Operation):
    def plain(self, x: Array) -> Sequence[Array]:
        return [gelu(x)]

    def native(self, x: Array) -> Sequence[Array]:
        return call("gelu", [x], [x])

    def shapes(self, x: Array) -> Sequence[ShapeDtype]:
        return [x]

    def gradients(self, is_wanted: Sequence[bool], x: Array, dy: Array) -> Sequence[Array]:
        return call("gelu_gradient", (x, dy), [x])


def _suits_norm(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> bool:
    weights = (scale, bias) if center else (scale,)
    has_plain_weights = are_floats(x, *weights) and all(w.shape == x.shape[-1:] for w in weights)
    return has_plain_weights and x.ndim > 0 and isinstance(epsilon, float)


@native_form(layer_norm, _suits_norm)
def native_layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> Array:
    return _LayerNorm(epsilon)(x, scale, or_empty(bias if center else None))


@dataclasses.dataclass(frozen=True)
class _LayerNorm(Operation):
    epsilon: float

    def plain(self, x: Array, scale: Array, bias: Array) -> Sequence[Array]:
        return [layer_norm(x, scale, bias, self.epsilon, center=bias.size > 0)]

    def native(self, x: Array, scale: Array, bias: Array) -> Sequence[Array]:
        return call("layer_norm", (x, scale, bias), [x], numpy.float32(self.epsilon))

    def shapes(self, x: Array, scale: Array, bias: Array) -> Sequence[ShapeDtype]:
        return [x]

    def gradients(self, is_wanted: Sequence[bool], *arrays: Array) -> Sequence[Array]:
        return call("layer_norm_gradients", arrays, arrays[:3], numpy.float32(self.epsilon))


def _suits_loss(logits: Array, labels: Array, label_smoothing: float) -> bool:
    dtype = numpy.dtype(getattr(labels, "dtype", float))
    fits_int32 = dtype.kind in "iu" and dtype.itemsize <= 4
    has_shapes = are_floats(logits) and logits.ndim > 0 and numpy.shape(labels) == logits.shape[:-1]
    return fits_int32 and has_shapes and isinstance(label_smoothing, (int, float))


@native_form(cross_entropy, _suits_loss)
def native_cross_entropy(logits: Array, labels: Array, label_smoothing: float) -> Array:
    return _CrossEntropy(label_smoothing)(logits, jnp.asarray(labels).astype(numpy.int32))


@dataclasses.dataclass(frozen=True)
class _CrossEntropy(Operation):
    smoothing: float

    def plain(self, logits: Array, labels: Array) -> Sequence[Array]:
        return cross_entropy(logits, labels, self.smoothing), softmax_statistics(logits, -1)

    def native(self, *arrays: Array) -> Sequence[Array]:
        return call("cross_entropy", arrays, self.shapes(*arrays), numpy.float32(self.smoothing))

    def shapes(self, logits: Array, labels: Array) -> Sequence[ShapeDtype]:
        return ShapeDtype(labels.shape), ShapeDtype((*labels.shape, 2))

    def gradients(self, is_wanted: Sequence[bool], *arrays: Array) -> Sequence[Array]:
        return call("cross_entropy_gradient", arrays, arrays[:1], numpy.float32(self.smoothing))


def softmax_statistics(scores: Array, axis: int) -> Array:
    """Stacks, along `axis`, each row's largest score and the inverse of its softmax's denominator.

    That is what a native softmax saves for its gradient. A row of only -inf has the inverse 0.
    """
    largest = jnp.max(scores, -1, initial=numpy.finfo(numpy.float32).min)
    total = jnp.sum(jnp.exp(scores - largest[..., None]), -1)
    return jnp.stack([largest, jnp.where(total == 0, 0, 1 / total)], axis)
