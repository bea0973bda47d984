"""Keeps two runs from writing to one folder."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from stackwise.checkpoints.files import UNSUPPORTED, content_of, remove_partial_files, replacing
from stackwise.errors import FolderInUse
from stackwise.storage import is_url

_THIS_INTERPRETER = uuid.uuid4().hex


class FolderLock:
    """The operating system releases it when a process ends, however that happens.

    It is held only while a loop reads or writes, so that a notebook's idle loop blocks nobody. In
    exchange, that loop must not go on once another process has taken the run further. That
    second rule also holds where there are no locks, as in a bucket: the earlier run is refused at
    its next save.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer_file = folder, folder / ".writer"
        self._lock = None if is_url(folder) else _file_lock(folder / ".lock")
        self._known_writer: str | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Holds the lock while a loop takes in what the folder has."""
        can_lock = self._lock is not None and os.access(self._folder, os.W_OK)
        with self._held() if can_lock else contextlib.nullcontext():
            yield
            self._known_writer = self._last_writer()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the lock while a loop trains or saves."""
        with self._held():
            writer, this_process = self._last_writer(), f"{_THIS_INTERPRETER} {os.getpid()}"
            if writer not in (None, this_process, self._known_writer):
                raise FolderInUse(
                    f"Another process has written to {self._folder} since this loop read it. Call "
                    "`load_checkpoint()` to go on from that run, or use another folder."
                )
            if writer != this_process:
                if not is_url(self._folder):
                    remove_partial_files(self._folder)
                with replacing(self._writer_file) as partial:
                    partial.write_text(this_process, encoding="ascii")
            yield

    def _last_writer(self) -> str | None:
        return content_of(self._writer_file).decode("latin-1") or None

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        if self._lock is None:
            yield
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FolderInUse(
                f"Another run is using {self._folder}. Wait for it, stop it, or use another folder."
            ) from None
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            warnings.warn(
                f"{self._folder} has no locks. If a second run starts there, this one stops at "
                "its next save.",
                stacklevel=2,
            )
        try:
            yield
        finally:
            self._lock.release()


def _file_lock(path: Path) -> filelock.BaseFileLock:
    # A soft lock is a file that outlives a killed run, and would keep its restart out.
    return filelock.FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False)
