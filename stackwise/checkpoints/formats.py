"""Chooses between Stackwise's format and Trax's."""

from pathlib import Path

from stackwise.checkpoints import trax_format
from stackwise.checkpoints.record import Record, is_scattered, read_record, write_record
from stackwise.checkpoints.trax_arrays import FlatCheckpoint
from stackwise.storage import is_file, local_copy

OWN_SUFFIX = ".safetensors"
SUFFIXES = (OWN_SUFFIX, trax_format.SUFFIX)
# No safetensors file starts with these bytes, because its first byte is a multiple of 8.
_GZIP_MAGIC = b"\x1f\x8b"

# Decides the format if a file's name does not. `compat.install` sets it to Trax's suffix.
default_suffix = OWN_SUFFIX


def write_checkpoint(path: Path, record: Record) -> None:
    """Writes atomically, in the format of the name's suffix, or else in the default format."""
    is_named_for_trax = path.suffix in (".gz", ".pkl")
    defaults_to_trax = path.suffix != OWN_SUFFIX and default_suffix != OWN_SUFFIX
    if is_named_for_trax or defaults_to_trax:
        trax_format.write_trax_checkpoint(path, record)
    else:
        write_record(path, record)


def file_name(basename: str, record: Record | None = None) -> str:
    """Adds the default suffix, or `.safetensors` if `record` is sharded across processes.

    Trax's format cannot hold such arrays.
    """
    return basename + (OWN_SUFFIX if record and is_scattered(record) else default_suffix)


def checkpoint_meant_by(path: Path) -> Path:
    """Resolves a run folder to its checkpoint, and a missing `x.pkl.gz` to `x.safetensors`."""
    if path.is_dir():
        return find_checkpoint(path) or path / f"model{OWN_SUFFIX}"
    if path.name.endswith(trax_format.SUFFIX) and not is_file(path):
        return find_checkpoint(path.parent, path.name.removesuffix(trax_format.SUFFIX)) or path
    return path


def read_checkpoint(path: Path, like: Record | None = None) -> Record | FlatCheckpoint:
    """Reads either format, whatever the file is called. `like` is as for `read_record`."""
    if not is_file(path):
        other = find_checkpoint(path.parent, path.name.partition(".")[0])
        advice = f" Did you mean {other}?" if other else ""
        raise FileNotFoundError(f"There is no checkpoint file at {path}.{advice}")
    with local_copy(path) as copy:
        with copy.open("rb") as file:
            is_gzip = file.read(2) == _GZIP_MAGIC
        if is_gzip:
            return trax_format.read_trax_checkpoint(path, copy=copy)
        return read_record(path, like, copy=copy)


def find_checkpoint(folder: Path, basename: str = "model") -> Path | None:
    """Returns the checkpoint of that name in either format; of two, the one from the later step."""
    paths = [path for suffix in SUFFIXES if is_file(path := folder / (basename + suffix))]
    if len(paths) < 2:
        return next(iter(paths), None)
    return max(paths, key=lambda path: (read_checkpoint(path).step or 0, path.stat().st_mtime))
