"""How a long task reports its progress, and how it puts off a signal until its work is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Progress = Callable[[str, int, int], None]
"""A function that is called with a task's name, the steps done so far, and the steps in all."""


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing.

    Args:
        task: The task's name.
        done: The steps done so far.
        total: The steps in all.
    """


class Interrupted(KeyboardInterrupt):
    """A signal has ended the work.

    Args:
        number: The signal's number.
        message: What was kept of the work.
    """

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Records SIGTERM and Ctrl-C in the list that is yielded, so that the block can save and stop.

    A second Ctrl-C acts at once. A second SIGTERM is only recorded, since Slurm sends two.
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
