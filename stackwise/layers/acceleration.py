"""Compiling a layer, and moving arrays to and between devices."""

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import current_binding
from stackwise.base.compiled.cache import compiled_call
from stackwise.base.initialising import init_sublayer
from stackwise.base.traits import STOCK
from stackwise.combinators.wrappers import Wrapper
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Axes, Function, Key, Tree

__all__ = [
    "Accelerate",
    "for_n_devices",
    "jit_forward",
    "mean_or_pmean",
    "on_accelerator",
    "on_cpu",
    "reshape_by_device",
]


@configurable("trax.layers")
class Accelerate(Wrapper):
    """Runs `layer` compiled. Its weights, state and checkpoints are the layer's.

    With `n_devices` above 1, each batch whose size is a multiple of that number is divided among
    the devices, and the results are the same as on one device. The default is one device.
    """

    traits = STOCK.replace(is_transparent=True)

    def __init__(self, layer: Layer, n_devices: int | None = None) -> None:
        super().__init__(layer)
        self._n_devices = n_devices or 1
        if self._n_devices != 1 and not 1 < self._n_devices <= fastmath.local_device_count():
            raise ArgumentError(
                f"n_devices must lie between 1 and {fastmath.local_device_count()}, the number of "
                f"devices on the {fastmath.backend_name()!r} backend; got {n_devices}."
            )

    def forward(self, inputs: Tree) -> Tree:
        layer, binding = self.sublayer, current_binding()
        # While shapes are inferred, layers may return zeros, which must not get into the cache.
        if active().current_trace() is not None or (binding and binding.signatures is not None):
            return layer(inputs, rng=self.rng)
        arrays = layer.weights, layer.state, self.rng
        if self._n_devices > 1:
            inputs = active().spread(inputs, self._n_devices, split=True)
            arrays = active().spread(arrays, self._n_devices, split=False)
        outputs, layer.state = compiled_call(layer, inputs, *arrays)
        return outputs

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, input_signature)

    def replicate_weights(self, weights: Tree) -> None:
        """Assigns the weights."""
        self.weights = weights

    def replicate_state(self, state: Tree) -> None:
        """Assigns the state."""
        self.state = state


def jit_forward(forward: Function, n_devices: int, do_mean: bool = True) -> Function:
    """Compiles `forward(x, weights, state, rng) -> (outputs, state)`.

    On several devices, each gets its part of the batch and its own key, and they bind the axis
    'batch'. Weights and state then have a first axis of devices, as from `for_n_devices`. Outputs
    are joined along the batch axis, and with `do_mean` are averaged along it.
    """
    if n_devices <= 1:
        return fastmath.jit(forward)
    on_each_device = fastmath.pmap(forward, axis_name="batch")

    def join(y: Array) -> Array:
        y = np.concatenate(y) if y.ndim > 1 else y
        return np.mean(y, axis=0) if do_mean else y

    def on_all_devices(x: Tree, weights: Tree, state: Tree, rng: Key) -> tuple[Tree, Tree]:
        keys = fastmath.random.split(rng, n_devices)
        outputs, state = on_each_device(reshape_by_device(x, n_devices), weights, state, keys)
        return fastmath.nested_map(join, outputs), state

    return on_all_devices


def mean_or_pmean(n_devices: int, x: Array, axis: Axes = None) -> Array:
    """Returns the mean of `x` along `axis`. As in Trax, `n_devices` makes no difference."""
    return np.mean(x, axis=axis)


def reshape_by_device(x: Tree, n_devices: int, pure_np: bool = False) -> Tree:
    """Reshapes each `[batch, ...]` to `[n_devices, batch / n_devices, ...]`.

    With `pure_np`, the results are NumPy's arrays and not the backend's.
    """

    def reshape(array: Array) -> Array:
        shape = np.shape(array)
        if not shape or shape[0] % n_devices:
            raise ValueError(
                f"Cannot divide {shapes.describe(array)} among {n_devices} devices. Give it a "
                f"first axis whose size is a multiple of {n_devices}."
            )
        array = numpy.asarray(array) if pure_np else np.asarray(array)
        return array.reshape((n_devices, shape[0] // n_devices, *shape[1:]))

    return fastmath.nested_map(reshape, x)


def for_n_devices(x: Tree, n_devices: int) -> Tree:
    """Repeats each array along a new first axis, once per device, if there are several."""
    if n_devices <= 1:
        return x
    return fastmath.nested_map(lambda a: np.broadcast_to(a, (n_devices, *np.shape(a))), x)


def on_cpu(x: Tree) -> Tree:
    """Moves arrays to the host's memory."""
    return active().move(x, to_cpu=True)


def on_accelerator(x: Tree) -> Tree:
    """Moves arrays to the first accelerator, or to the host's memory if there is none."""
    return active().move(x, to_cpu=False)
