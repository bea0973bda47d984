"""Different optimizers for different parts of a model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from stackwise.base.paths import Selector
from stackwise.config import configurable
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer, OptimizerTraits, Params, l2_norm
from stackwise.optimizers.objective import OBJECTIVE, with_objective
from stackwise.optimizers.wrappers.base import (
    AnyOptimizer,
    OnAllWeights,
    Update,
    as_optimizer,
    inner_update,
    is_optax,
    prefixed,
    unprefixed,
)

Schedule = Callable[[int], float]


@configurable("trax.optimizers")
class Partition(OnAllWeights):
    """Gives each part of a model its own optimizer, as in `{'*Embedding*': SGD(), '*': Adam()}`.

    Weights belong to the first selector that picks them, as '*/bias' does, or a layer around them.
    Weights that no selector picks are left to other tasks, and get no gradients or slots in this
    one. Each part's metrics are reported, such as `train/part0/gradients_l2`.

    Args:
        parts: For each selector, an optimizer or a pair `(optimizer, schedule)`. A part without a
            schedule follows the task's schedule if there is one, and else keeps its own rate.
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
        self._members: list[list[int]] | None = None  # Each part's arrays, set by `bound_to`.
        self._opt_params = {
            "learning_rate": tuple(x.opt_params["learning_rate"] for x in self._optimizers)
        }
        for i, optimizer in enumerate(self._optimizers):
            self._opt_params |= prefixed(f"part{i}", optimizer.opt_params)

    def nested_optimizers(self) -> list[Optimizer]:
        return [self, *(each for part in self._optimizers for each in part.nested_optimizers())]

    def _indices_by_part(self, arrays: WeightArrays) -> list[list[int]]:
        """Returns the indices of each part's arrays."""
        owners = arrays.first_to_pick(self._selectors)
        return [
            [i for i, x in enumerate(owners) if x == part] for part in range(len(self._selectors))
        ]

    def trained_arrays(self, arrays: WeightArrays) -> list[bool]:
        is_trained: dict[int, bool] = {}
        parts = zip(self._selectors, self._optimizers, self._indices_by_part(arrays), strict=True)
        for selector, optimizer, indices in parts:
            if not indices and selector != "*":
                raise ValueError(
                    f"The part {selector!r} has no weights that an earlier one has not taken. Put "
                    "the narrower selectors first."
                )
            flags = optimizer.trained_arrays(arrays.at(indices))
            is_trained.update(zip(indices, flags, strict=True))
        return [is_trained.get(i, False) for i in range(len(arrays))]

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound = copy.copy(self)
        bound._members = self._indices_by_part(arrays)
        pairs = zip(self._optimizers, bound._members, strict=True)
        bound._optimizers = [optimizer.bound_to(arrays.at(indices)) for optimizer, indices in pairs]
        return bound

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        rules: dict[int, str] = {}
        for _, optimizer, indices in self._parts():
            part_rules = optimizer.rules_for([weights[i] for i in indices])
            rules.update(zip(indices, part_rules, strict=True))
        return [f"Partition({rules[i]})" for i in range(len(weights))]

    def learning_rate_at(self, step: int, given: Tree) -> Tree:
        def rate(optimizer: Optimizer, schedule: Schedule | None, given: Tree) -> Tree:
            found = optimizer.learning_rate_at(step, schedule(step) if schedule else given)
            return optimizer.opt_params["learning_rate"] if found is None else found

        given_by_part = given if isinstance(given, tuple) else [given] * len(self._optimizers)
        return tuple(map(rate, self._optimizers, self._schedules, given_by_part))

    def _parts(self) -> list[tuple[int, Optimizer, list[int]]]:
        """Returns the number, the optimizer and the array indices of each part that has weights."""
        if self._members is None:
            raise ValueError(
                "Partition needs the model's paths. Use it in a `Loop` or a `Trainer`."
            )
        return [
            (part, self._optimizers[part], indices)
            for part, indices in enumerate(self._members)
            if indices
        ]

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        slots: dict[int, Tree] = {}
        for _, optimizer, indices in self._parts():
            part_slots, _ = optimizer.tree_init([weights[i] for i in indices])
            slots.update(zip(indices, part_slots, strict=True))
        return [slots[i] for i in range(len(weights))]

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        metrics = {"gradients_l2": l2_norm(grads), "weights_l2": l2_norm(weights)}
        new_weights, new_slots = list(weights), list(slots)
        for part, optimizer, indices in self._parts():
            prefix, rate = f"part{part}", params["learning_rate"][part]
            part_params = unprefixed(prefix, params) | {"learning_rate": rate}
            objective = params[OBJECTIVE].in_part(weights, indices) if OBJECTIVE in params else None
            part_weights, part_slots, part_metrics = inner_update(
                optimizer,
                step,
                [grads[i] for i in indices],
                [weights[i] for i in indices],
                [slots[i] for i in indices],
                with_objective(optimizer, part_params, objective),
            )
            for i, w, s in zip(indices, part_weights, part_slots, strict=True):
                new_weights[i], new_slots[i] = w, s
            # A nested `Partition` reports its rates itself.
            if optimizer.knows_its_learning_rate() and not isinstance(rate, tuple):
                part_metrics = part_metrics | {"learning_rate": rate}
            metrics |= prefixed(prefix, part_metrics)
        return new_weights, new_slots, metrics
