"""A row of named cells, which is what tables and iterables are read as."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_MOST_NAMES_SHOWN = 12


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


def match_columns(header: Iterable[str], columns: Sequence[str], place: str) -> list[str]:
    """Returns the header's names, with each of `columns` in place of the name that matches it.

    An exact match is preferred to one of normalised names.

    Raises:
        ValueError: If a column matches no name, or several.
    """
    names = [str(name).strip() for name in header]
    for column in columns:
        matches = [i for i, name in enumerate(names) if name == column]
        if not matches:
            wanted = normalised_name(column)
            matches = [i for i, name in enumerate(names) if normalised_name(name) == wanted]
        if not matches:
            raise ValueError(
                f"{place}: there is no column {column!r} among {_abridged(names)}. Name the "
                "columns to use (--input-column, --label-column), or add a header."
            )
        if len(matches) > 1:
            raise ValueError(
                f"{place}: there is more than one column {column!r} among {_abridged(names)}. "
                "Rename one."
            )
        names[matches[0]] = column
    return names


def normalised_name(name: str) -> str:
    """Returns a column's name without regard to letter case, underscores and spacing."""
    return " ".join(name.replace("_", " ").casefold().split())


def _abridged(names: Sequence[str]) -> str:
    shown = [repr(name[:30]) for name in names[:_MOST_NAMES_SHOWN]]
    if len(names) > _MOST_NAMES_SHOWN:
        shown.append("...")
    return ", ".join(shown)
