"""Chooses the input columns of a table of numbers, when the user has named none."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence

from stackwise.data.readers.numbers import may_be_a_number
from stackwise.data.readers.rows import Row, abridged, row_with_columns

# What pandas, R and Arrow call a column that has no name, such as the rows' numbers.
NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)*|\.\.\.\d+|__index_level_\d+__")
_ROWS_SEARCHED_FOR_NUMBERS = 1000


def choose_inputs(rows: Iterator[Row], taken: Sequence[str]) -> tuple[list[str], Iterator[Row]]:
    """Returns the columns that are not `taken`, and the rows, each of which must have them.

    Those that have no name, or no numbers, are left out with a warning.
    """
    first = next(rows, None)
    if first is None:
        return [], rows
    others = [name for name in first.cells if name not in taken]
    unnamed = set(filter(NO_NAME.fullmatch, others))
    seen = [first]
    texts = [x for x in others if x not in unnamed and not may_be_a_number(first.cells[x])]
    while texts and len(seen) < _ROWS_SEARCHED_FOR_NUMBERS and (row := next(rows, None)):
        seen.append(row)
        texts = [name for name in texts if not may_be_a_number(row.cells.get(name, ""))]

    left_out = unnamed.union(texts)
    if len(left_out) == len(others):
        raise ValueError(
            f"{first.place}: no named column of {abridged(list(first.cells))} has numbers to take "
            "as inputs. For texts, use `text_classification_inputs`."
        )
    if unnamed:
        numbers = [str(i) for i, name in enumerate(first.cells, 1) if name in unnamed]
        warnings.warn(
            f"{first.place}: a column with no name, like the index that pandas writes, is no "
            f"input: column {', '.join(numbers)}. To use it, give it a name.",
            stacklevel=2,
        )
    if texts:
        warnings.warn(
            f"{first.place}: a column with no number in the first {len(seen)} rows is no input: "
            f"{abridged(texts)}. To use it, write numbers in it.",
            stacklevel=2,
        )
    inputs = [name for name in others if name not in left_out]
    return inputs, _rows_with(inputs, itertools.chain(seen, rows), list(first.cells))


def _rows_with(inputs: list[str], rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Matches the names of any row whose header is not the first one, as may be in JSON."""
    has_warned = False
    for row in rows:
        if len(row.cells) > len(header) and not has_warned:
            has_warned = True
            warnings.warn(
                f"{row.place}: the row has more columns than the first, and they are no inputs. "
                "To use them, give them to every row.",
                stacklevel=2,
            )
        yield row if list(row.cells) == header else row_with_columns(row.cells, inputs, row.place)
