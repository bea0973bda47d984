"""Reversible combinators.

A combinator splits its own random key among its sublayers, so that a reverse pass, which calls them
in another order, gives each the key that it had in the forward pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stackwise import fastmath, shapes
from stackwise.base import Layer, nesting
from stackwise.base.backward import is_differentiable
from stackwise.base.binding import Binding
from stackwise.base.paths import walk
from stackwise.base.stack import as_items, as_stack, inputs_from_stack, outputs_onto_stack
from stackwise.base.traits import STOCK
from stackwise.base.variables import Variable
from stackwise.combinators import Serial
from stackwise.combinators.serial import Layers, apply_on_stack, flatten_layers, init_on_stack
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.reversible.choices import recording, replaying
from stackwise.layers.reversible.layer import ReversibleLayer, bound, own_unless_given


def _sublayers_with_keys(layer: Layer) -> list[tuple[Layer, Key]]:
    keys = fastmath.random.split(layer.rng, len(layer.sublayers)) if layer.sublayers else ()
    return list(zip(layer.sublayers, keys, strict=True))


def _run_in_order(layer: Layer, stack: Tree) -> Tree:
    with recording():
        for sublayer, key in _sublayers_with_keys(layer):
            stack = apply_on_stack(sublayer, stack, partial(sublayer, rng=key), "forward")
    return stack


def _add_gradients(a: Tree, b: Tree) -> Tree:
    """Adds leaf by leaf; the gradients of integers and booleans are mere placeholders."""
    return fastmath.nested_map_multiarg(lambda x, y: x + y if is_differentiable(x) else x, a, b)


def _floats(values: Tree, tree: Tree) -> list[Array]:
    """Returns the leaves of `tree` that lie where `values` has floats."""
    if not fastmath.tree_leaves(values):
        return []
    masked = fastmath.nested_map_multiarg(
        lambda x, y: y if is_differentiable(x) else None, values, tree
    )
    return fastmath.tree_leaves(masked)


def _without_interleaving(compute: Callable[[], Tree], like: Tree) -> Tree:
    """Returns `compute()`, and stops the compiler from interleaving that work with other layers'.

    XLA would interleave the reverse passes of all layers, and so hold all their activations at
    once; on CPUs it ignores optimization barriers. But it cannot move work out of a `cond`, as long
    as it does not see that the condition always holds.

    `like` has the structure and shapes of the result. It is the other branch of the `cond`, and
    supplies the leaves that are not floats.
    """

    def floats_from(results: Tree) -> Tree:
        return fastmath.nested_map_multiarg(
            lambda x, y: y if is_differentiable(x) else x, like, results
        )

    sample = np.sum(np.reshape(like[0], (-1,))[:1])
    if not is_traced(sample):
        return floats_from(compute())
    always = np.logical_or(sample == sample, np.isnan(sample))
    return fastmath.cond(always, lambda: floats_from(compute()), lambda: floats_from(like))


@configurable("trax.layers")
class ReversibleSerial(ReversibleLayer, Serial):
    """A `Serial` of reversible layers. Its gradients take no more memory as it gets deeper."""

    traits = STOCK

    def __init__(self, *layers: Layers, sublayers: Sequence[Layers] = ()) -> None:
        flat = flatten_layers(layers or sublayers)
        if others := [layer.name for layer in flat if not isinstance(layer, ReversibleLayer)]:
            raise ArgumentError(
                f"The sublayers of ReversibleSerial must be reversible, and {others[0]} is not. "
                "Put it in a `ReversibleHalfResidual`."
            )
        Serial.__init__(self, flat, name=None)

    def forward(self, xs: Tree) -> Tree:
        return _run_in_order(self, xs)

    def reverse(
        self,
        output: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> Tree:
        stack = output
        for layer, arguments in self._last_to_first(weights, state, new_state, rng):
            inputs = layer.reverse(inputs_from_stack(stack, layer.n_out), *arguments)
            stack = outputs_onto_stack(inputs, stack, layer.n_out)
        return stack

    def reverse_and_grad(
        self,
        output: Tree,
        grad: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        stack = output
        totals: dict[Variable, Tree] = {}  # The gradients of a shared layer's uses add up.
        for layer, arguments in self._last_to_first(weights, state, new_state, rng):
            n = layer.n_out
            inputs, (input_grad, weight_grad) = layer.reverse_and_grad(
                inputs_from_stack(stack, n), inputs_from_stack(grad, n), *arguments
            )
            stack = outputs_onto_stack(inputs, stack, n)
            grad = outputs_onto_stack(input_grad, grad, n)
            for variable, value in nesting.scatter_weights(layer, weight_grad).items():
                totals[variable] = (
                    _add_gradients(totals[variable], value) if variable in totals else value
                )
        with Binding(self) as binding:  # Here `self.weights` nests the gradients like the weights.
            binding.values.update(totals)
            return stack, (grad, self.weights)

    def _last_to_first(
        self, weights: Tree, state: Tree, new_state: Tree, rng: Key | None
    ) -> list[tuple[ReversibleLayer, Tree]]:
        """Returns each sublayer with its `(weights, state, new_state, rng)`, the last one first.

        Every use of a shared layer gets the arrays themselves, instead of a marker.
        """
        self._refuse_lost_records()
        with bound(self, weights, new_state, rng):
            new_states = [() if is_empty(new_state) else layer.state for layer in self.sublayers]
        with bound(self, weights, state, rng):
            steps = [
                (layer, (layer.weights, layer.state, after, key))
                for (layer, key), after in zip(_sublayers_with_keys(self), new_states, strict=True)
                if isinstance(layer, ReversibleLayer)
            ]
        return steps[::-1]

    def _refuse_lost_records(self) -> None:
        """Refuses attention that repeats itself from its state, if a later use overwrites that."""
        halves = [place.layer for layer in self.sublayers for place in walk(layer)]
        repeating = [x._repeating for x in halves if isinstance(x, ReversibleHalfResidual)]
        for layer in filter(None, repeating):
            if repeating.count(layer) > 1 and fastmath.tree_leaves(layer.state):
                raise ValueError(
                    f"{layer.name} is used more than once, but its state can record only one call "
                    "for the reverse pass. Give each block an attention layer of its own."
                )


@configurable("trax.layers")
class ReversibleHalfResidual(ReversibleLayer):
    """Maps `(a, b, ...)` to `(a + f(b, ...), b, ...)`, which subtraction undoes.

    `f` is the first output of `layers` followed by `attention_layer`. Alternate it with
    `ReversibleSwap`, so that `a` and `b` update each other.

    If `attention_layer` has a `forward_and_or_backward` that a user wrote, or that runs a user's
    heads, the reverse pass calls that on the layer's new state; see `EfficientAttentionBase`.
    """

    traits = STOCK.replace(is_residual=True)

    def __init__(
        self,
        *layers: Layers,
        attention_layer: Layer | None = None,
        name: str | None = None,
        sublayers: Sequence[Layers] = (),
    ) -> None:
        parts = [Serial(layers or sublayers), *flatten_layers(attention_layer)]
        n_items = 1 + Serial(parts).n_in
        super().__init__(n_items, n_items, name)
        self._sublayers = parts

    def forward(self, xs: Tree) -> Tree:
        total, *context = as_items(xs)
        residual = self._residual(tuple(context))
        if residual.shape != total.shape:  # Broadcasting could not be undone.
            raise ValueError(f"The layers must give the shape {total.shape}; got {residual.shape}.")
        return (total + residual, *context)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        stack = as_stack(as_items(input_signature)[1:])
        for layer in self.sublayers:
            stack = init_on_stack(layer, stack)

    def reverse(
        self,
        output: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> Tree:
        total, *context = output
        if attention := self._repeating_from(new_state):
            arguments = self._attention_arguments(tuple(context), weights, state, new_state, rng)
            residual, *_ = attention.forward_and_or_backward(*arguments, update_state=False)
            return (total - residual, *context)
        with bound(self, weights, state, rng), replaying(self, new_state):
            return (total - self._residual(tuple(context)), *context)

    def reverse_and_grad(
        self,
        output: Tree,
        grad: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        """Computes the residual once, for both the inputs and the gradients."""

        def residual_of(context: Tree, weights: Tree) -> Array:
            with bound(self, weights, state, rng), replaying(self, new_state):
                return self._residual(context)

        def arguments_of(context: Tree, weights: Tree) -> Tree:
            arguments = self._attention_arguments(context, weights, state, new_state, rng)
            return _floats(arguments[:2], arguments[:2]), arguments

        total, context = output[0], tuple(output[1:])
        weights = own_unless_given(self.weights, weights)

        def step_back() -> Tree:
            if attention := self._repeating_from(new_state):
                _, pull_back, arguments = fastmath.vjp(arguments_of, context, weights, has_aux=True)
                residual, _, input_grad, weight_grad = attention.forward_and_or_backward(
                    *arguments, output_grad=grad[0], compute_output=True, update_state=False
                )
                gradients = _floats(arguments[0], input_grad) + _floats(arguments[1], weight_grad)
                return total - residual, tuple(pull_back(gradients))
            residual, pull_back = fastmath.vjp(residual_of, context, weights)
            return total - residual, tuple(pull_back(grad[0]))

        total, (context_grad, weight_grad) = _without_interleaving(
            step_back, (total, (context, weights))
        )

        # The context is both passed on as an output and read by `f`, so its gradient has two terms.
        def summed(x: Array, as_output: Array, through_f: Array) -> Array:
            return as_output + through_f if is_differentiable(x) else as_output

        context_grad = fastmath.nested_map_multiarg(summed, context, tuple(grad[1:]), context_grad)
        return (total, *context), ((grad[0], *context_grad), weight_grad)

    def _residual(self, context: tuple[Tree, ...]) -> Array:
        return as_items(_run_in_order(self, as_stack(context)))[0]

    @property
    def _repeating(self) -> Any:
        """The attention layer, if a reverse pass is to call its `forward_and_or_backward`."""
        layer = self.sublayers[-1]
        has_method = hasattr(layer, "forward_and_or_backward")
        return layer if getattr(layer, "repeats_itself", has_method) else None

    def _repeating_from(self, new_state: Tree) -> Any:
        """The same, unless the layer has state and the reverse pass was not given the new one."""
        layer = self._repeating
        return (
            None if layer and is_empty(new_state) and fastmath.tree_leaves(layer.state) else layer
        )

    def _attention_arguments(
        self, context: Tree, weights: Tree, state: Tree, new_state: Tree, rng: Key | None
    ) -> Tree:
        """Returns the attention layer's inputs, weights, new state and key in the forward pass."""
        attention, stack = self.sublayers[-1], as_stack(context)
        with bound(self, weights, new_state, rng):
            record = attention.state
        with bound(self, weights, state, rng), replaying(self, new_state), recording():
            *steps, (_, attention_key) = _sublayers_with_keys(self)
            for layer, key in steps:
                stack = apply_on_stack(layer, stack, partial(layer, rng=key), "forward")
            return (
                inputs_from_stack(stack, attention.n_in),
                attention.weights,
                record,
                attention_key,
            )
