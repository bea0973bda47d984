"""Limits on what a file may unpack to, so that a small one cannot exhaust memory or patience."""

import gzip
import os
from pathlib import Path

from stackwise.errors import CheckpointError

_FACTOR = "STACKWISE_CHECKPOINT_LIMIT_FACTOR"


def refuse_a_bomb(path: Path) -> None:
    """Refuses a gzip file that unpacks to more than the limit, and holds little of it meanwhile."""
    # Slots that are mostly zeros compress a thousandfold, so a ratio alone would not do.
    limit = max(2**30, 100 * path.stat().st_size) * _factor()
    with gzip.open(path) as file:
        while file.read(2**20):
            if file.tell() > limit:
                raise over_the_limit(path, f"{limit:,} bytes")


def max_objects(file_size: int) -> int:
    """Returns the most instructions that a pickle may have, and the most objects it may hold."""
    return max(10**6, 4 * file_size) * _factor()


def over_the_limit(path: Path, amount: str) -> CheckpointError:
    """Returns the error for a file that unpacks to more than `amount`."""
    return CheckpointError(
        f"{path} unpacks to more than {amount}, the limit for a file of its size. If you trust "
        f"it, multiply the limit by setting {_FACTOR}, to 10 for instance."
    )


def _factor() -> int:
    text = os.environ.get(_FACTOR, "1")
    if not text.isdecimal() or int(text) < 1:
        raise CheckpointError(f"{_FACTOR} must be a positive integer; got {text!r}.")
    return int(text)
