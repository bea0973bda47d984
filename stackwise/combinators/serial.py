"""`Serial`, which runs layers one after another on the data stack."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.errors import layer_error, wrong_input_count
from stackwise.base.initialising import init_sublayer
from stackwise.base.paths import label
from stackwise.base.stack import as_items, inputs_from_stack, outputs_onto_stack
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Tree

# A layer, or lists of layers nested to any depth, which run in order. None does nothing.
Layers: TypeAlias = "Layer | Sequence[Layers] | None"
# The method of a layer that an error message names.
Method: TypeAlias = Literal["forward", "init"]


@configurable("trax.layers")
class Serial(Layer):
    """Runs its sublayers in order.

    Each takes its inputs from the top of the stack and puts its outputs there; the items below
    wait for later layers. Nested lists of layers are flattened. With no sublayers it does nothing.

    >>> from stackwise import layers as tl
    >>> Serial(tl.Add(), tl.Multiply())((1, 2, 10))  # (1, 2, 10) -> (3, 10) -> 30
    30

    Like every combinator that takes `*layers`, it accepts them as `sublayers=[...]`, for gin.
    """

    traits = STOCK

    # Set by `with_check`. A subclass would not do, as programs test `type(tl.Relu()) is Serial`.
    _check: Callable[["Serial", Tree, Tree], None] | None = None

    def __init__(
        self,
        *layers: Layers,
        name: str | None = None,
        sublayers_to_print: Sequence[object] | None = None,
        sublayers: Sequence[Layers] = (),
    ) -> None:
        flat = flatten_layers(layers or sublayers)
        super().__init__(*_stack_effect(flat), name, sublayers_to_print)
        self._sublayers = flat

    def forward(self, xs: Tree) -> Tree:
        stack = xs
        for layer in self.sublayers:
            stack = apply_on_stack(layer, stack, layer, "forward")
        if self._check is not None:
            self._check(self, xs, stack)
        return stack

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        stack = input_signature
        for layer in self.sublayers:
            stack = init_on_stack(layer, stack)


def apply_on_stack(
    layer: Layer, stack: Tree, apply: Callable[[Tree], Tree], method: Method
) -> Tree:
    """Returns the stack with the layer's inputs replaced by `apply(inputs)`."""
    n_items = len(as_items(stack))
    if n_items < layer.n_in:
        raise layer_error(layer, method, stack, wrong_input_count(layer, n_items))
    inputs = inputs_from_stack(stack, layer.n_in)
    outputs = apply(inputs)
    check_output_count(layer, method, inputs, outputs)
    return outputs_onto_stack(outputs, stack, layer.n_in)


def init_on_stack(layer: Layer, stack: shapes.Signature) -> shapes.Signature:
    """Initialises a sublayer from the top of the stack; returns the stack's next signature."""
    return apply_on_stack(layer, stack, lambda inputs: init_sublayer(layer, inputs), "init")


def check_output_count(layer: Layer, method: Method, inputs: Tree, outputs: Tree) -> None:
    """Refuses too few outputs, after which later layers would take the wrong items."""
    if (n_given := len(as_items(outputs))) < layer.n_out:
        problem = f"{label(layer)} returned {n_given} output(s), but its `n_out` is {layer.n_out}."
        raise layer_error(layer, method, inputs, f"{problem} Make the two agree.")


def flatten_layers(layers: Layers) -> list[Layer]:
    """Returns the layers in nested lists as one list."""
    if layers is None:
        return []
    if isinstance(layers, (list, tuple)):
        return [layer for item in layers for layer in flatten_layers(item)]
    return [require_layer(layers)]


def require_layer(value: object) -> Layer:
    """Returns `value` if it is a layer, and otherwise raises a `ValueError` with advice."""
    if isinstance(value, Layer):
        return value
    advice = ""
    if callable(value) and (name := getattr(value, "__name__", None)):
        advice = f" Call it, as in `{name}()`; or wrap a function of arrays in `Fn`."
        value = name
    raise ArgumentError(f"A combinator's sublayers must be layers; got {value!r}.{advice}")


def as_one_layer(layers: Layers) -> Layer:
    """Returns a layer as it is, and wraps anything else in a `Serial`."""
    return layers if isinstance(layers, Layer) else Serial(layers)


def with_check(layer: Serial, check: Callable[[Serial, Tree, Tree], None]) -> Serial:
    """Makes a `Serial` call `check(layer, inputs, outputs)` after each forward pass."""
    layer._check = check
    return layer


def runs_in_order(layer: Layer) -> bool:
    """Tells whether a layer only does what `Serial` does, so its sublayers can be regrouped."""
    return type(layer).forward is Serial.forward and not layer.has_backward


def _stack_effect(layers: Sequence[Layer]) -> tuple[int, int]:
    """Returns the `n_in` and `n_out` of the layers when they run in order."""
    if not layers:
        return 1, 1
    n_needed = n_on_stack = 0
    for layer in layers:
        n_needed += max(0, layer.n_in - n_on_stack)
        n_on_stack = max(0, n_on_stack - layer.n_in) + layer.n_out
    return n_needed, n_on_stack
