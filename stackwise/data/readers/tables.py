"""Tables: CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import collections
import csv
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stackwise.data.readers.rows import (
    Row,
    as_names,
    match_columns,
    normalised_name,
    row_with_columns,
)
from stackwise.data.streams.spooling import spooled
from stackwise.text_files import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TSV_SUFFIXES = (".tsv", ".tab")
_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 50
_LONGEST_CELL = 2**26


def read_table(path: str | os.PathLike[str], columns: Sequence[str]) -> Sequence[tuple[Any, ...]]:
    """Returns a tuple of the named cells for each row. The file may be larger than memory.

    Cells are strings, or what JSON holds. Names match in any letter case. Blank rows are left out,
    and so are lines above the header, with a warning.

    Raises:
        ValueError: If a row cannot be read. The message has the file, the line and the cause.
    """
    names = as_names(columns)
    rows = table_rows(Path(path).expanduser(), names)
    return spooled(tuple(row.cells[name] for name in names) for row in rows)


def table_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yields all the cells of each row. `columns` must be among them, under exactly these names."""
    if _format_suffix(path) in _JSON_SUFFIXES:
        return _json_rows(path, columns)
    return _delimited_rows(path, columns)


def _format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    advice = "Write one {...} on each line."
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}:{number}"
        try:
            cells = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"the line is not JSON ({error.msg}, column {error.colno})"
            raise ValueError(f"{place}: {problem}. {advice}") from error
        if not isinstance(cells, dict):
            raise ValueError(f"{place}: the line holds no object. {advice}")
        yield row_with_columns(cells, columns, place)


def _delimited_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    n_lines_above, delimiter, _ = _find_header(path, columns)
    is_quoted = delimiter != "\t" or not _quotes_are_text(path, n_lines_above)
    records = _records(path, n_lines_above, delimiter, is_quoted)
    place, header = next(records)
    names = match_columns(header, columns, place)
    while not names[-1]:  # Spreadsheets save empty columns at the end.
        names.pop()
    normalised_header = list(map(normalised_name, names))
    for place, cells in records:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{place}: the row has {len(cells)} cell(s), but the header has {len(names)}. Mend "
                f"or remove the row; a cell that holds {delimiter!r} needs double quotes."
            )
        if list(map(normalised_name, cells[: len(names)])) == normalised_header:
            raise ValueError(f"{place}: the header comes again. Remove that line.")
        yield Row(place, dict(zip(names, cells, strict=False)))


class _Header(NamedTuple):
    """A line that may be the header, split at a character that may be the delimiter."""

    n_lines_above: int
    delimiter: str
    names: list[str]


def _find_header(path: Path, columns: Sequence[str]) -> _Header:
    """Returns the first line that has all the columns, split so that it has the most names."""
    lines = list(itertools.islice(read_lines(path), _LINES_SEARCHED_FOR_HEADER))
    delimiters = _DELIMITERS
    if _format_suffix(path) in _TSV_SUFFIXES:
        delimiters = "\t" + delimiters  # The first wins a tie.
    candidates = [
        _Header(i, x, next(csv.reader([line], delimiter=x, skipinitialspace=True), []))
        for i, line in enumerate(lines)
        if line.strip(_DELIMITERS + " \n")
        for x in delimiters
    ]
    if not candidates:
        raise ValueError(f"{path} is empty. It needs a header, and a row for each example.")
    wanted = set(map(normalised_name, columns))
    complete = [x for x in candidates if wanted <= set(map(normalised_name, x.names))]
    if not complete:
        # Of the first five lines, the fullest is most likely the header. This names what it lacks.
        fullest = max(candidates[: 5 * len(delimiters)], key=lambda x: sum(map(bool, x.names)))
        match_columns(fullest.names, columns, f"{path}:{fullest.n_lines_above + 1}")
    header = min(complete, key=lambda x: (x.n_lines_above, -len(x.names)))
    if header.n_lines_above > candidates[0].n_lines_above:
        warnings.warn(
            f"{path}:{header.n_lines_above + 1}: this is the header, so the lines above it are not "
            "data.",
            stacklevel=2,
        )
    return header


class _UnpairedQuotesError(ValueError):
    """A row cannot be read if its quotes are taken to enclose cells."""


def _quotes_are_text(path: Path, n_lines_above: int) -> bool:
    """Tells whether a TSV's quotes belong to its cells, as many programs write it.

    They do if all lines have the same number of tabs, and taking the quotes to enclose cells would
    fail or join lines.
    """
    widths = collections.Counter(
        len(cells) for _, cells in _records(path, n_lines_above, "\t", is_quoted=False)
    )
    if len(widths) != 1:
        return False
    try:
        n_rows = sum(1 for _ in _records(path, n_lines_above, "\t", is_quoted=True))
    except _UnpairedQuotesError:
        return True
    return n_rows != widths.total()


def _records(
    path: Path, n_lines_above: int, delimiter: str, is_quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row that is not blank, from the header on."""
    reader = csv.reader(
        itertools.islice(read_lines(path), n_lines_above, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    place = f"{path}:{n_lines_above + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield place, cells
            place = f"{path}:{n_lines_above + reader.line_num + 1}"
    except csv.Error as error:
        raise _UnpairedQuotesError(
            f"{place}: the row's quotes do not pair up ({error}). Put the cell in double quotes, "
            "and double those inside it."
        ) from error
