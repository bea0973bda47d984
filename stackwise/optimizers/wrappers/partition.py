"""Different optimizers for different parts of a model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from stackwise.base.paths import Selector
from stackwise.config import configurable
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer, OptimizerTraits, Params, l2_norm
from stackwise.optimizers.wrappers.base import (
    AnyOptimizer,
    OnAllWeights,
    Update,
    as_optimizer,
    is_optax,
    prefixed,
    unprefixed,
)

Schedule = Callable[[int], float]


@configurable("trax.optimizers")
class Partition(OnAllWeights):
    """Gives each part of a model its own optimizer, as in `{'*Embedding*': SGD(), '*': Adam()}`.

    Weights belong to the first selector that picks a layer around them; see `layers.find_layers`.
    Those that none picks are left to other tasks, and get no gradients or slots in this one. Each
    part's metrics are reported, such as `train/part0/gradients_l2`.

    Args:
        parts: For each selector, an optimizer or a pair `(optimizer, schedule)`. One without a
            schedule follows the task's if there is one, and else keeps its own rate.
    """

    traits = OptimizerTraits(has_own_rates=True)

    def __init__(
        self, parts: Mapping[Selector, AnyOptimizer | tuple[AnyOptimizer, Schedule]]
    ) -> None:
        super().__init__()
        if not isinstance(parts, Mapping) or not parts:
            raise TypeError(f"parts must be a dict from selectors to optimizers; got {parts!r}.")
        pairs: list[Any] = [
            x if isinstance(x, (tuple, list)) and not is_optax(x) else (x, None)
            for x in parts.values()
        ]
        self._selectors = list(parts)
        self._optimizers: list[Optimizer] = [as_optimizer(optimizer) for optimizer, _ in pairs]
        self._schedules: list[Schedule | None] = [schedule for _, schedule in pairs]
        if any(each.traits.splits_batches for each in self.nested_optimizers()):
            raise ValueError("All parts share each batch. Put `Accumulate` around the `Partition`.")
        self._members: list[list[int]] | None = None
        self._opt_params = {
            "learning_rate": tuple(x.opt_params["learning_rate"] for x in self._optimizers)
        }
        for i, optimizer in enumerate(self._optimizers):
            self._opt_params |= prefixed(f"part{i}", optimizer.opt_params)

    def nested_optimizers(self) -> list[Optimizer]:
        return [self, *(each for part in self._optimizers for each in part.nested_optimizers())]

    def _divide(self, arrays: WeightArrays) -> list[list[int]]:
        """Returns the indices of each part's arrays."""
        owners = arrays.first_to_pick(self._selectors)
        return [
            [i for i, x in enumerate(owners) if x == part] for part in range(len(self._selectors))
        ]

    def trained_arrays(self, arrays: WeightArrays) -> list[bool]:
        flags: dict[int, bool] = {}
        for selector, optimizer, own in zip(
            self._selectors, self._optimizers, self._divide(arrays), strict=True
        ):
            if not own and selector != "*":
                raise ValueError(
                    f"The part {selector!r} has no weights that an earlier one has not taken. Put "
                    "the narrower selectors first."
                )
            flags.update(zip(own, optimizer.trained_arrays(arrays.at(own)), strict=True))
        return [flags.get(i, False) for i in range(len(arrays))]

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound = copy.copy(self)
        bound._members = self._divide(arrays)
        pairs = zip(self._optimizers, bound._members, strict=True)
        bound._optimizers = [optimizer.bound_to(arrays.at(own)) for optimizer, own in pairs]
        return bound

    def learning_rate_at(self, step: int, given: Tree) -> Tree:
        def rate(optimizer: Optimizer, schedule: Schedule | None, given: Tree) -> Tree:
            found = optimizer.learning_rate_at(step, schedule(step) if schedule else given)
            return optimizer.opt_params["learning_rate"] if found is None else found

        each = given if isinstance(given, tuple) else [given] * len(self._optimizers)
        return tuple(map(rate, self._optimizers, self._schedules, each))

    def _parts(self) -> list[tuple[int, Optimizer, list[int]]]:
        if self._members is None:
            raise ValueError(
                "Partition needs the model's paths. Use it in a `Loop` or a `Trainer`."
            )
        return [(i, self._optimizers[i], own) for i, own in enumerate(self._members) if own]

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        slots: dict[int, Tree] = {}
        for _, optimizer, own in self._parts():
            slots.update(zip(own, optimizer.tree_init([weights[i] for i in own])[0], strict=True))
        return [slots[i] for i in range(len(weights))]

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        metrics = {"gradients_l2": l2_norm(grads), "weights_l2": l2_norm(weights)}
        new_weights, new_slots = list(weights), list(slots)
        for part, optimizer, own in self._parts():
            rate = {"learning_rate": params["learning_rate"][part]}
            g, w, s = ([each[i] for i in own] for each in (grads, weights, slots))
            *results, found = optimizer.tree_update(
                step, g, w, s, unprefixed(f"part{part}", params) | rate, False
            )
            for i, *new in zip(own, *results, strict=True):
                new_weights[i], new_slots[i] = new
            is_one_rate = not isinstance(rate["learning_rate"], tuple)
            metrics |= prefixed(f"part{part}", (found | rate) if is_one_rate else found)
        return new_weights, new_slots, metrics
