"""Losses that inner layers add to the training loss.

They are kept in the layers' state, because state is carried out of every transformation.
"""

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Array, Tree

_KEY = "auxiliary_loss:"


@configurable("trax.layers")
class AuxiliaryLoss(Layer):
    """Takes the top item off the stack, and adds `weight` times its mean to the training loss.

    `Loop` reports that term as `train/<name>_loss`, summed over all uses of the name. `eval/loss`
    does not have it. A layer of your own may hold this one as a sublayer, and call it.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, name: str = "auxiliary", weight: float = 1.0) -> None:
        super().__init__(1, 0, f"AuxiliaryLoss_{name}")
        self._key, self._weight = _KEY + name, weight

    def forward(self, x: Array) -> Tree:
        term = self._weight * np.mean(x).astype(np.float32)
        self.state = {self._key: self.state[self._key] + term}
        return ()

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = {self._key: np.zeros((), np.float32)}


def auxiliary_losses(state: Tree) -> dict[str, Array]:
    """Returns the losses that a model's state holds, by the names of their metrics."""
    losses: dict[str, Array] = {}
    for at, x in leaves_with_positions(state):
        if _is_a_loss(at):
            name = f"{at[-1].removeprefix(_KEY)}_loss"
            losses[name] = losses.get(name, 0.0) + np.sum(x)
    return losses


def without_auxiliary_losses(state: Tree) -> Tree:
    """Returns the state with its auxiliary losses set to zero."""
    leaves = [np.zeros_like(x) if _is_a_loss(at) else x for at, x in leaves_with_positions(state)]
    return fastmath.tree_unflatten(leaves, state)[0]


def with_new_losses_scaled(before: Tree, after: Tree, factor: float) -> Tree:
    """Returns the state `after`, with each loss at `before + factor * (after - before)`."""
    old = dict(leaves_with_positions(before))
    leaves = [
        old[at] + factor * (x - old[at]) if _is_a_loss(at) else x
        for at, x in leaves_with_positions(after)
    ]
    return fastmath.tree_unflatten(leaves, after)[0]


def refuse_losses_without_gradients(model: Layer) -> None:
    """Refuses an `AuxiliaryLoss` inside a layer that has its own `backward`.

    That method computes no gradients for the state, so the loss would train nothing.
    """
    for layer, _, path in walk(model):
        if layer.has_backward and any(
            _is_a_loss(at) for at, _ in leaves_with_positions(layer.state)
        ):
            raise ValueError(
                f"{path} has a gradient of its own, as reversible layers do, which would leave out "
                "the AuxiliaryLoss in it. Move the loss out of it, or use `Remat` to save memory."
            )


def _is_a_loss(position: tuple[object, ...]) -> bool:
    return bool(position) and str(position[-1]).startswith(_KEY)
