"""What every checkpoint format shares: the error, and atomic writing."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


class CheckpointError(ValueError):
    """A checkpoint is damaged, is in an unknown format, or does not fit the model."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file beside `path`, and renames it to `path` once it is written and synced.

    Readers therefore find the old file or the whole new one, whenever the process dies.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch()
        usual_permissions = partial.stat().st_mode
        yield partial
        partial.chmod(usual_permissions)  # safetensors makes its files private to their owner.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # The rename is durable only once the folder is synced too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
