"""A feed-forward layer that uses few hidden units for each vector (Jaszczur et al., 2021)."""

import math
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import BatchLeadingAxes, Chunk, Select, Serial, Swap
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.activation_fns import relu
from stackwise.layers.core import Dropout, one_hot
from stackwise.layers.initializers import DEFAULT_BIAS, DEFAULT_KERNEL, Initializer, draw
from stackwise.layers.reversible.choices import ChoosingLayer
from stackwise.validation import require_size

_UNDECIDED = -1
_FLOATS_PER_FETCH = 32  # Reading one number from memory brings about this many neighbours.


@configurable("trax.layers")
def SparseFF(
    d_ff: int,
    n_elements_in_block: int = 32,
    d_lowrank: int = 64,
    temperature: float = 0.1,
    quant_prob: float = 0.3,
    use_bfloat16: bool = False,
    big_weights_in_bfloat16: bool = False,
    mode: Mode = "train",
    kernel_initializer: Initializer = DEFAULT_KERNEL,
    bias_initializer: Initializer = DEFAULT_BIAS,
    dropout_rate: float = 0.0,
    dropout_shared_axes: Sequence[int] | None = None,
    ff_chunk_size: int = 0,
    multiply_by_controller_output: bool = False,
    kernel_scaling: bool = False,
) -> Layer:
    """Computes `relu(x @ w1 * gate) @ w2 + b2` on `[..., d]`, with one hidden unit on per block.

    A small controller gives each block's units the probabilities `p = softmax(x @ m1 @ m2 + mb)`,
    and the gate is 1 for the likeliest. A reversible layer's backward pass repeats the choices of
    the forward pass.

    In predict mode, a single vector reads only its units' weights. Up to as many vectors as a block
    has units, that still holds for `w2`; more use the whole matrices, which is then faster.

    Args:
        d_ff: The number of hidden units.
        n_elements_in_block: The number of units in a block, which divides `d_ff`.
        d_lowrank: The rank of the controller.
        temperature: The scale of the Gumbel noise that training adds to `log(p)` before it chooses.
        quant_prob: The share of training calls that use the choice, with the gradient of `p`
            (the straight-through estimator). In the others the gate is `p`.
        use_bfloat16: Whether all weights are bfloat16.
        big_weights_in_bfloat16: Whether `w1` and `w2` are.
        mode: 'train', 'eval' or 'predict'.
        kernel_initializer: Draws the matrices.
        bias_initializer: Draws the biases.
        dropout_rate: The rate of dropout on the output.
        dropout_shared_axes: The axes that share its mask, of `[n_vectors, d]`.
        ff_chunk_size: How many vectors are handled at a time; 0 for all.
        multiply_by_controller_output: Whether a chosen unit is scaled by its `p`.
        kernel_scaling: Whether `w2` starts `sqrt(n_elements_in_block)` times as large.
    """
    blocks = equal_groups(d_ff, "n_elements_in_block", n_elements_in_block), n_elements_in_block
    initializers = kernel_initializer, bias_initializer
    controller = _Controller(blocks, d_lowrank, temperature, initializers, use_bfloat16, mode)
    units = _GatedUnits(
        blocks,
        quant_prob,
        multiply_by_controller_output,
        initializers,
        w2_scale=math.sqrt(n_elements_in_block) if kernel_scaling else 1.0,
        has_bfloat16_matrices=use_bfloat16 or big_weights_in_bfloat16,
        has_bfloat16_bias=use_bfloat16,
        mode=mode,
    )
    body = Serial(
        Select([0, 1, 0]),  # x, earlier choices, x
        controller,  # p, choices, x
        units,  # choices, y
        Swap(),
        Dropout(dropout_rate, dropout_shared_axes, mode),
        Swap(),
    )
    layer = _RepeatingChoices(Chunk(body, ff_chunk_size), n_blocks=blocks[0])
    return declare(BatchLeadingAxes(layer, n_last_axes_to_keep=1), title="SparseFF")


def equal_groups(d_ff: int, name: str, divisor: int) -> int:
    """Returns `d_ff / divisor`, or raises a `ValueError` that calls the divisor `name`."""
    if require_size("d_ff", d_ff) % require_size(name, divisor):
        raise ArgumentError(f"{name} ({divisor}) must divide d_ff ({d_ff}).")
    return d_ff // divisor


