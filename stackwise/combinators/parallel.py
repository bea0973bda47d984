"""Combinators that run layers side by side."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import cast

from stackwise import shapes
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.errors import layer_error, wrong_input_count
from stackwise.base.initialising import init_sublayer
from stackwise.base.paths import label, walk
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.merging import Add, Concatenate
from stackwise.combinators.routing import Select
from stackwise.combinators.serial import (
    Layers,
    Method,
    Serial,
    as_one_layer,
    check_output_count,
    flatten_layers,
)
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree


@configurable("trax.layers")
class Parallel(Layer):
    """Gives each sublayer its own span of the stack, and joins their outputs in order.

    With `F` taking one input and `G` two, `Parallel(F, G)` maps `(a, b, c)` to `(F(a), G(b, c))`.
    A list stands for a `Serial`, so `[]` or None lets one item pass.
    """

    traits = STOCK

    def __init__(
        self, *layers: Layers, name: str | None = None, sublayers: Sequence[Layers] = ()
    ) -> None:
        parts = [as_one_layer(layer) for layer in layers or sublayers]
        if len(parts) < 2:
            raise ArgumentError(f"Parallel needs at least two sublayers; got {len(parts)}.")
        for part in parts:
            if part.n_in == 0:
                raise ArgumentError(
                    f"Each sublayer of Parallel needs an input, but {part.name} takes none."
                )
        super().__init__(sum(p.n_in for p in parts), sum(p.n_out for p in parts), name)
        self._sublayers = parts

    def forward(self, inputs: Tree) -> Tree:
        return self._distribute(inputs, lambda layer, span: layer(span), "forward")

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self._distribute(input_signature, init_sublayer, "init")

    def _distribute(
        self, inputs: Tree, apply: Callable[[Layer, Tree], Tree], method: Method
    ) -> Tree:
        """Calls `apply(sublayer, its inputs)` for each sublayer. Errors name `method`."""
        items = as_items(inputs)
        if len(items) != self.n_in:
            raise layer_error(self, method, inputs, wrong_input_count(self, len(items)))
        outputs: list[Tree] = []
        for layer in self.sublayers:
            span, items = as_stack(items[: layer.n_in]), items[layer.n_in :]
            result = apply(layer, span)
            check_output_count(layer, method, span, result)
            outputs += [result] if layer.n_out == 1 else as_items(result)
        return as_stack(outputs)


@configurable("trax.layers")
def Branch(*layers: Layers, name: str = "Branch", sublayers: Sequence[Layers] = ()) -> Layer:
    """Gives each layer a copy of the top of the stack, and joins their outputs in order.

    With `F` taking one input and `G` two, `Branch(F, G)` maps `(a, b)` to `(F(a), G(a, b))`.
    A list stands for a `Serial`, so `[]` or None copies the top item. A single branch is returned
    as it was given.
    """
    branches = layers or tuple(sublayers)
    if len(branches) == 1:
        return cast(Layer, branches[0])
    parallel = Parallel(sublayers=branches)
    copies = [i for layer in parallel.sublayers for i in range(layer.n_in)]
    branch = Serial(Select(copies), parallel, name=name, sublayers_to_print=branches)
    return declare(branch, is_branch=True)


@configurable("trax.layers")
def Residual(*layers: Layers, shortcut: Layers = None, sublayers: Sequence[Layers] = ()) -> Serial:
    """Computes `shortcut(x) + layers(x)`, where the default shortcut is `x` itself.

    Further outputs of `layers` stay on the stack, below the sum.
    """
    flat = flatten_layers(layers or sublayers)
    main = flat[0] if len(flat) == 1 else Serial(flat)
    return declare(Serial(Branch(shortcut, main), Add()), is_residual=True, title="Residual")


@configurable("trax.layers")
def Bidirectional(
    forward_layer: Layer,
    axis: int = 1,
    merge_layer: Layer | None = None,
    *,
    takes_mask: bool | None = None,
) -> Serial:
    """Runs a layer along `axis`, and a copy with weights of its own along the reversed axis.

    The second result is reversed back, and `merge_layer` (by default `Concatenate`) joins the two.
    If the layer has further outputs, such as its last carry, `merge_layer` gets all those of the
    forward direction, and then all those of the backward one.

    `Bidirectional(LSTM(n, takes_mask=True))` takes `(x, mask)`, and skips the padding both ways.

    Args:
        takes_mask: Whether the layer's last input is a padding mask, which is then reversed too,
            along its last axis. The recurrent layers say so themselves; for a `Serial` of them, or
            a layer of your own, pass True.
    """
    if takes_mask is None:
        takes_mask = _declares_a_mask(forward_layer)
    flip = Fn("_FlipAlongTimeAxis", functools.partial(_flip, axis=axis), traits=STOCK)
    first_flip = _FlipWithMask(as_one_layer(forward_layer), axis) if takes_mask else flip
    backward = Serial(first_flip, copy.deepcopy(forward_layer), flip)
    both = Serial(Branch(forward_layer, backward), merge_layer or Concatenate())
    title = "MaskedBidirectional" if takes_mask else None  # The other keeps its released path.
    return declare(both, sees_whole_sequences=True, takes_mask=takes_mask, title=title)


def _declares_a_mask(layers: Layers) -> bool:
    """Tells whether a layer takes a mask. If only one inside it says so, this refuses to guess."""
    if isinstance(layers, Layer) and (layers.traits.takes_mask or layers.n_in == 1):
        return layers.traits.takes_mask
    for layer, _, _ in (place for part in flatten_layers(layers) for place in walk(part)):
        if layer.traits.takes_mask:
            raise ArgumentError(
                f"Bidirectional's layer holds {label(layer)}, which takes a mask. Say whether its "
                "own last input is that mask: pass takes_mask=True or False."
            )
    return False


def _FlipWithMask(layer: Layer, axis: int) -> PureLayer:
    """Reverses the first and the last of the inputs of `layer`."""
    if layer.n_in < 2:
        raise ArgumentError(
            f"{label(layer)} takes no mask. Give the option to that layer, as in "
            "`Bidirectional(LSTM(n, takes_mask=True))`."
        )
    flip = functools.partial(_flip_with_mask, axis=axis)
    return PureLayer(flip, layer.n_in, layer.n_in, "_FlipAlongTimeAxis", traits=STOCK)


def _flip(x: Array, axis: int) -> Array:
    return np.flip(x, axis)


def _flip_with_mask(inputs: Tree, axis: int) -> Tree:
    x, *others, mask = inputs
    return np.flip(x, axis), *others, np.flip(mask, -1)
