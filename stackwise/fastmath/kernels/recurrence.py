"""The step of an LSTM, and its loop over a sequence."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.products import dense
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.ops import sigmoid
from stackwise.fastmath.transforms import scan
from stackwise.fastmath.types import Array


def lstm_step(gates: Array, c: Array) -> tuple[Array, Array]:
    """Returns the new `(c, h)`, from the four gates side by side, before their activations."""
    i, j, f, o = np.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(j)
    return c, sigmoid(o) * np.tanh(c)


@kernel
def lstm(inputs: Array, carry: Array, w: Array) -> Array:
    """Takes an `lstm_step` for each position, with the gates `inputs[:, t] + h @ w`.

    Args:
        inputs: `[batch, length, 4 * n]`.
        carry: The first `c` and `h` side by side, `[batch, 2 * n]`.
        w: `[n, 4 * n]`.

    Returns:
        The carry after each step, `[batch, length, 2 * n]`.
    """

    def step(carry: Array, x: Array) -> tuple[Array, Array]:
        c, h = np.split(carry, 2, axis=-1)
        carry = np.concatenate(lstm_step(x + dense(h, w), c), axis=-1)
        return carry, carry

    return np.swapaxes(scan(step, carry, np.swapaxes(inputs, 0, 1))[1], 0, 1)
