"""Reversibly cuts text into words and what lies between them, ahead of a subword vocabulary."""

import collections
import glob
import io
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from stackwise.text_files import decode_text

__all__ = ["corpus_token_counts", "decode", "encode", "vocab_token_counts"]

# `\w` is the underscore and what `str.isalnum` accepts: the Unicode categories L and N.
_WORD_OR_GAP = re.compile(r"[^\W_]+|[\W_]+")


def encode(text: str) -> list[str]:
    """Returns the runs of letters and digits, and of other characters, but no lone inner space.

    >>> encode(" Yes, a test.")
    [' ', 'Yes', ', ', 'a', 'test', '.']
    """
    runs = _WORD_OR_GAP.findall(text)
    return [run for i, run in enumerate(runs) if run != " " or i in (0, len(runs) - 1)]


def decode(tokens: Iterable[str]) -> str:
    """Undoes `encode`, by putting a space between neighbouring words."""
    return "".join(
        f" {token}" if previous[:1].isalnum() and token[:1].isalnum() else token
        for previous, token in itertools.pairwise(["", *tokens])
    )


def corpus_token_counts(
    text_filepattern: str | os.PathLike[str],
    corpus_max_lines: int | None,
    split_on_newlines: bool = True,
) -> collections.Counter[str]:
    """Counts the tokens in the first `corpus_max_lines` lines, or all, of the files that match.

    With `split_on_newlines`, each line is stripped and encoded alone; otherwise each file is.
    """
    counts = collections.Counter[str]()
    for _, lines in _lines_by_file(text_filepattern, corpus_max_lines):
        texts = [line.strip() for line in lines] if split_on_newlines else ["".join(lines)]
        for text in texts:
            counts.update(encode(text))
    return counts


def vocab_token_counts(
    text_filepattern: str | os.PathLike[str], max_lines: int | None
) -> dict[str, int]:
    """Reads the first `max_lines` lines, or all, of the form `token,count`.

    It skips a line that has no comma, with a warning.
    """
    counts = {}
    for name, lines in _lines_by_file(text_filepattern, max_lines):
        for number, line in enumerate(map(str.strip, lines), start=1):
            token, comma, count = line.rpartition(",")
            problem = f"{name}:{number}: expected `token,count`; got {line!r}."
            if comma and count.strip().isdecimal():
                counts[token] = int(count)
            elif comma:
                raise ValueError(problem)
            elif line:
                warnings.warn(f"{problem} The line is skipped.", stacklevel=2)
    return counts


def _lines_by_file(
    pattern: str | os.PathLike[str], max_lines: int | None
) -> Iterator[tuple[str, list[str]]]:
    """Yields the name and the lines of each file, in order of name, up to `max_lines` in all."""
    names = sorted(glob.glob(os.fspath(pattern)))  # noqa: PTH207 - the pattern may be absolute.
    if not names:
        raise FileNotFoundError(f"No file matches {pattern}.")
    n_left = max_lines or None
    for name in names:
        lines = io.StringIO(decode_text(Path(name).read_bytes(), name)).readlines()[:n_left]
        yield name, lines
        if n_left is not None:
            n_left -= len(lines)
            if n_left == 0:
                return
