"""How long tasks report that they are getting on."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Progress = Callable[[str, int, int], None]
"""Told the name of a task, how much of it is done, and how much there is."""


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. The message says what was kept."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yields a list that gets each signal's number. A second Ctrl-C acts as usual.

    A second SIGTERM does not: Slurm sends two.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in _SIGNALS}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if number == signal.SIGINT:
            restore()

    for number in _SIGNALS:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
