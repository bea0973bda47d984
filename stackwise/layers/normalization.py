"""Layers that normalise their input."""

from collections.abc import Sequence

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.collectives import BATCH, pmean, summed_over_devices
from stackwise.fastmath.types import Array
from stackwise.validation import require_size

__all__ = ["BatchNorm", "FilterResponseNorm", "LayerNorm", "LayerScale", "RMSNorm"]


@configurable("trax.layers")
class BatchNorm(Layer):
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over `axis`.

    Training uses the batch's statistics, and moves running ones by `1 - momentum` towards them.
    Other modes use the running ones, as does training after `freeze(..., statistics=True)`.
    The weights are `(bias, scale)`, each `()` if `center` or
    `scale` turns it off. The state is `(running mean, running variance, number of batches)`.

    By default the statistics cover the whole batch, or with `parallelism='per_device'` each
    device's rows. `n_groups` instead splits the whole batch into that many equal groups, each with
    its own statistics, however many devices there are: 1 shares them among all devices, and 2
    within each half of the devices.
    """

    traits = STOCK.replace(state="fixed", has_running_statistics=True)

    def __init__(
        self,
        axis: int | Sequence[int] = (0, 1, 2),
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        momentum: float = 0.999,
        mode: Mode = "train",
        *,
        n_groups: int | None = None,
    ) -> None:
        super().__init__()
        self._axes = (axis,) if isinstance(axis, int) else tuple(axis)
        self._epsilon, self._momentum = epsilon, momentum
        self._center, self._scale = center, scale
        self._n_groups = None if n_groups is None else require_size("n_groups", n_groups)
        self.mode = checked_mode(mode)

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        return ("bias", "scale") if self._center else ("scale",)

    def forward(self, x: Array) -> Array:
        bias, scale = self.weights
        running_mean, running_variance, n_batches = self.state
        if self.mode == "train" and not self.own_state.is_frozen:
            mean, variance = self._statistics(x)
            self.state = (
                self._updated_average(running_mean, mean),
                self._updated_average(running_variance, variance),
                n_batches + 1,
            )
        else:
            mean, variance = running_mean, running_variance
        y = (x - mean) / np.sqrt(variance + self._epsilon)
        y = y * np.reshape(scale, running_mean.shape) if self._scale else y
        return y + np.reshape(bias, running_mean.shape) if self._center else y

    def _updated_average(self, running: Array, new: Array) -> Array:
        new = new if self._n_groups is None else np.mean(new, axis=0, keepdims=True)
        return self._momentum * running + (1 - self._momentum) * new

    def _statistics(self, x: Array) -> tuple[Array, Array]:
        if self._n_groups is None:
            return np.mean(x, self._axes, keepdims=True), np.var(x, self._axes, keepdims=True)
        mean = _mean_in_groups(x, self._axes, self._n_groups)
        return mean, _mean_in_groups((x - mean) ** 2, self._axes, self._n_groups)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        shape = input_signature.shape
        if not all(-len(shape) <= axis < len(shape) for axis in self._axes):
            raise ValueError(
                f"axis={self._axes} does not suit inputs with {len(shape)} axes. Name every axis "
                f"but that of the features: axis={tuple(range(len(shape) - 1))}."
            )
        reduced = {axis % len(shape) for axis in self._axes}
        features = [size for axis, size in enumerate(shape) if axis not in reduced]
        self.weights = (
            np.zeros(features, np.float32) if self._center else (),
            np.ones(features, np.float32) if self._scale else (),
        )
        kept = [1 if axis in reduced else size for axis, size in enumerate(shape)]
        self.state = (np.zeros(kept, np.float32), np.ones(kept, np.float32), np.zeros((), np.int32))


def _mean_in_groups(x: Array, axes: tuple[int, ...], n_groups: int) -> Array:
    """Gives each row the mean over `axes` of its group, which may span several devices."""
    n_rows, n_devices = x.shape[0], summed_over_devices(1)
    groups_per_device = max(n_groups // n_devices, 1)
    devices_per_group = max(n_devices // n_groups, 1)
    fits_the_devices = groups_per_device * n_devices == n_groups * devices_per_group
    reduces_the_batch_axis = 0 in axes or -len(x.shape) in axes
    if not fits_the_devices or n_rows % groups_per_device or not reduces_the_batch_axis:
        raise ValueError(
            f"n_groups={n_groups} cannot divide {n_devices} device(s) with {n_rows} rows each into "
            "equal parts, or `axis` lacks 0. Change one of them."
        )
    other_axes = tuple(axis for axis in axes if axis % len(x.shape) != 0)
    by_row = np.mean(x, other_axes, keepdims=True)
    means = np.mean(np.reshape(by_row, (groups_per_device, -1, *by_row.shape[1:])), axis=1)
    if devices_per_group > 1:
        starts = range(0, n_devices, devices_per_group)
        groups = [list(range(start, start + devices_per_group)) for start in starts]
        means = pmean(means, BATCH, axis_index_groups=groups)
    return np.repeat(means, n_rows // groups_per_device, axis=0)


@configurable("trax.layers")
class LayerNorm(Layer):
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    Without `center`, the mean and the bias are taken to be 0. The weights are `(scale, bias)`.
    """

    traits = STOCK
    weight_names = ("scale", "bias")

    def __init__(self, center: bool = True, epsilon: float = 1e-6) -> None:
        super().__init__()
        self._center, self._epsilon = center, epsilon

    def forward(self, x: Array) -> Array:
        scale, bias = self.weights
        return kernels.layer_norm(x, scale, bias, self._epsilon, self._center)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        depth = input_signature.shape[-1]
        self.weights = (np.ones(depth, np.float32), np.zeros(depth, np.float32))


