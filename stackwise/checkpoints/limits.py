"""Limits on what a file may unpack to, so that a small file cannot exhaust memory or time."""

import gzip
import os
from pathlib import Path

from stackwise.errors import CheckpointError

_FACTOR_VARIABLE = "STACKWISE_CHECKPOINT_LIMIT_FACTOR"


def refuse_a_bomb(path: Path) -> None:
    """Refuses a decompression bomb: a gzip file that unpacks to more than the limit.

    The file is read a megabyte at a time, so the check itself needs little memory.
    """
    limit = _max_bytes(path.stat().st_size) * _factor()
    with gzip.open(path) as file:
        while file.read(2**20):
            if file.tell() > limit:
                raise over_the_limit(path, f"{limit:,} bytes")


def max_objects(file_size: int) -> int:
    """Returns the most instructions that a pickle may have, and the most objects it may hold."""
    return _max_objects(file_size) * _factor()


def is_readable(file_size: int, n_bytes: int, n_objects: int = 0) -> bool:
    """Tells whether the default limits let a file unpack to so much.

    If not, its writer must store it uncompressed, which is always within them.
    """
    return n_bytes <= _max_bytes(file_size) and n_objects <= _max_objects(file_size)


def over_the_limit(path: Path, amount: str) -> CheckpointError:
    """Returns the error for a file that unpacks to more than `amount`."""
    return CheckpointError(
        f"{path} unpacks to more than {amount}, the limit for a file of its size. If you trust "
        f"it, multiply the limit by setting {_FACTOR_VARIABLE}, to 10 for instance."
    )


def _max_bytes(file_size: int) -> int:
    # An optimizer's slots may be mostly zeros and compress a thousandfold, hence the fixed floor.
    return max(2**30, 100 * file_size)


def _max_objects(file_size: int) -> int:
    return max(10**6, 4 * file_size)


def _factor() -> int:
    text = os.environ.get(_FACTOR_VARIABLE, "1")
    if not text.isdecimal() or int(text) < 1:
        raise CheckpointError(f"{_FACTOR_VARIABLE} must be a positive integer; got {text!r}.")
    return int(text)
