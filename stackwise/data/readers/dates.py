"""Reads cells as dates, and finds the format of a column of them."""

import datetime
import re
from collections.abc import Sequence

_NUMERIC_DATES = [
    mark.join(order)
    for mark in "/.-"
    for order in (
        *(("%d", "%m", year) for year in ("%Y", "%y")),
        *(("%m", "%d", year) for year in ("%Y", "%y") if mark != "."),  # No country writes that.
        ("%Y", "%m", "%d"),
    )
]
_NAMED_DATES = [
    pattern.replace("M", month)
    for month in ("%B", "%b")
    for pattern in ("%d M %Y", "M %d, %Y", "M %d %Y", "%d-M-%Y", "%d-M-%y", "M %Y")
]
_FORMATS = [*_NUMERIC_DATES, *_NAMED_DATES, "%Y-%m", "%Y%m%d"]
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d")  # Python would take a plain 20240131 too.
_LONGEST_DATE = 40


def date_in(cell: object, date_format: str | None) -> datetime.datetime | None:
    """Returns the date in a cell, without its zone, or None.

    Text must be in ISO 8601, or else have the format, which a time of day may follow.
    """
    text = str(cell).strip()  # Python's and NumPy's dates become ISO 8601.
    for time in _TIMES if date_format else ():
        try:
            return datetime.datetime.strptime(text, f"{date_format}{time}").replace(tzinfo=None)
        except ValueError:
            continue
    if not _ISO_START.match(text):
        return None
    try:
        return datetime.datetime.fromisoformat(text.removesuffix(" UTC")).replace(tzinfo=None)
    except ValueError:
        return None


def date_formats(cells: Sequence[object], usual: str | None = None) -> list[str | None]:
    """Returns the formats that read the most cells, if that is nearly all. None is ISO 8601.

    There are several only if they give different dates, as for a column with only 01/02/2024, and
    `usual` is not among them.
    """
    texts = list(dict.fromkeys(str(cell).strip() for cell in cells))
    if not any(len(x) <= _LONGEST_DATE and any(map(str.isdigit, x)) for x in texts[:5]):
        return []
    others = [x for x in texts if not date_in(x, None)]
    if all(date_in(x, usual) for x in others):
        return [usual]
    first = [x for x in others[:5] if len(x) <= _LONGEST_DATE]
    candidates = [usual, *(x for x in _FORMATS if any(date_in(text, x) for text in first))]
    readings = {tuple(date_in(text, x) for text in others): x for x in reversed(candidates)}
    fewest_failures = min(dates.count(None) for dates in readings)
    if fewest_failures > len(texts) / 10:
        return []
    best = [x for dates, x in readings.items() if dates.count(None) == fewest_failures]
    return [usual] if usual in best else sorted(best, key=str)
