"""Sequences that may be larger than memory: computed on demand, or spooled to a temporary file."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np

Item = TypeVar("Item")
Sliceable = TypeVar("Sliceable", Sequence[Any], np.ndarray)

_FEWEST_SAMPLED, _MOST_SAMPLED, _MOST_CELLS = 2_000, 50_000, 1_000_000
_GOLDEN_RATIO = (1 + 5**0.5) / 2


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


def sample_of(items: Sequence[Item], cells_per_item: int = 1) -> list[Item]:
    """Returns all the items, or evenly spread ones if they are too many to keep in memory."""
    n_items = min(len(items), _MOST_SAMPLED, max(_FEWEST_SAMPLED, _MOST_CELLS // cells_per_item))
    # Steps of the golden ratio do not fall in with any period of the rows.
    places = np.arange(n_items) + np.arange(n_items) * _GOLDEN_RATIO % 1
    indices = range(n_items) if n_items == len(items) else places * len(items) // n_items
    return [items[int(i)] for i in indices]


def in_chunks(items: Sliceable, size: int = 1024) -> Iterator[Sliceable]:
    """Yields all the items, `size` at a time."""
    return (items[start : start + size] for start in range(0, len(items), size))


def spooled_bytes(pieces: Iterable[bytes]) -> np.ndarray:
    """Writes the pieces to a temporary file, and returns it as one array of uint8."""
    with contextlib.closing(_Spool()) as spool:
        for piece in pieces:
            spool.write(piece)
        return spool.mapped()


def spooled(items: Iterable[Item]) -> Sequence[Item]:
    """Pickles the items to a temporary file, and returns a sequence that reads them from there."""
    with contextlib.closing(_Spool()) as pickles, contextlib.closing(_Spool()) as ends:
        ends.write(bytes(8))
        for item in items:
            pickles.write(pickle.dumps(item))
            ends.write(pickles.size.to_bytes(8, "little"))
        content, offsets = pickles.mapped(), ends.mapped().view("<u8")
    return LazySequence(
        len(offsets) - 1, lambda i: pickle.loads(content[offsets[i] : offsets[i + 1]].data)
    )


class _Spool:
    """A temporary file, whose errors name its folder. Those of what is being read do not."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
        self.size = 0

    def write(self, piece: bytes) -> None:
        try:
            self.size += self._file.write(piece)
        except OSError as error:
            raise _with_the_folder(error) from error

    def mapped(self) -> np.ndarray:
        try:
            self._file.flush()
        except OSError as error:
            raise _with_the_folder(error) from error
        if not self.size:  # An empty file cannot be mapped.
            return np.zeros(0, np.uint8)
        return np.asarray(np.memmap(self._file, np.uint8, "r"))

    def close(self) -> None:
        # Bytes are left to flush only if an error is on its way, which this one would replace.
        with contextlib.suppress(OSError):
            self._file.close()


def _with_the_folder(error: OSError) -> OSError:
    return OSError(
        error.errno,
        f"The data's temporary file in {tempfile.gettempdir()} cannot be written "
        f"({error.strerror}). Make room there, or set TMPDIR to another folder.",
    )
