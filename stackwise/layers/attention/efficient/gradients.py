"""What the layers with a method `forward_and_or_backward` share."""

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.reversible.choices import recording, replaying
from stackwise.layers.reversible.layer import bound


def outputs_and_gradients(
    apply: Function,
    inputs: Tree,
    weights: Tree,
    output_grad: Array,
    compute_output: bool,
    update_state: bool,
) -> tuple[Array, Tree, Tree, Tree]:
    """Runs `apply`, which maps `(inputs, weights)` to `(output, new state)`.

    Returns those two, and the gradients of the inputs and of the weights, with None for what was
    not asked for.
    """
    input_grad = weight_grad = None
    if output_grad is None:
        output, state = apply(inputs, weights)
    else:
        output, pull_back, state = fastmath.vjp(apply, inputs, weights, has_aux=True)
        input_grad, weight_grad = pull_back(output_grad)
    return (
        output if compute_output else None,
        state if update_state else None,
        input_grad,
        weight_grad,
    )


def run_apart(
    layer: Layer,
    forward: Function,
    inputs: Tree,
    weights: Tree,
    state: Tree,
    rng: Key | None,
    update_state: bool,
) -> tuple[Array, Tree]:
    """Returns `forward(inputs)` and the layer's new state, and leaves the layer as it is.

    Without `update_state`, it repeats the choices that a call with the same key left in `state`.
    """
    record = () if update_state else state
    with bound(layer, weights, state, rng), recording(), replaying(layer, record):
        return forward(inputs), layer.state
