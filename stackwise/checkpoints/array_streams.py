"""Trax's `.npy.gz` files: `.npy` records back to back, in one gzip stream."""

import contextlib
import gzip
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from stackwise.checkpoints.files import naming_damage, replacing
from stackwise.checkpoints.limits import is_readable, refuse_a_bomb
from stackwise.fastmath.types import Array
from stackwise.storage import as_path, local_copy


def np_to_file(
    list_of_nparrays: Iterable[Array], file_path: str | os.PathLike[str], compresslevel: int
) -> None:
    """Writes arrays atomically. The format lacks bfloat16, so its bits are stored as uint16."""
    path, arrays = as_path(file_path), list(list_of_nparrays)
    with writing_gzip(path, compresslevel) as file:
        for array in map(np.asarray, arrays):
            bits = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
            np.lib.format.write_array(file, bits, allow_pickle=False)
        n_bytes = file.tell()
    if compresslevel and not is_readable(path.stat().st_size, n_bytes):
        np_to_file(arrays, file_path, compresslevel=0)


def np_from_file(file_path: str | os.PathLike[str], compresslevel: int = 0) -> list[np.ndarray]:
    """Reads what `np_to_file` wrote, and refuses a truncated file. `compresslevel` is ignored."""
    arrays, path = [], as_path(file_path)
    with local_copy(path) as copy, naming_damage(path), gzip.open(copy) as file:
        if copy.stat().st_size == 0:  # A file of no arrays still has a gzip header.
            raise EOFError("the file is empty")
        refuse_a_bomb(copy)
        try:
            while file.peek(1):
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
        except MemoryError as error:
            raise ValueError("it announces an array too large for this machine") from error
    return arrays


@contextlib.contextmanager
def writing_gzip(path: Path, level: int) -> Iterator[gzip.GzipFile]:
    """Yields a gzip stream that replaces `path` once it is whole."""
    with (
        replacing(path) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile(path.name, "wb", level, raw) as file,
    ):
        yield file
