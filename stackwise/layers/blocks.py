"""Small layers that are made of others: gates and tied embeddings."""

from collections.abc import Callable
from typing import cast

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.initialising import init_sublayer
from stackwise.base.traits import STOCK
from stackwise.combinators import Branch, Multiply, Serial
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.activation_fns import Swish
from stackwise.layers.adapters.lora import LoRA
from stackwise.layers.core import Dense, Embedding
from stackwise.layers.initializers import Initializer, kernel_option

__all__ = ["GatedFeedForward", "LoRA", "TiedLogits"]


@configurable("trax.layers")
def GatedFeedForward(
    d_feature: int,
    d_ff: int,
    *,
    activation: Callable[[], Layer] = Swish,
    use_bias: bool = False,
    output_initializer: Initializer | None = None,
) -> Serial:
    """Computes `(activation(x @ gate) * (x @ up)) @ down`; with `Swish`, that is SwiGLU.

    The result is `[..., d_feature]`, and the product `[..., d_ff]`. `output_initializer` draws
    `down`, in place of `Dense`'s default.
    """
    gate, up = Dense(d_ff, use_bias=use_bias), Dense(d_ff, use_bias=use_bias)
    down = Dense(d_feature, use_bias=use_bias, **kernel_option(output_initializer))
    return Serial(Branch([gate, activation()], up), Multiply(), down, name="GatedFeedForward")


@configurable("trax.layers")
class TiedLogits(Layer):
    """Computes `x @ table.T`, from `[..., d]` to `[..., vocab_size]`, with an `Embedding`'s table.

    It has no weights of its own: both uses train the one table.
    """

    traits = STOCK

    def __init__(self, embedding: Embedding) -> None:
        if not isinstance(embedding, Embedding):
            raise TypeError(f"TiedLogits takes the model's `Embedding`; got {embedding!r}.")
        super().__init__(sublayers_to_print=[])
        self._sublayers = [embedding]

    def forward(self, x: Array) -> Array:
        embedding = cast(Embedding, self.sublayers[0])
        y = embedding._scores(np.reshape(x, (-1, x.shape[-1])))
        return np.reshape(y, (*x.shape[:-1], y.shape[-1]))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayers[0], shapes.ShapeDtype((1,), numpy.int32))
