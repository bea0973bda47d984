"""Runs a model on shapes alone, and records the calls of its layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import read
from stackwise.base.initialising import initialise, initialising, is_done
from stackwise.base.paths import walk
from stackwise.base.running import watching
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.base.variables import Variable
from stackwise.errors import LayerError
from stackwise.fastmath.collectives import shapes_on_a_device
from stackwise.fastmath.types import Tree


@dataclasses.dataclass
class Call:
    """One call of a layer: the shapes of its inputs and outputs, and the calls that it made."""

    layer: Layer
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    calls: list["Call"] = dataclasses.field(default_factory=list)
    has_returned: bool = False

    @property
    def inner_calls(self) -> list["Call"]:
        """The calls of other layers. A layer with a custom gradient appears to call itself."""
        is_own = [inner.layer for inner in self.calls] == [self.layer]
        return self.calls[0].inner_calls if is_own else self.calls


class Trace:
    """One forward pass, as far as it gets. It makes no weights.

    Attributes:
        root: The call of the whole model.
        weights: The signature of each layer's own weights, by their variable.
        error: What stopped the pass, or None.
    """

    def __init__(self, model: Layer, input_signature: shapes.Signature) -> None:
        signature = inputs_from_stack(shapes.signature(input_signature), model.n_in)
        self.root = Call(model, _described(signature))
        self.weights: dict[Variable, shapes.Signature] = {}
        self.error: LayerError | None = None
        try:
            shapes_on_a_device(functools.partial(self._run, model, signature), signature)
        except LayerError as error:
            self.error = error

    def _run(self, model: Layer, signature: shapes.Signature, inputs: Tree) -> None:
        with initialising(model, keep_weights=True, store=False, only_shapes=True) as binding:
            try:
                initialise(model, signature, binding)
            except LayerError as error:
                # The layers before it have their weights, so they run. The error that then ends
                # the pass only repeats this one, or follows from it.
                unready = [layer for layer in error.layers[:1] if not is_done(layer, binding)]
                with contextlib.suppress(LayerError):
                    self._record(model, inputs, unready)
                raise
            self._record(model, inputs, unready=[])

    def _record(self, model: Layer, inputs: Tree, unready: list[Layer]) -> None:
        """Notes the weights and the calls, and stops at a layer whose `init` has failed."""
        for variable in (place.layer.own_weights for place in walk(model)):
            self.weights[variable] = fastmath.nested_map(shapes.signature, read(variable))
        running: list[Call] = []

        def watch(layer: Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
            call = Call(layer, _described(inputs))
            if running:
                running[-1].calls.append(call)
            else:
                self.root = call
            running.append(call)
            if layer in unready:
                raise ValueError("The layer could not be initialised.")

            def note_outputs(outputs: Tree) -> None:
                call.outputs, call.has_returned = _described(outputs), True
                running.pop()

            return inputs, note_outputs

        with watching(watch):
            model.pure_fn(inputs, model.weights, model.state, np.zeros(2, np.uint32))


def _described(stack: Tree) -> tuple[str, ...]:
    return tuple(map(shapes.describe, as_items(stack)))
