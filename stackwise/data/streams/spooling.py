"""Keeps data in temporary files that are mapped into memory, so that it may be larger than that."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np

from stackwise.data.streams.positions import Example


class Computed(Sequence[Example]):
    """The sequence `f(0), ..., f(length - 1)`, whose items are made when they are asked for."""

    def __init__(self, length: int, f: Callable[[int], Example]) -> None:
        self._indices, self._f = range(length), f

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Example:
        chosen = self._indices[index]
        return list(map(self._f, chosen)) if isinstance(chosen, range) else self._f(chosen)


def spooled_bytes(pieces: Iterable[bytes]) -> np.ndarray:
    """Returns the pieces as one array of uint8."""
    with tempfile.TemporaryFile() as file:
        file.writelines(pieces)
        return _mapped(file)


def spooled(examples: Iterable[Example]) -> Sequence[Example]:
    """Reads all the examples once, and returns them as a sequence."""
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as index:
        end = 0
        index.write(bytes(8))
        for example in examples:
            end += file.write(pickle.dumps(example))
            index.write(end.to_bytes(8, "little"))
        content, offsets = _mapped(file), _mapped(index).view("<u8")
    return Computed(
        len(offsets) - 1, lambda i: pickle.loads(content[offsets[i] : offsets[i + 1]].data)
    )


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, np.uint8, "r")) if file.tell() else np.zeros(0, np.uint8)
