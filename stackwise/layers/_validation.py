"""Checks of constructor arguments, so that a mistake is named where it is made."""

import numbers


def require_size(name: str, value: int) -> int:
    """Returns `value` if it is a positive integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return value


def require_dropout_rate(name: str, value: float) -> float:
    """Returns `value` if it lies in `[0, 1)`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1; got {value!r}.")
    return value
