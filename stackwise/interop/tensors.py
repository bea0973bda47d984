"""Reads a model's arrays from safetensors files, and writes them back as the same tensors."""

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors looks up.)
import numpy as np
import safetensors
import safetensors.numpy

from stackwise import shapes
from stackwise.base.paths import matches
from stackwise.checkpoints.files import naming_damage, replacing
from stackwise.distributed import to_host
from stackwise.errors import CheckpointError
from stackwise.fastmath.types import Array
from stackwise.interop.families.family import Family
from stackwise.interop.families.mapping import WHOLE, Part, Tensor
from stackwise.interop.folders import read_json
from stackwise.interop.template import Address
from stackwise.storage import is_file, local_copy

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"  # Lists the files of a model that has several.
TENSOR_FILES = (_INDEX_FILE, "model*.safetensors")


class _StoredTensor(NamedTuple):
    """An open file, and the name that a tensor has in it."""

    file: safetensors.safe_open
    name: str


def read_arrays(
    folder: Path,
    family: Family,
    tensors: Mapping[Address, Tensor],
    signatures: Mapping[Address, shapes.ShapeDtype],
) -> Iterator[tuple[Address, np.ndarray]]:
    """Yields each array with its address, with floats as float32.

    It reads one tensor at a time, so that the caller can move each array off the host.

    Raises:
        CheckpointError: If a tensor is missing, is unknown to the family, or does not fit.
    """
    prefix = family.optional_prefix
    with _open_tensors(folder, family) as stored:
        needed = {tensor.name.removeprefix(prefix) for tensor in tensors.values()}
        _check_names(folder, set(stored), needed, family.ignored_tensors)
        for address, tensor in tensors.items():
            file, name = stored[tensor.name.removeprefix(prefix)]
            array = tensor.transform.to_array(_take_part(file.get_tensor(name), tensor.part))
            signature = signatures[address]
            if array.shape != signature.shape or _is_float(array) != _is_float(signature):
                numbers = "floats" if _is_float(signature) else "integers"
                raise CheckpointError(
                    f"{folder}: {name} gives {shapes.describe(array)}, but its config needs "
                    f"{numbers} {list(signature.shape)}."
                )
            dtype = np.float32 if _is_float(signature) else signature.dtype
            yield address, np.asarray(array, dtype, order="C")


def write_arrays(
    folder: Path, tensors: Mapping[Address, Tensor], arrays: Mapping[Address, Array]
) -> None:
    """Writes the arrays to one safetensors file, atomically, with floats as float32."""
    parts: dict[str, dict[Part, np.ndarray]] = collections.defaultdict(dict)
    for address, tensor in tensors.items():
        parts[tensor.name][tensor.part] = tensor.transform.to_tensor(to_host(arrays[address]))
    content = {}
    for name in parts:
        whole = _join_parts(parts[name])
        dtype = np.float32 if _is_float(whole) else whole.dtype
        content[name] = np.asarray(whole, dtype, order="C")
    with replacing(folder / _SINGLE_FILE) as partial:
        safetensors.numpy.save_file(content, partial, {"format": "pt"})


@contextlib.contextmanager
def _open_tensors(folder: Path, family: Family) -> Iterator[dict[str, _StoredTensor]]:
    """Opens the folder's files, and yields their tensors by their names without the prefix."""
    with contextlib.ExitStack() as open_files:
        stored = {}
        for path in _tensor_files(folder):
            copy = open_files.enter_context(local_copy(path))
            with naming_damage(path):
                file = open_files.enter_context(safetensors.safe_open(copy, "np", backend="pread"))
            names = file.keys()
            for name in names:
                key = family.tensor_name(name).removeprefix(family.optional_prefix)
                stored[key] = _StoredTensor(file, name)
        yield stored


def _tensor_files(folder: Path) -> list[Path]:
    if is_file(folder / _SINGLE_FILE):
        return [folder / _SINGLE_FILE]
    if not is_file(folder / _INDEX_FILE):
        raise FileNotFoundError(
            f"{folder} has no {_SINGLE_FILE}. Pickled weights are not read, since they can run "
            "code; convert them with transformers' `save_pretrained`."
        )
    listed = read_json(folder / _INDEX_FILE)["weight_map"].values()
    # Only the last component of a path counts, so that an index cannot point outside its folder.
    return sorted({folder / Path(path).name for path in listed})


def _check_names(
    folder: Path, stored: set[str], needed: set[str], ignored: Collection[str]
) -> None:
    problem = f"{folder} does not hold the model that its config describes"
    if missing := needed - stored:
        raise CheckpointError(f"{problem}: it lacks {min(missing)}.")
    for name in sorted(stored - needed):
        if not any(matches(pattern, name) for pattern in ignored):
            raise CheckpointError(f"{problem}: it has the unknown tensor {name}.")


def _take_part(whole: np.ndarray, part: Part) -> np.ndarray:
    return whole if part == WHOLE else np.array_split(whole, part.of, part.axis)[part.index]


def _join_parts(parts: Mapping[Part, np.ndarray]) -> np.ndarray:
    if WHOLE in parts:
        return parts[WHOLE]
    in_order = sorted(parts, key=lambda part: part.index)
    return np.concatenate([parts[part] for part in in_order], in_order[0].axis)


def _is_float(array: np.ndarray | shapes.ShapeDtype) -> bool:
    return "float" in np.dtype(array.dtype).name  # To `np.issubdtype`, bfloat16 is no float.
