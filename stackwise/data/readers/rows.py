"""A row of named cells, which is what tables and iterables are read as."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stackwise.data.readers.cells import is_instance, plain_cell
from stackwise.data.readers.frames import as_frame

if TYPE_CHECKING:
    import datasets

_MOST_NAMES_SHOWN = 12
_LONGEST_NAME = 40
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    """An example.

    Attributes:
        place: Where it is, for messages, such as `file:line`.
        cells: Its cells, by column.
        folder: Where the relative paths in its cells start; by default in the working folder.
    """

    place: str
    cells: dict[str, Any]
    folder: str | None = None


def as_names(columns: str | Iterable[str]) -> list[str]:
    """Returns one name or several as a list."""
    return [columns] if isinstance(columns, str) else list(columns)


def iterable_rows(
    items: Iterable[object], input_columns: Sequence[str], label_columns: Sequence[str]
) -> Iterator[Row]:
    """Yields the rows of a DataFrame or an Arrow table, or a row for each item.

    An item is a dict, or a tuple of inputs and labels; without `input_columns`, a tuple has one
    input, which is called "inputs". If there is only one column, and it is an input, an item may be
    its cell. A dict, a text, a path or an image that is in no iterable is one item.
    """
    columns = [*input_columns, *label_columns]
    if (frame := as_frame(items)) is not None:
        names = match_columns(frame.names, columns, "The data")
        for i, cells in enumerate(frame.records):
            yield Row(f"example {i}", dict(zip(names, cells, strict=True)))
        return
    for i, item in enumerate(_items_of(items, label_columns)):
        place, named, _ = _item_row(item, input_columns, label_columns, f"example {i}")
        for name, cell in named.items():
            # Runs have stored the names and the digests of labels in the types that they came in.
            if (plain := plain_cell(cell)) is None or name not in label_columns:
                named[name] = plain
        yield Row(place, named)


def _items_of(items: Any, label_columns: Sequence[str]) -> Iterable[object]:
    if is_instance(items, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, items))
        raise ValueError(
            f"The data has the splits {abridged(splits)}. Choose one, as in "
            f"`dataset[{next(iter(splits), 'train')!r}]`."
        )
    if is_instance(items, "datasets", "Dataset", "IterableDataset"):
        return _data_set_items(items, label_columns)
    is_one = isinstance(items, (Mapping, str, os.PathLike)) or is_instance(
        items, "PIL.Image", "Image"
    )
    return [items] if is_one else iter(items)


def _data_set_items(data_set: "datasets.Dataset", label_columns: Sequence[str]) -> Iterator[object]:
    """Yields a Hugging Face data set's items, with the float32 inputs that it widens narrowed."""
    labels = set(map(normalised_name, label_columns))
    narrow = [
        name
        for name, feature in (data_set.features or {}).items()
        if getattr(feature, "dtype", None) == "float32" and normalised_name(name) not in labels
    ]
    for item in data_set:
        floats = [x for x in narrow if isinstance(item, dict) and type(item.get(x)) is float]
        yield item | {name: np.float32(item[name]) for name in floats} if floats else item


def _item_row(
    item: object, input_columns: Sequence[str], label_columns: Sequence[str], place: str
) -> Row:
    if isinstance(item, Mapping):
        return row_with_columns(item, [*input_columns, *label_columns], place)
    if len(input_columns) == 1 and not label_columns and not isinstance(item, (tuple, list)):
        cell = os.fspath(item) if isinstance(item, os.PathLike) else item
        return Row(place, {input_columns[0]: cell})
    tuple_columns = [*(input_columns or ["inputs"]), *label_columns]
    if isinstance(item, (tuple, list)) and len(item) == len(tuple_columns):
        return Row(place, dict(zip(tuple_columns, item, strict=True)))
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


def shortened(name: str) -> str:
    """Returns a name as it is, or its start and "..." if it is long."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def abridged(names: Sequence[str]) -> str:
    """Returns the first names, for a message."""
    shown = [repr(shortened(name)) for name in names[:_MOST_NAMES_SHOWN]]
    if len(names) > _MOST_NAMES_SHOWN:
        shown.append("...")
    return ", ".join(shown)
