"""Small layers that are made of others: gates, tied embeddings and low-rank adapters."""

from collections.abc import Callable

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.initialising import init_sublayer
from stackwise.combinators import Branch, Multiply, Serial
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.settings import in_compute_dtype
from stackwise.fastmath.types import Array, Key, Shape
from stackwise.layers.activation_fns import Swish
from stackwise.layers.core import Dense, Embedding
from stackwise.layers.validation import require_size

__all__ = ["GatedFeedForward", "LoRA", "TiedLogits"]


@configurable("trax.layers")
def GatedFeedForward(
    d_feature: int, d_ff: int, *, activation: Callable[[], Layer] = Swish, use_bias: bool = False
) -> Serial:
    """Computes `(activation(x @ gate) * (x @ up)) @ down`; with `Swish`, that is SwiGLU.

    The result is `[..., d_feature]`, and the product `[..., d_ff]`.
    """
    gate, up, down = (Dense(n, use_bias=use_bias) for n in (d_ff, d_ff, d_feature))
    return Serial(Branch([gate, activation()], up), Multiply(), down, name="GatedFeedForward")


@configurable("trax.layers")
class TiedLogits(Layer):
    """Computes `x @ table.T`, from `[..., d]` to `[..., vocab_size]`, with an `Embedding`'s table.

    It has no weights of its own: both uses train the one table.
    """

    def __init__(self, embedding: Embedding) -> None:
        if not isinstance(embedding, Embedding):
            raise TypeError(f"TiedLogits takes the model's `Embedding`; got {embedding!r}.")
        super().__init__(sublayers_to_print=[])
        self._sublayers = [embedding]

    def forward(self, x: Array) -> Array:
        return in_compute_dtype(_times_transposed, x, self.sublayers[0].weights)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayers[0], shapes.ShapeDtype((1,), numpy.int32))


def _times_transposed(x: Array, table: Array) -> Array:
    return np.einsum("...d,vd->...v", x, table)


@configurable("trax.layers")
class LoRA(Layer):
    """Computes `dense(x) + x @ down @ up * alpha / rank`. `with_lora` puts it into a model.

    `down` is `[d, rank]`, and `up` starts as zeros, so at first it changes nothing.
    """

    def __init__(self, dense: Dense, rank: int = 8, *, alpha: float = 16.0) -> None:
        if not isinstance(dense, Dense):
            raise TypeError(f"LoRA takes a `Dense`; got {dense!r}.")
        super().__init__()
        self._scale = alpha / require_size("rank", rank)
        up = Dense(dense._n_units, _zeros, use_bias=False)
        self._sublayers = [dense, Serial(Dense(rank, use_bias=False), up, name="Adapter")]

    def forward(self, x: Array) -> Array:
        dense, adapter = self.sublayers
        return dense(x) + self._scale * adapter(x)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        for layer in self.sublayers:
            init_sublayer(layer, input_signature)


def _zeros(shape: Shape, rng: Key) -> Array:
    return np.zeros(shape, np.float32)
