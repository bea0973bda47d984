"""Lets Ctrl-C and SIGTERM take effect between steps, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `KeyboardInterrupt` after Ctrl-C, or exits after SIGTERM.

    A second signal acts at once, in case the step hangs. The program's own handlers are respected.
    """
    received: list[int] = []

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(number, _DEFAULT_HANDLERS[number])

    def raise_if_interrupted() -> None:
        if received:
            raise (
                KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
            )

    may_handle = threading.current_thread() is threading.main_thread()
    ours = [
        n
        for n, default in _DEFAULT_HANDLERS.items()
        if may_handle and signal.getsignal(n) is default
    ]
    for number in ours:
        signal.signal(number, defer)
    try:
        yield raise_if_interrupted
    finally:
        for number in ours:
            signal.signal(number, _DEFAULT_HANDLERS[number])
    raise_if_interrupted()
