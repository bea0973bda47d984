"""A row of named cells, which is what tables and iterables are read as."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_MOST_NAMES_SHOWN = 12
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    """An example's cells by column, and its place for messages, such as `file:line`."""

    place: str
    cells: dict[str, Any]


def as_names(columns: str | Iterable[str]) -> list[str]:
    """Returns one name or several as a list."""
    return [columns] if isinstance(columns, str) else list(columns)


def iterable_rows(
    items: Iterable[object], input_columns: Sequence[str], label_columns: Sequence[str]
) -> Iterator[Row]:
    """Yields a row for each dict, or for each tuple of inputs and labels.

    Without `input_columns`, a tuple has one input, which is called "inputs".
    """
    tuple_columns = [*(input_columns or ["inputs"]), *label_columns]
    for i, item in enumerate(items):
        place = f"example {i}"
        if isinstance(item, Mapping):
            yield row_with_columns(item, [*input_columns, *label_columns], place)
        elif isinstance(item, (tuple, list)) and len(item) == len(tuple_columns):
            yield Row(place, dict(zip(tuple_columns, item, strict=True)))
        else:
            raise ValueError(f"{place} must be a dict, or a tuple of {tuple_columns}.")


def row_with_columns(cells: Mapping[str, Any], columns: Sequence[str], place: str) -> Row:
    """Returns a row of all the cells, named as `match_columns` says."""
    names = match_columns(cells, columns, place)
    return Row(place, dict(zip(names, cells.values(), strict=True)))


def match_columns(header: Iterable[str], columns: Sequence[str], place: str) -> tuple[str, ...]:
    """Returns `distinct_names(header)`, with each of `columns` in place of its match.

    An exact match is preferred to one of normalised names.

    Raises:
        ValueError: If a column matches no name, or several.
    """
    try:
        return _matched(tuple(header), tuple(columns))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


@functools.lru_cache(maxsize=8)  # Rows that are dicts each have a header, mostly the same one.
def _matched(header: tuple[str, ...], columns: tuple[str, ...]) -> tuple[str, ...]:
    typed_names = [str(name).strip() for name in header]
    names, wanted = distinct_names(header), set(columns)
    present = set(names)
    # The places of the names that are not asked for as they are spelt, by their normalised names.
    others, repeated = collections.defaultdict(list), set()
    for i, (name, typed) in enumerate(zip(names, typed_names, strict=True)):
        if name not in wanted:
            others[normalised_name(typed or name)].append(i)
            repeated.add(typed)
    for column in dict.fromkeys(columns):
        if column in present and column not in repeated:
            continue
        matches = others.pop(normalised_name(column), [])
        if column in present or len(matches) > 1:
            raise ValueError(
                f"there is more than one column {column!r} among {abridged(typed_names)}. "
                "Rename one."
            )
        if not matches:
            raise ValueError(
                f"there is no column {column!r} among {abridged(typed_names)}. Name the columns "
                "to use (--input-column, --label-column), or add a header."
            )
        names[matches[0]] = column
    return tuple(names)


def distinct_names(header: Iterable[str]) -> list[str]:
    """Returns a header's names, with repeated ones and later empty ones named as pandas does.

    >>> distinct_names(["", "a", " a", "", "a.1"])
    ['', 'a', 'a.2', 'Unnamed: 3', 'a.1']
    """
    names = [str(x).strip() or (f"Unnamed: {i}" if i else "") for i, x in enumerate(header)]
    taken = set(names)
    last_numbers: dict[str, int] = {}
    for i, name in enumerate(names):
        if name not in last_numbers:
            last_numbers[name] = 0
            continue
        while names[i] in taken:
            last_numbers[name] += 1
            names[i] = f"{name}.{last_numbers[name]}"
        taken.add(names[i])
    return names


def normalised_name(name: str) -> str:
    """Returns a column's name without regard to letter case, underscores and spacing."""
    name = name.removeprefix("\ufeff")  # A byte-order mark stays where files were joined.
    return " ".join(name.replace("_", " ").casefold().split())


def require_whole_characters(row: Row, column: str) -> None:
    """Refuses a text with half of a UTF-16 pair, as is left when an emoji is cut in two."""
    cell = row.cells[column]
    if isinstance(cell, str) and not cell.isascii() and (half := _SURROGATE.search(cell)):
        raise ValueError(
            f"{row.place}: {column!r} holds {half[0]!r}, a lone surrogate, which is half of a "
            "character. Remove it."
        )


def abridged(names: Sequence[str]) -> str:
    """Returns the first names, for a message."""
    shown = [repr(name[:30]) for name in names[:_MOST_NAMES_SHOWN]]
    if len(names) > _MOST_NAMES_SHOWN:
        shown.append("...")
    return ", ".join(shown)
