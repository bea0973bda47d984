"""Runs a layer inside a binding, also across a transformation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy

from stackwise import fastmath, shapes
from stackwise.base.binding import Binding, Slot, read, write_state
from stackwise.base.errors import passing_through
from stackwise.base.paths import walk
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.trees import is_empty, leaves_with_positions
from stackwise.fastmath.types import Array, Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


# Gets a layer and its inputs; returns the inputs to use, and a function that gets the outputs.
Watcher = Callable[["Layer", Tree], tuple[Tree, Callable[[Tree], None]]]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_NO_SCOPE = contextlib.nullcontext()


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Shows `watcher` every call of a layer inside a `with` block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def run(layer: Layer, inputs: Tree, binding: Binding, *, plain_forward: bool = False) -> Tree:
    """Calls `layer.forward` in the open `binding`, and turns any failure into a `LayerError`."""
    outer_viewer = binding.viewer
    if outer_viewer is not None and layer._viewer is None:
        layer = outer_viewer.stand_in_for(layer)
    known = question = None
    if binding.signatures is not None and (question := _hashable_signature(inputs)) is not None:
        known = binding.signatures.of(layer)
        if question in known:
            return fastmath.nested_map(lambda sig: np.zeros(sig.shape, sig.dtype), known[question])

    binding.keys.start_call(layer)
    binding.viewer = layer._viewer
    try:
        note_outputs = None
        if watcher := _watcher.get():
            inputs, note_outputs = watcher(layer, inputs)
        path = None if plain_forward else (binding.paths or {}).get(layer._weights_slot)
        with active().named_scope(path) if path else _NO_SCOPE:
            if layer.has_backward and not plain_forward:
                outputs = _forward_with_custom_backward(layer, inputs)
            elif is_empty(read(layer._state_slot)):
                outputs = layer.forward(inputs)
            else:
                outputs = _forward_on_a_copy_of_the_state(layer, inputs, binding)
        if binding.stranded_state and binding.trace == active().current_trace():
            _refuse_stranded_state(layer, binding)
        if note_outputs:
            note_outputs(outputs)
    except Exception as cause:
        error = passing_through(layer, "forward", inputs, cause)
        raise error from error.__cause__
    finally:
        binding.keys.end_call(layer)
        binding.viewer = outer_viewer

    if known is not None and _hashable_signature(outputs) is not None:
        known[question] = shapes.signature(outputs)
    return outputs


def _forward_on_a_copy_of_the_state(layer: Layer, inputs: Tree, binding: Binding) -> Tree:
    """Lets `forward` edit the dicts and lists in its state, and leaves the caller's alone."""
    slot = layer._state_slot
    original, was_overlaid = read(slot), slot in binding.values
    was_changed = slot in binding.changed_state
    binding.values[slot] = fastmath.nested_map(lambda leaf: leaf, original)
    try:
        outputs = layer.forward(inputs)
    finally:
        new_state = binding.values.pop(slot)
        binding.values.update({slot: original} if was_overlaid else {})
        binding.changed_state.difference_update(() if was_changed else [slot])
    write_state({slot: new_state})
    return outputs


def _refuse_stranded_state(layer: Layer, binding: Binding) -> None:
    if binding.signatures is None:
        raise RuntimeError(
            "A layer changed its state inside a transformation (such as remat, vmap or scan) that "
            f"{layer.name} applies, and the new state cannot get out. Call `pure_fn` in there, "
            "return its new state from the transformed function, and assign that."
        )


def _hashable_signature(tree: Tree) -> tuple[Any, ...] | None:
    """Returns None unless every leaf is an array; other values may matter to the next layer."""
    leaves = list(leaves_with_positions(tree))
    if not all(hasattr(leaf, "dtype") for _, leaf in leaves):
        return None
    return tuple((position, tuple(leaf.shape), leaf.dtype) for position, leaf in leaves)


class StateCarrier:
    """Takes the state of some layers into a transformed function and out again.

    Weights can simply be closed over, but state that the function changes must be one of its
    results. It travels as a list with one entry per layer, however often that layer is used.
    """

    def __init__(self, *layers: Layer) -> None:
        slots = (place.layer._state_slot for layer in layers for place in walk(layer))
        self._slots = list(dict.fromkeys(slots))
        self._changed: set[Slot] = set()

    def read(self) -> list[Tree]:
        """Returns the state to pass in."""
        return [read(slot) for slot in self._slots]

    def bind(self, layer: Layer, states: list[Tree], rng: Key | None) -> Binding:
        """Returns a binding for a call of `layer` inside the transformed function."""
        binding = Binding(layer, rng)
        binding.values.update(zip(self._slots, states, strict=True))
        binding.changed_state = self._changed
        return binding

    def call(
        self, layer: Layer, inputs: Tree, states: list[Tree], rng: Key | None
    ) -> tuple[Tree, list[Tree]]:
        """Runs `layer` inside the transformed function; returns its outputs and the new state."""
        with self.bind(layer, states, rng):
            return layer(inputs), self.read()

    def write(self, states: list[Tree]) -> None:
        """Takes over the state that came out. What no layer changed stays untraced."""
        entries = zip(self._slots, states, strict=True)
        write_state({slot: state for slot, state in entries if slot in self._changed})


def _forward_with_custom_backward(layer: Layer, inputs: Tree) -> Tree:
    """Runs `forward` so that gradients come from `layer.backward`.

    Both rules may be traced after this call's binding has closed, so each binds its arguments.
    """
    carrier = StateCarrier(layer)

    def forward(inputs: Tree, weights: Tree, states: list[Tree], rng: Key) -> Tree:
        with carrier.bind(layer, states, rng) as binding:
            layer.weights = weights
            return run(layer, inputs, binding, plain_forward=True), carrier.read()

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
