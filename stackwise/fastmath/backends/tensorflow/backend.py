"""The `tensorflow-numpy` backend's class, which gathers the functions of the files beside it."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, NoReturn

import tensorflow as tf

from stackwise.fastmath.backends.protocol import Collective, Operations
from stackwise.fastmath.backends.tensorflow import (
    control_flow,
    gradients,
    indexing,
    numpy,
    random,
    special,
    tracing,
    windows,
)
from stackwise.fastmath.backends.tensorflow.conversion import as_tensor, as_tensors
from stackwise.fastmath.backends.tensorflow.tensors import extend_tensors
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Array, Device, Function, Tree


class TensorFlowBackend(Operations):
    """Compiles with `tf.function` and differentiates with `tf.GradientTape`, on one device."""

    name = "tensorflow-numpy"
    numpy: ModuleType = numpy
    special: ModuleType = special

    def __init__(self) -> None:
        extend_tensors()

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        values, indices = tf.math.top_k(as_tensor(x), k)
        return values, indices

    index_apply = staticmethod(indexing.index_apply)
    dynamic_slice = staticmethod(indexing.dynamic_slice)
    dynamic_update_slice = staticmethod(indexing.dynamic_update_slice)

    conv = staticmethod(windows.conv)
    pool = staticmethod(windows.pool)

    make_key = staticmethod(random.make_key)
    split = staticmethod(random.split)
    fold_in = staticmethod(random.fold_in)
    raw_key = staticmethod(random.raw_key)
    uniform = staticmethod(random.uniform)
    randint = staticmethod(random.randint)
    normal = staticmethod(random.normal)
    truncated_normal = staticmethod(random.truncated_normal)

    cond = staticmethod(control_flow.cond)
    scan = staticmethod(control_flow.scan)
    fori_loop = staticmethod(control_flow.fori_loop)
    while_loop = staticmethod(control_flow.while_loop)
    vmap = staticmethod(control_flow.vmap)

    def jit(self, f: Function, **options: Any) -> Function:
        return tracing.jit(f, **options)

    abstract_eval = staticmethod(tracing.abstract_eval)
    current_trace = staticmethod(tracing.current_trace)

    def is_traced(self, x: Array) -> bool:
        return bool(tf.is_symbolic_tensor(x))

    remat = staticmethod(gradients.remat)
    value_and_grad = staticmethod(gradients.value_and_grad)
    vjp = staticmethod(gradients.vjp)
    custom_vjp = staticmethod(gradients.custom_vjp)
    stop_gradient = staticmethod(gradients.stop_gradient)

    def pmap(self, f: Function, axis_name: Hashable, **options: Any) -> Function:
        _refuse_several_devices("pmap")

    def collective(self, name: Collective, *args: Any, **options: Any) -> Tree:
        _refuse_several_devices(name)

    def axis_is_bound(self, axis_name: Hashable) -> bool:
        return False

    def default_device(self) -> Device:
        return "gpu" if tf.config.list_logical_devices("GPU") else "cpu"

    def device_count(self, local: bool) -> int:
        return 1

    def move(self, x: Tree, to_cpu: bool) -> Tree:
        with tf.device("GPU:0" if self.default_device() == "gpu" and not to_cpu else "CPU:0"):
            return nested_map(tf.identity, as_tensors(x))

    def spread(self, x: Tree, n_devices: int, split: bool) -> Tree:
        return x

    def is_ready(self, x: Array) -> bool:
        return True


def _refuse_several_devices(name: str) -> NoReturn:
    raise NotImplementedError(
        f"The 'tensorflow-numpy' backend runs on one device, and has no {name}. Use the 'jax' "
        "backend."
    )
