"""Reads a text file or a folder of them, piece by piece."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from stackwise.storage import local_path
from stackwise.text_files import TextFile

_LONGEST_PIECE = 2**16


def text_pieces(path: str | os.PathLike[str] | None, encoding: str | None = None) -> Iterator[str]:
    """Yields the text in lines; for None, that of the Python reference manual.

    A folder's files come in the order of their paths, hidden ones apart, each on a new line.
    """
    if path is None:
        yield _python_manual()
        return
    root = local_path(path, "The data")
    files = sorted(_visible_files(root)) if root.is_dir() else [root]
    if not files:
        raise FileNotFoundError(f"{root} holds no file. Give a text file, or a folder of them.")
    is_at_line_start = True
    for file in files:
        if not is_at_line_start:
            yield "\n"
            is_at_line_start = True
        for piece in TextFile.at(file, encoding).pieces(_LONGEST_PIECE):
            yield piece
            is_at_line_start = piece.endswith("\n")


def _visible_files(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not entry.name.startswith("."):
            yield from _visible_files(entry) if entry.is_dir() else [entry]


def _python_manual() -> str:
    from pydoc_data.topics import topics

    # Some topics are the same text under two names, which must not be held out and trained on.
    manual = "\n".join(dict.fromkeys(topics.values()))
    # Once a small model starts one of the manual's ASCII tables, it samples nothing else.
    return re.sub(r"(?m)^ *[|+].*[|+]\n", "", manual)
