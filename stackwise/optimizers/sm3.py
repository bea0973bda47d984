"""SM3 (Anil, Gupta, Koren and Singer, 2019)."""

import enum
import functools

from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import PER_ARRAY, Optimizer, Params, l2_norm

__all__ = ["SM3", "MomentumType"]


class MomentumType(enum.IntEnum):
    """How `SM3` turns its update `u` into a step."""

    EMA = 1  # m = momentum * m + (1 - momentum) * u; the step is m.
    HEAVY_BALL = 2  # m = momentum * m + u; the step is m.
    NESTEROV = 3  # m = momentum * m + u; the step is momentum * m + u.


@configurable("trax.optimizers")
class SM3(Optimizer):
    """Like Adagrad, in far less memory: it keeps one accumulator per index of each axis.

    An element's `v` is the least of its accumulators plus `g**2`, and each accumulator becomes the
    greatest `v` that it covers. The update is `u = g / sqrt(v) + weight_decay * w`, which passes
    through momentum and is multiplied by the learning rate.

    With `second_moment_averaging` below 1, `g / sqrt(v)` keeps its length but takes its direction
    from a second set of accumulators, which are moving averages. The slots are
    `(momentum, accumulators for the direction, accumulators for the length)`, with `()` for
    those not in use.
    """

    traits = PER_ARRAY

    def __init__(
        self,
        learning_rate: float = 0.01,
        momentum: float = 0.9,
        second_moment_averaging: float = 1.0,
        weight_decay: float = 0.0,
        momentum_type: MomentumType = MomentumType.EMA,
        *,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            clip_grad_norm,
            momentum=momentum,
            second_moment_averaging=second_moment_averaging,
            weight_decay=weight_decay,
        )
        self._has_momentum = momentum > 0
        self._is_averaged = second_moment_averaging != 1
        self._momentum_type = MomentumType(momentum_type)

    def init(self, weights: Array) -> Tree:
        shape = weights.shape or (1,)  # A scalar counts as a vector of one element.
        accumulators = tuple(np.zeros(size, weights.dtype) for size in shape)
        momentum = np.zeros_like(weights) if self._has_momentum else ()
        return momentum, accumulators, accumulators if self._is_averaged else ()

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        momentum, for_direction, for_length = slots
        if self._is_averaged:
            decay = opt_params["second_moment_averaging"]
            update, for_direction = _precondition(grads, for_direction, decay, 1 - decay)
            plain_update, for_length = _precondition(grads, for_length, 1.0, 1.0)
            update = update * l2_norm(plain_update) / (l2_norm(update) + 1e-16)
        else:
            update, for_direction = _precondition(grads, for_direction, 1.0, 1.0)
        update = update + opt_params["weight_decay"] * weights

        if self._has_momentum:
            beta, kind = opt_params["momentum"], self._momentum_type
            update_weight = 1 - beta if kind is MomentumType.EMA else 1
            momentum = beta * momentum + update_weight * update
            update = beta * momentum + update if kind is MomentumType.NESTEROV else momentum
        new_slots = (momentum, for_direction, for_length)
        return weights - opt_params["learning_rate"] * update, new_slots


def _precondition(
    grads: Array, accumulators: Tree, old_weight: Array, new_weight: Array
) -> tuple[Array, Tree]:
    """Returns `g / sqrt(v)`, which is 0 where `v` is, and the new accumulators.

    For each element, `v = old_weight * (the least of its accumulators) + new_weight * g**2`.
    """
    g = np.atleast_1d(grads)
    axes = range(len(g.shape))
    other_axes = [tuple(other for other in axes if other != axis) for axis in axes]
    pairs = zip(accumulators, other_axes, strict=True)
    broadcastable = (np.expand_dims(accumulator, rest) for accumulator, rest in pairs)
    v = old_weight * functools.reduce(np.minimum, broadcastable) + new_weight * g**2
    update = g / np.sqrt(np.where(v > 0, v, np.inf))
    return np.reshape(update, grads.shape), tuple(np.max(v, axis=rest) for rest in other_axes)
