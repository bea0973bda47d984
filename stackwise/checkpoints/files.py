"""What every checkpoint format shares: the error for a damaged file, and atomic writing."""

import contextlib
import errno
import os
import pickle
import shutil
import tempfile
import tokenize
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import safetensors

from stackwise.errors import CheckpointError
from stackwise.storage import as_path, is_file, is_url, local_copy, upload

# How network and FUSE file systems say that they lack an operation. 524 is Linux's own ENOTSUPP.
UNSUPPORTED = frozenset(
    {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, 524}
)
# The end of the name of a folder of shards that Orbax has not finished.
UNFINISHED_SHARDS = ".shards.orbax-checkpoint-tmp"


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
    except (CheckpointError, ConnectionError, FileNotFoundError, PermissionError):
        raise
    except (
        OSError, EOFError, zlib.error, pickle.UnpicklingError, safetensors.SafetensorError,
        ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError,
        SyntaxError, tokenize.TokenError,
    ) as error:  # fmt: skip
        raise damaged(path, f"{type(error).__name__}: {str(error)[:200]}") from error


def replacing(path: Path) -> AbstractContextManager[Path]:
    """Yields a new local file, which takes the place of `path` once it is written.

    Readers therefore find the old file or the whole new one, whenever the process dies.
    """
    path = as_path(path)  # So that no caller turns a URL into a local folder.
    return _uploading(path) if is_url(path) else _renaming(path)


def append(path: Path, content: bytes) -> None:
    """Adds to the end of a file, durably. A bucket cannot, so there the whole file is replaced."""
    if is_url(path):
        content = content_of(path) + content
        with replacing(path) as partial:
            partial.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        with _where_supported():
            os.fsync(file.fileno())


def content_of(path: Path) -> bytes:
    """Returns a file's bytes, or none if there is no such file."""
    if not is_file(path):
        return b""
    with local_copy(path) as file:
        return file.read_bytes()


def remove_partial_files(folder: Path) -> None:
    """Removes what `replacing` and Orbax left in a local folder when their process was killed."""
    for scratch in [*folder.glob(".*.partial"), *folder.glob(f"*{UNFINISHED_SHARDS}")]:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _renaming(path: Path) -> Iterator[Path]:
    # The new file gets a folder, which also catches any temporary file that a library puts by it.
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    partial = scratch / path.name
    try:
        scratch.mkdir(parents=True)
        partial.touch()
        usual_permissions = partial.stat().st_mode
        yield partial
        with _where_supported():
            partial.chmod(usual_permissions)  # safetensors makes its files private to their owner.
        with partial.open("r+b") as file, _where_supported():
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
            with _where_supported():
                os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _uploading(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="stackwise-") as scratch:
        partial = Path(scratch, path.name)
        partial.touch()
        yield partial
        upload(partial, path)


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    """Skips an operation that the file system lacks. Any other failure is still an error."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