@configurable("trax.layers")
class RMSNorm(Layer):
    """Computes `x / sqrt(mean(x**2) + epsilon) * scale` over the last axis, and learns `scale`."""

    traits = STOCK
    weight_names = ("scale",)

    def __init__(self, epsilon: float = 1e-6) -> None:
        super().__init__()
        self._epsilon = epsilon

    def forward(self, x: Array) -> Array:
        bias, center = None, False
        return kernels.layer_norm(x, self.weights, bias, self._epsilon, center)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = np.ones(input_signature.shape[-1], np.float32)


@configurable("trax.layers")
class FilterResponseNorm(Layer):
    """Computes `x / sqrt(mean(x**2) + epsilon) * scale + bias` on `[batch, ..., channels]`.

    The mean is over the axes in between, so examples do not affect each other and `mode` is
    ignored. `epsilon` is `init_epsilon`, plus, with `learn_epsilon`, the magnitude of a weight that
    starts at `init_learnt_epsilon`. The weights are `(scale, bias, (that weight,) or ())`.
    """

    traits = STOCK
    weight_names = ("scale", "bias", "epsilon")

    def __init__(
        self,
        mode: Mode | None = None,
        learn_epsilon: bool = False,
        init_epsilon: float = 1e-6,
        init_learnt_epsilon: float = 1e-4,
    ) -> None:
        super().__init__()
        self._epsilon = init_epsilon
        self._initial_learnt = (init_learnt_epsilon,) if learn_epsilon else ()
        self.mode = mode

    def forward(self, x: Array) -> Array:
        scale, bias, learnt = self.weights
        epsilon = self._epsilon + sum(np.abs(value) for value in learnt)
        mean_square = np.mean(x * x, axis=tuple(range(1, len(x.shape) - 1)), keepdims=True)
        return x / np.sqrt(mean_square + epsilon) * scale + bias

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        depth = input_signature.shape[-1]
        learnt = tuple(np.asarray(value, np.float32) for value in self._initial_learnt)
        self.weights = (np.ones(depth, np.float32), np.zeros(depth, np.float32), learnt)


@configurable("trax.layers")
class LayerScale(Layer):
    """Computes `x * scale`, and learns `scale`: one number per feature, which starts as 1."""

    traits = STOCK
    weight_names = ("scale",)

    def forward(self, x: Array) -> Array:
        return x * self.weights

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = np.ones(input_signature.shape[-1], np.float32)
