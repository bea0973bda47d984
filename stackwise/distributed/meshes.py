"""Meshes: devices, arranged along named axes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias, Union

import numpy as np

from stackwise import fastmath
from stackwise.fastmath.backends.jax.lazy import jax
from stackwise.fastmath.collectives import BATCH

MeshOrSizes: TypeAlias = Union["jax.sharding.Mesh", Mapping[str, int]]


def make_mesh(**sizes: int) -> jax.sharding.Mesh:
    """Arranges the first devices along axes of the given sizes, as in `make_mesh(model=2)`.

    Batches are divided along the axis 'batch'. One size may be -1, which takes all the devices
    that are left; so does 'batch' if it is not given. Consecutive devices lie along the last axis.
    """
    sizes = {BATCH: 1 if -1 in sizes.values() else -1, **sizes}
    given = [n for n in sizes.values() if n != -1]
    n_inferred, n_available = len(sizes) - len(given), jax.device_count()
    if n_inferred > 1 or not all(isinstance(n, int) and n > 0 for n in given):
        raise ValueError(f"A mesh's sizes must be positive integers, or one -1; got {sizes}.")
    n_given = math.prod(given)
    if n_given > n_available or (n_inferred and n_available % n_given):
        raise ValueError(
            f"The mesh {sizes} does not fit the {n_available} device(s) that JAX sees. Change its "
            "sizes. To try it out on a CPU, set JAX_NUM_CPU_DEVICES before Python starts."
        )
    shape = [n_available // n_given if n == -1 else n for n in sizes.values()]
    return _auto_mesh(np.reshape(np.array(jax.devices()[: math.prod(shape)]), shape), list(sizes))


def _auto_mesh(devices: np.ndarray, names: Sequence[str]) -> jax.sharding.Mesh:
    """Returns a mesh of `Auto` axes, so that no layer has to say how its outputs are sharded."""
    return jax.sharding.Mesh(
        devices, tuple(names), axis_types=(jax.sharding.AxisType.Auto,) * len(names)
    )


def requested_mesh(n_devices: int | None, mesh: MeshOrSizes | None) -> jax.sharding.Mesh | None:
    """Returns the mesh that the options `n_devices` and `mesh` ask for, or None without either."""
    if not fastmath.is_backend("jax"):
        if n_devices not in (None, 0, 1) or mesh is not None:
            raise NotImplementedError(
                f"The {fastmath.backend_name()!r} backend runs on one device. Use 'jax'."
            )
        return None
    if mesh is None:
        return make_mesh(batch=n_devices) if n_devices else None
    if isinstance(mesh, Mapping):
        mesh = make_mesh(**mesh)
    elif not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a Mesh, or sizes such as {{'model': 2}}; got {mesh!r}.")
    elif BATCH in mesh.axis_names:
        mesh = _auto_mesh(mesh.devices, mesh.axis_names)
    else:
        raise ValueError(f"The mesh needs an axis '{BATCH}'; it has {mesh.axis_names}.")
    if n_devices not in (None, mesh.size):
        raise ValueError(f"n_devices is {n_devices}, but the mesh has {mesh.size}. Give only one.")
    return mesh


def default_device_count() -> int:
    """Returns the number of devices that a run uses unless it is told otherwise."""
    return fastmath.global_device_count()


def n_batch_parts(n_devices: int | None, mesh: MeshOrSizes | None) -> int:
    """Returns the size of the axis 'batch' under these options, which batches should divide by."""
    requested = requested_mesh(n_devices, mesh)
    return default_device_count() if requested is None else requested.shape[BATCH]


def default_mesh(batch_sizes: Sequence[int]) -> jax.sharding.Mesh | None:
    """Returns a mesh of the most devices that divide every batch size, or None for one device.

    A run in several processes always uses all devices.
    """
    n_all = n_used = default_device_count()
    while fastmath.process_count() == 1 and any(size % n_used for size in batch_sizes):
        n_used -= 1
    if n_used < n_all:
        uneven_size = next(size for size in batch_sizes if size % n_all)
        warnings.warn(
            f"A batch of {uneven_size} does not divide among the {n_all} devices, so training uses "
            f"{n_used}. Make the batch size a multiple of {n_all}, or pass n_devices={n_used}.",
            stacklevel=5,
        )
    return make_mesh(batch=n_used) if n_used > 1 else None
