"""Lets Ctrl-C take effect between steps, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `KeyboardInterrupt` if Ctrl-C has been pressed.

    A second Ctrl-C raises at once, in case the step hangs.
    """
    is_pending = False

    def defer(*_: object) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_if_interrupted() -> None:
        if is_pending:
            raise KeyboardInterrupt

    is_ours_to_handle = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours_to_handle:
        signal.signal(signal.SIGINT, defer)
    try:
        yield raise_if_interrupted
    finally:
        if is_ours_to_handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_if_interrupted()
