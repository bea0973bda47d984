"""JSON Lines, and JSON files that hold one array of objects."""

import collections
import itertools
import json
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
    return _array_rows(file, columns) if start.startswith("[") else json_lines_rows(file, columns)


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
        raise ValueError(f"the key {key[:30]!r} comes more than once")
    return cells


def _array_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    for i, item in enumerate(_array_items(file)):
        place = f"{file.name}, item {i}"
        if not isinstance(item, _Pairs):
            raise ValueError(f"{place}: the item is no object. {_ADVICE}")
        try:
            cells = _with_dicts(item)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}. Mend or remove the item.") from error
        row = row_with_columns(cells, columns, place)
        for column in columns:
            require_whole_characters(row, column)
        yield row


def _array_items(file: TextFile) -> Iterator[object]:
    ijson = import_extra("ijson", "tables")
    items = ijson.sendable_list()
    # The backend in C turns half of a character into "?", and refuses integers beyond 64 bits.
    backend = ijson.get_backend("python")
    parser = backend.items_coro(items, "item", map_type=_Pairs, use_float=True)
    line_number = 1
    for piece in itertools.chain(file.pieces(_LONGEST_PIECE), [None]):
        try:
            parser.close() if piece is None else parser.send(piece.encode())
        except (ijson.JSONError, json.JSONDecodeError) as error:
            raise ValueError(
                f"{file.name}:{line_number}: the file is not JSON ({error}). {_ADVICE}"
            ) from error
        line_number += piece is not None and piece.endswith("\n")
        yield from items
        items.clear()


class _Pairs:
    """An object as ijson builds it, with every key, even one that is repeated."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


def _with_dicts(value: Any) -> Any:
    if isinstance(value, _Pairs):
        return _without_repeated_keys([(key, _with_dicts(x)) for key, x in value.pairs])
    return list(map(_with_dicts, value)) if isinstance(value, list) else value
