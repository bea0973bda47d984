"""The native form of `lstm`."""

import dataclasses
from collections.abc import Sequence

from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.kernels.native.library import are_floats, call, native_form, or_empty
from stackwise.fastmath.kernels.recurrence import lstm
from stackwise.fastmath.settings import current_precision
from stackwise.fastmath.types import Array
from stackwise.shapes import ShapeDtype

_MIN_LENGTH = 4  # A shorter sequence does not make up for packing the weights.


def _suits(inputs: Array, carry: Array, w: Array) -> bool:
    if not (are_floats(inputs, carry, w) and inputs.ndim == 3 and current_precision() == "float32"):
        return False
    batch, length, depth = inputs.shape
    has_the_shapes = carry.shape == (batch, depth / 2) and w.shape == (depth / 4, depth)
    return bool(has_the_shapes and length >= _MIN_LENGTH)


@native_form(lstm, _suits)
def native_lstm(inputs: Array, carry: Array, w: Array) -> Array:
    """Runs the whole loop in one call, and takes the gradient of `w` in one product."""
    return _LSTM()(inputs, carry, w)


@dataclasses.dataclass(frozen=True)
class _LSTM(Operation):
    def plain(self, inputs: Array, carry: Array, w: Array) -> Sequence[Array]:
        carries = lstm(inputs, carry, w)
        i, j, f, o = jnp.split(inputs + _earlier_outputs(carry, carries) @ w, 4, axis=-1)
        sigmoid = jax.nn.sigmoid
        return carries, jnp.concatenate([sigmoid(i), jnp.tanh(j), sigmoid(f), sigmoid(o)], axis=-1)

    def native(self, *arrays: Array) -> Sequence[Array]:
        return call("lstm", arrays, self.shapes(*arrays))

    def shapes(self, inputs: Array, carry: Array, w: Array) -> Sequence[ShapeDtype]:
        return ShapeDtype((*inputs.shape[:2], carry.shape[1])), inputs

    def saved(self, *results: Array) -> Sequence[Array]:
        return results

    def gradients(self, is_wanted: Sequence[bool], *arrays: Array) -> Sequence[Array]:
        inputs, carry, w, carries, _, _ = arrays
        d_inputs, d_carry = call("lstm_gradients", arrays[1:], (inputs, carry))
        factors, absent = (_earlier_outputs(carry, carries), w, d_inputs), or_empty(None)
        _, dw, _ = call("dense_gradients", factors, (absent, w, absent), option=False)
        return d_inputs, d_carry, dw


def _earlier_outputs(first: Array, carries: Array) -> Array:
    """Returns the `h` that each step starts from."""
    n = first.shape[1] // 2
    return jnp.concatenate([first[:, None, n:], carries[:, :-1, n:]], axis=1)
