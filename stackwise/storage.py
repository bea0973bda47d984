"""Paths on this machine and in buckets, and the transfers between the two.

A path in a bucket is fsspec's `UPath`, which has the methods of a `Path` and is annotated as one.
Libraries that want a real file get a `local_copy`.
"""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from stackwise.extras import import_extra, install_advice

# The first four replace an object in one step, which checkpoints rely on. The last is for tests.
_BUCKET_SCHEMES = ("gs", "gcs", "s3", "s3a", "memory")
# One slash will do, since `Path("gs://x")` drops the other. One letter is a drive on Windows.
_URL = re.compile(r"([a-zA-Z][\w+.:-]+):/+(.*)", re.DOTALL)


def is_url(name: str | os.PathLike[str]) -> bool:
    """Tells whether a name, or a path, starts with a scheme such as `gs://`."""
    return _URL.match(str(name)) is not None


def as_path(name: str | os.PathLike[str]) -> Path:
    """Returns the path that a user means: a local one with `~` expanded, or one in a bucket."""
    url = _URL.match(str(name))
    if url is None:
        path = Path(name).expanduser()
        return path.absolute() if is_url(path) else path  # As for "./gs:/folder".
    if hasattr(name, "storage_options"):  # A `UPath` already, perhaps with its own credentials.
        return cast(Path, name)
    scheme, location = url[1].lower(), url[2]
    if scheme == "file":
        return Path("/", location)
    if scheme not in _BUCKET_SCHEMES:
        raise ValueError(
            f"Cannot use {scheme}://{location}. Give a local path, or one in gs:// or s3://."
        )
    if not location or re.search(r"[*?[#]|::", location):  # They mean something to fsspec.
        raise ValueError(f"Cannot use {scheme}://{location}. Name a bucket, without * ? [ # or ::.")
    upath = import_extra("upath", "cloud")
    try:
        import_extra("fsspec", "cloud").get_filesystem_class(scheme)
    except ImportError as error:
        problem = f"{scheme}:// needs a library that is optional. {install_advice('cloud')}"
        raise ModuleNotFoundError(problem) from error
    # A cached listing would hide what other processes write.
    return cast(Path, upath.UPath(f"{scheme}://{location}", use_listings_cache=False))


def local_path(name: str | os.PathLike[str], what: str) -> Path:
    """Is `as_path` for what must be on this machine; `what` names that in the error."""
    if (url := _URL.match(str(name))) and url[1].lower() != "file":
        raise ValueError(
            f"{what} cannot be at a URL such as {url[1]}://{url[2]}. Give a local path, such as "
            "that of a copy or of a mounted bucket."
        )
    return as_path(name)


def is_file(path: Path) -> bool:
    """Is `path.is_file()`, except that a bucket that does not answer is an error.

    fsspec says no then, and a run would start afresh over its own checkpoint.
    """
    if not is_url(path := as_path(path)):
        return path.is_file()
    try:
        with _reaching(path, "read"):
            return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """Yields a local file as it is, and downloads one in a bucket for the length of the block."""
    if not is_url(path := as_path(path)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="stackwise-") as folder:
        copy = Path(folder, path.name)
        with _reaching(path, "read"):
            remote: Any = path
            remote.fs.get_file(remote.path, str(copy))
        yield copy


def upload(file: Path, path: Path) -> None:
    """Copies a local file into a bucket, which shows it only once it is whole."""
    with _reaching(path, "write"):
        remote: Any = path
        remote.fs.put_file(str(file), remote.path)


@contextlib.contextmanager
def _reaching(path: Path, verb: str) -> Iterator[None]:
    """Turns a failed request into a `ConnectionError`, unless it only reads a missing file."""
    try:
        yield
    except Exception as error:  # The stores' libraries share no narrower base.
        if verb == "read" and isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"{path} does not exist.") from error
        raise ConnectionError(
            f"Cannot {verb} {path} ({type(error).__name__}: {error}). Check the bucket's name, "
            "your credentials and the network."
        ) from error
