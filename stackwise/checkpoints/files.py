"""What every checkpoint format shares: the error for a damaged file, and atomic writing."""

import contextlib
import os
import pickle
import shutil
import tokenize
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import safetensors

from stackwise.errors import CheckpointError


def damaged(path: Path, evidence: str) -> CheckpointError:
    """Returns the error for a file that cannot be trusted."""
    return CheckpointError(
        f"{path} is damaged or is not a checkpoint ({evidence}). Restore it from a copy, or "
        "delete it to start afresh."
    )


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turns the many errors that reading a damaged file can raise into one `CheckpointError`."""
    try:
        yield
    except (CheckpointError, FileNotFoundError, PermissionError):
        raise
    except (
        OSError, EOFError, zlib.error, pickle.UnpicklingError, safetensors.SafetensorError,
        ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError,
        SyntaxError, tokenize.TokenError,
    ) as error:  # fmt: skip
        raise damaged(path, f"{type(error).__name__}: {str(error)[:200]}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file near `path`, and renames it to `path` once it is written and synced.

    Readers therefore find the old file or the whole new one, whenever the process dies.
    """
    # The new file gets a folder, which also catches any temporary file that a library puts by it.
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    partial = scratch / path.name
    try:
        scratch.mkdir(parents=True)
        partial.touch()
        usual_permissions = partial.stat().st_mode
        yield partial
        partial.chmod(usual_permissions)  # safetensors makes its files private to their owner.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        problem = f"Cannot write {path}, which is unchanged: {error.strerror}"
        raise type(error)(error.errno, problem) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if os.name == "posix":  # The rename is durable only once the folder is synced too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_partial_files(folder: Path) -> None:
    """Removes what `replacing` left in a folder when its process was killed."""
    for scratch in folder.glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)
