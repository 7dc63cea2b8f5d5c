"""Lets training save before it stops."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_interrupts(event: threading.Event | None = None) -> Iterator[threading.Event]:
    """Holds back Ctrl-C and SIGTERM, sets the event instead, and passes the signal on at the end.

    A second signal acts at once. Only the main thread receives any.
    """
    requested = event or threading.Event()
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: Any) -> None:
        received.append(number)
        requested.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, defer)
    try:
        yield requested
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The caller's own handler returned, but training has stopped.


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM an exception. A process that just died would take those still saving along."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
