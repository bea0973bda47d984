"""What a cell means besides a number or a date: that it is missing, true or false, or a list."""

import math
import re
from typing import Any

import numpy as np

_MISSING = frozenset(
    {"", "-", "--", ".", "?", "\\n", "#n/a", "<na>", "n/a", "na", "nan", "nat"}
    | {"missing", "none", "null", "unknown"}
)
_TRUTH_VALUES = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_SEPARATOR = re.compile("[|;,]")
_ITEM_IN_BRACKETS = re.compile(r"""'([^']*)'|"([^"]*)"|([^|;,\s][^|;,]*)""")


def is_missing(cell: object) -> bool:
    """Tells whether a cell is empty, or holds one of the usual words for that, such as N/A."""
    if isinstance(cell, str):
        return cell.strip().lower() in _MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def truth_in(cell: object) -> bool | None:
    """Returns whether a cell says true, yes or 1; or None if it says nothing of the kind."""
    return _TRUTH_VALUES.get(str(cell).strip().lower())


def is_a_list(cell: object) -> bool:
    """Tells whether a cell holds several values in a container, and not in a text."""
    return isinstance(cell, (list, tuple, set)) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def items_in(cell: Any) -> list[Any]:
    """Returns the items of a list, or of a text that lists them.

    >>> items_in("a | b"), items_in("['a, b', 'c']"), items_in("")
    (['a', 'b'], ['a, b', 'c'], [])
    """
    if is_a_list(cell):
        return list(cell)
    if is_missing(cell):
        return []
    text = str(cell).strip()
    if text.startswith("[") and text.endswith("]"):  # As pandas writes a list to CSV.
        return ["".join(forms).strip() for forms in _ITEM_IN_BRACKETS.findall(text[1:-1])]
    return [item.strip() for item in _SEPARATOR.split(text) if item.strip()]
