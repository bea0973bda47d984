"""Digests of examples, and the choice of examples by digest. Memory does not grow with the data."""

import collections
import hashlib
import itertools
import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from stackwise.data.streams.positions import Example
from stackwise.data.streams.spooling import LazySequence, spooled_bytes

_N_AT_ONCE = 2**12


def digest(value: object) -> bytes:
    """Returns 8 bytes that depend on a value, but not on the machine or on how it was stored.

    Floats count as the float32 that a model gets, so 1, 1.0 and 1.00000001 have one digest.
    """
    return hashlib.blake2b(_content(value), digest_size=8).digest()


def _content(value: object) -> bytes:
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, (list, tuple)):
        return b"l" + b"".join(map(digest, value))
    if isinstance(value, Mapping):
        return b"m" + b"".join(sorted(map(digest, value.items())))
    if isinstance(value, int):
        is_exact = abs(value) <= 2**53
        return _numbers(np.asarray(value, np.int64)) if is_exact else b"i" + hex(value).encode()
    if isinstance(value, float) and abs(value) < 1e38:  # As `_numbers` does, but much sooner.
        return b"n()" + struct.pack("<d", struct.unpack("f", struct.pack("f", value))[0] + 0.0)
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return _content(array.tolist()) if array.dtype.kind in "OSU" else _numbers(array)
    return b"p" + pickle.dumps(value, protocol=4)


def _numbers(array: np.ndarray) -> bytes:
    if array.dtype != np.uint8:  # Images stay as they are, which is quicker.
        with np.errstate(over="ignore"):
            array = array if array.dtype.kind in "biu" else array.astype(np.float32)
        array = (array.astype(np.float64) + 0.0).astype("<f8")  # The sum turns -0.0 into 0.0.
    return f"n{array.shape}".encode() + array.tobytes()


def digests(values: Iterable[object]) -> np.ndarray:
    """Returns each value's digest as a uint64, in a temporary file."""
    return spooled_bytes(map(digest, values)).view("<u8")


def with_copies_numbered(keys: np.ndarray) -> np.ndarray:
    """Returns digests that also tell the first, second and later copies of a key apart."""
    counters: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    return digests((key, next(counters[key])) for key in map(int, keys))


def threshold_for(keys: np.ndarray, share: float, at_most: int = 2**64) -> int:
    """Returns the digest below which `share` of all digests lie.

    It is moved as little as it takes to have some of the `keys` on each side.
    """
    least, greatest = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    if not 0 < share < 1 or least == greatest:
        raise ValueError(
            f"Cannot hold out {share} of {len(keys)} example(s). held_out must lie strictly "
            "between 0 and 1, and leave different ones to train on."
        )
    return max(least + 1, min(int(share * 2**64), at_most, greatest))


def split_at(
    examples: Sequence[Example], keys: np.ndarray, threshold: int
) -> tuple[Sequence[Example], Sequence[Example]]:
    """Returns the examples whose keys reach the threshold, and then the others; both in order."""

    def side(is_below: bool) -> Sequence[Example]:
        starts = range(0, len(keys), _N_AT_ONCE)
        are_below = (keys[start : start + _N_AT_ONCE] < np.uint64(threshold) for start in starts)
        found = (i + np.flatnonzero(x == is_below) for i, x in zip(starts, are_below, strict=True))
        indices = spooled_bytes(x.astype(np.int64).tobytes() for x in found).view(np.int64)
        return LazySequence(len(indices), lambda i: examples[int(indices[i])])

    return side(is_below=False), side(is_below=True)
