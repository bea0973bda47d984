"""Lets Ctrl-C, SIGTERM and SIGHUP take effect between steps, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from stackwise import fastmath
from stackwise.distributed.processes import Ballot

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
if hasattr(signal, "SIGHUP"):  # Windows has none.
    _DEFAULT_HANDLERS[signal.SIGHUP] = signal.SIG_DFL


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal has come, which then acts as the block ends.

    Several processes get the same answer, whichever of them got the signal. A second signal acts at
    once, in case the step hangs. The program's own handlers are respected, and so is `nohup`.
    """
    received: list[int] = []
    ballot = Ballot() if fastmath.process_count() > 1 else None

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        if number in (signal.SIGINT, signal.SIGTERM):  # A hangup comes from shell and kernel both.
            signal.signal(number, _DEFAULT_HANDLERS[number])

    def is_interrupted() -> bool:
        if ballot is None:
            return bool(received)
        if number := ballot.cast(max(received, default=0)):
            received.append(number)
        return bool(number)

    ours = []
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        ours = [n for n, default in _DEFAULT_HANDLERS.items() if signal.getsignal(n) is default]
    for number in ours:
        signal.signal(number, defer)
    try:
        yield is_interrupted
        is_interrupted()  # The last round's result is still to come.
    finally:
        for number in ours:
            signal.signal(number, _DEFAULT_HANDLERS[number])
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
