"""Gradient descent with momentum."""

from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.optimizers.base import PER_ARRAY, Optimizer, Params

__all__ = ["Momentum"]


@configurable("trax.optimizers")
class Momentum(Optimizer):
    """Keeps a velocity `v = mass * v + g`, and steps along it.

    The step is `w = (1 - weight_decay_rate) * w - learning_rate * u`, where `u` is `mass * v + g`
    with `nesterov`, and otherwise `v`.
    """

    traits = PER_ARRAY

    def __init__(
        self,
        learning_rate: float = 0.01,
        mass: float = 0.9,
        weight_decay_rate: float = 1e-5,
        nesterov: bool = True,
        *,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate, clip_grad_norm, mass=mass, weight_decay_rate=weight_decay_rate
        )
        self._nesterov = nesterov

    def init(self, weights: Array) -> Array:
        return np.zeros_like(weights)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Array, opt_params: Params
    ) -> tuple[Array, Array]:
        velocity = opt_params["mass"] * slots + grads
        direction = opt_params["mass"] * velocity + grads if self._nesterov else velocity
        decayed = (1 - opt_params["weight_decay_rate"]) * weights
        return decayed - opt_params["learning_rate"] * direction, velocity
