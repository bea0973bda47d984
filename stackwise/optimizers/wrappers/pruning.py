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
from stackwise.optimizers.wrappers.base import AnyOptimizer, Update, Wrapper


@configurable("trax.optimizers")
class Prune(Wrapper):
    """Zeroes more and more of the smallest weights in each matrix or kernel, for good.

    The share of zeros is `target * (1 - (1 - p)**3)`, where `p` goes from 0 at `first_step` to 1
    at `last_step`. Vectors, such as biases, are left whole. The metric `train/sparsity` is that
    share among the arrays whose target is not 0.

    Args:
        optimizer: What trains the remaining weights.
        sparsity: The target, from 0 up to 1.
        first_step: When pruning begins.
        last_step: When it reaches the target.
        every: The number of steps between renewals of the masks.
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
        self._targets: list[float] | None = None
        self._n_member_axes: list[int] = []

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound, values = super().bound_to(arrays), list(self._by_selector.values())
        owners = arrays.first_to_pick(list(self._by_selector))
        bound._targets = [self._default if i is None else values[i] for i in owners]
        bound._n_member_axes = arrays.n_ensemble_axes()
        return bound

    def _targets_of(self, weights: list[Array]) -> list[float]:
        if self._targets is None and self._by_selector:
            raise ValueError(
                "`targets` needs the model's paths. Use it in a `Loop` or a `Trainer`."
            )
        targets = self._targets or [self._default] * len(weights)
        each = zip(targets, weights, self._n_member_axes or [0] * len(weights), strict=True)
        return [target if len(w.shape) - n > 1 else 0.0 for target, w, n in each]

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        each = zip(
            weights, self._targets_of(weights), self._inner.tree_init(weights)[0], strict=True
        )
        return [{"inner": s, MASK: np.ones(w.shape, bool) if x else ()} for w, x, s in each]

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        targets, masks = self._targets_of(weights), [each[MASK] for each in slots]
        grads = [
            np.where(m, g, 0) if x else g for g, m, x in zip(grads, masks, targets, strict=True)
        ]
        inner = [each["inner"] for each in slots]
        weights, inner, metrics = self._inner.tree_update(
            step, grads, weights, inner, params, False
        )
        weights, share, n_zeros, size = list(weights), self._share_of_the_target(step), 0.0, 0
        for i in (i for i, target in enumerate(targets) if target):
            n = math.prod(weights[i].shape)
            masks[i] = _renewed(masks[i], weights[i], np.round(share * (targets[i] * n)))
            weights[i] = np.where(masks[i], weights[i], 0)
            n_zeros, size = n_zeros + np.sum((~masks[i]).astype(np.float32)), size + n
        slots = [{"inner": s, MASK: mask} for s, mask in zip(inner, masks, strict=True)]
        return weights, slots, {**metrics, "sparsity": np.asarray(n_zeros / float(size or 1))}

    def _share_of_the_target(self, step: Array) -> Array:
        renewal = np.maximum(step - self._first, 0) // self._every * self._every
        progress = np.asarray(renewal).astype(np.float32) / max(self._last - self._first, 1)
        return np.where(step >= self._last, 1.0, 1 - (1 - progress) ** 3)


def _renewed(mask: Array, weights: Array, n_zeros: Array) -> Array:
    """Sorts only if the mask is behind, so it also catches up on steps that other tasks took."""
    n_zeros = n_zeros.astype(np.int32)

    def of_the_largest() -> Array:
        sizes = np.ravel(np.where(mask, np.abs(weights), -1))
        return np.reshape(np.argsort(np.argsort(sizes)) >= n_zeros, mask.shape)

    return fastmath.cond(np.sum((~mask).astype(np.int32)) < n_zeros, of_the_largest, lambda: mask)
