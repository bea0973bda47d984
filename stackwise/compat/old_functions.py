"""Small functions that only code written for Trax calls."""

import gzip as gzip_module
import logging
import os
import pickle
import pickletools
from types import ModuleType
from typing import Any

import gin

from stackwise import fastmath
from stackwise.checkpoints.files import replacing
from stackwise.checkpoints.limits import is_readable, refuse_a_bomb
from stackwise.checkpoints.pickles import load_pickle
from stackwise.config import registry
from stackwise.fastmath.types import Array, Key
from stackwise.runs.seeds import use_seed
from stackwise.storage import as_path, local_copy


def layer_configure(*args: Any, **kwargs: Any) -> Any:
    """Is `gin.external_configurable` in `trax.layers`. A name's latest definition wins."""
    return _configure("trax.layers", args, kwargs)


def model_configure(*args: Any, **kwargs: Any) -> Any:
    """Like `layer_configure`, in `trax.models`."""
    return _configure("trax.models", args, kwargs)


def opt_configure(*args: Any, **kwargs: Any) -> Any:
    """Like `layer_configure`, in `trax.optimizers`."""
    return _configure("trax.optimizers", args, kwargs)


def _configure(module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with registry.redefining():
        return gin.external_configurable(*args, **{**kwargs, "module": module})


def NumpyBackend() -> ModuleType:
    """Returns `fastmath.numpy`."""
    return fastmath.numpy


def RandomBackend() -> ModuleType:
    """Returns `fastmath.random`."""
    return fastmath.random


def tie_in(x: Array, y: Array) -> Array:
    """Returns `y`. JAX once needed to be told that `y` depends on `x`."""
    return y


def init_random_number_generators(seed: int | None = None) -> Key:
    """Seeds the generators that new layers and data stages draw from; returns the seed's key."""
    return fastmath.random.get_prng(use_seed(seed))


def init_host_and_devices(
    n_devices: int | None = None, random_seed: int | None = None
) -> tuple[bool, int, int, Key]:
    """Seeds the generators; returns `(is_chief, n_hosts, n_devices, key)`."""
    n_devices = n_devices or fastmath.local_device_count()
    is_chief, n_hosts = fastmath.process_index() == 0, fastmath.process_count()
    return is_chief, n_hosts, n_devices, init_random_number_generators(random_seed)


def log(s: str, stdout: bool = True) -> None:
    """Logs a message, and by default prints it too."""
    logging.getLogger("stackwise").info(s)
    if stdout:
        print(s, flush=True)


def pickle_to_file(obj: Any, file_path: str | os.PathLike[str], gzip: bool = False) -> None:
    """Pickles `obj` atomically."""
    content = pickle.dumps(obj)
    with replacing(as_path(file_path)) as partial:
        partial.write_bytes(_compressed(content) if gzip else content)


def _compressed(pickled: bytes) -> bytes:
    packed, n_objects = (
        gzip_module.compress(pickled, 2),
        sum(1 for _ in pickletools.genops(pickled)),
    )
    is_within_limits = is_readable(len(packed), len(pickled), n_objects)
    return packed if is_within_limits else gzip_module.compress(pickled, 0)


def unpickle_from_file(file_path: str | os.PathLike[str], gzip: bool = False) -> Any:
    """Unpickles arrays and plain data. A file that could run code is refused."""
    with local_copy(as_path(file_path)) as path:
        if gzip:
            refuse_a_bomb(path)
        content = path.read_bytes()
        return load_pickle(gzip_module.decompress(content) if gzip else content, path)
