"""Takes state across a transformation, such as `cond`, `scan` or `remat`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stackwise.base.binding import Binding, read, write_state
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.fastmath.types import Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


class StateCarrier:
    """Takes the state of some layers into a transformed function and out again.

    Weights can simply be closed over, but state that the function changes must be one of its
    results. It travels as a list with one entry per layer, however often that layer is used.
    """

    def __init__(self, *layers: Layer) -> None:
        variables = (place.layer.own_state for layer in layers for place in walk(layer))
        self._slots = list(dict.fromkeys(variables))
        self._changed: set[Variable] = set()

    def read(self) -> list[Tree]:
        """Returns the state to pass in."""
        return [read(variable) for variable in self._slots]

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
        write_state({variable: state for variable, state in entries if variable in self._changed})
