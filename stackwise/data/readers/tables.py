"""Tables in files: chooses the reader of CSV, TSV, JSON, Excel or Parquet by the suffix."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stackwise.data.readers.delimited import delimited_rows
from stackwise.data.readers.json_files import json_lines_rows, json_rows
from stackwise.data.readers.parquet import is_parquet, parquet_rows
from stackwise.data.readers.rows import Row, as_names
from stackwise.data.readers.workbooks import workbook_rows
from stackwise.data.streams.spooling import spooled
from stackwise.storage import local_path
from stackwise.text_files import TextFile, opened

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TSV_SUFFIXES = (".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_ZIP = b"PK\x03\x04"
# How files start that are no text, and what to say if the suffix has not chosen their reader.
_BINARY_FORMATS = {
    _ZIP: "is a zip archive or a workbook. Unpack an archive; name an Excel workbook .xlsx, and "
    "save any other, such as .ods or .xlsb, as .xlsx or CSV",
    b"PAR1\x15": "is a Parquet file. Name it .parquet",
    b"\xd0\xcf\x11\xe0": "is a workbook with a password, or in the old format .xls. Save it as "
    ".xlsx or CSV, without a password",
    b"ARROW1\0\0": "is an Arrow or Feather file. Save it as Parquet",
}


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    *,
    encoding: str | None = None,
    header: bool = True,
) -> Sequence[tuple[Any, ...]]:
    """Returns a tuple of the named cells for each row. The file may be larger than memory.

    Cells are strings in CSV and TSV, and plain Python values in JSON, Excel and Parquet. Names
    match in any letter case. Blank rows are left out, and so are lines above the header, with a
    warning.

    Args:
        path: A file, or a folder of Parquet parts. Excel, Parquet and JSON arrays need `tables`.
        columns: The names of the cells to return.
        encoding: That of a text. By default it is detected, with a warning unless it is UTF-8.
        header: If false, the columns of CSV, TSV and Excel are named "1", "2" and so on.

    Raises:
        ValueError: If a row cannot be read. The message has the file, the line and the cause.
    """
    names = as_names(columns)
    rows = table_rows(local_path(path, "The data"), names, encoding, header=header)
    return spooled(tuple(row.cells[name] for name in names) for row in rows)


def is_table(path: Path) -> bool:
    """Tells whether a path is for `table_rows`: a folder of Parquet parts, or no folder at all."""
    return not path.is_dir() or is_parquet(path)


def table_rows(
    path: Path, columns: Sequence[str], encoding: str | None = None, *, header: bool = True
) -> Iterator[Row]:
    """Yields all the cells of each row. `columns` must be among them, under exactly these names."""
    if not is_table(path):
        raise FileNotFoundError(
            f"{path} is a folder. Give the path of a file, or of a folder with only Parquet parts."
        )
    if is_parquet(path):
        return parquet_rows(path, columns)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _WORKBOOK_SUFFIXES:
        _refuse_binary_formats(path, but=_ZIP)
        return workbook_rows(path, columns, header=header)
    _refuse_binary_formats(path)
    file = TextFile.at(path, encoding)
    if suffix == ".json":
        return json_rows(file, columns)
    if suffix in _JSON_LINES_SUFFIXES:
        return json_lines_rows(file, columns)
    return delimited_rows(file, columns, header=header, is_tsv=suffix in _TSV_SUFFIXES)


def _refuse_binary_formats(path: Path, but: bytes | None = None) -> None:
    with opened(path) as file:
        start = file.read(8)
    for signature, problem in _BINARY_FORMATS.items():
        if start.startswith(signature) and signature != but:
            raise ValueError(f"{path} {problem}.")
