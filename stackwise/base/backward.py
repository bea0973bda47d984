"""Runs a layer whose gradient is hand-written."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import ml_dtypes
import numpy

from stackwise import fastmath, shapes
from stackwise.base.binding import Binding
from stackwise.base.carrying import StateCarrier
from stackwise.base.errors import passing_through
from stackwise.fastmath.types import Array, Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


def with_custom_backward(layer: Layer, inputs: Tree, run: Callable[[Tree, Binding], Tree]) -> Tree:
    """Calls `run(inputs, binding)`, the forward pass, so that gradients come from `layer.backward`.

    Both rules may be traced after this call's binding has closed, so each binds its arguments.
    """
    carrier = StateCarrier(layer)

    def forward(inputs: Tree, weights: Tree, states: list[Tree], rng: Key) -> Tree:
        with carrier.bind(layer, states, rng) as binding:
            layer.weights = weights
            return run(inputs, binding), carrier.read()

    def forward_rule(*arguments: Tree) -> Tree:
        results = forward(*arguments)
        return results, (arguments, results)

    def backward_rule(saved: Tree, gradients: Tree) -> Tree:
        (inputs, weights, states, rng), (outputs, new_states) = saved
        with carrier.bind(layer, new_states, rng):
            new_state = layer.state
        with carrier.bind(layer, states, rng) as binding:
            layer.weights = weights
            binding.keys.start_call(layer)
            try:
                input_gradient, weight_gradient = layer.backward(
                    inputs, outputs, gradients[0], weights, layer.state, new_state, rng
                )
                return _nested_as(inputs, input_gradient), _nested_as(weights, weight_gradient)
            except Exception as cause:
                error = passing_through(layer, "backward", inputs, cause)
                raise error from error.__cause__

    function = fastmath.custom_vjp(
        forward, forward_rule, lambda *args: (*backward_rule(*args), None, None)
    )
    outputs, new_states = function(inputs, layer.weights, carrier.read(), layer.rng)
    carrier.write(new_states)
    return outputs


def _nested_as(values: Tree, gradient: Tree) -> Tree:
    """Nests a hand-written gradient exactly like `values`, with None for integers and booleans."""
    if gradient is None or not fastmath.tree_leaves(values):
        return None
    return fastmath.nested_map_multiarg(
        lambda value, leaf: leaf if is_differentiable(value) else None, values, gradient
    )


def is_differentiable(x: Array) -> bool:
    """Tells whether `x` holds floats; integers and booleans have no gradient."""
    dtype = shapes.signature(x).dtype
    return bool(dtype == ml_dtypes.bfloat16 or numpy.issubdtype(dtype, numpy.inexact))
