"""Mixtures of experts: feed-forward layers in which a vector uses one slice of the hidden units.

They compute `relu(x @ w1 * gate) @ w2 + b2` on `[..., d]`. A router gives the experts the
probabilities `p = softmax(x @ m)`, and the likeliest is chosen; training first adds Gumbel noise,
scaled by `temperature`, to `log(p)`. The weights are `(m, w1, w2, b2)`. When predict mode gets a
few vectors, it reads only their experts' weights. They have no state in which to record a choice,
so a reversible layer's backward pass chooses anew.
"""

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.activation_fns import relu
from stackwise.layers.core import one_hot
from stackwise.layers.initializers import DEFAULT_BIAS, DEFAULT_KERNEL, Initializer, draw
from stackwise.layers.research.sparse_ff import (
    equal_groups,
    noisy_argmax,
    straight_through,
    times_own_matrices,
)


class _Experts(Layer):
    """The base of these layers, which differ in their gates."""

    weight_names = ("gates/kernel", "hidden/kernel", "output/kernel", "output/bias")

    def __init__(
        self,
        d_ff: int,
        n_experts: int,
        temperature: float,
        mode: Mode,
        initializers: tuple[Initializer, Initializer],
    ) -> None:
        super().__init__(name=f"{type(self).__name__}_{d_ff}")
        self._experts = n_experts, equal_groups(d_ff, "n_experts", n_experts)
        self._temperature, self._initializers = temperature, initializers
        self.mode = checked_mode(mode)

    def _gates(self, probs: Array, choices: Array) -> Array:
        """Returns each expert's gate, `[n_vectors, n_experts]`."""
        raise NotImplementedError

    def forward(self, x: Array) -> Array:
        m, w1, w2, b2 = self.weights
        d = x.shape[-1]
        rows = np.reshape(x, (-1, d))
        logits = kernels.dense(rows, m)
        choices = noisy_argmax(logits, self._temperature if self.mode == "train" else 0, self.rng)
        gates = self._gates(kernels.softmax(logits), choices)
        if self.mode == "predict" and rows.shape[0] < self._experts[0]:
            w1 = np.take(np.reshape(w1, (d, *self._experts)), choices, 1, mode="clip")
            w2 = np.take(np.reshape(w2, (*self._experts, d)), choices, 0, mode="clip")
            hidden = times_own_matrices(rows, np.swapaxes(w1, 0, 1))
            y = times_own_matrices(relu(hidden * kernels.pick(gates, choices)[:, None]), w2) + b2
        else:
            hidden = np.reshape(kernels.dense(rows, w1), (-1, *self._experts)) * gates[:, :, None]
            y = kernels.dense(np.reshape(relu(hidden), (-1, w2.shape[0])), w2, b2)
        return np.reshape(y, x.shape)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        d, (n_experts, size) = input_signature.shape[-1], self._experts
        (kernel, bias), keys = self._initializers, random.split(self.rng, 4)
        self.weights = (
            draw(kernel, (d, n_experts), keys[0]),
            draw(kernel, (d, n_experts * size), keys[1]),
            draw(kernel, (n_experts * size, d), keys[2]),
            draw(bias, (d,), keys[3]),
        )


@configurable("trax.layers")
class BlockSparseFF(_Experts):
    """A mixture of experts whose gate is 1 for the chosen expert, and 0 for the others.

    Half of the training calls use that gate with the gradient of `p`, and the others use `p`.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(
        self,
        d_ff: int,
        n_experts: int = 64,
        temperature: float = 0.7,
        mode: Mode = "train",
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        bias_initializer: Initializer = DEFAULT_BIAS,
    ) -> None:
        super().__init__(d_ff, n_experts, temperature, mode, (kernel_initializer, bias_initializer))

    def _gates(self, probs: Array, choices: Array) -> Array:
        if self.mode != "train":
            return one_hot(choices, probs.shape[-1])
        is_hard = random.bernoulli(random.fold_in(self.rng, 1))
        return np.where(is_hard, straight_through(choices, probs), probs)


@configurable("trax.layers")
class SwitchSparseFF(_Experts):
    """A mixture of experts whose gate is `p` for the chosen expert (Fedus et al., 2021)."""

    traits = STOCK.replace(state="fixed")

    def __init__(
        self,
        d_ff: int,
        n_experts: int = 64,
        temperature: float = 0.1,
        mode: Mode = "train",
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        bias_initializer: Initializer = DEFAULT_BIAS,
    ) -> None:
        super().__init__(d_ff, n_experts, temperature, mode, (kernel_initializer, bias_initializer))

    def _gates(self, probs: Array, choices: Array) -> Array:
        return one_hot(choices, probs.shape[-1]) * probs
