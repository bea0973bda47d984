"""The native forms of the optimizers' arithmetic. One call does the work of many small ones."""

import dataclasses
from collections.abc import Sequence

import numpy

from stackwise.fastmath.backends.jax.lazy import jnp
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form
from stackwise.fastmath.kernels.updates import AdamRates, adam, sum_of_squares
from stackwise.fastmath.types import Array
from stackwise.shapes import ShapeDtype


def _suits_adam(
    g: Array, w: Array, m: Array, v: Array, t: Array, rates: AdamRates, scales_decay: bool
) -> bool:
    has_one_shape = are_floats(g, w, m, v) and g.shape == w.shape == m.shape == v.shape
    has_scalars = all(numpy.ndim(x) == 0 for x in (t, *rates))
    return has_one_shape and has_scalars and jnp.result_type(t) == numpy.int32


@native_form(adam, _suits_adam)
def native_adam(
    g: Array, w: Array, m: Array, v: Array, t: Array, rates: AdamRates, scales_decay: bool
) -> tuple[Array, Array, Array]:
    """Makes one pass, and overwrites the old arrays where XLA has no more use for them."""
    scalars = jnp.stack([jnp.asarray(x, numpy.float32) for x in rates])
    w, m, v = _Adam(scales_decay).results(g, w, m, v, jnp.asarray(t), scalars)
    return w, m, v


@dataclasses.dataclass(frozen=True)
class _Adam(Operation):
    scales_decay: bool

    def plain(self, *arrays: Array) -> Sequence[Array]:
        g, w, m, v, t, scalars = arrays
        results: Sequence[Array] = adam(g, w, m, v, t, AdamRates(*scalars), self.scales_decay)
        return results

    def native(self, *arrays: Array) -> Sequence[Array]:
        return call("adam", arrays, arrays[1:4], self.scales_decay, in_place={1: 0, 2: 1, 3: 2})

    def shapes(self, *arrays: Array) -> Sequence[ShapeDtype]:
        return arrays[1:4]


def _suits_sum(*arrays: Array) -> bool:
    return bool(arrays) and are_floats(*arrays)


@native_form(sum_of_squares, _suits_sum)
def native_sum_of_squares(*arrays: Array) -> Array:
    return _SumOfSquares()(*arrays)


@dataclasses.dataclass(frozen=True)
class _SumOfSquares(Operation):
    def plain(self, *arrays: Array) -> Sequence[Array]:
        return [sum_of_squares(*arrays)]

    def native(self, *arrays: Array) -> Sequence[Array]:
        return call("sum_of_squares", arrays, self.shapes())

    def shapes(self, *arrays: Array) -> Sequence[ShapeDtype]:
        return [ShapeDtype(())]