def noisy_argmax(logits: Array, temperature: float, key: Key) -> Array:
    """Returns `argmax(logits + temperature * Gumbel noise)` along the last axis."""
    if temperature:
        uniform = random.uniform(key, logits.shape, minval=1e-6, maxval=1 - 1e-6)
        logits = logits - temperature * np.log(-np.log(uniform))
    return np.argmax(logits, axis=-1).astype(np.int32)


def straight_through(choices: Array, probs: Array) -> Array:
    """Returns `one_hot(choices)`, with the gradient of `probs`."""
    return one_hot(choices, probs.shape[-1]) + (probs - fastmath.stop_gradient(probs))


def times_own_matrices(x: Array, matrices: Array) -> Array:
    """Maps `[n, a]` and `[n, a, b]` to `[n, b]`."""
    return kernels.matmul(x[:, None, :], matrices.astype(np.float32))[:, 0]


class _Controller(Layer):
    """Maps `(x, earlier choices)` to `p` `[n, n_blocks, block_size]` and choices `[n, n_blocks]`.

    The weights are `m1` of `[d, d_lowrank]`, `m2` of `[d_lowrank, n_blocks, block_size]`, and `mb`.
    """

    traits = STOCK.replace(state="fixed")
    weight_names = ("down/kernel", "up/kernel", "up/bias")

    def __init__(
        self,
        blocks: tuple[int, int],
        d_lowrank: int,
        temperature: float,
        initializers: tuple[Initializer, Initializer],
        use_bfloat16: bool,
        mode: Mode,
    ) -> None:
        super().__init__(n_in=2, n_out=2, name="Controller")
        self._blocks, self._d_lowrank = blocks, require_size("d_lowrank", d_lowrank)
        self._temperature, self._initializers = temperature, initializers
        self._use_bfloat16, self.mode = use_bfloat16, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        x, earlier = inputs
        m1, m2, mb = self.weights
        logits = kernels.dense(kernels.dense(x, m1), np.reshape(m2, (self._d_lowrank, -1)))
        logits = np.reshape(logits, (-1, *self._blocks)) + mb
        choices = noisy_argmax(logits, self._temperature if self.mode == "train" else 0, self.rng)
        return kernels.softmax(logits), np.where(earlier == _UNDECIDED, choices, earlier)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        d, rank, d_ff = input_signature[0].shape[-1], self._d_lowrank, math.prod(self._blocks)
        (kernel, bias), keys = self._initializers, random.split(self.rng, 3)
        m1 = draw(kernel, (d, rank), keys[0], self._use_bfloat16)
        m2 = draw(kernel, (rank, d_ff), keys[1], self._use_bfloat16)
        mb = draw(bias, (d_ff,), keys[2], self._use_bfloat16)
        self.weights = m1, np.reshape(m2, (rank, *self._blocks)), np.reshape(mb, self._blocks)


