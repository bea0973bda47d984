"""Reads a model's arrays from safetensors files, and writes them back as the same tensors."""

import collections
import contextlib
import glob
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import ml_dtypes  # It also teaches NumPy the name "bfloat16", which safetensors looks up.
import numpy as np
import safetensors
import safetensors.numpy

from stackwise import shapes
from stackwise.base.paths import matches
from stackwise.checkpoints.files import naming_damage, replacing
from stackwise.distributed import to_host
from stackwise.errors import CheckpointError
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Array
from stackwise.interop.families.family import Family
from stackwise.interop.families.mapping import WHOLE, Part, Tensor
from stackwise.interop.folders import fetch_more, read_json
from stackwise.interop.template import Address
from stackwise.storage import is_file, local_copy

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"  # Lists the files of a model that has several.
_PIECE_SIZE = 2**20  # The number of values that are converted or compared at a time.
_FLOATS = ("BF16", "F16", "F32", "F64")


class _StoredTensor(NamedTuple):
    """An open file, its local path, and the name that a tensor has in it."""

    file: safetensors.safe_open
    path: Path
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields a few rows at a time, with their place."""
        for rows in row_slices(self.shape):
            # `pread` would read the whole tensor each time, and a lasting map keeps its pages.
            with safetensors.safe_open(self.path, "np", backend="mmap") as mapped:
                piece = mapped.get_slice(self.name)[rows]
            yield rows, piece

    def equals(self, other: "_StoredTensor") -> bool:
        """Compares the values, a few rows at a time."""
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return self.shape == other.shape and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def row_slices(shape: tuple[int, ...]) -> list[slice]:
    """Cuts the first axis into pieces that take little memory."""
    step = max(1, _PIECE_SIZE // max(1, math.prod(shape[1:])))
    return [slice(i, min(i + step, shape[0])) for i in range(0, shape[0], step)]


def fetch_tensor_files(name_or_folder: str | os.PathLike[str], folder: Path) -> None:
    """Adds to a folder from the Hub the files of weights that will be read, and no others."""
    fetch_more(name_or_folder, folder, [_SINGLE_FILE, _INDEX_FILE])
    if missing := [glob.escape(x.name) for x in _tensor_files(folder) if not is_file(x)]:
        fetch_more(name_or_folder, folder, missing)


class TensorFiles:
    """The open safetensors files of a family's folder, for use in a `with` block."""

    def __init__(self, family: Family) -> None:
        self._folder, self._prefix = family.config.path.parent, family.optional_prefix
        self._stored: dict[str, _StoredTensor] = {}  # By their names without the prefix.
        with contextlib.ExitStack() as open_files:
            for path in _tensor_files(self._folder):
                copy = open_files.enter_context(local_copy(path))
                with naming_damage(path):
                    file = safetensors.safe_open(copy, "np", backend="pread")
                names = open_files.enter_context(file).keys()
                for name in names:
                    self._add(family.tensor_name(name), _StoredTensor(file, copy, name))
            self._open_files = open_files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._open_files.close()

    def _add(self, name: str, tensor: _StoredTensor) -> None:
        first = self._stored.setdefault(self._key(name), tensor)
        if first is not tensor and not first.equals(tensor):
            raise CheckpointError(
                f"{self._folder} has different values for {first.name} and {tensor.name}, which "
                "are one array in this model. Remove the one that is not meant."
            )

    def _key(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def can_tie(self, head: str, table: str) -> bool:
        """Tells whether two tensors are equal, or one is missing. `head` may then be the table."""
        ours, theirs = self._stored.get(self._key(head)), self._stored.get(self._key(table))
        if ours and not theirs:
            self._stored[self._key(table)] = ours
        return not (ours and theirs) or ours.equals(theirs)

    def require(self, tensors: Iterable[Tensor], ignored: Collection[str]) -> None:
        """Raises a `CheckpointError` if a tensor is missing, or another one is not `ignored`."""
        needed = {self._key(tensor.name) for tensor in tensors}
        problem = f"{self._folder} does not hold the model that its config describes"
        if missing := needed - self._stored.keys():
            raise CheckpointError(f"{problem}: it lacks {min(missing)}.")
        for name in sorted(self._stored.keys() - needed):
            if not any(matches(pattern, name) for pattern in ignored):
                raise CheckpointError(f"{problem}: it has the unknown tensor {name}.")

    def as_stored(self, name: str) -> np.ndarray:
        """Returns a tensor with the shape and the dtype that it has in its file."""
        stored = self._stored[self._key(name)]
        return np.asarray(stored.file.get_tensor(stored.name))

    def read(self, tensor: Tensor, signature: shapes.ShapeDtype, dtype: Precision) -> np.ndarray:
        """Returns one array. A matrix of floats gets `dtype`, and other floats are float32.

        Raises:
            CheckpointError: If it does not have the signature's shape and kind of number.
        """
        stored = self._stored[self._key(tensor.name)]
        is_narrow = dtype == "bfloat16" and len(signature.shape) > 1
        floats = ml_dtypes.bfloat16 if is_narrow else np.float32
        result = np.empty(signature.shape, floats if _is_float(signature) else signature.dtype)
        if _filled_in_pieces(result, stored, tensor):
            return result
        whole = stored.file.get_tensor(stored.name)
        array = tensor.transform.to_array(_take_part(whole, tensor.part))
        if array.shape != signature.shape or _is_float(array) != _is_float(signature):
            numbers = "floats" if _is_float(signature) else "integers"
            raise CheckpointError(
                f"{self._folder}: {stored.name} gives {shapes.describe(array)}, but its config "
                f"needs {numbers} {list(signature.shape)}."
            )
        return np.asarray(array, result.dtype, order="C")


def _filled_in_pieces(array: np.ndarray, stored: _StoredTensor, tensor: Tensor) -> bool:
    """Fills a large array with no second copy, if its tensor is a view, such as its transpose."""
    are_floats = _is_float(array) and stored.file.get_slice(stored.name).get_dtype() in _FLOATS
    if array.size <= _PIECE_SIZE or tensor.part != WHOLE or not are_floats:
        return False
    view = tensor.transform.to_tensor(array)
    if view.shape != stored.shape or not np.may_share_memory(view, array):
        return False
    for rows, piece in stored.pieces():
        view[rows] = piece
    return True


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


def _take_part(whole: np.ndarray, part: Part) -> np.ndarray:
    return whole if part == WHOLE else np.array_split(whole, part.of, part.axis)[part.index]


def _join_parts(parts: Mapping[Part, np.ndarray]) -> np.ndarray:
    if WHOLE in parts:
        return parts[WHOLE]
    in_order = sorted(parts, key=lambda part: part.index)
    return np.concatenate([parts[part] for part in in_order], in_order[0].axis)


def _is_float(array: np.ndarray | shapes.ShapeDtype) -> bool:
    return "float" in np.dtype(array.dtype).name  # To `np.issubdtype`, bfloat16 is no float.
