"""Files of arrays: NumPy's .npy and .npz, and IDX, in which MNIST and its kin come."""

import functools
import math
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stackwise.data.streams.spooling import spooled_bytes
from stackwise.text_files import opened

_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FILE_NAME = re.compile(r"(\.np[yz]|[-.]idx\d?(-\w+)?)(\.gz)?$", re.IGNORECASE)
# The words in an array's name that tell its part. For evaluation, earlier ones are preferred.
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test", "t10k")
_TRAINING = ("train", "training")
_INPUTS = ("x", "images", "image", "inputs", "input", "features", "data")
_LABELS = ("y", "labels", "label", "targets", "target")


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Returns, by name, the arrays in a .npy, .npz or IDX file, or in a folder of such files.

    The files may be gzipped. The arrays are mapped into memory, so they may be larger than it.
    """
    path = Path(path).expanduser()
    files = sorted(filter(is_array_file, path.iterdir())) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} holds no .npy, .npz or IDX file.")
    arrays: dict[str, np.ndarray] = {}
    for file in files:
        for name, array in _arrays_in(file).items():
            if name in arrays and not np.array_equal(arrays[name], array):
                raise ValueError(f"{file}: another file there has an array {name!r}. Rename one.")
            arrays[name] = array
    return arrays


def is_array_file(path: Path) -> bool:
    """Tells by a file's name whether it holds arrays."""
    return bool(_FILE_NAME.search(path.name)) and not path.name.startswith(".")


def pick_arrays(
    arrays: Mapping[str, np.ndarray], wanted: list[str | None], place: str
) -> list[list[np.ndarray]]:
    """Returns the inputs and any labels, and a second such list if some are marked as held out.

    `wanted` has the name of each, without its part, or None for the usual ones.
    """
    by_part: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        part = next((word for word in _words(name) if word in _HELD_OUT), "train")
        stem = " ".join(word for word in _words(name) if word not in (part, *_TRAINING))
        by_part.setdefault(part, {})[stem] = array

    def picked(part: dict[str, np.ndarray], name: str | None, usual: tuple[str, ...]) -> np.ndarray:
        names = usual if name is None else [" ".join(_words(name))]
        found = [x for stem, x in part.items() if stem in names or len(part) == len(wanted) == 1]
        if len(found) != 1:
            raise ValueError(
                f"{place}: cannot tell which array is {name or usual[0]!r}, of {list(arrays)}. "
                "Name them x and y, or x_train, y_train, x_test and y_test; or give their names."
            )
        return found[0]

    parts = [*{"train"} & set(by_part), *[part for part in _HELD_OUT if part in by_part][:1]]
    return [
        [picked(by_part[part], *each) for each in zip(wanted, (_INPUTS, _LABELS), strict=False)]
        for part in parts
    ]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    with opened(path) as file:
        try:
            if not file.peek(2).startswith(b"PK"):
                return {_FILE_NAME.sub("", path.name): _array(file, hasattr(file, "raw"))}
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                return {x.removesuffix(".npy"): _array(archive.open(x), False) for x in names}
        except (ValueError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} cannot be read as .npy, .npz or IDX: {error}. Save or copy it again."
            ) from error


def _array(file: Any, is_plain_file: bool) -> np.ndarray:
    shape, is_fortran, dtype = _header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which would run code, instead of numbers")
    if is_plain_file and file.peek(1):
        content = np.asarray(np.memmap(file, np.uint8, "r", file.tell()))
    else:
        content = spooled_bytes(iter(functools.partial(file.read, 2**20), b""))
    if len(content) != (n_bytes := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"an array {list(shape)} takes {n_bytes} bytes, not {len(content)}")
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = file.peek(4)[:4]
    if len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_DTYPES:
        _, *shape = np.frombuffer(file.read(4 + 4 * start[3]), ">u4").tolist()
        return tuple(shape), False, np.dtype(_IDX_DTYPES[start[2]])
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
