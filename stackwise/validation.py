"""Checks of arguments, so that a mistake is named where it is made."""

import numbers
from collections.abc import Sequence

import numpy as np

from stackwise.errors import ArgumentError

# Whether the checks that Trax leaves to `init` are left to it. The `trax` alias sets this, since
# some programs build a model from bad arguments only to print it.
waits_for_init = False


def require_size(name: str, value: int, *, may_wait: bool = False) -> int:
    """Returns `value` as an `int` if it is a positive whole number, such as `512 / 2`.

    With `may_wait`, the caller checks again in `init_weights_and_state`.
    """
    if _is_number(value) and not isinstance(value, bool) and value >= 1 and value % 1 == 0:
        return int(value)
    if may_wait and waits_for_init:
        return value
    raise ArgumentError(f"{name} must be a positive integer; got {value!r}.")


def require_positive(**sizes: int) -> None:
    """Refuses any of the named arguments that is no positive `int`."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ArgumentError(f"{name} must be a positive integer; got {size!r}.")


def require_sizes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """Returns `values` if it is a tuple, a list or a vector of positive integers."""
    if not isinstance(values, (tuple, list)) and np.ndim(values) != 1:
        raise ArgumentError(f"{name} must have one entry per axis, as in (2, 2); got {values!r}.")
    return tuple(require_size(name, value) for value in values)


def require_dropout_rate(name: str, value: float) -> float:
    """Returns `value` if it lies in `[0, 1)`."""
    if not _is_number(value) or not 0 <= value < 1:
        raise ArgumentError(f"{name} must be at least 0 and below 1; got {value!r}.")
    return value if isinstance(value, (int, float)) else float(value)


def _is_number(value: object) -> bool:
    """Tells whether `value` is a number, or an array that has no axes."""
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
