"""The `jax` backend."""

import functools
import math
import string
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.interpreters.ad import JVPTracer

from stackwise import shapes
from stackwise.fastmath.backends.jax import sharding as jax_sharding
from stackwise.fastmath.backends.protocol import Collective, IndexOperation, Operations, Pooling
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import (
    Array,
    Device,
    DType,
    Function,
    Index,
    Key,
    Pairs,
    Shape,
    Transformation,
    Tree,
)


def _uncached(f: Function) -> Function:
    """Hides `f` from JAX's trace cache, which would replay the weights that `f` read last time."""
    return lambda *args, **kwargs: f(*args, **kwargs)


# About a millisecond of work. Beyond it, the overhead that a loop saves is negligible.
_MAX_COST_IN_A_LOOP = 2**23


def _estimated_cost(jaxpr: jax.extend.core.Jaxpr) -> float:
    """Counts the numbers that a program writes, as a rough measure of its time inside a loop."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "conv_general_dilated":  # Inside loops, XLA's are far slower.
            return math.inf
        if equation.primitive.name == "pure_callback":  # It would see the host as it is later.
            return math.inf
        body_cost = sum(map(_estimated_cost, jax.extend.core.jaxprs_in_params(equation.params)))
        n_iterations = equation.params.get("length", 1)
        output_size = sum(math.prod(getattr(y.aval, "shape", ())) for y in equation.outvars)
        total += (body_cost * n_iterations) or output_size  # Most operations have no body.
    return total


def _has_pure_callbacks(jaxpr: jax.extend.core.Jaxpr) -> bool:
    """Looks for the one kind of callback that is no effect."""
    bodies = (x for each in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(each.params))
    has_its_own = any(equation.primitive.name == "pure_callback" for equation in jaxpr.eqns)
    return has_its_own or any(map(_has_pure_callbacks, bodies))


def _shape_dtype_struct(item: shapes.ShapeDtype) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(item.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(item.shape, dtype)


def _has_symbolic_shape(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and any(map(jax.export.is_symbolic_dim, x.shape))


def _is_on_one_cpu(x: Array) -> bool:
    is_on_a_mesh = isinstance(getattr(x, "sharding", None), jax.NamedSharding)
    return jax.default_backend() == "cpu" and not is_on_a_mesh


def cache_compilations_in(folder: Path) -> None:
    """Turns on JAX's persistent cache, for programs that are quick to compile too."""
    compilation_cache.reset_cache()  # JAX decides once whether to use it.
    compilation_cache.set_cache_dir(str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class JaxBackend(Operations):
    """Compiles, differentiates, and runs on accelerators."""

    name = "jax"
    numpy: ModuleType = jnp
    special: ModuleType = jax.scipy.special

    def __init__(self) -> None:
        with jax.core.eval_context():  # The backend may be loaded during a trace.
            self._no_trace = jax.extend.core.get_opaque_trace_state()

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        values, indices = lax.top_k(x, k)
        return values, indices

    def index_apply(self, operation: IndexOperation, x: Array, index: Index, y: Array) -> Array:
        return getattr(jnp.asarray(x).at[index], operation)(y)

    def dynamic_slice(self, x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
        return lax.dynamic_slice(x, starts, sizes)

    def dynamic_update_slice(self, x: Array, update: Array, starts: Sequence[Array]) -> Array:
        return lax.dynamic_update_slice(x, update, starts)

    def conv(
        self,
        x: Array,
        w: Array,
        strides: Shape,
        padding: Pairs,
        x_dilation: Shape,
        w_dilation: Shape,
    ) -> Array:
        spatial = string.digits[: len(strides)]
        axes = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        return lax.conv_general_dilated(x, w, strides, padding, x_dilation, w_dilation, axes)

    def pool(self, kind: Pooling, x: Array, window: Shape, strides: Shape, padding: Pairs) -> Array:
        lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min
        identity, combine = (lowest, lax.max) if kind == "max" else (0, lax.add)
        initial = np.array(identity, x.dtype)  # JAX has a gradient only if this is not traced.
        padding = [(0, 0), *padding, (0, 0)]
        return lax.reduce_window(x, initial, combine, (1, *window, 1), (1, *strides, 1), padding)

    def make_key(self, seed: int) -> Key:
        return jax.random.PRNGKey(seed)

    def split(self, key: Key, num: int) -> Array:
        return jax.random.split(self.raw_key(key), num)

    def fold_in(self, key: Key, data: Array) -> Key:
        return jax.random.fold_in(self.raw_key(key), data)

    def raw_key(self, key: Key) -> Key:
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(key) if is_typed else key

    def uniform(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
        return jax.random.uniform(key, shape, dtype, low, high)

    def randint(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
        return jax.random.randint(key, shape, low, high, dtype)

    def normal(self, key: Key, shape: Shape, dtype: DType) -> Array:
        return jax.random.normal(key, shape, dtype)

    def truncated_normal(self, key: Key, low: float, high: float, shape: Shape) -> Array:
        return jax.random.truncated_normal(key, low, high, shape, jnp.float32)

    def cond(self, pred: Array, if_true: Function, if_false: Function, *operands: Tree) -> Tree:
        return lax.cond(pred, _uncached(if_true), _uncached(if_false), *operands)

    def scan(
        self, f: Function, init: Tree, xs: Tree, length: int | None, reverse: bool, unroll: int
    ) -> tuple[Tree, Tree]:
        return lax.scan(_uncached(f), init, xs, length, reverse, unroll)

    def fori_loop(self, lower: Array, upper: Array, body: Function, init: Tree) -> Tree:
        return lax.fori_loop(lower, upper, _uncached(body), init)

    def while_loop(self, condition: Function, body: Function, init: Tree) -> Tree:
        return lax.while_loop(_uncached(condition), _uncached(body), init)

    def jit(self, f: Function, **options: Any) -> Function:
        return jax.jit(f, **options)

    def vmap(self, f: Function, in_axes: Tree, out_axes: Tree, axis_name: Hashable) -> Function:
        return jax.vmap(f, in_axes, out_axes, axis_name)

    def remat(self, f: Function, **options: Any) -> Function:
        @functools.wraps(f, updated=())
        def rematerialised(*args: Tree, **kwargs: Tree) -> Tree:
            return jax.checkpoint(_uncached(f), **options)(*args, **kwargs)

        return rematerialised

    def abstract_eval(self, f: Function, *signatures: Tree) -> Tree:
        outputs = jax.eval_shape(_uncached(f), *jax.tree.map(_shape_dtype_struct, signatures))
        return jax.tree.map(shapes.signature, outputs)

    def abstract_eval_on_axis(self, f: Function, x: Tree, axis_name: Hashable, size: int) -> Tree:
        trace = jax.make_jaxpr(_uncached(f), axis_env=[(axis_name, size)], return_shape=True)
        return jax.tree.map(shapes.signature, trace(jax.tree.map(_shape_dtype_struct, x))[1])

    def value_and_grad(
        self, f: Function, argnums: int | Sequence[int], has_aux: bool, allow_int: bool
    ) -> Function:
        return jax.value_and_grad(f, argnums, has_aux, allow_int=allow_int)

    def vjp(self, f: Function, *primals: Tree, has_aux: bool) -> tuple[Any, ...]:
        return jax.vjp(f, *primals, has_aux=True) if has_aux else jax.vjp(f, *primals)

    def custom_vjp(self, f: Function, forward: Function, backward: Function) -> Function:
        function = jax.custom_vjp(f)
        function.defvjp(forward, backward)
        return function

    def stop_gradient(self, x: Tree) -> Tree:
        return lax.stop_gradient(x)

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def current_trace(self) -> object:
        trace = jax.extend.core.get_opaque_trace_state()
        return None if trace == self._no_trace else trace

    def detects(self, transformation: Transformation, arguments: Sequence[object]) -> bool:
        if transformation == "tangent":
            return any(isinstance(x, JVPTracer) for x in arguments)
        if transformation == "sharding":
            return any(map(jax_sharding.is_partitioned, arguments))
        if transformation == "export":
            return any(map(_has_symbolic_shape, arguments))
        return False  # The tracers of `grad` and `vmap` are private classes.

    def trace_for_loop(self, jitted: Function, *args: Tree) -> tuple[Tree, bool]:
        if not hasattr(jitted, "trace"):  # `jit` is disabled.
            return super().trace_for_loop(jitted, *args)
        traced = jitted.trace(*args)
        has_effects = bool(traced.jaxpr.effects)  # A loop would delay prints and callbacks.
        is_short = _estimated_cost(traced.jaxpr.jaxpr) < _MAX_COST_IN_A_LOOP
        return shapes.signature(traced.out_info), is_short and not has_effects

    def outside_traces(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = jax.core.eval_context()
        return context

    def named_scope(self, name: str) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], jax.named_scope(name))

    def callback(self, f: Function, *args: Array) -> None:
        jax.debug.callback(f, *args)

    def wait_for_callbacks(self) -> None:
        jax.effects_barrier()

    def default_device(self) -> Device:
        return cast(Device, jax.default_backend())

    def can_compute_on_host(self) -> bool:
        options = jax.config.values
        return (
            self.current_trace() is None
            and options["jax_default_prng_impl"] == "threefry2x32"
            and options.get("jax_threefry_partitionable", True)
            and not options["jax_enable_x64"]
        )

    def from_host(self, x: Array) -> Array:
        return jax.device_put(x)  # Unlike `jnp.asarray`, this compiles nothing.

    def own_copy(self, x: Array) -> Array:
        copy = jax.device_put(jnp.asarray(x), may_alias=False)
        # Until a copy is made, its original cannot be freed.
        return copy.block_until_ready() if copy.nbytes > 2**20 else copy

    def calls_the_host(self, jitted: Function, *args: Tree) -> bool:
        if not hasattr(jitted, "trace"):  # `jit` is disabled.
            return True
        jaxpr = jitted.trace(*args).jaxpr
        return bool(jaxpr.effects) or _has_pure_callbacks(jaxpr.jaxpr)

    def stack(self, arrays: Sequence[Array]) -> Array:
        if all(map(_is_on_one_cpu, arrays)):  # NumPy reads their memory, and compiles nothing.
            return self.from_host(np.stack(arrays))
        return jax_sharding.stack(arrays)

    def unstack(self, x: Array) -> Sequence[Array]:
        if _is_on_one_cpu(x):
            return list(jax.device_put(list(np.asarray(x))))
        return jax_sharding.unstack(x)

    def pmap(self, f: Function, axis_name: Hashable, **options: Any) -> Function:
        mapped: Function = jax.pmap(f, axis_name, **options)
        return mapped

    def collective(self, name: Collective, *args: Any, **options: Any) -> Tree:
        return getattr(lax, name)(*args, **options)

    def axis_is_bound(self, axis_name: Hashable) -> bool:
        try:
            lax.axis_size(axis_name)
        except NameError:
            return False
        return True

    def device_count(self, local: bool) -> int:
        return jax.local_device_count() if local else jax.device_count()

    def process_count(self) -> int:
        return int(jax.process_count())

    def process_index(self) -> int:
        return jax.process_index()

    def placed_like(self, like: Array, x: Array, dtype: DType) -> Array:
        if jax_sharding.is_spread(like) and like.shape == np.shape(x):
            return jax_sharding.put(x.astype(dtype) if dtype else x, like.sharding)
        return jnp.asarray(x, dtype)

    def move(self, x: Tree, to_cpu: bool) -> Tree:
        device = jax.local_devices(backend="cpu" if to_cpu else None)[0]
        return nested_map(lambda leaf: jax.device_put(leaf, device), x)

    def spread(self, x: Tree, n_devices: int, split: bool) -> Tree:
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:n_devices]), "devices")

        def put(leaf: Array) -> Array:
            is_split = split and np.ndim(leaf) > 0 and len(leaf) % n_devices == 0
            axes = jax.P("devices") if is_split else jax.P()
            return jax.device_put(leaf, jax.NamedSharding(mesh, axes))

        return nested_map(put, x)

    def is_ready(self, x: Array) -> bool:
        return not hasattr(x, "is_ready") or bool(x.is_ready())
