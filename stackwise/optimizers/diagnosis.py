"""Finds the layer in which a training step first makes a number that is not finite."""

import functools
import itertools
from collections.abc import Callable

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.binding import read, write
from stackwise.base.paths import label, roots_of, walk
from stackwise.base.running import is_differentiable, watching
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Tree

_FINITE, _INF, _NAN = range(3)
_NAMES = {_INF: "inf", _NAN: "nan"}


def first_culprit(model_with_loss: Layer, take_step: Callable[[], object]) -> str:
    """Returns a sentence that names the layer. `take_step` must trace the step anew."""
    watcher = _Watcher(model_with_loss)
    with watching(watcher):
        take_step()
    active().wait_for_callbacks()
    makers: dict[int, str] = {}
    for call in watcher.finished:  # Inner layers finish first.
        if call.made > _FINITE:
            makers.setdefault(call.made, call.path)
    findings = [f"The first {_NAMES[level]} comes from {path}." for level, path in makers.items()]
    if watcher.started[0].worst_input > _FINITE:
        findings.insert(0, f"The batch holds {_NAMES[watcher.started[0].worst_input]}.")
    # Gradients flow backwards, so the last layer that has a bad one made it.
    for call in reversed(watcher.started) if watcher.started[0].worst_output == _FINITE else ():
        if call.worst_gradient > _FINITE:
            return f"The first {_NAMES[call.worst_gradient]} is in the gradient of {call.path}."
    return " ".join(findings) or "No layer makes such a number; the gradients' norm overflows."


class _Call:
    """What is known of one call of a layer. In a scan, that is of all its iterations."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.worst_input = self.worst_output = self.made = self.worst_gradient = _FINITE

    def note_values(self, inputs: Array, outputs: Array) -> None:
        self.worst_input = max(self.worst_input, int(inputs))
        self.worst_output = max(self.worst_output, int(outputs))
        self.made = max(self.made, int(outputs) if outputs > inputs else _FINITE)

    def note_gradient(self, level: Array) -> None:
        self.worst_gradient = max(self.worst_gradient, int(level))


class _Watcher:
    def __init__(self, model_with_loss: Layer) -> None:
        places = itertools.chain(*map(walk, reversed(roots_of(model_with_loss))))
        self._paths = {place.layer._weights_slot: place.path for place in places}
        self.started: list[_Call] = []
        self.finished: list[_Call] = []

    def __call__(self, layer: Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        slot = layer._weights_slot
        call = _Call(self._paths.get(slot, label(layer)))
        self.started.append(call)
        watched = functools.partial(fastmath.nested_map, functools.partial(_with_tap, call))
        if not layer.sublayers and fastmath.tree_leaves(read(slot)):
            write({slot: watched(read(slot))})

        def note_outputs(outputs: Tree) -> None:
            self.finished.append(call)
            active().callback(call.note_values, _worst(inputs), _worst(outputs))

        return watched(inputs), note_outputs


def _with_tap(call: _Call, x: Array) -> Array:
    """Returns `x`, and has its gradient reported."""

    def backward(_: None, gradient: Array) -> tuple[Array]:
        active().callback(call.note_gradient, _worst(gradient))
        return (gradient,)

    if not (active().is_traced(x) and is_differentiable(x)):
        return x
    return fastmath.custom_vjp(lambda x: x, lambda x: (x, None), backward)(x)


def _worst(tree: Tree) -> Array:
    floats = [x for x in fastmath.tree_leaves(tree) if hasattr(x, "dtype") and is_differentiable(x)]
    levels = [np.where(np.isnan(x).any(), _NAN, np.isinf(x).any() * _INF) for x in floats]
    return functools.reduce(np.maximum, levels, np.asarray(_FINITE))
