"""Places, gathers and stacks arrays that are spread over several devices or processes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from stackwise.fastmath.backends.jax.lazy import jax, jnp, multihost_utils
from stackwise.fastmath.types import Array, Function


def is_spread(x: Array) -> bool:
    """Tells whether `x` is a concrete array on more than one device."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and x.sharding.num_devices > 1


def is_partitioned(x: object) -> bool:
    """Tells whether XLA partitions what is computed from `x`, which may be a tracer.

    Inside `shard_map` it does not: the mesh's axes are manual, and each device has its own arrays.
    """
    if not isinstance(x, jax.Array):
        return False
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())


def put(x: Array, sharding: jax.sharding.Sharding) -> Array:
    """Gives `x` a sharding. If `x` is local to a process, all processes must pass equal values."""
    if isinstance(x, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(x, sharding)
    if isinstance(x, jax.Array) and x.sharding == sharding:
        return x
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    # `device_put` would send the whole array to every process, to check that they agree.
    whole = np.asarray(x)
    whole = whole.astype(jax.dtypes.canonicalize_dtype(whole.dtype), copy=False)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def to_host(x: Array) -> np.ndarray:
    """Gathers `x` into NumPy. If no process holds all of it, every process must call this."""
    if getattr(x, "is_fully_addressable", True) or x.is_fully_replicated:
        return np.asarray(x)
    return np.asarray(multihost_utils.process_allgather(x, tiled=True))


def stack(arrays: Sequence[Array]) -> Array:
    """Stacks arrays, and leaves their shards on the devices that hold them."""
    sharding = getattr(arrays[0], "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return jnp.stack(arrays)
    return _jit_with_output_sharding(jnp.stack, stacked_sharding(sharding))(list(arrays))


def stacked_sharding(sharding: jax.NamedSharding) -> jax.NamedSharding:
    """Returns the sharding of the result of `stack`."""
    return sharding.update(spec=jax.P(None, *sharding.spec)) if sharding.spec else sharding


def unstack(x: Array) -> Sequence[Array]:
    """Undoes `stack`."""
    if not isinstance(x.sharding, jax.NamedSharding):
        return jnp.unstack(x)
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[1:]))
    slices: Sequence[Array] = _jit_with_output_sharding(jnp.unstack, sharding)(x)
    return slices


@functools.cache
def _jit_with_output_sharding(f: Function, sharding: jax.NamedSharding) -> Function:
    return jax.jit(f, out_shardings=sharding)
