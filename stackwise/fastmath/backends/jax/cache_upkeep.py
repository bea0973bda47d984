"""Keeps the folder of JAX's compilation cache small and sound.

JAX never replaces an entry that a kill or a full disk cut short. Its own size limit needs file
locks, lists the folder at every write, and fails on entries that were written without it.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path

_ENTRIES = f"*-{'[0-9a-f]' * 64}-cache"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def prune_cache(folder: Path, max_bytes: int) -> None:
    """Deletes damaged entries, and the least recently used ones beyond `max_bytes`."""
    stamp = folder / ".checked"  # Entries that are older have been read once, which is enough.
    checked_at = stamp.stat().st_mtime if stamp.exists() else 0
    stamp.write_bytes(b"\n")
    entries: dict[Path, os.stat_result] = {}
    for path in folder.glob(_ENTRIES):
        with contextlib.suppress(FileNotFoundError):  # Other processes prune too.
            entries[path] = path.stat()
    room = max_bytes
    for path, info in sorted(entries.items(), key=lambda x: -max(x[1].st_atime, x[1].st_mtime)):
        with contextlib.suppress(FileNotFoundError):
            is_new = info.st_mtime >= checked_at
            if info.st_size > room or (is_new and _is_damaged(path.read_bytes())):
                path.unlink()
            else:
                room -= info.st_size


def _is_damaged(entry: bytes) -> bool:
    """Tries to unpack an entry. JAX packs with Zstandard where it finds that, or else with zlib."""
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        importlib.import_module(zstd if entry.startswith(_ZSTD_MAGIC) else "zlib").decompress(entry)
    except ImportError:  # It belongs to another environment, and this one will not ask for it.
        return False
    except Exception:  # Each of the three has an error class of its own.
        return True
    return False
