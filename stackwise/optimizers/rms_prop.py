"""RMSProp."""

from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.optimizers.base import PER_ARRAY, Optimizer, Params

__all__ = ["RMSProp"]


@configurable("trax.optimizers")
class RMSProp(Optimizer):
    """Divides each gradient by its running root mean square.

    It keeps `v = gamma * v + (1 - gamma) * g**2`, which starts at 1, and steps by
    `w -= learning_rate * g / (sqrt(v) + eps)`.
    """

    traits = PER_ARRAY

    def __init__(
        self,
        learning_rate: float = 0.001,
        gamma: float = 0.9,
        eps: float = 1e-8,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_grad_norm, gamma=gamma, eps=eps)

    def init(self, weights: Array) -> Array:
        return np.ones_like(weights)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Array, opt_params: Params
    ) -> tuple[Array, Array]:
        v = opt_params["gamma"] * slots + (1 - opt_params["gamma"]) * grads**2
        return weights - opt_params["learning_rate"] * grads / (np.sqrt(v) + opt_params["eps"]), v
