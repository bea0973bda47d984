"""Reads Trax's `.pkl.gz` checkpoints, with no Trax installed and without running their code."""

import collections
import dataclasses
import gzip
import io
import pickle
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from stackwise.checkpoints.files import CheckpointError
from stackwise.shapes import ShapeDtype, Signature

SUFFIX = ".pkl.gz"


@dataclasses.dataclass
class FlatCheckpoint:
    """Trax stores leaves in depth-first order, with no names and no nesting."""

    weights: list[np.ndarray]
    state: list[np.ndarray] | None
    input_signature: Signature


def read_trax_checkpoint(path: Path) -> FlatCheckpoint:
    """Reads a file of Trax's `Loop` or `save_to_file`, and its side file if it has one."""
    try:
        with gzip.open(path) as file:
            content = _Unpickler(io.BytesIO(file.read()), path).load()
        weights = content["flat_weights"]
        if isinstance(weights, int):  # The number says that the weights are in a side file.
            weights = _read_arrays(path.with_name(path.name.replace(SUFFIX, ".weights.npy.gz")))
        return FlatCheckpoint(
            list(weights), content.get("flat_state"), content.get("input_signature")
        )
    except (CheckpointError, FileNotFoundError):
        raise
    except (
        OSError, EOFError, zlib.error, pickle.UnpicklingError, ValueError, LookupError, TypeError
    ) as error:  # fmt: skip
        raise CheckpointError(
            f"{path} or its side file is damaged, or is not a Trax checkpoint "
            f"({type(error).__name__}: {error}). Restore it from a copy."
        ) from error


def _read_arrays(path: Path) -> list[np.ndarray]:
    """Reads `.npy` records that lie back to back, in which uint16 stands for bfloat16."""
    arrays = []
    with gzip.open(path) as file:
        while file.peek(1):
            array = np.lib.format.read_array(file, allow_pickle=False)
            arrays.append(array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array)
    return arrays


def _numpy_array_from_jax(reconstruct: Any, args: Any, state: Any, _abstract_value: Any) -> Any:
    array = reconstruct(*args)
    array.__setstate__(state)
    return array


class _History:
    """Stands in for the history object in old checkpoints."""


_reconstruct_array = np.empty(0).__reduce__()[0]
_array_from_buffer = np.empty(1).__reduce_ex__(5)[0]
_reconstruct_scalar = np.float32().__reduce__()[0]

_ALLOWED_GLOBALS = {
    "builtins.list": list,
    "collections.defaultdict": collections.defaultdict,
    "jax._src.array._reconstruct_array": _numpy_array_from_jax,
    "ml_dtypes.bfloat16": ml_dtypes.bfloat16,
    "numpy.core.multiarray._reconstruct": _reconstruct_array,
    "numpy.core.multiarray.scalar": _reconstruct_scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    "trax.shapes.ShapeDtype": ShapeDtype,
    "trax.supervised.history.History": _History,
    # A `ShapeDtype` keeps its dtype as it was given, which may be a scalar type.
    **{f"numpy.{name}": getattr(np, name) for name in ("float32", "float64", "int32", "int64")},
    **{f"jax.numpy.{name}": getattr(np, name) for name in ("float32", "int32")},
}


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
