"""Settings that speed up a whole process, and that importing therefore never changes."""

import ctypes
import os
import platform
import warnings
from pathlib import Path

from stackwise.storage import is_url, local_path

# The parameters of glibc's `mallopt`, from malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def tune_allocator() -> bool:
    """Makes glibc keep freed memory for reuse; tells whether it did. Other C libraries are left be.

    By default glibc hands large blocks back to the system, so each training step on a CPU faults
    the same pages in again. The price is that the process never shrinks, and peaks higher. Call it
    before the first computation: threads that exist by then keep their own pools.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1}
    return all([mallopt(parameter, value) for parameter, value in settings.items()])  # noqa: C419


def cache_compilations(
    folder: str | os.PathLike[str] | None = None, *, max_bytes: int = 2**31
) -> Path:
    """Keeps JAX's compiled programs in a folder, so that later processes start sooner; returns it.

    The default is `JAX_COMPILATION_CACHE_DIR`, or else `stackwise` in the user's cache folder. The
    files are programs, so nobody else should be able to write there. They can be deleted any time.
    Each call deletes those that are damaged, and the least recently used beyond `max_bytes`.
    """
    from stackwise.fastmath.backends.jax.backend import cache_compilations_in
    from stackwise.fastmath.backends.jax.cache_upkeep import prune_cache

    path = local_path(folder or _default_cache_folder(), "The compilation cache").absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(path, os.W_OK):
        prune_cache(path, max_bytes)
    cache_compilations_in(path)
    return path


def _default_cache_folder() -> str:
    own = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/stackwise"
    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR") or own
    if not is_url(chosen):
        return chosen
    warnings.warn(
        f"Compiled programs are kept in {own}, since {chosen} is a URL. To leave that to JAX, "
        "pass --no-compilation-cache, or do not call `cache_compilations`.",
        stacklevel=3,
    )
    return own