class _GatedUnits(Layer):
    """Maps `(p, choices, x)` to `(choices, y)`.

    The weights are `w1` of `[d, n_blocks, block_size]`, `w2` of `[block_size, n_blocks, d]`, and
    `b2`.
    """

    traits = STOCK.replace(state="fixed")
    weight_names = ("hidden/kernel", "output/kernel", "output/bias")

    def __init__(
        self,
        blocks: tuple[int, int],
        quant_prob: float,
        is_scaled_by_p: bool,
        initializers: tuple[Initializer, Initializer],
        *,
        w2_scale: float,
        has_bfloat16_matrices: bool,
        has_bfloat16_bias: bool,
        mode: Mode,
    ) -> None:
        super().__init__(n_in=3, n_out=2, name="GatedUnits")
        self._blocks, self._quant_prob, self._is_scaled_by_p = blocks, quant_prob, is_scaled_by_p
        self._initializers, self._w2_scale = initializers, w2_scale
        self._has_bfloat16_matrices = has_bfloat16_matrices
        self._has_bfloat16_bias = has_bfloat16_bias
        self.mode = checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        probs, choices, x = inputs
        if self.mode == "predict" and x.shape[0] < self._blocks[1]:
            return choices, self._through_chosen_units(x, probs, choices)
        return choices, self._through_all_units(x, self._gates(probs, choices))

    def _gates(self, probs: Array, choices: Array) -> Array:
        if self.mode != "train":
            return one_hot(choices, probs.shape[-1]) * (probs if self._is_scaled_by_p else 1.0)
        scale = fastmath.stop_gradient(probs) if self._is_scaled_by_p else 1.0
        is_hard = random.uniform(self.rng) < self._quant_prob
        return np.where(is_hard, straight_through(choices, probs) * scale, probs)

    def _through_all_units(self, x: Array, gates: Array) -> Array:
        w1, w2, b2 = self.weights
        d, d_ff = x.shape[1], math.prod(self._blocks)
        hidden = relu(np.reshape(kernels.dense(x, np.reshape(w1, (d, d_ff))), gates.shape) * gates)
        hidden = np.reshape(np.swapaxes(hidden, 1, 2), (-1, d_ff))
        return kernels.dense(hidden, np.reshape(w2, (d_ff, d)), b2)

    def _through_chosen_units(self, x: Array, probs: Array, choices: Array) -> Array:
        w1, w2, b2 = self.weights
        (n, d), (n_blocks, block_size) = x.shape, self._blocks
        blocks = np.arange(n_blocks, dtype=np.int32)
        w1, columns = np.reshape(w1, (d, -1)), blocks * block_size + choices
        if n <= max(1, block_size // _FLOATS_PER_FETCH):  # More columns would fetch all of `w1`.
            w1 = np.take(w1, np.reshape(columns, (-1,)), 1, mode="clip")
            columns = np.reshape(np.arange(n * n_blocks, dtype=np.int32), columns.shape)
        hidden = relu(np.take_along_axis(kernels.dense(x, w1), columns, 1))
        if self._is_scaled_by_p:
            hidden = hidden * kernels.pick(probs, choices)
        rows = np.take(np.reshape(w2, (-1, d)), choices * n_blocks + blocks, 0, mode="clip")
        return times_own_matrices(hidden, rows) + b2

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        d, (n_blocks, block_size) = input_signature[2].shape[-1], self._blocks
        (kernel, bias), keys = self._initializers, random.split(self.rng, 3)
        w1 = draw(kernel, (d, n_blocks * block_size), keys[0], self._has_bfloat16_matrices)
        w2 = self._w2_scale * draw(kernel, (n_blocks * block_size, d), keys[1])
        self.weights = (
            np.reshape(w1, (d, n_blocks, block_size)),
            np.reshape(w2, (block_size, n_blocks, d)).astype(w1.dtype),
            draw(bias, (d,), keys[2], self._has_bfloat16_bias),
        )


class _RepeatingChoices(Layer):
    """Runs `body`, from `(x, earlier choices)` to `(choices, y)`, and gives `y`.

    The earlier choices are those of the forward pass in a reverse pass, and otherwise `_UNDECIDED`.
    They are kept out here, as no record can leave a `Chunk`.
    """

    traits = STOCK

    def __init__(self, body: Layer, n_blocks: int) -> None:
        super().__init__(name="RepeatingChoices")
        self._sublayers, self._n_blocks = [_ForwardChoices(), body, _LastChoices()], n_blocks

    def forward(self, x: Array) -> Array:
        forward_choices, body, last_choices = self.sublayers
        undecided = np.full((x.shape[0], self._n_blocks), _UNDECIDED, np.int32)
        choices, y = body((x, forward_choices(undecided, rng=self.rng)))
        return last_choices((forward_choices(choices, rng=self.rng), y))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        forward_choices, body, last_choices = self.sublayers
        choices = shapes.ShapeDtype((input_signature.shape[0], self._n_blocks), np.int32)
        init_sublayer(forward_choices, choices)
        init_sublayer(last_choices, init_sublayer(body, (input_signature, choices)))


class _ForwardChoices(ChoosingLayer):
    """Passes choices on; in a reverse pass, those that it last got under the same key instead."""

    traits = STOCK

    def __init__(self) -> None:
        super().__init__(name="ForwardChoices")

    def forward(self, choices: Array) -> Array:
        return self._chosen(choices)


class _LastChoices(Layer):
    """Maps `(choices, y)` to `y`, and shows the choices in its state, as Trax's checkpoints do.

    The state keeps the shape that `init` gave it, so it is from the last call of that size.
    """

    traits = STOCK

    def __init__(self) -> None:
        super().__init__(n_in=2, name="LastChoices")

    def forward(self, inputs: Tree) -> Array:
        choices, y = inputs
        if self.state and self.state[0].shape == choices.shape:
            self.state = (choices, self.state[1])
        return y

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = (np.zeros(input_signature[0].shape, np.int32), {"running_second_time": ()})
