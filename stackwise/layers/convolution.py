"""Convolutions."""

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import checked_mode
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array
from stackwise.layers._validation import require_size
from stackwise.layers.initializers import DEFAULT_KERNEL, Initializer, draw

__all__ = ["CausalDepthwiseConv"]


@configurable("trax.layers")
class CausalDepthwiseConv(Layer):
    """Computes `y[t] = sum_j w[j] * x[t - j]` for each channel of `[batch, length, depth]`.

    The weights are `w`, of `[kernel_size, depth]`. In predict mode, the state remembers the last
    inputs of the previous call.
    """

    def __init__(
        self,
        kernel_size: int = 3,
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        use_bfloat16: bool = False,
        *,
        mode: str = "train",
    ) -> None:
        super().__init__()
        self._kernel_size = require_size("kernel_size", kernel_size)
        self._kernel_initializer, self._use_bfloat16 = kernel_initializer, use_bfloat16
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        batch, length, depth = x.shape
        n_past = self._kernel_size - 1
        is_continued = self.mode == "predict" and not is_empty(self.state)
        past = self.state if is_continued else np.zeros((batch, n_past, depth), x.dtype)
        padded = np.concatenate([past, x], axis=1)
        if self.mode == "predict":
            self.state = padded[:, length:]
        shifted = (padded[:, n_past - j : n_past - j + length] for j in range(self._kernel_size))
        return sum(w * past_x for w, past_x in zip(self.weights, shifted, strict=True))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        shape = (self._kernel_size, input_signature.shape[-1])
        self.weights = draw(self._kernel_initializer, shape, self.rng, self._use_bfloat16)
