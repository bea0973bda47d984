"""Arrays that are sharded across processes, in an Orbax folder that the checkpoint's file names.

Each save writes a new folder, which is used only once the file that names it has been replaced. So
the file and the folder change together, atomically.
"""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stackwise.checkpoints.files import damaged
from stackwise.errors import CheckpointError
from stackwise.extras import require_extra
from stackwise.fastmath.backends.jax.lazy import jax, jnp, multihost_utils
from stackwise.fastmath.backends.jax.sharding import is_spread, to_host
from stackwise.fastmath.types import Array
from stackwise.storage import is_url


def require_orbax() -> None:
    """Raises an error that names the extra, unless Orbax is installed."""
    require_extra("orbax", "distributed")


def write_shards(path: Path, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Has each process write its parts beside `path`; returns the index that `path` must hold."""
    require_orbax()
    import orbax.checkpoint as ocp

    token = multihost_utils.broadcast_one_to_all(np.frombuffer(uuid.uuid4().bytes[:4], np.uint8))
    folder = path.absolute().with_name(f"{path.name}.{bytes(token.tolist()).hex()}.shards")
    ocp.PyTreeCheckpointer().save(folder, {str(i): x for i, x in enumerate(arrays.values())})
    entries = {name: [x.shape, str(x.dtype), _checksum(x)] for name, x in arrays.items()}
    return {"folder": folder.name, "arrays": entries}


def gathered_in_the_first_process(arrays: Mapping[str, Array]) -> dict[str, np.ndarray]:
    """Returns the whole arrays there, and none in the others, which hold only one at a time."""
    whole = ((name, np.asarray(to_host(x), order="C")) for name, x in arrays.items())
    return {name: x for name, x in whole if jax.process_index() == 0}


def read_shards(
    path: Path, index: Mapping[str, Any], like: Mapping[str, Array]
) -> dict[str, Array]:
    """Returns the arrays by name, each sharded like `like[name]` if it can be, or on the host."""
    if is_url(path):
        raise CheckpointError(
            f"{path} keeps arrays in {index['folder']}, which cannot be read from a bucket. Copy "
            "both to a disk."
        )
    require_orbax()
    import orbax.checkpoint as ocp

    folder = path.absolute().with_name(index["folder"])
    if not folder.is_dir():
        raise CheckpointError(
            f"{path} keeps arrays in {folder.name}, which is missing. Copy it too."
        )

    def destination(name: str, shape: list[int]) -> Any:
        if name in like and is_spread(like[name]) and like[name].shape == tuple(shape):
            return ocp.ArrayRestoreArgs(sharding=like[name].sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    entries = index["arrays"]
    destinations = {str(i): destination(name, entries[name][0]) for i, name in enumerate(entries)}
    try:
        restored = ocp.PyTreeCheckpointer().restore(folder, restore_args=destinations)
        arrays = {name: restored[str(i)] for i, name in enumerate(entries)}
    except Exception as error:  # TensorStore raises plain `Exception`s.
        raise damaged(folder, str(error).partition("\n")[0][:200]) from error
    for name, x in arrays.items():
        if [list(x.shape), str(x.dtype), _checksum(x)] != entries[name]:
            raise damaged(folder, f"the checksum of {name} is wrong")
    return arrays


def _checksum(x: Array) -> int:
    """Returns a checksum that does not depend on the sharding, and needs no gathering of `x`."""
    if isinstance(x, np.ndarray):
        return int(_weighted_bits(np, x))
    return int(jax.jit(_weighted_bits, static_argnums=0)(jnp, x))


def _weighted_bits(xp: Any, x: Array) -> Array:
    """Sums the elements' bits, times `2 * (axis + 1) * index + 1` for each axis, modulo 2**32."""
    if x.dtype != np.bool_:
        x = x.view(f"uint{8 * min(x.dtype.itemsize, 4)}")
    bits = x.astype(np.uint32)
    for axis, size in enumerate(bits.shape):
        factors = xp.arange(size, dtype=np.uint32) * (2 * (axis + 1)) + 1
        bits = bits * factors.reshape((size,) + (1,) * (bits.ndim - axis - 1))
    return xp.sum(bits, dtype=np.uint32)
