"""Parquet files, and folders of their parts."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stackwise.data.readers.frames import ROWS_AT_ONCE, Frame, arrow_frame
from stackwise.data.readers.rows import Row, abridged, match_columns
from stackwise.extras import require_extra
from stackwise.text_files import opened

_SUFFIX = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|snappy|zstd?))?$", re.IGNORECASE)
_NOTES_SUFFIXES = (".md", ".txt", ".json")
_HELD_OUT_WORDS = {"test", "validation", "valid", "val", "dev", "eval"}
_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BUFFER_SIZE = 2**16  # For each column. Without a buffer, a whole row group is read at once.


def is_parquet(path: Path) -> bool:
    """Tells whether a file is named as Parquet, or a folder holds only such files and notes."""
    if not path.is_dir():
        return bool(_SUFFIX.search(path.name))
    return any(True for _ in _data_files(path)) and all(map(is_parquet, _data_files(path)))


def parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of a file, or of a folder's parts in the order of their names.

    A subfolder such as `year=2020` gives its rows that cell, as text.
    """
    first_names: list[str] | None = None
    for part in _parts(path) if path.is_dir() else [path]:
        with _opened_frame(part) as frame:
            partition = _partition(part.relative_to(path), frame.names)
            names = match_columns([*frame.names, *partition], columns, str(part))
            first_names = first_names or list(names)
            if odd := sorted(set(names) ^ set(first_names)):
                raise ValueError(
                    f"{part}: of this part and the first, only one has {abridged(odd)}. Give all "
                    "parts the same columns, or move other tables out of the folder."
                )
            for i, cells in enumerate(frame.records):
                named = zip(names, [*cells, *partition.values()], strict=True)
                yield Row(f"{part}, row {i}", dict(named))


@contextlib.contextmanager
def _opened_frame(path: Path) -> Iterator[Frame]:
    require_extra("pyarrow", "tables")
    from pyarrow import parquet

    def records(frame: Frame) -> Iterator[list[Any]]:
        with _reading(path):
            yield from frame.records

    with opened(path) as file:
        with _reading(path):
            table = parquet.ParquetFile(
                file, buffer_size=_BUFFER_SIZE, pre_buffer=False, page_checksum_verification=True
            )
            batches = table.iter_batches(ROWS_AT_ONCE, use_threads=False)
            frame = arrow_frame(table.schema_arrow, batches)
        yield Frame(frame.names, records(frame))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Names the file in Arrow's errors."""
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, OverflowError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as Parquet ({str(error).strip()}). Write or copy it again, "
            "without encryption, or give it the suffix of its format."
        ) from error


def _data_files(folder: Path) -> Iterator[Path]:
    """Yields the files but for notes and those that writers hide, such as `_SUCCESS`."""
    for entry in folder.iterdir():
        if entry.name.startswith((".", "_")) and "=" not in entry.name:
            continue
        if entry.is_dir():
            yield from _data_files(entry)
        elif entry.suffix.lower() not in _NOTES_SUFFIXES:
            yield entry


def _parts(folder: Path) -> list[Path]:
    """Returns a folder's parts, part-2 before part-10, unless they are not one table."""
    parts = sorted(_data_files(folder), key=_with_padded_numbers)
    if (folder / "_delta_log").exists():
        raise ValueError(
            f"{folder} is a Delta table, whose parts may hold rows that were deleted. Export it as "
            "plain Parquet."
        )
    names = (name for x in parts for name in x.relative_to(folder).parts if "=" not in name)
    words = {word for name in names for word in re.findall("[a-z]+", name.lower())}
    if words & {"train", "training"} and (held_out := sorted(words & _HELD_OUT_WORDS)):
        raise ValueError(
            f"{folder} holds both 'train' and {held_out[0]!r} parts, which must not be mixed. Give "
            "one file, or a folder with the parts of one split."
        )
    return parts


def _with_padded_numbers(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix()), path


def _partition(part: Path, stored_names: Sequence[str]) -> dict[str, str | None]:
    """Returns the cells that the folders of a part stand for."""
    pairs = (map(urllib.parse.unquote, x.split("=", 1)) for x in part.parent.parts if "=" in x)
    return {
        name: None if value == _MISSING_PARTITION else value
        for name, value in pairs
        if name not in stored_names
    }
