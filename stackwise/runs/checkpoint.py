"""Saves and resumes anything that offers named arrays and a header."""

from pathlib import Path
from typing import Protocol

from stackwise.checkpoints import formats
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.fitting import cannot_resume
from stackwise.checkpoints.record import Record, is_scattered
from stackwise.distributed import processes
from stackwise.runs import saved_config


class Resumable(Protocol):
    """A run, as far as checkpoints are concerned. Its headers have at least `step` and `seed`."""

    def template(self) -> Record:
        """Returns its present arrays, whose names, shapes and sharding loaded ones take."""

    def to_record(self) -> Record:
        """Returns all that it needs to go on, or raises an error if that is not worth keeping."""

    def restore(self, record: Record, path: Path) -> None:
        """Goes back to a record whole, or raises an error that names `path` and changes nothing."""


def save_run(run: Resumable, folder: Path, basename: str) -> str:
    """Writes a checkpoint with gin's bindings in it, and returns their text."""
    record = run.to_record()
    record.header["config"] = config = saved_config.config_text(record.header["seed"])
    if processes.is_chief() or is_scattered(record):
        formats.write_checkpoint(folder / formats.file_name(basename, record), record)
    return config


def resume_run(run: Resumable, path: Path) -> str | None:
    """Restores a run from a checkpoint in any format; returns its gin bindings, if it has them."""
    template = run.template()
    saved = formats.read_checkpoint(path, like=template)
    if saved.step is None:
        raise cannot_resume(path, "it holds a model, but no training run")
    with naming_damage(path):
        record = saved.named_like(template).completed_from(template, path)
        config: str | None = record.header["config"]
    run.restore(record, path)
    return config
