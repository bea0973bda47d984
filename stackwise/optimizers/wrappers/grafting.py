"""Grafting: the length of one optimizer's step, in the direction of another's."""

from collections.abc import Sequence
from typing import Self

from stackwise.checkpoints.averages import changes_evaluation
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer, Params, l2_norm
from stackwise.optimizers.objective import OBJECTIVE, with_objective
from stackwise.optimizers.wrappers.base import (
    AnyOptimizer,
    Update,
    Wrapper,
    as_optimizer,
    inner_update,
    prefixed,
    unprefixed,
)


@configurable("trax.optimizers")
class Graft(Wrapper):
    """Steps by `d * |m| / |d|`, where `m` is the step of `magnitude`, and `d` that of `direction`.

    Where `d` is zero, so is the step. A schedule sets the learning rate of `magnitude`. The norms
    are those of each array, or with `globally`, those of all arrays together. `d` is the difference
    of new and old weights, so give `direction` a usual rate: a tiny one would be lost to rounding.
    """

    def __init__(
        self, magnitude: AnyOptimizer, direction: AnyOptimizer, *, globally: bool = False
    ) -> None:
        super().__init__(magnitude)
        self._direction, self._globally = as_optimizer(direction), globally
        for each in self.nested_optimizers():
            if each.traits.splits_batches or each.traits.needs_the_final_weights:
                raise ValueError(
                    f"Graft takes the steps of neither optimizer. Put `{type(each).__name__}` "
                    "around it, and not inside."
                )
        self._opt_params = {
            **prefixed("magnitude", self._inner.opt_params),
            **prefixed("direction", self._direction.opt_params),
            "learning_rate": self._inner.opt_params["learning_rate"],
        }

    def nested_optimizers(self) -> list[Optimizer]:
        return super().nested_optimizers() + self._direction.nested_optimizers()

    def trained_arrays(self, arrays: WeightArrays) -> list[bool]:
        by_magnitude = self._inner.trained_arrays(arrays)
        by_direction = self._direction.trained_arrays(arrays)
        return [m and d for m, d in zip(by_magnitude, by_direction, strict=True)]

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound = super().bound_to(arrays)
        bound._direction = self._direction.bound_to(arrays)
        return bound

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        pairs = zip(self._inner.rules_for(weights), self._direction.rules_for(weights), strict=True)
        return [f"Graft({magnitude}, {direction})" for magnitude, direction in pairs]

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        m_slots, _ = self._inner.tree_init(weights)
        d_slots, _ = self._direction.tree_init(weights)
        if changes_evaluation((m_slots, d_slots)):
            raise ValueError(
                "Graft takes the steps of neither optimizer, so a schedule-free or lookahead one "
                "would evaluate at wrong weights. Use that without `Graft`."
            )
        return list(zip(m_slots, d_slots, strict=True))

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        m_params = unprefixed("magnitude", params) | {"learning_rate": params["learning_rate"]}
        m_params = with_objective(self._inner, m_params, params.get(OBJECTIVE))
        d_params = unprefixed("direction", params)
        d_params = with_objective(self._direction, d_params, params.get(OBJECTIVE))
        by_magnitude, m_slots, metrics = inner_update(
            self._inner, step, grads, weights, [m for m, _ in slots], m_params
        )
        by_direction, d_slots, _ = inner_update(
            self._direction, step, grads, weights, [d for _, d in slots], d_params
        )
        m_steps = [new - w for new, w in zip(by_magnitude, weights, strict=True)]
        d_steps = [new - w for new, w in zip(by_direction, weights, strict=True)]
        if self._globally:
            factors = [_norm_ratio(m_steps, d_steps)] * len(weights)
        else:
            factors = [_norm_ratio(m, d) for m, d in zip(m_steps, d_steps, strict=True)]
        new = [w + factor * d for w, factor, d in zip(weights, factors, d_steps, strict=True)]
        return new, list(zip(m_slots, d_slots, strict=True)), metrics


def _norm_ratio(magnitude: Tree, direction: Tree) -> Array:
    """Computes `|magnitude| / |direction|`, or 0 if the direction is zero."""
    length = l2_norm(direction)
    return l2_norm(magnitude) / np.where(length == 0, np.inf, length)
