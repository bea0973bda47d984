"""A run folder: its checkpoints, its config and its lock."""

import contextlib
import os
from contextlib import AbstractContextManager
from pathlib import Path

from stackwise.checkpoints import formats
from stackwise.distributed import processes
from stackwise.errors import CheckpointError
from stackwise.runs import saved_config
from stackwise.runs.checkpoint import Resumable, save_run
from stackwise.runs.lock import FolderLock

_SUFFIXES_IN_A_RUN = (".gin", ".gz", ".json", ".jsonl", ".safetensors")


class RunFolder:
    """The folder of one run. Of several processes, only the first locks it and writes logs.

    Args:
        path: The folder, which need not exist yet.
        takes_the_lock: Whether to keep other runs out while this one reads or writes.
        keeps_logs: Whether metrics go to `metrics.jsonl` and to TensorBoard's event files.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, takes_the_lock: bool = True, keeps_logs: bool = True
    ) -> None:
        self.path = Path(path).expanduser()
        self.keeps_logs = keeps_logs and processes.is_chief()
        self._lock = FolderLock(self.path) if takes_the_lock and processes.is_chief() else None

    @classmethod
    def of(cls, folder: "str | os.PathLike[str] | RunFolder") -> "RunFolder":
        """Returns a `RunFolder` as it is, and makes one of a path."""
        return folder if isinstance(folder, RunFolder) else cls(folder)

    def reading(self) -> AbstractContextManager[None]:
        """Holds the lock in a `with` block that takes in what the folder has."""
        return self._lock.reading() if self._lock else contextlib.nullcontext()

    def writing(self) -> AbstractContextManager[None]:
        """Holds the lock in a `with` block that trains or saves. Such blocks may nest."""
        return self._lock.writing() if self._lock else contextlib.nullcontext()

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
        with self.writing():
            config = save_run(run, self.path, basename)
            if processes.is_chief():
                saved_config.write_config(self.path, config)
        processes.all_agree("saved")  # Makes the others wait until the file is there.


def refuse_to_replace_a_runs_file(path: Path) -> None:
    """Raises an error if writing an output to `path` could destroy a run."""
    is_in_a_run = path.with_name(saved_config.FILE_NAME).exists()
    if path.is_file() and is_in_a_run and path.suffix in _SUFFIXES_IN_A_RUN:
        raise ValueError(
            f"The output would replace {path}, which a run needs. Choose another file."
        )
