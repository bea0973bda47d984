"""Finds the layer in which a training step first makes a number that is not finite."""

import functools
import itertools
from collections.abc import Callable

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.backward import is_differentiable
from stackwise.base.binding import read, write
from stackwise.base.paths import label, roots_of, walk
from stackwise.base.running import watching
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Tree

_FINITE, _INF, _NAN = range(3)  # How bad an array's worst number is.
_NAMES = {_INF: "inf", _NAN: "nan"}


def first_culprit(model_with_loss: Layer, take_step: Callable[[], object]) -> str:
    """Returns a sentence that names the layer. `take_step` must trace the step anew."""
    watcher = _Watcher(model_with_loss)
    with watching(watcher):
        take_step()
    active().wait_for_callbacks()
    first_paths: dict[int, str] = {}
    for call in watcher.finished:  # Inner layers finish first.
        if call.worst_new > _FINITE:
            first_paths.setdefault(call.worst_new, call.path)
    findings = [
        f"The first {_NAMES[level]} comes from {path}." for level, path in first_paths.items()
    ]
    if watcher.started[0].worst_input > _FINITE:
        findings.insert(0, f"The batch holds {_NAMES[watcher.started[0].worst_input]}.")
    # Gradients flow backwards, so the last layer that has a bad one made it.
    if watcher.started[0].worst_output == _FINITE:
        for call in reversed(watcher.started):
            if call.worst_gradient > _FINITE:
                return f"The first {_NAMES[call.worst_gradient]} is in the gradient of {call.path}."
    return " ".join(findings) or "No layer makes such a number; the gradients' norm overflows."


class _Call:
    """The worst numbers in one call of a layer, or in all the iterations of one inside a scan."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.worst_input = self.worst_output = self.worst_new = self.worst_gradient = _FINITE

    def note_values(self, inputs: Array, outputs: Array) -> None:
        self.worst_input = max(self.worst_input, int(inputs))
        self.worst_output = max(self.worst_output, int(outputs))
        self.worst_new = max(self.worst_new, int(outputs) if outputs > inputs else _FINITE)

    def note_gradient(self, level: Array) -> None:
        self.worst_gradient = max(self.worst_gradient, int(level))


class _Watcher:
    def __init__(self, model_with_loss: Layer) -> None:
        places = itertools.chain(*map(walk, reversed(roots_of(model_with_loss))))
        self._paths = {place.layer.own_weights: place.path for place in places}
        self.started: list[_Call] = []
        self.finished: list[_Call] = []

    def __call__(self, layer: Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        variable = layer.own_weights
        call = _Call(self._paths.get(variable, label(layer)))
        self.started.append(call)
        watched = functools.partial(
            fastmath.nested_map, functools.partial(_reporting_its_gradient, call)
        )
        if not layer.sublayers and fastmath.tree_leaves(read(variable)):
            write({variable: watched(read(variable))})

        def note_outputs(outputs: Tree) -> None:
            self.finished.append(call)
            active().callback(call.note_values, _worst(inputs), _worst(outputs))

        return watched(inputs), note_outputs


def _reporting_its_gradient(call: _Call, x: Array) -> Array:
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
