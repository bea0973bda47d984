"""Checks of constructor arguments, so that a mistake is named where it is made."""

import numbers
from collections.abc import Sequence


def require_size(name: str, value: int) -> int:
    """Returns `value` if it is a positive integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return value


def require_sizes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """Returns `values` if it is a tuple or list of positive integers."""
    if not isinstance(values, (tuple, list)):
        raise ValueError(f"{name} must have one entry per axis, as in (2, 2); got {values!r}.")
    return tuple(require_size(name, value) for value in values)


def require_dropout_rate(name: str, value: float) -> float:
    """Returns `value` if it lies in `[0, 1)`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1; got {value!r}.")
    return value
