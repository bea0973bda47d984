"""Tables: CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import csv
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stackwise.data.streams.spooling import spooled
from stackwise.text_files import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = ",\t;|"
_LATEST_HEADER = 50
_LONGEST_CELL = 2**26


class Row(NamedTuple):
    """An example's cells by name, and where it is, as `file:line`."""

    place: str
    cells: dict[str, Any]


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


def as_names(columns: str | Iterable[str]) -> list[str]:
    """Returns one name or several as a list."""
    return [columns] if isinstance(columns, str) else list(columns)


def suffix_of(path: Path) -> str:
    """Returns the suffix that tells the format."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def table_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yields all the cells of each row. Those of `columns`, which must be there, are spelt so."""
    is_json = suffix_of(path) in _JSON_SUFFIXES
    return _json_rows(path, columns) if is_json else _delimited_rows(path, columns)


def respelt(cells: Mapping[str, Any], columns: Sequence[str], place: str) -> Row:
    """Returns a row in which the names of `columns` are spelt as they are there."""
    return Row(
        place, dict(zip(_spellings(list(cells), columns, place), cells.values(), strict=True))
    )


def _spellings(names: list[str], columns: Sequence[str], place: str) -> list[str]:
    names = [str(name).strip() for name in names]
    for column in columns:
        exact = [i for i, name in enumerate(names) if name == column]
        found = exact or [i for i, name in enumerate(names) if _plain(name) == _plain(column)]
        if len(found) != 1:
            raise ValueError(
                f"{place}: there is {'more than one' if found else 'no'} column {column!r} among "
                f"{_listed(names)}. {'Rename one.' if found else _HOW_TO_NAME}"
            )
        names[found[0]] = column
    return names


_HOW_TO_NAME = "Name the columns to use (--input-column, --label-column), or add a header."


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:12]) + ", ..." * (len(names) > 12)


def _json_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                cells, problem = json.loads(line), "the line holds no object"
            except json.JSONDecodeError as error:
                cells, problem = None, f"the line is not JSON ({error.msg}, column {error.colno})"
            if not isinstance(cells, dict):
                raise ValueError(f"{path}:{number}: {problem}. Write one {{...}} on each line.")
            yield respelt(cells, columns, f"{path}:{number}")


def _delimited_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    n_above, delimiter = _find_header(path, columns)
    is_quoted = delimiter != "\t" or not _has_bare_quotes(path, n_above)
    records = _records(path, n_above, delimiter, is_quoted)
    place, header = next(records)
    names = _spellings(header, columns, place)
    while not names[-1]:
        names.pop()
    for place, cells in records:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{place}: the row has {len(cells)} cell(s), but the header has {len(names)}. Mend "
                f"or remove the row; a cell that holds {delimiter!r} needs double quotes."
            )
        if list(map(_plain, cells[: len(names)])) == list(map(_plain, names)):
            raise ValueError(f"{place}: the header comes again. Remove that line.")
        yield Row(place, dict(zip(names, cells, strict=False)))


def _find_header(path: Path, columns: Sequence[str]) -> tuple[int, str]:
    """Returns the number of lines above the first that names all the columns, and its delimiter."""
    lines = list(itertools.islice(read_lines(path), _LATEST_HEADER))
    delimiters = "\t" * (suffix_of(path) in (".tsv", ".tab")) + _DELIMITERS
    options = [
        (i, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for i, line in enumerate(lines)
        for delimiter in delimiters
        if line.strip(_DELIMITERS + " \n")
    ]
    if not options:
        raise ValueError(f"{path} is empty. It needs a header, and a row for each example.")
    wanted = set(map(_plain, columns))
    if not (fitting := [x for x in options if wanted <= set(map(_plain, x[2]))]):
        i, _, names = max(options[: 5 * len(delimiters)], key=lambda x: sum(map(bool, x[2])))
        _spellings(names, columns, f"{path}:{i + 1}")
    n_above, delimiter, _ = min(fitting, key=lambda x: (x[0], -len(x[2])))
    if n_above > options[0][0]:
        warnings.warn(
            f"{path}:{n_above + 1}: this is the header, so the lines above it are not data.",
            stacklevel=2,
        )
    return n_above, delimiter


def _has_bare_quotes(path: Path, n_above: int) -> bool:
    """Tells whether each line is a row, and taking quotes for quoting would fail or join rows."""
    widths, n_rows = set(), 0
    for _, cells in _records(path, n_above, "\t", is_quoted=False):
        widths.add(len(cells))
        n_rows += 1
    try:
        return len(widths) == 1 and n_rows != sum(1 for _ in _records(path, n_above, "\t", True))
    except ValueError:
        return True


def _records(
    path: Path, n_above: int, delimiter: str, is_quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row that is not blank."""
    reader = csv.reader(
        itertools.islice(read_lines(path), n_above, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    place = f"{path}:{n_above + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield place, cells
            place = f"{path}:{n_above + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f"{place}: the row's quotes do not pair up ({error}). Put the cell in double quotes, "
            "and double those inside it."
        ) from error
