"""A run folder: its checkpoints, its config and its lock."""

import contextlib
import functools
import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from stackwise import fastmath
from stackwise.checkpoints import formats
from stackwise.distributed import processes
from stackwise.errors import CheckpointError
from stackwise.runs import saved_config
from stackwise.runs.checkpoint import Resumable, save_run
from stackwise.runs.lock import FolderLock
from stackwise.storage import as_path, is_file, is_url

_SUFFIXES_IN_A_RUN = (".gin", ".gz", ".json", ".jsonl", ".safetensors")


class RunFolder:
    """The folder of one run. Of several processes, only the first locks it and writes logs.

    Args:
        path: The folder, which need not exist yet, and may be in a bucket.
        takes_the_lock: Whether to keep other runs out while this one reads or writes.
        keeps_logs: Whether metrics go to `metrics.jsonl` and to TensorBoard's event files.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, takes_the_lock: bool = True, keeps_logs: bool = True
    ) -> None:
        self.path = as_path(path)
        self.keeps_logs = keeps_logs and processes.is_chief()
        self._lock = FolderLock(self.path) if takes_the_lock and processes.is_chief() else None

    @classmethod
    def of(cls, folder: "str | os.PathLike[str] | RunFolder") -> "RunFolder":
        """Returns a `RunFolder` as it is, and makes one of a path."""
        return folder if isinstance(folder, RunFolder) else cls(folder)

    def create(self) -> None:
        """Makes the folder if it is missing. A bucket has no folders, and is never made."""
        if not is_url(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def reading(self) -> AbstractContextManager[None]:
        """Holds the lock in a `with` block that takes in what the folder has."""
        return self._lock.reading() if self._lock else contextlib.nullcontext()

    def writing(self) -> AbstractContextManager[None]:
        """Holds the lock in a `with` block that trains or saves. Such blocks may nest."""
        return self._lock.writing() if self._lock else contextlib.nullcontext()

    def has_only_own_checkpoint(self) -> bool:
        """Tells whether a run would resume from Stackwise's format, which has all its weights."""
        found = [suffix for suffix in formats.SUFFIXES if is_file(self.path / f"model{suffix}")]
        return found == [formats.OWN_SUFFIX]

    def latest_checkpoint(self) -> Path | None:
        """Returns the checkpoint to resume from, if there is one, which all processes must see."""
        path = formats.find_checkpoint(self.path)
        if not processes.all_agree(path and (path.name, path.stat().st_size)):
            raise CheckpointError(
                f"The processes see different checkpoints in {self.path}. Use a folder that all "
                "machines share."
            )
        return path

    def save(self, run: Resumable, basename: str = "model") -> None:
        """Writes a checkpoint and `config.gin`, each atomically. Every process must call it."""
        try:
            with self.writing():
                _write(run, self.path, basename)
        except ConnectionError as error:
            if fastmath.process_count() > 1:  # Saving takes them all, and the others do not know.
                raise
            _write(run, self._refuge, basename)
            raise ConnectionError(
                f"{error} The checkpoint is in {self._refuge} instead. To go on from it, copy the "
                f"files there to {self.path}."
            ) from error
        processes.all_agree("saved")  # Makes the others wait until the file is there.

    @functools.cached_property
    def _refuge(self) -> Path:
        """A local folder for the checkpoints that the bucket did not take."""
        return Path(tempfile.mkdtemp(prefix="stackwise-run-"))


def _write(run: Resumable, folder: Path, basename: str) -> None:
    config = save_run(run, folder, basename)
    if processes.is_chief():
        saved_config.write_config(folder, config)


def refuse_to_replace_a_runs_file(path: Path) -> None:
    """Raises an error if writing an output to `path` could destroy a run."""
    is_in_a_run = is_file(path.with_name(saved_config.FILE_NAME))
    if is_file(path) and is_in_a_run and path.suffix in _SUFFIXES_IN_A_RUN:
        raise ValueError(
            f"The output would replace {path}, which a run needs. Choose another file."
        )
