"""The one switch for everything that Stackwise does only to be faster."""

_are_on = True


def set_optimizations(enabled: bool) -> None:
    """Turns all optimizations on or off, for what is compiled from now on in this process.

    Results differ only by rounding, except that dropout draws other masks.
    """
    global _are_on
    _are_on = enabled


def optimizations_are_on() -> bool:
    """Tells whether optimizations may be used."""
    return _are_on
