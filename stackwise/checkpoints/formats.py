"""Chooses between Stackwise's format and Trax's."""

from pathlib import Path

from stackwise.checkpoints import trax_format
from stackwise.checkpoints.record import Record, read_record, write_record
from stackwise.checkpoints.trax_format import FlatCheckpoint

SUFFIXES = (".safetensors", trax_format.SUFFIX)
_GZIP_MARK = b"\x1f\x8b"  # No safetensors file starts so: its first byte is a multiple of 8.

# That of the checkpoints which `Loop` writes. The `trax` alias changes it.
run_suffix = SUFFIXES[0]


def write_checkpoint(path: Path, record: Record) -> None:
    """Writes atomically, in the format that the name tells, or else in that of `run_suffix`."""
    is_for_trax = path.suffix in (".gz", ".pkl") or SUFFIXES[0] not in (path.suffix, run_suffix)
    write = trax_format.write_trax_checkpoint if is_for_trax else write_record
    write(path, record)


def read_checkpoint(path: Path, like: Record | None = None) -> Record | FlatCheckpoint:
    """Reads either format, whatever the file is called. `like` is as for `read_record`."""
    if not path.is_file():
        other = find_checkpoint(path.parent, path.name.partition(".")[0])
        advice = f" Did you mean {other}?" if other else ""
        raise FileNotFoundError(f"There is no checkpoint file at {path}.{advice}")
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MARK
    return trax_format.read_trax_checkpoint(path) if is_gzip else read_record(path, like)


def find_checkpoint(folder: Path, basename: str = "model") -> Path | None:
    """Returns the checkpoint of that name in either format; of two, the one from the later step."""
    paths = [path for suffix in SUFFIXES if (path := folder / (basename + suffix)).is_file()]
    if len(paths) < 2:
        return next(iter(paths), None)
    return max(paths, key=lambda path: (_step_of(read_checkpoint(path)), path.stat().st_mtime_ns))


def _step_of(saved: Record | FlatCheckpoint) -> int:
    return (saved.header.get("step") if isinstance(saved, Record) else saved.step) or 0
