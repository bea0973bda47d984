"""Files of arrays: NumPy's .npy and .npz, and IDX, in which MNIST and its kin come."""

import functools
import gzip
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from stackwise.data.streams.spooling import spooled_bytes
from stackwise.storage import local_path
from stackwise.text_files import opened

_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_ARRAY_SUFFIX = re.compile(r"(\.np[yz]|[-.]idx\d?(-\w+)?)(\.gz)?$", re.IGNORECASE)
_ZIP_MAGIC = b"PK"
# The words in an array's name that tell its split. For evaluation, earlier ones are preferred.
_HELD_OUT_WORDS = ("validation", "valid", "val", "dev", "eval", "test", "t10k")
_TRAINING_WORDS = ("train", "training")
_USUAL_INPUT_NAMES = ("x", "images", "image", "inputs", "input", "features", "data")
_USUAL_LABEL_NAMES = ("y", "labels", "label", "targets", "target")

ArraySource: TypeAlias = Path | tuple[Any, ...]


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Returns, by name, the arrays in a .npy, .npz or IDX file, or in a folder of such files.

    The files may be gzipped. The arrays are mapped into memory, so they may be larger than it.
    """
    path = local_path(path, "The data")
    files = sorted(filter(_is_array_file, path.iterdir())) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} holds no .npy, .npz or IDX file.")
    arrays: dict[str, np.ndarray] = {}
    for file in files:
        for name, array in _arrays_in(file).items():
            if name in arrays and not np.array_equal(arrays[name], array):
                raise ValueError(f"{file}: another file there has an array {name!r}. Rename one.")
            arrays[name] = array
    return arrays


def _is_array_file(path: Path) -> bool:
    return bool(_ARRAY_SUFFIX.search(path.name)) and not path.name.startswith(".")


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    with opened(path) as file:
        try:
            if not file.peek(2).startswith(_ZIP_MAGIC):
                name = _ARRAY_SUFFIX.sub("", path.name)
                return {name: _read_array(file, can_map=not isinstance(file, gzip.GzipFile))}
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): _read_array(archive.open(name), can_map=False)
                    for name in archive.namelist()
                }
        except (ValueError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} cannot be read as .npy, .npz or IDX: {error}. Save or copy it again."
            ) from error


def _read_array(file: Any, can_map: bool) -> np.ndarray:
    """Maps a .npy or IDX file into memory: itself if it can, or else an unpacked copy."""
    shape, is_fortran, dtype = _read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which would run code, instead of numbers")
    if can_map and file.peek(1):
        content = np.asarray(np.memmap(file, np.uint8, "r", file.tell()))
    else:
        content = spooled_bytes(iter(functools.partial(file.read, 2**20), b""))
    if len(content) != (n_bytes := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"an array {list(shape)} takes {n_bytes} bytes, not {len(content)}")
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the shape, whether the order is Fortran's, and the dtype."""
    start = file.peek(4)[:4]
    # IDX starts with two zeros, the dtype's code and the rank. A uint32 for each axis follows.
    if len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_DTYPES:
        _, *shape = np.frombuffer(file.read(4 + 4 * start[3]), ">u4").tolist()
        return tuple(shape), False, np.dtype(_IDX_DTYPES[start[2]])
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


class ArrayNames(NamedTuple):
    """The names of the arrays to take from files, without their splits; by default usual ones."""

    inputs: Sequence[str] = ()
    labels: str | None = None


def is_array_source(source: object) -> TypeGuard[ArraySource]:
    """Tells whether a source is a file of arrays, a folder, or a tuple of arrays or tensors."""
    if isinstance(source, Path):
        return source.is_dir() or _is_array_file(source)
    return isinstance(source, tuple) and all(hasattr(x, "shape") for x in source)


def array_splits(
    source: ArraySource, names: ArrayNames, has_labels: bool
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yields the place and `[inputs, labels]` of the training data, then of any held-out data."""
    if isinstance(source, Path):
        place = str(source)
        if len(names.inputs) > 1:
            raise ValueError(f"input_columns must name one array; got {names.inputs}.")
        splits = _pick_arrays(read_arrays(source), names, has_labels, place)
    else:
        place, splits = "the arrays", [[np.asarray(x) for x in source]]
    for arrays in splits:
        is_complete = len(arrays) == (2 if has_labels else 1) and arrays[0].ndim and arrays[0].size
        if not is_complete or arrays[0].shape[:1] != arrays[-1].shape[:1]:
            shapes = [list(array.shape) for array in arrays]
            raise ValueError(f"{place}: inputs and labels need a row per example; got {shapes}.")
        yield place, arrays


def _pick_arrays(
    arrays: Mapping[str, np.ndarray], names: ArrayNames, has_labels: bool, place: str
) -> list[list[np.ndarray]]:
    def pick(split: dict[str, np.ndarray], name: str | None, usual: Sequence[str]) -> np.ndarray:
        stems = usual if name is None else [" ".join(_words(name))]
        matches = [array for stem, array in split.items() if stem in stems]
        if len(split) == 1 and not has_labels:  # A lone array to predict from may have any name.
            matches = list(split.values())
        if len(matches) != 1:
            raise ValueError(
                f"{place}: cannot tell which array is {name or usual[0]!r}, of {list(arrays)}. "
                "Name them x and y, or x_train, y_train, x_test and y_test; or give their names."
            )
        return matches[0]

    input_name = names.inputs[0] if names.inputs else None
    picked = []
    for split in _by_split(arrays):
        picked.append([pick(split, input_name, _USUAL_INPUT_NAMES)])
        if has_labels:
            picked[-1].append(pick(split, names.labels, _USUAL_LABEL_NAMES))
    return picked


def _by_split(arrays: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Returns the training arrays and the preferred held-out ones, where there are any.

    Each is keyed by its stem, which is the words of its name without that of the split.
    """
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        split = next((word for word in _words(name) if word in _HELD_OUT_WORDS), "train")
        stem = " ".join(word for word in _words(name) if word not in (split, *_TRAINING_WORDS))
        splits.setdefault(split, {})[stem] = array
    held_out = [word for word in _HELD_OUT_WORDS if word in splits]
    return [splits[split] for split in ["train", *held_out[:1]] if split in splits]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
