"""The registry of the kinds of field, which says what files they keep in a run.

A run folder is opened before its fields are made, so only the registry can tell which of its files
to read back.
"""

from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from stackwise.data.fields.base import Field

FieldClass = TypeVar("FieldClass", bound=type[Field[Any]])

_kinds: list[type[Field[Any]]] = []


def register_field(kind: FieldClass) -> FieldClass:
    """A class decorator that lets tasks have a kind of field, and runs reopen its file."""
    _kinds.append(kind)
    return kind


def file_name_of(field: Field[Any]) -> str | None:
    """Returns the name of the file in which a run keeps what a field has learned, if anything."""
    if type(field) not in _kinds:
        raise TypeError(
            f"{type(field).__name__} is not a registered field. Decorate it with `register_field`."
        )
    if field.file_name is None:
        return None
    column = field.columns[0] if field.columns else ""
    return field.file_name.format(column=quote(column, safe=""))


def field_files_in(folder: Path) -> list[Path]:
    """Returns the files that fields of any kind have saved in a run folder."""
    patterns = {kind.file_name.format(column="*") for kind in _kinds if kind.file_name}
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})
