"""Recurrent cells: one step, from `(x, carry)` to `(y, new carry)`."""

from collections.abc import Callable, Sequence
from functools import partial

from stackwise import fastmath, shapes
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.combinators import Branch, Dup, Gate, Multiply, Serial
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.activation_fns import Sigmoid, Tanh
from stackwise.layers.convolution import Conv
from stackwise.layers.core import Dropout
from stackwise.layers.initializers import (
    DEFAULT_BIAS,
    DEFAULT_KERNEL,
    Initializer,
    RandomUniformInitializer,
    draw,
)
from stackwise.validation import require_size

_SMALL_UNIFORM = RandomUniformInitializer(0.01)


class _Cell(Layer):
    """A cell made of dense maps from its input and `n_units` of its carry."""

    def __init__(
        self, n_units: int, forget_bias: float, kernel: Initializer, bias: Initializer
    ) -> None:
        super().__init__(n_in=2, n_out=2)
        self._n_units, self._forget_bias = require_size("n_units", n_units), forget_bias
        self._kernel_initializer, self._bias_initializer = kernel, bias

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        return "io", None, "io"

    def _dense_weights(self, index: int, x: shapes.ShapeDtype, n_parts: int) -> tuple[Array, Array]:
        """Returns `(w, b)` for the cell's dense map `index`, of `n_parts * n_units` units."""
        w_key, b_key = fastmath.random.split(fastmath.random.fold_in(self.rng, index))
        shape = (x.shape[-1] + self._n_units, n_parts * self._n_units)
        w = draw(self._kernel_initializer, shape, w_key)
        return w, draw(self._bias_initializer, shape[1:], b_key)

    def _require_carry(self, carry: Array, n_parts: int) -> None:
        if carry.shape[-1] != n_parts * self._n_units:
            raise ValueError(
                f"The carry's last axis must be {n_parts} * n_units = {n_parts * self._n_units}; "
                f"got {carry.shape[-1]}."
            )


def _dense(x: Array, h: Array, w: Array, b: Array) -> Array:
    return kernels.dense(np.concatenate([x, h], axis=-1), w, b)


@configurable("trax.layers")
class LSTMCell(_Cell):
    """One step of an LSTM. The carry is `c` and `h` side by side, `[batch, 2 * n_units]`.

        i, j, f, o = split([x, h] @ w + b)
        c = sigmoid(f) * c + sigmoid(i) * tanh(j)
        y = h = sigmoid(o) * tanh(c)

    The weights are `(w, b)`. As in Trax, `forget_bias` is added to all of the initial `b`.
    """

    traits = STOCK.replace(scans_itself=True)
    weight_names = ("kernel", "bias")

    def __init__(
        self,
        n_units: int,
        forget_bias: float = 1.0,
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        bias_initializer: Initializer = DEFAULT_BIAS,
    ) -> None:
        super().__init__(n_units, forget_bias, kernel_initializer, bias_initializer)

    def forward(self, inputs: Tree) -> Tree:
        x, carry = inputs
        self._require_carry(carry, n_parts=2)
        c, h = np.split(carry, 2, axis=-1)
        c, h = kernels.lstm_step(_dense(x, h, *self.weights), c)
        return h, np.concatenate([c, h], axis=-1)

    def scan(self, xs: Array, carry: Array) -> tuple[Array, Array]:
        """Returns every `y` and the last carry. One product serves the inputs of all the steps."""
        self._require_carry(carry, n_parts=2)
        (w, b), n = self.weights, self._n_units
        inputs = kernels.dense(np.reshape(xs, (-1, xs.shape[-1])), w[:-n], b)
        carries = kernels.lstm(np.reshape(inputs, (*xs.shape[:2], 4 * n)), carry, w[-n:])
        return carries[..., n:], carries[:, -1]

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        w, b = self._dense_weights(0, input_signature[0], n_parts=4)
        self.weights = (w, b + self._forget_bias)


