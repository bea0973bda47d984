"""Magnitude pruning."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from stackwise import fastmath
from stackwise.base.paths import Selector
from stackwise.checkpoints.averages import MASK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import OptimizerTraits, Params
from stackwise.optimizers.wrappers.base import AnyOptimizer, Update, Wrapper, inner_update


@configurable("trax.optimizers")
class Prune(Wrapper):
    """Zeroes more and more of the smallest weights in each matrix or kernel, permanently.

    The share of zeros is `target * (1 - (1 - p)**3)`, where `p` goes from 0 at `first_step` to 1
    at `last_step`. Vectors, such as biases, are left whole. The metric `train/sparsity` is that
    share among the arrays whose target is not 0.

    Args:
        optimizer: The optimizer that trains the remaining weights.
        sparsity: The target share of zeros, at least 0 and below 1.
        first_step: The step at which pruning begins.
        last_step: The step at which the share reaches the target.
        every: The number of steps between updates of the masks.
        targets: Other targets by selector, as in `{'*Embedding*': 0}`; the first that fits counts.
    """

    traits = OptimizerTraits(needs_the_final_weights=True)

    def __init__(
        self,
        optimizer: AnyOptimizer,
        sparsity: float,
        first_step: int,
        last_step: int,
        *,
        every: int = 100,
        targets: Mapping[Selector, float] | None = None,
    ) -> None:
        super().__init__(optimizer)
        self._default, self._by_selector = sparsity, dict(targets or {})
        if not all(0 <= x < 1 for x in (sparsity, *self._by_selector.values())):
            raise ValueError(f"A sparsity must be from 0 up to 1; got {sparsity} and {targets}.")
        if not 0 <= first_step <= last_step or every < 1:
            raise ValueError("Pruning needs 0 <= first_step <= last_step, and every >= 1.")
        self._first, self._last, self._every = first_step, last_step, every
        # Set by `bound_to`, for each array: its target, and its number of ensemble axes.
        self._targets: list[float] | None = None
        self._n_member_axes: list[int] = []

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound, values = super().bound_to(arrays), list(self._by_selector.values())
        owners = arrays.first_to_pick(list(self._by_selector))
        bound._targets = [self._default if i is None else values[i] for i in owners]
        bound._n_member_axes = arrays.n_ensemble_axes()
        return bound

    def _targets_of(self, weights: list[Array]) -> list[float]:
        """Returns each array's target sparsity, which is 0 for a vector or an ensemble of them."""
        if self._targets is None and self._by_selector:
            raise ValueError(
                "`targets` needs the model's paths. Use it in a `Loop` or a `Trainer`."
            )
        targets = self._targets or [self._default] * len(weights)
        n_ensemble_axes = self._n_member_axes or [0] * len(weights)
        return [
            target if len(w.shape) - n_axes > 1 else 0.0
            for target, w, n_axes in zip(targets, weights, n_ensemble_axes, strict=True)
        ]

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        targets = self._targets_of(weights)
        inner_slots, _ = self._inner.tree_init(weights)
        return [
            {"inner": inner, MASK: np.ones(w.shape, bool) if target else ()}
            for w, target, inner in zip(weights, targets, inner_slots, strict=True)
        ]

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        targets, masks = self._targets_of(weights), [each[MASK] for each in slots]
        grads = [
            np.where(mask, g, 0) if target else g
            for g, mask, target in zip(grads, masks, targets, strict=True)
        ]
        inner = [each["inner"] for each in slots]
        weights, inner, metrics = inner_update(self._inner, step, grads, weights, inner, params)
        weights, share = list(weights), self._share_of_the_target(step)
        n_zeros, n_prunable = 0.0, 0
        for i, target in enumerate(targets):
            if not target:
                continue
            size = math.prod(weights[i].shape)
            masks[i] = _updated_mask(masks[i], weights[i], np.round(share * (target * size)))
            weights[i] = np.where(masks[i], weights[i], 0)
            n_zeros = n_zeros + np.sum((~masks[i]).astype(np.float32))
            n_prunable += size
        slots = [{"inner": s, MASK: mask} for s, mask in zip(inner, masks, strict=True)]
        return weights, slots, {**metrics, "sparsity": np.asarray(n_zeros / float(n_prunable or 1))}

    def _share_of_the_target(self, step: Array) -> Array:
        """Computes `1 - (1 - p)**3`, with the progress `p` at the masks' latest update."""
        last_mask_update = np.maximum(step - self._first, 0) // self._every * self._every
        progress = np.asarray(last_mask_update).astype(np.float32) / max(
            self._last - self._first, 1
        )
        return np.where(step >= self._last, 1.0, 1 - (1 - progress) ** 3)


def _updated_mask(mask: Array, weights: Array, n_zeros: Array) -> Array:
    """Returns a mask that prunes at least `n_zeros` weights: those it did, then the smallest.

    It sorts whenever the mask has too few zeros, instead of at fixed steps. So it also catches up
    on an update that fell on a step of another task.
    """
    n_zeros = n_zeros.astype(np.int32)

    def keep_the_largest() -> Array:
        magnitudes = np.ravel(np.where(mask, np.abs(weights), -1))
        ranks = np.argsort(np.argsort(magnitudes))
        return np.reshape(ranks >= n_zeros, mask.shape)

    n_pruned = np.sum((~mask).astype(np.int32))
    return fastmath.cond(n_pruned < n_zeros, keep_the_largest, lambda: mask)
