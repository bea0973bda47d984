"""Weights in 8 bits, which take a quarter of the memory, and of the time to read them."""

import copy
from typing import Literal, TypeAlias, TypeVar, get_args

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.traits import declare
from stackwise.base.variables import Variable
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.adapters.surgery import with_replacements
from stackwise.layers.core import Dense, Embedding

Quantization: TypeAlias = Literal["int8"]
Narrow = TypeVar("Narrow", "Int8Dense", "Int8Embedding")


@configurable("trax.layers")
def with_quantized(model: Layer, quantize: Quantization = "int8") -> Layer:
    """Returns a copy in which each `Dense` and `Embedding` keeps its matrix in 8 bits.

    Each output unit, or each id, has a scale: `max(abs(w)) / 127`. Its weights become
    `round(w / scale)`. Inputs, outputs and sums stay float32. Those layers cannot be trained, so
    they are frozen; `with_lora` can still adapt them. Subclasses of the two are left as they are.
    A layer that has no weights yet rounds those that `init` draws.
    """
    if quantize not in get_args(Quantization):
        raise ValueError(f"quantize must be 'int8'; got {quantize!r}.")

    def narrow(old: Layer) -> Layer | None:
        if type(old) is Dense:
            return _converted(old, Int8Dense)
        return _converted(old, Int8Embedding) if type(old) is Embedding else None

    return with_replacements(model, narrow)


def _converted(old: Layer, kind: type[Narrow]) -> Narrow:
    new = kind.__new__(kind)
    vars(new).update(vars(copy.copy(old)))
    new.own_weights = Variable(is_initialised=old.own_weights.is_initialised)
    if fastmath.tree_leaves(old.weights):
        new.weights = new.quantized(old.weights)
    new.own_weights.set_frozen(True)
    return declare(new, starts_frozen=True)


class Int8Dense(Dense):
    """A `Dense` whose `w` is the pair `(integers, scales)`, of `[d, n_units]` and `[n_units]`."""

    traits = Dense.traits
    weight_names = ("int8_kernel", "int8_scales", "bias")
    shared_axis = 0  # Along which a scale is shared.

    def quantized(self, weights: Tree) -> Tree:
        """Converts the weights of a `Dense`."""
        w, b = weights if self._use_bias else (weights, None)
        pair = as_int8(w, self.shared_axis)
        return (pair, b) if self._use_bias else pair

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        super().init_weights_and_state(input_signature)
        self.weights = self.quantized(self.weights)

    def _affine(self, rows: Array, w: Tree, b: Array) -> Array:
        integers, scales = w
        y = super()._affine(rows, integers, None) * scales
        return y if b is None else y + b


class Int8Embedding(Embedding):
    """An `Embedding` whose table is `(integers, scales)`, of `[n_ids, d]` and `[n_ids]`."""

    traits = Embedding.traits
    weight_names = ("int8_table", "int8_scales")
    shared_axis = 1

    def quantized(self, table: Array) -> Tree:
        """Converts the weights of an `Embedding`."""
        return as_int8(table, self.shared_axis)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        super().init_weights_and_state(input_signature)
        self.weights = self.quantized(self.weights)

    def _vectors(self, ids: Array) -> Array:
        integers, scales = (np.take(x, ids, axis=0, mode="clip") for x in self.weights)
        return integers.astype(np.float32) * scales[..., None]

    def _scores(self, rows: Array) -> Array:
        integers, scales = self.weights
        return kernels.dense(rows, integers, is_transposed=True) * scales


def as_int8(matrix: Array, axis: int) -> tuple[Array, Array]:
    """Returns int8 integers, and float32 scales that are shared along `axis`."""
    matrix = np.asarray(matrix).astype(np.float32)
    scales = np.max(np.abs(matrix), axis=axis, keepdims=True) / 127
    integers = np.round(matrix / np.where(scales > 0, scales, 1)).astype(np.int8)
    return integers, np.squeeze(scales, axis)
