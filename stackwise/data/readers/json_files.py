"""JSON Lines, and JSON files that hold one array of objects."""

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from stackwise.data.readers.rows import Row, require_whole_characters, row_with_columns
from stackwise.extras import import_extra
from stackwise.text_files import TextFile

_LONGEST_PIECE = 2**16
_ADVICE = "Write one {...} on each line, or one array [{...}, {...}] in a file named .json."


def json_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the objects of an array if the file starts with one, and else those of its lines."""
    start = next(filter(None, map(str.strip, file.pieces(_LONGEST_PIECE))), "")
    if start.startswith("["):
        yield from _array_rows(file, columns)
        return
    rows = json_lines_rows(file, columns)
    first = list(itertools.islice(rows, 2))
    if len(first) == 1 and all(isinstance(cell, dict) for cell in first[0].cells.values()):
        raise ValueError(
            f"{first[0].place}: the file has an object for each column, and needs one for each "
            "row. In pandas, write it with `to_json(path, orient='records')`."
        )
    yield from itertools.chain(first, rows)


def json_lines_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the object on each line that is not blank."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        place = f"{file.name}:{number}"
        try:
            cells = decoder.decode(line)
        except json.JSONDecodeError as error:
            problem = f"the line is not JSON ({error.msg}, column {error.colno})"
            raise ValueError(f"{place}: {problem}. {_ADVICE}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}. Mend or remove the line.") from error
        if not isinstance(cells, dict):
            raise ValueError(f"{place}: the line holds no object. {_ADVICE}")
        row = row_with_columns(cells, columns, place)
        if "\\u" in line:
            for column in columns:
                require_whole_characters(row, column)
        yield row


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKeyError(key)
    return cells


class _Object(dict[str, Any]):
    """What ijson fills, one key at a time."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise _RepeatedKeyError(key)
        super().__setitem__(key, value)


class _RepeatedKeyError(ValueError):
    def __str__(self) -> str:
        return f"the key {self.args[0][:30]!r} comes more than once"


def _array_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    for i, (line_number, item) in enumerate(_array_items(file)):
        place = f"{file.name}:{line_number}, item {i}"
        if not isinstance(item, dict):
            raise ValueError(f"{place}: the item is no object. {_ADVICE}")
        row = row_with_columns(item, columns, place)
        for column in columns:
            require_whole_characters(row, column)
        yield row


def _array_items(file: TextFile) -> Iterator[tuple[int, object]]:
    """Yields the line on which each item ends, and the item."""
    ijson = import_extra("ijson", "tables")
    items = ijson.sendable_list()
    # The backend in C turns half of a character into "?", and refuses integers beyond 64 bits.
    parser = ijson.get_backend("python").items_coro(items, "item", map_type=_Object, use_float=True)
    line_number = 1
    try:
        # ijson lets go of what it has read only after a piece that ends outside a string.
        parts = (re.split("(?<=})", piece) for piece in file.pieces(_LONGEST_PIECE))
        for piece in filter(None, itertools.chain.from_iterable(parts)):
            parser.send(piece.encode())
            yield from ((line_number, item) for item in items)
            items.clear()
            line_number += piece.endswith("\n")
        parser.close()
    except _RepeatedKeyError as error:
        raise ValueError(f"{file.name}:{line_number}: {error}. Remove one.") from error
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{file.name}:{line_number}: the file is not JSON ({error}). {_ADVICE} In an array, "
            "write null for NaN."
        ) from error
    finally:
        with contextlib.suppress(ijson.JSONError):  # If reading stops early, it misses the rest.
            parser.close()
