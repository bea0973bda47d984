"""Keeps two runs from writing to one folder."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from stackwise.checkpoints.files import remove_partial_files, replacing
from stackwise.errors import FolderInUse

_THIS_INTERPRETER = uuid.uuid4().hex


class FolderLock:
    """The operating system releases it when a process ends, however that happens.

    It is held only while a loop reads or writes, so that a notebook's idle loop blocks nobody. In
    exchange, that loop must not go on once another process has taken the run further.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer_file = folder, folder / ".writer"
        self._lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
        self._known_writer: str | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Holds the lock while a loop takes in what the folder has."""
        with self._held() if os.access(self._folder, os.W_OK) else contextlib.nullcontext():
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
                remove_partial_files(self._folder)
                with replacing(self._writer_file) as partial:
                    partial.write_text(this_process, encoding="ascii")
            yield

    def _last_writer(self) -> str | None:
        return self._writer_file.read_text("latin-1") if self._writer_file.exists() else None

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FolderInUse(
                f"Another run is using {self._folder}. Wait for it, stop it, or use another folder."
            ) from None
        except NotImplementedError:
            warnings.warn(
                f"{self._folder} has no locks, so a second run is not kept out.", stacklevel=2
            )
        try:
            yield
        finally:
            self._lock.release()
