"""Sequences that may be larger than memory: computed on demand, or spooled to a temporary file."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TypeVar, overload

import numpy as np

Item = TypeVar("Item")


class LazySequence(Sequence[Item]):
    """The sequence `f(0), ..., f(length - 1)`, whose items are made each time they are read."""

    def __init__(self, length: int, f: Callable[[int], Item]) -> None:
        self._indices, self._f = range(length), f

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Item]:
        return map(self._f, self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return list(map(self._f, self._indices[index]))
        return self._f(self._indices[index])


def spooled_bytes(pieces: Iterable[bytes]) -> np.ndarray:
    """Writes the pieces to a temporary file, and returns it as one array of uint8."""
    with tempfile.TemporaryFile() as file:
        file.writelines(pieces)
        return _memory_mapped(file)


def spooled(items: Iterable[Item]) -> Sequence[Item]:
    """Pickles the items to a temporary file, and returns a sequence that reads them from there."""
    with tempfile.TemporaryFile() as content_file, tempfile.TemporaryFile() as offset_file:
        offset = 0
        offset_file.write(offset.to_bytes(8, "little"))
        for item in items:
            offset += content_file.write(pickle.dumps(item))
            offset_file.write(offset.to_bytes(8, "little"))
        content, offsets = _memory_mapped(content_file), _memory_mapped(offset_file).view("<u8")
    return LazySequence(
        len(offsets) - 1, lambda i: pickle.loads(content[offsets[i] : offsets[i + 1]].data)
    )


def _memory_mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    if not file.tell():  # An empty file cannot be mapped.
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(file, np.uint8, "r"))
