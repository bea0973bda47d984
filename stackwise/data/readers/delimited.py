"""CSV and TSV, as people and spreadsheets save them."""

import collections
import csv
import itertools
import warnings
from collections.abc import Iterator, Sequence

from stackwise.data.readers.headers import (
    ROWS_SEARCHED_FOR_HEADER,
    Candidate,
    Record,
    find_header,
    named_rows,
    numbered_rows,
    report_titles,
)
from stackwise.data.readers.rows import Row
from stackwise.text_files import LONGEST_LINE, TextFile

_DELIMITERS = ",\t;|"
# Of delimiters that split all rows evenly, an earlier one is less likely to be part of the cells.
_DELIMITERS_WITHOUT_HEADER = "\t;,|"
_CHARACTERS_SEARCHED_FOR_HEADER = 2**20


def delimited_rows(
    file: TextFile, columns: Sequence[str], *, header: bool, is_tsv: bool
) -> Iterator[Row]:
    """Yields the rows of a file whose cells are between commas, tabs, semicolons or bars."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))  # `_records` has the limit.
    lines = _first_lines(file)
    starts = [i for i, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]
    if not starts:
        needs = "a header, and a row" if header else "a row"
        raise ValueError(f"{file.name} is empty. It needs {needs} for each example.")
    if header:
        delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS  # The first wins a tie.
        found = find_header([_splits(lines, start, delimiters) for start in starts], columns)
        n_lines_above, delimiter = found.n_above, found.delimiter
        if n_lines_above > starts[0]:
            report_titles(found, columns, f"{file.name}:{n_lines_above + 1}")
    else:
        n_lines_above = starts[0]
        delimiter = _even_delimiter(lines[n_lines_above:], is_tsv, file.name)
    is_quoted = delimiter != "\t" or not _quotes_are_text(file, n_lines_above)
    records = _records(file, n_lines_above, delimiter, is_quoted)
    advice = f"Mend either; a cell that holds {delimiter!r} needs double quotes."
    yield from (named_rows if header else numbered_rows)(records, columns, advice)


def _first_lines(file: TextFile) -> list[str]:
    lines, n_characters = [], 0
    for line in itertools.islice(file.lines(), ROWS_SEARCHED_FOR_HEADER):
        lines.append(line)
        if (n_characters := n_characters + len(line)) > _CHARACTERS_SEARCHED_FOR_HEADER:
            break
    return lines


def _split(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _splits(lines: list[str], start: int, delimiters: str) -> list[Candidate]:
    """Splits the row that starts at a line at each delimiter. Those with more names come first."""
    splits = [Candidate(start, next(_split(lines[start:], x)), x) for x in delimiters]
    return sorted(splits, key=lambda split: -len(split.names))


def _even_delimiter(lines: list[str], is_tsv: bool, file_name: str) -> str:
    """Returns the delimiter that gives most rows one width, and leaves the fewest stray quotes."""
    scores = {}
    for delimiter in _DELIMITERS_WITHOUT_HEADER:
        rows = [cells for cells in _split(lines, delimiter) if any(map(str.strip, cells))]
        for width, count in collections.Counter(map(len, rows)).most_common(1):
            if width > 1 and count > len(rows) / 2:
                n_quotes = sum(cell.count('"') for cells in rows for cell in cells)
                scores[delimiter] = count / len(rows), -n_quotes
    if is_tsv and ("\t" in scores or not scores):
        return "\t"
    best, *rivals = [x for x in scores if scores[x] == max(scores.values())] or [","]
    if rivals:
        warnings.warn(
            f"{file_name}: the rows are split at {best!r}, though {rivals[0]!r} would fit too. If "
            "that is wrong, add a header.",
            stacklevel=2,
        )
    return best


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
) -> Iterator[Record]:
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
