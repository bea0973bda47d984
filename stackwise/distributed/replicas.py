"""Trees with a first axis of this process's devices, as `fastmath.pmap` takes and returns them."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base.paths import matches
from stackwise.fastmath.backends.jax import sharding as jax_sharding
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.acceleration import reshape_by_device

LeafSelector: TypeAlias = str | Callable[[str], bool] | None


def replicate(tree: Tree, n_devices: int | None = None, *, select: LeafSelector = None) -> Tree:
    """Turns each array `[...]` into `[n_devices, ...]`, with one copy on each device.

    Args:
        tree: Arrays, in tuples, lists and dicts.
        n_devices: The number of copies; by default the number of this process's devices.
        select: Picks the leaves to replicate by their paths, which are keys and indices joined by
            `/`: a pattern in which `*` matches anything, such as `'encoder/*'`, or a function.
    """
    n = _checked_device_count(n_devices)

    def copies(x: Array) -> Array:
        whole = np.asarray(x)
        return _one_slice_per_device(np.broadcast_to(whole, (n, *whole.shape)))

    return _map_selected(copies, tree, select)


def unreplicate(tree: Tree, *, select: LeafSelector = None) -> Tree:
    """Undoes `replicate`: returns the first device's copy of each array."""

    def first(x: Array) -> Array:
        if not np.ndim(x):
            raise ValueError(f"{shapes.describe(x)} has no axis of devices. Leave it out: select=.")
        if not jax_sharding.is_spread(x):
            return x[0]
        shard = x.addressable_shards[0].data
        return jnp.asarray(np.asarray(shard if shard.shape[1:] == x.shape[1:] else x)[0])

    return _map_selected(first, tree, select)


def shard_batch(batch: Tree, n_devices: int | None = None) -> Tree:
    """Turns each `[batch, ...]` into `[n_devices, batch / n_devices, ...]`, a slice per device."""
    parts = reshape_by_device(batch, _checked_device_count(n_devices), pure_np=True)
    return fastmath.nested_map(_one_slice_per_device, parts)


def per_device_keys(key: Key, n_devices: int | None = None) -> Array:
    """Returns `[n_devices, 2]`: a key for each device, unlike any other in any process."""
    n = _checked_device_count(n_devices)
    first = jax.process_index() * jax.local_device_count()
    return _one_slice_per_device(
        np.stack([fastmath.random.fold_in(key, first + i) for i in range(n)])
    )


def to_host(tree: Tree) -> Tree:
    """Returns whole NumPy arrays, however they were sharded. All processes must call it."""
    return fastmath.nested_map(jax_sharding.to_host, tree)


def _checked_device_count(n_devices: int | None) -> int:
    n_available: int = jax.local_device_count()
    if n_devices is not None and not 1 <= n_devices <= n_available:
        raise ValueError(f"n_devices must lie between 1 and {n_available}; got {n_devices}.")
    return n_devices or n_available


def _one_slice_per_device(x: np.ndarray) -> Array:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[: len(x)]), "devices")
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("devices")))


def _map_selected(f: Callable[[Array], Array], tree: Tree, select: LeafSelector) -> Tree:
    """Applies `f` to the leaves that `select` picks, and leaves the others as they are."""

    def is_selected(path: str) -> bool:
        if select is None:
            return True
        return matches(select, path) if isinstance(select, str) else select(path)

    paths = ["/".join(map(str, at)) for at, leaf in leaves_with_positions(tree) if leaf is not None]
    are_selected = [is_selected(path) for path in paths]
    if paths and not any(are_selected):
        raise ValueError(f"select={select!r} picks no leaf. The paths are like {paths[0]!r}.")
    answers = iter(are_selected)
    return fastmath.nested_map(lambda x: f(x) if next(answers) else x, tree)
