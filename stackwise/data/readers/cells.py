"""Turns the values of NumPy, pandas and Arrow into plain Python."""

import decimal
import math
import sys
import uuid
from typing import Any

import numpy as np

_PLAIN_TYPES = frozenset({str, int, float, bool, type(None), list, dict, bytes, np.ndarray})


def is_instance(value: object, library: str, *class_names: str) -> bool:
    """Is `isinstance` for an optional library, which has no instances until it is imported."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def plain_cell(cell: Any) -> Any:
    """Returns a scalar in Python's own type, or None if it is missing. Containers stay as they are.

    >>> [plain_cell(x) for x in (np.float32(0.1), np.int8(1), np.datetime64("NaT", "s"))]
    [0.1, 1, None]
    """
    if type(cell) in _PLAIN_TYPES:
        return cell
    if isinstance(cell, np.float32):
        return float(np.format_float_scientific(cell))  # Its shortest decimal form.
    if isinstance(cell, decimal.Decimal) and cell.as_tuple().exponent == 0:
        return int(cell)  # Databases export integers so, and a float would round a long one.
    if isinstance(cell, (np.floating, decimal.Decimal)):
        return float(cell)
    if (
        isinstance(cell, (np.datetime64, np.timedelta64))
        and np.datetime_data(cell.dtype)[0] == "ns"
    ):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()  # Nanoseconds would give an int.
    if isinstance(cell, np.generic):
        return cell.item()
    if isinstance(cell, uuid.UUID):
        return str(cell)
    if is_instance(cell, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if is_instance(cell, "pandas", "Timestamp"):
        return cell.to_pydatetime(warn=False)
    if is_instance(cell, "pandas", "Timedelta"):
        return cell.to_pytimedelta()
    return cell


def typed_cell(cell: Any, is_float32: bool) -> Any:
    """Is `plain_cell` for a frame's column, where NaN is missing and float32 has been widened."""
    cell = plain_cell(np.float32(cell) if is_float32 and type(cell) is float else cell)
    return None if type(cell) is float and math.isnan(cell) else cell
