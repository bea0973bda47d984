"""Runs a layer: `call` or `pure_call` opens a binding, and `run` calls `forward` inside it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from stackwise import fastmath, shapes
from stackwise.base import nesting
from stackwise.base.backward import with_custom_backward
from stackwise.base.binding import Binding, read, write_state
from stackwise.base.compiled import problems
from stackwise.base.errors import layer_error, passing_through
from stackwise.base.paths import paths_of_leaves, walk
from stackwise.base.variables import Variable
from stackwise.errors import TracedStateError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.trees import is_empty, leaves_with_positions
from stackwise.fastmath.types import Function, Key, Tree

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


def call(layer: Layer, x: Tree, weights: Tree, state: Tree, rng: Key | None) -> Tree:
    """Implements `Layer.__call__`."""
    with Binding(layer, rng) as binding:
        _bind_weights(layer, x, weights, binding)
        binding.record_state(_scattered(nesting.scatter_state, layer, x, state, []))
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
            shared.own_state
            for shared in marked
            if binding.changed_state.isdisjoint(place.layer.own_state for place in walk(shared))
        }
        new_state = nesting.gather_state(layer, unchanged)
    if use_cache and (outer := binding.outer):
        outer.cached_weights.update({v: (binding.trace, w) for v, w in given_weights.items()})
        # If a holder does not list this layer, a later marker has no other state to stand for.
        outer.values.update({v: x for v, x in given_state.items() if not outer.holder_of(v)})
        binding.pass_state_outwards()
    return outputs, new_state


def run(layer: Layer, inputs: Tree, binding: Binding, *, plain_forward: bool = False) -> Tree:
    """Calls `layer.forward` in the open `binding`, and turns any failure into a `LayerError`."""
    # Inside a view from `with_mode`, a call of an original layer goes to the view's copy of it.
    outer_viewer = binding.viewer
    if outer_viewer is not None and layer._view is None:
        layer = outer_viewer.stand_in_for(layer)
    # While only shapes are wanted, a layer that has been traced for these inputs returns zeros.
    memo = memo_key = None
    if binding.signatures is not None and (memo_key := _hashable_signature(inputs)) is not None:
        memo = binding.signatures.of(layer)
        if memo_key in memo:
            return fastmath.nested_map(lambda sig: np.zeros(sig.shape, sig.dtype), memo[memo_key])

    binding.keys.start_call(layer)
    binding.viewer = layer._view.viewer if layer._view else None
    try:
        note_outputs = None
        if watcher := _watcher.get():
            inputs, note_outputs = watcher(layer, inputs)
        path = None if plain_forward else (binding.paths or {}).get(layer.own_weights)
        with active().named_scope(path) if path else _NO_SCOPE:
            if layer.has_backward and not plain_forward:
                forward = functools.partial(run, layer, plain_forward=True)
                outputs = with_custom_backward(layer, inputs, forward)
            elif is_empty(read(layer.own_state)):
                outputs = layer.forward(inputs)
            else:
                outputs = _forward_on_a_copy_of_the_state(layer, inputs, binding)
        if binding.stranded_state and binding.trace == active().current_trace():
            _refuse_stranded_state(layer, binding)
        if layer.traits.cross_entropy_of and layer.n_in > 1 and problems.are_counted():
            problems.count_wrong_targets(layer, np.shape(inputs[0]), *inputs[1:])
        if note_outputs:
            note_outputs(outputs)
    except Exception as cause:
        error = passing_through(layer, "forward", inputs, cause)
        raise error from error.__cause__
    finally:
        binding.keys.end_call(layer)
        binding.viewer = outer_viewer

    if memo is not None and _hashable_signature(outputs) is not None:
        memo[memo_key] = shapes.signature(outputs)
    return outputs


def _forward_on_a_copy_of_the_state(layer: Layer, inputs: Tree, binding: Binding) -> Tree:
    """Lets `forward` edit the dicts and lists in its state, and leaves the caller's alone."""
    variable = layer.own_state
    original, was_overlaid = read(variable), variable in binding.values
    was_changed = variable in binding.changed_state
    binding.values[variable] = fastmath.nested_map(lambda leaf: leaf, original)
    try:
        outputs = layer.forward(inputs)
    finally:
        new_state = binding.values.pop(variable)
        if was_overlaid:
            binding.values[variable] = original
        if not was_changed:
            binding.changed_state.discard(variable)
    write_state({variable: new_state})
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


def _bind_weights(
    layer: Layer, x: Tree, weights: Tree, binding: Binding, use_cache: bool = False
) -> dict[Variable, Tree]:
    """Overlays `weights`. A marker stands for what the layer's earlier use was given."""
    marked: list[Layer] = []
    values = _scattered(nesting.scatter_weights, layer, x, weights, marked)
    variables = [place.layer.own_weights for shared in marked for place in walk(shared)]
    is_traced_alone = use_cache and binding.outer is None and binding.trace is not None
    if is_traced_alone and not all(
        is_empty(read(variable)) for variable in variables if variable not in values
    ):
        problem = (
            "The weights have a marker for a shared layer, but no call that encloses this one has "
            "its weights, so its gradient would be lost. Call `pure_fn` on the whole model."
        )
        raise layer_error(layer, "pure_fn", x, problem)
    values = binding.cached_for_this_trace(variables) | values
    binding.values.update(values)
    return values


def _scattered(
    scatter: Function, layer: Layer, x: Tree, tree: Tree, marked: list[Layer]
) -> dict[Variable, Tree]:
    try:
        return {} if tree is None else dict(scatter(layer, tree, marked))
    except ValueError as cause:
        raise passing_through(layer, "pure_fn", x, cause) from cause