@configurable("trax.layers")
class GRUCell(_Cell):
    """One step of a GRU. The carry is `h`, `[batch, n_units]`.

        u, r = split(sigmoid([x, h] @ w1 + b1))
        y = h = u * h + (1 - u) * tanh([x, r * h] @ w2 + b2)

    The weights are `(w1, b1, w2, b2)`. `forget_bias` is added to the initial `b1`.
    """

    traits = STOCK
    weight_names = ("gates/kernel", "gates/bias", "candidate/kernel", "candidate/bias")

    def __init__(
        self,
        n_units: int,
        forget_bias: float = 0.0,
        kernel_initializer: Initializer = _SMALL_UNIFORM,
        bias_initializer: Initializer = DEFAULT_BIAS,
    ) -> None:
        super().__init__(n_units, forget_bias, kernel_initializer, bias_initializer)

    def forward(self, inputs: Tree) -> Tree:
        x, h = inputs
        self._require_carry(h, n_parts=1)
        w1, b1, w2, b2 = self.weights
        u, r = np.split(fastmath.sigmoid(_dense(x, h, w1, b1)), 2, axis=-1)
        h = u * h + (1 - u) * np.tanh(_dense(x, r * h, w2, b2))
        return h, h

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        w1, b1 = self._dense_weights(0, input_signature[0], n_parts=2)
        w2, b2 = self._dense_weights(1, input_signature[0], n_parts=1)
        self.weights = (w1, b1 + self._forget_bias, w2, b2)


@configurable("trax.layers")
def InnerSRUCell() -> PureLayer:
    """The recurrence of an `SRU`: `(x, f, c)` gives `f * c + x` as both output and carry."""
    return Fn("InnerSRUCell", _sru_step, n_out=2, traits=STOCK)


def _sru_step(x: Array, f: Array, c: Array) -> Tree:
    c = f * c + x
    return c, c


@configurable("trax.layers")
def GeneralGRUCell(
    candidate_transform: Callable[[], Layer],
    memory_transform_fn: Callable[[], Layer] | None = None,
    gate_nonlinearity: Callable[[], Layer] = Sigmoid,
    candidate_nonlinearity: Callable[[], Layer] = Tanh,
    dropout_rate_c: float = 0.1,
    sigmoid_bias: float = 0.5,
    *,
    mode: Mode = "train",
) -> Serial:
    """A GRU step with no input besides its carry `h`, built from any layers.

    With `T1`, `T2` and `T3` made by `candidate_transform`, and `M` by `memory_transform_fn`:

        u = gate_nonlinearity(T1(h) + sigmoid_bias)
        r = gate_nonlinearity(T2(h) + sigmoid_bias)
        h = u * M(h) + (1 - u) * dropout(candidate_nonlinearity(T3(r * h)))
    """

    def gate() -> list[Layer]:
        add_bias = Fn("AddSigmoidBias", partial(_add, bias=sigmoid_bias), traits=STOCK)
        return [candidate_transform(), add_bias, gate_nonlinearity()]

    memory: Layer | list[Layer] = memory_transform_fn() if memory_transform_fn else []
    update = gate()
    reset = [Dup(), *gate(), Multiply()]
    candidate = [
        candidate_transform(),
        candidate_nonlinearity(),
        Dropout(dropout_rate_c, None, mode),
    ]
    return Serial(Branch(memory, update, reset + candidate), Gate())


def _add(x: Array, bias: float) -> Array:
    return x + bias


@configurable("trax.layers")
def ConvGRUCell(
    n_units: int, kernel_size: Sequence[int] = (3, 3), *, mode: Mode = "train"
) -> Serial:
    """A `GeneralGRUCell` of convolutions, on `[batch, height, width, n_units]`."""
    return GeneralGRUCell(partial(Conv, n_units, kernel_size, padding="SAME"), mode=mode)
