"""What a step knows about its loss, for optimizers that need more than the gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from stackwise import fastmath
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import Optimizer, Params
from stackwise.optimizers.rounding import in_full_precision

OBJECTIVE = "objective"  # Its name in the `opt_params` of an optimizer that `reads_the_loss`.


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss on one step's batch, with that step's state and random draws.

    Attributes:
        loss: Its value at the weights that the step starts from.
        at: Maps a flat list of other weights to the loss, and the list of its gradients, there.
    """

    loss: Array
    at: Callable[[Sequence[Array]], tuple[Array, list[Array]]]

    @classmethod
    def of(cls, loss: Array, weights: Tree, gradients_at: Callable[[Tree], Tree]) -> Self:
        """Builds one on a function that takes such `weights`, and returns `(loss, _), grads`."""

        def at(flat: Sequence[Array]) -> tuple[Array, list[Array]]:
            pairs = zip(flat, fastmath.tree_leaves(weights), strict=True)
            rounded = [w.astype(like.dtype) for w, like in pairs]
            (value, _), grads = gradients_at(fastmath.tree_unflatten(rounded, weights, [None])[0])
            leaves = fastmath.tree_leaves(ordered_like(weights, grads))
            return in_full_precision(value), [in_full_precision(g) for g in leaves]

        return cls(in_full_precision(loss), at)

    def in_part(self, weights: Sequence[Array], indices: Sequence[int]) -> "Objective":
        """Returns it as a function of some arrays, while the others stay at `weights`."""

        def at(part: Sequence[Array]) -> tuple[Array, list[Array]]:
            changed = dict(zip(indices, part, strict=True))
            value, grads = self.at([changed.get(i, w) for i, w in enumerate(weights)])
            return value, [grads[i] for i in indices]

        return Objective(self.loss, at)


def with_objective(optimizer: Optimizer, params: Params, objective: Objective | None) -> Params:
    """Adds the objective to `params`, if the optimizer or one inside it reads the loss."""
    if objective and any(each.traits.reads_the_loss for each in optimizer.nested_optimizers()):
        return {**params, OBJECTIVE: objective}
    return params
