"""Tables: CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import collections
import csv
import itertools
import json
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stackwise.data.readers.rows import (
    Row,
    as_names,
    distinct_names,
    match_columns,
    normalised_name,
    require_whole_characters,
    row_with_columns,
)
from stackwise.data.streams.spooling import spooled
from stackwise.storage import local_path
from stackwise.text_files import LONGEST_LINE, TextFile

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TSV_SUFFIXES = (".tsv", ".tab")
_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 50
_CHARACTERS_SEARCHED_FOR_HEADER = 2**20


def read_table(
    path: str | os.PathLike[str], columns: Sequence[str], *, encoding: str | None = None
) -> Sequence[tuple[Any, ...]]:
    """Returns a tuple of the named cells for each row. The file may be larger than memory.

    Cells are strings, or what JSON holds. Names match in any letter case. Blank rows are left out,
    and so are lines above the header, with a warning. Without an `encoding`, it is detected, with
    a warning unless it is UTF-8.

    Raises:
        ValueError: If a row cannot be read. The message has the file, the line and the cause.
    """
    names = as_names(columns)
    rows = table_rows(local_path(path, "The data"), names, encoding)
    return spooled(tuple(row.cells[name] for name in names) for row in rows)


def table_rows(path: Path, columns: Sequence[str], encoding: str | None = None) -> Iterator[Row]:
    """Yields all the cells of each row. `columns` must be among them, under exactly these names."""
    file = TextFile.at(path, encoding)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES:
        return _json_rows(file, columns)
    # The first delimiter wins a tie.
    return _delimited_rows(
        file, columns, "\t" + _DELIMITERS if suffix in _TSV_SUFFIXES else _DELIMITERS
    )


def _json_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    advice = "Write one {...} on each line."
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        place = f"{file.name}:{number}"
        try:
            cells = decoder.decode(line)
        except json.JSONDecodeError as error:
            problem = f"the line is not JSON ({error.msg}, column {error.colno})"
            raise ValueError(f"{place}: {problem}. {advice}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}. Mend or remove the line.") from error
        if not isinstance(cells, dict):
            raise ValueError(f"{place}: the line holds no object. {advice}")
        row = row_with_columns(cells, columns, place)
        if "\\u" in line:
            for column in columns:
                require_whole_characters(row, column)
        yield row


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:30]!r} comes more than once")
    return cells


def _delimited_rows(file: TextFile, columns: Sequence[str], delimiters: str) -> Iterator[Row]:
    csv.field_size_limit(
        max(csv.field_size_limit(), 2 * LONGEST_LINE)
    )  # `_records` sets the limit.
    n_lines_above, delimiter, _ = _find_header(file, columns, delimiters)
    is_quoted = delimiter != "\t" or not _quotes_are_text(file, n_lines_above)
    records = _records(file, n_lines_above, delimiter, is_quoted)
    place, header = next(records)
    while not header[-1].strip():  # Spreadsheets save empty columns at the end.
        header.pop()
    names = match_columns(header, columns, place)
    normalised_header = list(map(normalised_name, header))
    for place, cells in records:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{place}: the row has {len(cells)} cell(s), but the header names {len(names)}. "
                f"Mend either; a cell that holds {delimiter!r} needs double quotes."
            )
        if all(map(operator.eq, map(normalised_name, cells), normalised_header)):
            raise ValueError(f"{place}: the header comes again. Remove that line.")
        yield Row(place, dict(zip(names, cells, strict=False)))


class _Header(NamedTuple):
    """A row that may be the header, split at a character that may be the delimiter."""

    n_lines_above: int
    delimiter: str
    names: list[str]


def _find_header(file: TextFile, columns: Sequence[str], delimiters: str) -> _Header:
    """Returns the first row that has all the columns, split so that it has the most names."""
    lines = _first_lines(file)
    starts = [i for i, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]
    if not starts:
        raise ValueError(f"{file.name} is empty. It needs a header, and a row for each example.")
    wanted = set(map(normalised_name, columns))
    incomplete = []
    for start in starts:
        for header in _splits(lines, start, delimiters):
            if wanted <= set(map(normalised_name, distinct_names(header.names))):
                if start > starts[0]:
                    warnings.warn(
                        f"{file.name}:{start + 1}: this is the header, so the lines above it are "
                        "not data.",
                        stacklevel=2,
                    )
                return header
            if start in starts[:5]:
                incomplete.append(header)
    # The fullest of the first rows is most likely the header. Reading it names what it lacks.
    return max(incomplete, key=lambda header: sum(map(bool, header.names)))


def _first_lines(file: TextFile) -> list[str]:
    lines, n_characters = [], 0
    for line in itertools.islice(file.lines(), _LINES_SEARCHED_FOR_HEADER):
        lines.append(line)
        if (n_characters := n_characters + len(line)) > _CHARACTERS_SEARCHED_FOR_HEADER:
            break
    return lines


def _splits(lines: list[str], start: int, delimiters: str) -> list[_Header]:
    """Splits the row that starts at a line at each delimiter. Those with more names come first."""
    headers = [
        _Header(start, x, next(csv.reader(lines[start:], delimiter=x, skipinitialspace=True)))
        for x in delimiters
    ]
    return sorted(headers, key=lambda header: -len(header.names))


class _UnpairedQuotesError(ValueError):
    """A row cannot be read if its quotes are taken to enclose cells."""


def _quotes_are_text(file: TextFile, n_lines_above: int) -> bool:
    """Tells whether a TSV's quotes belong to its cells, as many programs write it.

    They do if all lines have the same number of tabs, and taking the quotes to enclose cells would
    fail or join lines.
    """
    if not any('"' in line for line in file.lines()):
        return False
    widths = collections.Counter(
        len(cells) for _, cells in _records(file, n_lines_above, "\t", is_quoted=False)
    )
    if len(widths) != 1:
        return False
    try:
        n_rows = sum(1 for _ in _records(file, n_lines_above, "\t", is_quoted=True))
    except _UnpairedQuotesError:
        return True
    return n_rows != widths.total()


def _records(
    file: TextFile, n_lines_above: int, delimiter: str, is_quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row that is not blank, from the header on."""
    place, row_length = f"{file.name}:{n_lines_above + 1}", 0

    def lines() -> Iterator[str]:
        nonlocal row_length
        for line in itertools.islice(file.lines(), n_lines_above, None):
            if (row_length := row_length + len(line)) > LONGEST_LINE:
                raise _UnpairedQuotesError(
                    f"{place}: the row is longer than the limit of {LONGEST_LINE:,} characters. "
                    "Close its quotes, or shorten it."
                )
            yield line

    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield place, cells
            place, row_length = f"{file.name}:{n_lines_above + reader.line_num + 1}", 0
    except csv.Error as error:
        raise _UnpairedQuotesError(
            f"{place}: the row's quotes do not pair up ({error}). Put the cell in double quotes, "
            "and double those inside it."
        ) from error
