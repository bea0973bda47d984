"""Turns the bytes that data sets hold into strings."""

import warnings

import numpy as np


def is_unicode(s: object) -> bool:
    """Tells whether `s` is a `str`."""
    return isinstance(s, str)


def to_unicode(s: str | bytes, ignore_errors: bool = False) -> str:
    """Decodes UTF-8, unless `s` is a `str` already. `ignore_errors` drops invalid bytes."""
    return s if isinstance(s, str) else s.decode(errors="ignore" if ignore_errors else "strict")


def to_unicode_utf8(s: str | bytes) -> str:
    """`to_unicode`, refusing invalid bytes."""
    return to_unicode(s)


def to_unicode_ignore_errors(s: str | bytes) -> str:
    """`to_unicode`, dropping invalid bytes."""
    return to_unicode(s, ignore_errors=True)


def native_to_unicode(s: str | bytes | np.ndarray) -> str:
    """`to_unicode`, also for scalar arrays. It drops invalid bytes, with a warning."""
    text = s.item() if isinstance(s, np.ndarray) and not s.ndim else s
    if not isinstance(text, (str, bytes)):
        raise TypeError(
            f"Expected one text, as str or bytes; got {type(text).__name__}. If an example has "
            "other items too, name its texts with `keys`, as in `Tokenize(keys=[0])`."
        )
    try:
        return to_unicode(text)
    except UnicodeDecodeError:
        # One bad example must not end a long run. The message is fixed, so it is shown once.
        warnings.warn(
            "Dropping bytes that are not UTF-8. If the data has another encoding, decode it first.",
            UnicodeWarning,
            stacklevel=1,
        )
        return to_unicode_ignore_errors(text)
