"""The base class of layers whose inputs can be computed from their outputs."""

import contextlib
from collections.abc import Iterator

from stackwise import fastmath
from stackwise.base import Layer, nesting
from stackwise.base.binding import Binding
from stackwise.base.running import run
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Key, Tree
from stackwise.layers.reversible.choices import keeping_state_shapes


class ReversibleLayer(Layer):
    """A layer that recomputes its inputs for gradients, so that training need not store them.

    Subclasses write `forward` and `reverse`. In `reverse` and `reverse_and_grad`, `weights`,
    `state` and `rng` are those of the forward pass, and default to the layer's own.
    """

    def __call__(
        self, x: Tree, weights: Tree = None, state: Tree = None, rng: Key | None = None
    ) -> Tree:
        with keeping_state_shapes(self):
            return super().__call__(x, weights, state, rng)

    def reverse(
        self,
        output: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> Tree:
        """Returns the inputs that gave `output`."""
        raise NotImplementedError(f"{type(self).__name__} must define `reverse`.")

    def reverse_and_grad(
        self,
        output: Tree,
        grad: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        """Returns the inputs, and the gradients for them and for the weights."""

        def forward(inputs: Tree, weights: Tree) -> Tree:
            with bound(self, weights, state, rng, is_running=False) as binding:
                return run(self, inputs, binding, plain_forward=True)

        inputs = self.reverse(output, weights, state, new_state, rng)
        outputs, pull_back = fastmath.vjp(forward, inputs, own_unless_given(self.weights, weights))
        # `pull_back` needs the very containers that `outputs` has, such as lists for tuples.
        grad, _ = fastmath.tree_unflatten(fastmath.tree_flatten(grad), outputs)
        return inputs, pull_back(grad)

    @property
    def has_backward(self) -> bool:
        return True

    def backward(
        self,
        inputs: Tree,
        output: Tree,
        grad: Tree,
        weights: Tree,
        state: Tree,
        new_state: Tree,
        rng: Key,
    ) -> tuple[Tree, Tree]:
        return self.reverse_and_grad(output, grad, weights, state, new_state, rng)[1]


def own_unless_given(own: Tree, given: Tree) -> Tree:
    """Returns `given`, unless it is the default `()`."""
    return own if is_empty(given) else given


@contextlib.contextmanager
def bound(
    layer: Layer, weights: Tree, state: Tree, rng: Key | None, is_running: bool = True
) -> Iterator[Binding]:
    """Opens a binding with the weights, state and key of a forward pass, to repeat that pass.

    Changes of state inside are thrown away. `is_running` starts the layer's own call; pass False if
    the block calls the layer itself, rather than its sublayers.
    """
    weights, state = own_unless_given(layer.weights, weights), own_unless_given(layer.state, state)
    with Binding(layer, layer.rng if rng is None else rng) as binding:
        binding.values.update(nesting.scatter_weights(layer, weights))
        binding.values.update(nesting.scatter_state(layer, state))
        if is_running:
            binding.keys.start_call(layer)
        yield binding
