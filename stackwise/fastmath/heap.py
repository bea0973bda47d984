"""Hands freed memory back to the system, while a large tree of arrays is replaced by a copy."""

import ctypes
import functools
import platform
from collections.abc import Callable

_MIN_BYTES = 2**20


def release_freed_memory(n_bytes: int) -> None:
    """Shrinks the process by what has been freed, if that may be `n_bytes` and is worth a call.

    glibc cannot fit an aligned array into the gap that another of its size has left. So without
    this, the process would grow by the whole tree, although each array is freed in turn.
    """
    if n_bytes >= _MIN_BYTES and (trim := _malloc_trim()):
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
