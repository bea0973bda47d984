"""The two ways into a layer from outside, each of which opens a binding from given trees."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stackwise.base import nesting
from stackwise.base.binding import Binding, Slot, read
from stackwise.base.errors import layer_error, passing_through
from stackwise.base.paths import paths_of_leaves, walk
from stackwise.base.running import run
from stackwise.errors import TracedStateError
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Function, Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


def call(layer: Layer, x: Tree, weights: Tree, state: Tree, rng: Key | None) -> Tree:
    """Implements `Layer.__call__`."""
    with Binding(layer, rng) as binding:
        _bind_weights(layer, x, weights, binding)
        binding.take_state(_scattered(nesting.scatter_state, layer, x, state, []))
        outputs = run(layer, x, binding)
    try:
        binding.pass_state_outwards()
    except TracedStateError as cause:
        raise passing_through(layer, "__call__", x, cause) from cause
    return outputs


def pure_call(
    layer: Layer, x: Tree, weights: Tree, state: Tree, rng: Key | None, use_cache: bool
) -> tuple[Tree, Tree]:
    """Implements `Layer.pure_fn`."""
    with Binding(layer, rng) as binding:
        if binding.paths is None and binding.trace is not None and binding.signatures is None:
            binding.paths = paths_of_leaves(layer)
        given_weights = _bind_weights(layer, x, weights, binding, use_cache)
        marked: list[Layer] = []
        given_state = _scattered(nesting.scatter_state, layer, x, state, marked)
        binding.values.update(given_state)
        outputs = run(layer, x, binding)
        # A marker comes back as a marker, unless that would hide an update.
        unchanged = {
            shared._state_slot
            for shared in marked
            if binding.changed_state.isdisjoint(place.layer._state_slot for place in walk(shared))
        }
        new_state = nesting.gather_state(layer, unchanged)
    if use_cache and (outer := binding.outer):
        outer.cached_weights.update({s: (binding.trace, w) for s, w in given_weights.items()})
        # If a holder does not list this layer, a later marker has no other state to stand for.
        outer.values.update({s: v for s, v in given_state.items() if not outer.holder_of(s)})
        binding.pass_state_outwards()
    return outputs, new_state


def _bind_weights(
    layer: Layer, x: Tree, weights: Tree, binding: Binding, use_cache: bool = False
) -> dict[Slot, Tree]:
    """Overlays `weights`. A marker stands for what the layer's earlier use was given."""
    marked: list[Layer] = []
    values = _scattered(nesting.scatter_weights, layer, x, weights, marked)
    slots = [place.layer._weights_slot for shared in marked for place in walk(shared)]
    is_adrift = use_cache and binding.outer is None and binding.trace is not None
    if is_adrift and not all(is_empty(read(slot)) for slot in slots if slot not in values):
        problem = (
            "The weights have a marker for a shared layer, but no call that encloses this one has "
            "its weights, so its gradient would be lost. Call `pure_fn` on the whole model."
        )
        raise layer_error(layer, "pure_fn", x, problem)
    values = binding.cached_for_this_trace(slots) | values
    binding.values.update(values)
    return values


def _scattered(
    scatter: Function, layer: Layer, x: Tree, tree: Tree, marked: list[Layer]
) -> dict[Slot, Tree]:
    try:
        return {} if tree is None else dict(scatter(layer, tree, marked))
    except ValueError as cause:
        raise passing_through(layer, "pure_fn", x, cause) from cause
