"""Adafactor (Shazeer and Stern, 2018)."""

import ml_dtypes

from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import PER_ARRAY, Optimizer, Params

__all__ = ["Adafactor"]


@configurable("trax.optimizers")
class Adafactor(Optimizer):
    """Like Adam, in far less memory: for a matrix it keeps only row and column means of `g**2`.

    With `d = 1 - (step + 1)**-decay_rate`, and `rms` the root mean square over one array:

        v = d * v + (1 - d) * g**2           factored: v is about rows * columns / mean(rows)
        u = g / sqrt(v + epsilon1)
        u = u / max(1, rms(u) / clipping_threshold)                  if do_clipping
        u = learning_rate * u
        u = max(rms(w), epsilon2) * u                                if multiply_by_parameter_scale
        u = m = beta1 * m + (1 - beta1) * u                          if do_momentum
        w = (1 - decay) * w - u

    `decay` is `weight_decay_rate`, which fades linearly to 0 over `weight_decay_n_steps` steps, or
    never if that is 0. With `factored`, arrays of two or more axes are factored over the last two.
    The slots are `(rows, columns)` or `(v,)`, followed by `m` if there is momentum;
    `momentum_in_bfloat16` halves its memory.
    """

    traits = PER_ARRAY

    def __init__(
        self,
        learning_rate: float = 0.05,
        factored: bool = True,
        multiply_by_parameter_scale: bool = True,
        do_clipping: bool = True,
        do_momentum: bool = False,
        momentum_in_bfloat16: bool = False,
        beta1: float | None = 0.0,
        decay_rate: float = 0.8,
        clipping_threshold: float | None = 1.0,
        weight_decay_rate: float = 1e-5,
        weight_decay_n_steps: int = 0,
        epsilon1: float = 1e-16,
        epsilon2: float = 1e-3,
        *,
        clip_grad_norm: float | None = None,
    ) -> None:
        # A setting of a part that is switched off may be None.
        if beta1 is None and not do_momentum:
            beta1 = 0.0
        if clipping_threshold is None and not do_clipping:
            clipping_threshold = 1.0
        super().__init__(
            learning_rate,
            clip_grad_norm,
            beta1=beta1,
            decay_rate=decay_rate,
            clipping_threshold=clipping_threshold,
            weight_decay_rate=weight_decay_rate,
            weight_decay_n_steps=weight_decay_n_steps,
            epsilon1=epsilon1,
            epsilon2=epsilon2,
        )
        self._factored = factored
        self._multiply_by_parameter_scale = multiply_by_parameter_scale
        self._do_clipping = do_clipping
        self._do_momentum = do_momentum
        self._momentum_in_bfloat16 = momentum_in_bfloat16

    def init(self, weights: Array) -> Tree:
        shape = weights.shape
        if self._is_factored(weights):
            rows_shape, columns_shape = shape[:-1], shape[:-2] + shape[-1:]
            slots = [np.zeros(rows_shape, weights.dtype), np.zeros(columns_shape, weights.dtype)]
        else:
            slots = [np.zeros(shape, weights.dtype)]
        if self._do_momentum:
            dtype = ml_dtypes.bfloat16 if self._momentum_in_bfloat16 else weights.dtype
            slots.append(np.zeros(shape, dtype))
        return tuple(slots)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        step = np.asarray(step).astype(np.float32)
        update, new_slots = self._normalise(grads, slots, step, opt_params)
        if self._do_clipping:
            update = update / np.maximum(1.0, _rms(update) / opt_params["clipping_threshold"])
        update = update * opt_params["learning_rate"]
        if self._multiply_by_parameter_scale:
            update = update * np.maximum(_rms(weights), opt_params["epsilon2"])
        if self._do_momentum:
            momentum, beta1 = slots[-1], opt_params["beta1"]
            update = beta1 * momentum.astype(update.dtype) + (1 - beta1) * update
            new_slots += (update.astype(momentum.dtype),)
        return (1 - _weight_decay(step, opt_params)) * weights - update, new_slots

    def _normalise(self, g: Array, slots: Tree, step: Array, params: Params) -> tuple[Array, Tree]:
        """Returns `g / sqrt(v + epsilon1)`, and the new slots that hold the second moment `v`."""
        decay, epsilon = 1 - (step + 1) ** -params["decay_rate"], params["epsilon1"]
        if not self._is_factored(g):
            v = decay * slots[0] + (1 - decay) * g**2
            return g / np.sqrt(v + epsilon), (v,)
        rows = decay * slots[0] + (1 - decay) * np.mean(g**2, axis=-1)
        columns = decay * slots[1] + (1 - decay) * np.mean(g**2, axis=-2)
        row_factors = np.sqrt(np.mean(rows, axis=-1, keepdims=True) / (rows + epsilon))
        column_factors = 1 / np.sqrt(columns + epsilon)
        return g * row_factors[..., :, None] * column_factors[..., None, :], (rows, columns)

    def _is_factored(self, weights: Array) -> bool:
        return self._factored and len(weights.shape) >= 2


def _rms(x: Array) -> Array:
    return np.sqrt(np.mean(x**2))


def _weight_decay(step: Array, params: Params) -> Array:
    """Returns the step's decay: `weight_decay_rate`, fading to 0 over `weight_decay_n_steps`."""
    n_steps = np.asarray(params["weight_decay_n_steps"]).astype(np.float32)
    remaining = np.maximum(n_steps - step, 0.0) / np.maximum(n_steps, 1.0)
    return params["weight_decay_rate"] * np.where(n_steps < 1, 1.0, remaining)
