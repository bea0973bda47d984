"""What the commands print. Any of it may hold text from users' files, and so escape codes."""

import sys

from stackwise.inert_text import printable


def show(text: object = "", end: str = "\n") -> None:
    """Prints a result."""
    print(printable(str(text)), end=end, flush=True)


def complain(message: str) -> None:
    """Prints an error or a warning."""
    print(printable(message), file=sys.stderr, flush=True)
