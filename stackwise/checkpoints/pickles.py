"""Pickles of arrays and plain data, read without running their code and written for any NumPy."""

import collections
import io
import pickle
import pickletools
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from stackwise.checkpoints.limits import max_objects, over_the_limit
from stackwise.errors import CheckpointError
from stackwise.shapes import ShapeDtype


class PickledHistory:
    """Stands in for the history object in the files of Trax's `Trainer`."""


def _numpy_array_from_jax(reconstruct: Any, args: Any, state: Any, _abstract_value: Any) -> Any:
    array = reconstruct(*args)
    array.__setstate__(state)
    return array


# Stand-ins for constructors, since the real ones would allocate as much as a file asks for.


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)  # The next instruction gives it its shape, together with its content.


def _empty_list() -> list[Any]:
    return []


def _empty_defaultdict(factory: Any = None) -> dict[Any, Any]:
    return collections.defaultdict(list if factory is _empty_list else factory)


_ALLOWED_GLOBALS = {
    "builtins.list": _empty_list,
    "collections.defaultdict": _empty_defaultdict,
    "jax._src.array._reconstruct_array": _numpy_array_from_jax,
    "jax._src.device_array.reconstruct_device_array": _numpy_array_from_jax,
    "numpy.core.multiarray._reconstruct": _empty_array,
    # NumPy's private functions come from `__reduce__`, because their module differs by release.
    "numpy.core.multiarray.scalar": np.float32().__reduce__()[0],
    "numpy.core.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
    "numpy.dtype": np.dtype,
    "numpy.ndarray": _empty_array,
    "trax.shapes.ShapeDtype": ShapeDtype,
    "trax.supervised.history.History": PickledHistory,
    **{
        f"ml_dtypes.{name}": kind
        for name, kind in vars(ml_dtypes).items()
        if isinstance(kind, type) and issubclass(kind, np.generic)
    },
    # A `ShapeDtype` keeps its dtype as it was given, which may be a scalar type.
    **{f"numpy.{name}": getattr(np, name) for name in ("float32", "float64", "int32", "int64")},
    **{f"jax.numpy.{name}": getattr(np, name) for name in ("float32", "int32")},
}


def load_pickle(content: bytes, path: Path) -> Any:
    """Unpickles the content of the file `path`, and refuses any global that data does not need."""
    limit = max_objects(path.stat().st_size)
    for i, (instruction, argument, _) in enumerate(pickletools.genops(content)):
        # A PUT makes the unpickler grow its memo table up to the index that the PUT gives.
        memo_index = int(argument or 0) if instruction.name.endswith("PUT") else 0
        if max(i, memo_index) > limit:
            raise over_the_limit(path, f"{limit:,} objects")
    value = _Unpickler(io.BytesIO(content), path).load()
    if _n_objects(value, {}) > limit:
        raise over_the_limit(path, f"{limit:,} objects")
    return value


def _n_objects(value: Any, known: dict[int, int]) -> int:
    """Counts the objects in a tree. A shared container counts each time, as a walk would visit it.

    `known` caches the count of each container, by its id.
    """
    value = vars(value) if isinstance(value, PickledHistory) else value
    if isinstance(value, (list, tuple, dict)) and id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_n_objects(item, known) for item in items)
    return known.get(id(value), 1)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED_GLOBALS.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if allowed is None:
            raise CheckpointError(
                f"{self._path} refers to {module}.{name}, which a checkpoint has no need of. It "
                "was not loaded, because that could run code."
            )
        return allowed


def dump_pickle(value: Any, file: IO[bytes] | io.BufferedIOBase) -> None:
    """Pickles `value` so that Trax can load it, whichever NumPy and JAX it runs on."""
    _Pickler(file, protocol=4).dump(value)


# Only the pickler that is written in Python can name a class that is not installed.
class _Pickler(pickle._Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # NumPy's own `__reduce__` names a private module, which moved in NumPy 2.
        return np.ndarray, ((0,),), value.__reduce__()[2]

    def save_global(self, value: Any, name: str | None = None) -> None:
        if value is ShapeDtype:
            self.write(pickle.GLOBAL + b"trax.shapes\nShapeDtype\n")  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]
