"""Adam with Trax's weight decay, and AdamW with the usual one."""

import copy
from collections.abc import Sequence
from typing import Self

from stackwise.base.paths import Selector
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import PER_ARRAY, Optimizer, Params

__all__ = ["Adam", "AdamW"]


@configurable("trax.optimizers")
class Adam(Optimizer):
    """Steps by the gradient's running mean, divided by its running root mean square.

    With `t = step + 1`, which is 2 on the first step of a `Loop`:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        u = m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)
        w = (1 - weight_decay_rate) * w - learning_rate * u

    The decay does not depend on the learning rate. The slots are `(m, v)`.
    """

    traits = PER_ARRAY

    def __init__(
        self,
        learning_rate: float = 1e-4,
        weight_decay_rate: float = 1e-5,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-5,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            clip_grad_norm,
            weight_decay_rate=weight_decay_rate,
            b1=b1,
            b2=b2,
            eps=eps,
        )

    def init(self, weights: Array) -> Tree:
        return np.zeros_like(weights), np.zeros_like(weights)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        (m, v), rates = slots, _rates(opt_params, "weight_decay_rate")
        weights, m, v = kernels.adam(grads, weights, m, v, step + 1, rates, scales_decay=False)
        return weights, (m, v)


@configurable("trax.optimizers")
class AdamW(Optimizer):
    """Adam with decoupled weight decay: `w -= learning_rate * (u + weight_decay * w)`.

    `u` is that of `Adam`, with `t` counting this optimizer's own updates from 1, however the caller
    numbers its steps. The defaults are PyTorch's. The slots are `(m, v, t)`. `no_decay` picks
    layers or arrays that do not decay, such as `('*/bias', '*/scale')`.
    """

    traits = PER_ARRAY
    _no_decay: Selector | None = None
    _are_spared: list[bool] | None = None  # For each array; set by `bound_to`.

    def __init__(
        self,
        learning_rate: float = 1e-3,
        *,
        weight_decay: float = 0.01,
        no_decay: Selector | None = None,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate, clip_grad_norm, weight_decay=weight_decay, b1=b1, b2=b2, eps=eps
        )
        self._no_decay = no_decay

    def init(self, weights: Array) -> Tree:
        return np.zeros_like(weights), np.zeros_like(weights), np.zeros((), np.int32)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        (m, v, t), rates = slots, _rates(opt_params, "weight_decay")
        weights, m, v = kernels.adam(grads, weights, m, v, t + 1, rates, scales_decay=True)
        return weights, (m, v, t + 1)

    def bound_to(self, arrays: WeightArrays) -> Self:
        if self._no_decay is None:
            return self
        bound = copy.copy(self)
        bound._are_spared = [x is not None for x in arrays.first_to_pick([self._no_decay])]
        return bound

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        name = type(self).__name__
        return [f"{name}(no decay)" if is_spared else name for is_spared in self._spared(weights)]

    def _params_by_array(self, weights: Sequence[Array], opt_params: Params) -> list[Params]:
        return [
            opt_params | {"weight_decay": np.zeros((), np.float32)} if is_spared else opt_params
            for is_spared in self._spared(weights)
        ]

    def _spared(self, weights: Sequence[Array]) -> list[bool]:
        if self._no_decay is not None and self._are_spared is None:
            raise ValueError(
                "`no_decay` needs the model's paths. Use it in a `Loop` or a `Trainer`."
            )
        return self._are_spared or [False] * len(weights)


def _rates(params: Params, decay: str) -> kernels.AdamRates:
    return kernels.AdamRates(*(params[x] for x in ("learning_rate", "b1", "b2", "eps", decay)))
