"""How long tasks report that they are getting on."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Told the name of a task, how much of it is done, and how much there is."""


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
