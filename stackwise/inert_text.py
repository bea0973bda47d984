"""Keeps text from users' data from acting on the terminal or the spreadsheet that shows it."""

import re
from collections.abc import Iterable

# Control characters but the tab and the line break, and surrogates, which no encoding can write.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Some spreadsheets take the full-width forms of = + - @ too.
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]\s*\S")
_SIGNED_NUMBER = re.compile(r"\s*[-+](inf|[.,]?\d[\d.,]*([eE][-+]?\d+)?%?)\s*")


def printable(text: str) -> str:
    r"""Returns the text with its control characters spelt out, apart from tabs and line breaks.

    >>> print(printable("\x1b[31mred"))
    \x1b[31mred
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def csv_cells(values: Iterable[object]) -> list[str]:
    """Returns a row of printable cells, with an apostrophe before any that would be a formula.

    >>> csv_cells(["=1+1", "-1.5", -2, None])
    ["'=1+1", '-1.5', '-2', '']
    """
    cells = ("" if value is None else printable(str(value)) for value in values)
    return [f"'{x}" if _FORMULA.match(x) and not _SIGNED_NUMBER.fullmatch(x) else x for x in cells]
