"""Low-rank adapters (LoRA): the layer, and functions that add it to a model and merge it back."""

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

from stackwise import fastmath, shapes
from stackwise.base import Layer, find_layers
from stackwise.base.initialising import init_missing, init_sublayer
from stackwise.base.paths import Selector, layers_within, walk
from stackwise.base.traits import STOCK, declare, portable
from stackwise.combinators import Serial
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Shape
from stackwise.layers.adapters.quantization import Int8Dense
from stackwise.layers.adapters.surgery import freeze, unfreeze, with_replacements
from stackwise.layers.core import Dense
from stackwise.validation import require_size


class Factors(NamedTuple):
    """An adapter's change to a matrix, which is `down @ up * scale`."""

    down: Array
    up: Array
    scale: float


@configurable("trax.layers")
class LoRA(Layer):
    """Computes `dense(x) + x @ down @ up * alpha / rank`. `with_lora` puts it into a model.

    `down` is `[d, rank]`, and `up` is `[rank, n_units]`. `up` starts as zeros, so at first the
    adapter changes nothing.
    """

    traits = STOCK

    def __init__(self, dense: Dense, rank: int = 8, *, alpha: float = 16.0) -> None:
        if not isinstance(dense, Dense):
            raise TypeError(f"LoRA takes a `Dense`; got {dense!r}.")
        super().__init__()
        self._scale = alpha / require_size("rank", rank)
        declare(self, weights_assume=f"alpha / rank = {self._scale:g}")
        up = Dense(dense._n_units, _zeros, use_bias=False)
        self._sublayers = [dense, Serial(Dense(rank, use_bias=False), up, name="Adapter")]

    def forward(self, x: Array) -> Array:
        dense, adapter = self.sublayers
        return dense(x) + self._scale * adapter(x)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        for layer in self.sublayers:
            init_sublayer(layer, input_signature)

    @property
    def factors(self) -> Factors:
        """The adapter's weights, and `alpha / rank`."""
        down, up = self.sublayers[1].weights
        return Factors(down, up, self._scale)


@portable
def _zeros(shape: Shape, rng: Key) -> Array:
    return np.zeros(shape, np.float32)


@configurable("trax.layers")
def with_lora(
    model: Layer, selector: Selector = "*", *, rank: int = 8, alpha: float = 16.0
) -> Layer:
    """Returns a copy with `LoRA` around each `Dense` in the picked layers, and all else frozen."""
    picked = {id(layer) for layer in layers_within(model, selector) if isinstance(layer, Dense)}
    if not picked:
        raise ValueError(f"There is no `Dense` in the layers that {selector!r} picks.")
    return _adapted(model, lambda old: _around(old, rank, alpha) if id(old) in picked else None)


def with_factors(model: Layer, factors: Mapping[int, Factors]) -> Layer:
    """Like `with_lora`, with given adapters, by the `id` of the `Dense` that each belongs to."""

    def adapter(old: Layer) -> Layer | None:
        if id(old) not in factors:
            return None
        down, up, scale = factors[id(old)]
        new = _around(old, len(up), scale * len(up))
        new.sublayers[1].weights = np.asarray(down), np.asarray(up)
        return new

    return _adapted(model, adapter)


def _around(dense: Layer, rank: int, alpha: float) -> LoRA:
    new = LoRA(cast(Dense, copy.copy(dense)), rank, alpha=alpha)
    if weights := fastmath.tree_leaves(dense.weights):
        init_missing(new, shapes.ShapeDtype((1, weights[0].shape[0])))
    return new


def _adapted(model: Layer, adapter: Callable[[Layer], Layer | None]) -> Layer:
    if find_layers(model, LoRA):
        raise ValueError("The model has adapters already. Call `with_lora_merged` first.")
    result = freeze(with_replacements(model, adapter), "*")
    for lora in find_layers(result, LoRA).values():
        unfreeze(lora.sublayers[1], "*")
    return result


def without_lora(model: Layer) -> Layer:
    """Returns a copy in which each `LoRA` is only its `Dense`."""
    return with_replacements(
        model, lambda old: copy.copy(old.sublayers[0]) if isinstance(old, LoRA) else None
    )


def with_lora_merged(model: Layer) -> Layer:
    """Returns a copy in which each `LoRA` is merged into the weights of its `Dense`.

    All weights are unfrozen, apart from those that are frozen in a new model.
    """

    def merged(old: Layer) -> Layer | None:
        if not isinstance(old, LoRA):
            return None
        dense = copy.copy(old.sublayers[0])
        if isinstance(dense, Int8Dense):
            raise ValueError(
                "An adapter cannot be merged into quantized weights, since rounding would lose "
                "most of it. Use the model as it is."
            )
        w, *bias, down, up = fastmath.tree_leaves(old.weights)
        new_w = (w + old._scale * np.matmul(down, up)).astype(w.dtype)
        dense.weights = (new_w, *bias) if bias else new_w
        return dense

    result = with_replacements(model, merged)
    for layer, _, _ in walk(result):
        layer.own_weights.set_frozen(layer.traits.starts_frozen)
        layer.own_state.set_frozen(False)
    return result
