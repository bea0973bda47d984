"""Finds the header among the rows of a CSV file or a sheet, and names the cells below it."""

import itertools
import operator
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from stackwise.data.readers.rows import (
    Row,
    abridged,
    distinct_names,
    match_columns,
    normalised_name,
)

ROWS_SEARCHED_FOR_HEADER = 50
_MOST_WORDS_IN_A_NAME = 4
_NUMBER = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eE]*")  # Or a date.
_UNIT = re.compile(r"-*|[(\[][^\d,'\"][^,]{0,12}[)\]]")  # Such as [kg], or a dash for none.
_NO_HEADER = (
    'If the table has no header, pass --no-header (`header=False`); its columns are then "1", "2" '
    "and so on."
)

Record: TypeAlias = tuple[str, list[Any]]  # The place and the cells of a row that is not blank.


class Candidate(NamedTuple):
    """A row that may be the header; in a text, split at a character that may be the delimiter."""

    n_above: int
    names: list[str]
    delimiter: str = ""

    def has(self, columns: Sequence[str]) -> bool:
        """Tells whether all the columns are among the names."""
        names = set(map(normalised_name, distinct_names(self.names)))
        return names.issuperset(map(normalised_name, columns))


def find_header(rows: Sequence[Sequence[Candidate]], columns: Sequence[str]) -> Candidate:
    """Returns the first candidate that has all the columns, or else the likeliest header.

    Args:
        rows: The ways to split each of the first rows that are not blank, the likeliest first.
        columns: Without any, a title is known by having one cell where most rows have several.
    """
    if not columns:
        wide = [row[0] for row in rows if sum(map(_is_filled, row[0].names)) > 1]
        below = [row for row in rows if wide and row[0].n_above >= wide[0].n_above]
        has_titles = len(wide) > max(1, len(below) / 2) and filled_width(rows[0][0].names) < 2
        return wide[0] if has_titles else rows[0][0]
    for candidate in itertools.chain(*rows):
        if candidate.has(columns):
            return candidate
    # Reading the widest of the first rows names what it lacks.
    return max(itertools.chain(*rows[:5]), key=lambda candidate: filled_width(candidate.names))


def report_titles(header: Candidate, columns: Sequence[str], place: str) -> None:
    """Warns that the rows above a header are left out, unless it is about to be refused."""
    if header.has(columns):
        hint = f" {_NO_HEADER}" if _look_like_data(header.names) else ""
        warnings.warn(
            f"{place}: this is the header, so the lines above it are not data.{hint}", stacklevel=2
        )


def named_rows(records: Iterator[Record], columns: Sequence[str], advice: str) -> Iterator[Row]:
    """Yields the records after the first, which names their cells.

    `advice` is the remedy for a row of another width.
    """
    place, first = next(records)
    header = list(map(str, first[: filled_width(first)]))  # Spreadsheets save empty columns.
    try:
        names = match_columns(header, columns, place)
    except ValueError as error:
        if _look_like_data(header) or any(map(str.isdigit, columns)):
            raise ValueError(f"{error} {_NO_HEADER}") from None
        raise
    if _are_meant_as_places(columns, header):
        warnings.warn(f"{place}: this is read as the header. {_NO_HEADER}", stacklevel=2)
    normalised_header = list(map(normalised_name, header))
    for i, (place, cells) in enumerate(records):
        row = _row(place, cells, names, "the header names", advice)
        if i == 0 and len(names) > 1 and all(_UNIT.fullmatch(str(x).strip()) for x in cells):
            warnings.warn(
                f"{place}: this looks like a row of units, but is read as data. If it is one, "
                "remove it.",
                stacklevel=2,
            )
        if all(map(operator.eq, map(normalised_name, map(str, cells)), normalised_header)):
            raise ValueError(f"{place}: the header comes again. Remove that line.")
        yield row


def numbered_rows(records: Iterator[Record], columns: Sequence[str], advice: str) -> Iterator[Row]:
    """Yields all the records, with their cells named "1", "2" and so on."""
    if (first := next(records, None)) is None:
        return
    place, cells = first
    names = [str(i + 1) for i in range(len(cells))]
    if unknown := [column for column in columns if column not in names]:
        raise ValueError(
            f"{place}: there is no column {unknown[0]!r}; without a header, the first row's cells "
            f"are the columns {abridged(names)}. Name one of those, or remove any lines above "
            "the data."
        )
    if filled_width(cells) == 1 < len(cells):
        warnings.warn(
            f"{place}: this looks like a title, but is read as data. If it is one, remove it.",
            stacklevel=2,
        )
    for place, cells in itertools.chain([first], records):
        yield _row(place, cells, names, "the first row has", advice)


def filled_width(cells: Sequence[object]) -> int:
    """Returns the number of cells up to the last one that is not blank."""
    return next((i + 1 for i in reversed(range(len(cells))) if _is_filled(cells[i])), 0)


def _row(place: str, cells: list[Any], names: Sequence[str], measure: str, advice: str) -> Row:
    if len(cells) < len(names) or any(map(_is_filled, cells[len(names) :])):
        raise ValueError(
            f"{place}: the row has {len(cells)} cell(s), but {measure} {len(names)}. {advice}"
        )
    return Row(place, dict(zip(names, cells, strict=False)))


def _is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _are_meant_as_places(columns: Sequence[str], header: Sequence[str]) -> bool:
    """Tells whether a column such as "2" may have matched a cell of data by chance."""
    places = {str(i + 1) for i in range(len(header))}
    numbers = [int(name) for name in map(str.strip, header) if name == "0" or name in places]
    are_counted = len(numbers) > 1 and all(b == a + 1 for a, b in itertools.pairwise(numbers))
    return not places.isdisjoint(columns) and not are_counted


def _look_like_data(names: Iterable[str]) -> bool:
    """Tells whether any is a number or a sentence."""
    return any(_NUMBER.fullmatch(x) or len(x.split()) > _MOST_WORDS_IN_A_NAME for x in names)
