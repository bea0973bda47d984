"""Makes weights and state, and works out shapes without computing values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from stackwise import shapes
from stackwise.base.binding import Binding, InitProgress, current_binding, read, write
from stackwise.base.equality import SignatureMemo, runs_on_any_backend
from stackwise.base.errors import passing_through
from stackwise.base.modes import has_own_caches
from stackwise.base.paths import walk
from stackwise.base.variables import ShadowVariable, Variable
from stackwise.fastmath.backends import active
from stackwise.fastmath.collectives import shapes_on_a_device
from stackwise.fastmath.host import computed_on_host
from stackwise.fastmath.trees import is_empty, leaves_with_positions
from stackwise.fastmath.types import Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


_ANY_KEY = np.zeros(2, np.uint32)


def _init_under_way() -> Binding | None:
    """Returns the binding of an enclosing `init`, unless a transformation lies in between."""
    binding = current_binding()
    if binding and binding.init and binding.trace == active().current_trace():
        return binding
    return None


@contextlib.contextmanager
def initialising(
    layer: Layer,
    rng: Key | None = None,
    *,
    keep_weights: bool = False,
    store: bool = True,
    only_shapes: bool = False,
) -> Iterator[Binding]:
    """Opens a binding that collects new weights and state, and stores them if all goes well.

    Nothing is stored from under a transformation, whose values are not valid outside it.
    With `keep_weights`, layers that have weights or state already are left as they are.
    With `only_shapes`, the caller reads no values, so layers need not draw or fetch them.
    """
    enclosing = _init_under_way() if store else None
    if enclosing and rng is None:
        yield enclosing
        return
    with Binding(layer, rng) as binding:
        progress = (enclosing and enclosing.init) or InitProgress(keep_weights, SignatureMemo())
        progress.needs_only_shapes |= only_shapes
        binding.init = progress
        yield binding
    if store and binding.trace == (binding.outer.trace if binding.outer else None):
        write(binding.values)
        if binding.outer is None:
            for variable in progress.done:
                variable.is_initialised = True
            if rng is not None:
                layer.rng = rng


def initialise(layer: Layer, signature: shapes.Signature, binding: Binding) -> None:
    """Runs `layer.init_weights_and_state` in a binding that `initialising` opened."""
    progress = binding.init
    assert progress is not None
    variables = (layer.own_weights, layer.own_state)
    kept = {}
    if progress.keeps_weights or layer._view is not None:
        if all(variable.is_initialised for variable in variables) and not has_own_caches(layer):
            progress.done.update(variables)
            return
        kept = _values_to_keep(layer)

    # Caches start empty. Other state that a constructor assigned stays, unless `init` replaces it.
    if has_own_caches(layer) or layer.traits.state == "cache":
        binding.values[layer.own_state] = ()
    progress.output_signatures.forget(layer)
    binding.keys.start_call(layer)
    try:
        _run_init(layer, signature, progress)
    except Exception as cause:
        error = passing_through(layer, "init", signature, cause)
        raise error from error.__cause__
    finally:
        binding.keys.end_call(layer)
    binding.values.update(kept)
    if progress.place and not is_empty(weights := read(layer.own_weights)):
        binding.values[layer.own_weights] = progress.place(layer.own_weights, weights)
    progress.done.update(variables)


def _run_init(layer: Layer, signature: shapes.Signature, progress: InitProgress) -> None:
    """Draws a portable layer's weights with NumPy, which is far quicker than compiling for it."""
    if layer.sublayers or not (layer._has_init() and runs_on_any_backend(layer)):
        layer.init_weights_and_state(signature)
        return
    variables = (layer.own_weights, layer.own_state)

    def new_values() -> list[Tree]:
        layer.init_weights_and_state(signature)
        return [read(variable) for variable in variables]

    values = computed_on_host(new_values, stays_there=progress.place is not None)
    write(dict(zip(variables, values, strict=True)))


def _values_to_keep(layer: Layer) -> dict[Variable, Tree]:
    """Returns the values in a layer and its sublayers, but no caches; `init` may overwrite any."""
    values: dict[Variable, Tree] = {}
    for inner, _, _ in walk(layer):
        weights, state = inner.own_weights, inner.own_state
        for variable in [weights] if has_own_caches(inner) else [weights, state]:
            if not is_empty(read(variable)):
                values[variable] = read(variable)
        if isinstance(state, ShadowVariable) and not is_empty(read(state.original)):
            values[state] = ()  # Not a cache after all, so it goes on showing the original's.
    return values


def needs_only_shapes() -> bool:
    """Tells whether the weights of the `init` under way will all be replaced or dropped."""
    binding = current_binding()
    return bool(binding and binding.init and binding.init.needs_only_shapes)


def keeps_weights() -> bool:
    """Tells whether the `init` under way only adds the weights that are missing."""
    binding = current_binding()
    return bool(binding and binding.init and binding.init.keeps_weights)


@contextlib.contextmanager
def undoing_init_on_error(layers: Iterable[Layer]) -> Iterator[None]:
    """If a `with` block fails, takes back the weights and state that it gave to these layers."""
    inner = [place.layer for layer in layers for place in walk(layer)]
    variables = [each for layer in inner for each in (layer.own_weights, layer.own_state)]
    before = {variable: variable.value for variable in variables if not variable.is_initialised}
    try:
        yield
    except BaseException:
        for variable, value in before.items():
            variable.value, variable.is_initialised = value, False
        raise


def init_missing(layer: Layer, signature: shapes.Signature, rng: Key | None = None) -> None:
    """Initialises the layers that have no weights yet, and leaves the others as they are."""
    with initialising(layer, rng, keep_weights=True) as binding:
        initialise(layer, signature, binding)


def is_done(layer: Layer, binding: Binding) -> bool:
    """Tells whether the `init` under way has met this layer before."""
    return binding.init is not None and layer.own_state in binding.init.done


def init_sublayer(layer: Layer, signature: shapes.Signature) -> shapes.Signature:
    """Initialises a sublayer unless it is shared and done; returns its output signature.

    Unlike `layer.init`, this builds no trees, which would take time at every level of nesting.
    """
    with initialising(layer) as binding:
        if not is_done(layer, binding):
            initialise(layer, signature, binding)
        assert binding.init is not None
        # Even a trace that is answered from these entries takes a millisecond.
        memo = binding.init.output_signatures.of(layer)
        key = ("init", *leaves_with_positions(signature))
        if key not in memo:
            memo[key] = infer_output_signature(layer, signature)
        return memo[key]


def infer_output_signature(layer: Layer, signature: shapes.Signature) -> shapes.Signature:
    """Traces `layer` for the signature of its outputs, and stores nothing.

    During `init` each layer's answer is remembered, so a parent traces only its own `forward`.
    """
    enclosing = _init_under_way()
    progress = enclosing and enclosing.init
    needs_init = not progress and not all(
        place.layer.own_state.is_initialised for place in walk(layer)
    )

    def forward(inputs: Tree) -> Tree:
        with initialising(layer, keep_weights=True, store=False, only_shapes=True) as scratch:
            if needs_init:
                initialise(layer, signature, scratch)
            # A key of its own, so that tracing does not shift the keys of the `init` under way.
            with Binding(layer, _ANY_KEY) as binding:
                binding.signatures = progress.output_signatures if progress else SignatureMemo()
                return layer(inputs)

    return shapes_on_a_device(forward, signature)
