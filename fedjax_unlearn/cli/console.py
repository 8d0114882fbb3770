"""Tables on standard output; progress, notes and errors on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import printable
from fedjax_unlearn._internal.progress import Progress, silent

_SECONDS_BETWEEN_LINES = 30


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` for each record, since progress bars redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage(), but="\n"), file=sys.stderr)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows the package's notes and warnings."""
    logger, handler = logging.getLogger("fedjax_unlearn"), _Stderr()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if hosts.is_writer() else logging.ERROR)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def harmless(result: Any) -> Any:
    """A result to show, with every text in it made `printable`."""
    if isinstance(result, dict):
        return {harmless(key): harmless(one) for key, one in result.items()}
    if isinstance(result, list | tuple):
        return [harmless(one) for one in result]
    return printable(result) if isinstance(result, str) else result


def error(message: str) -> None:
    """Reports why a command failed."""
    print(f"Error: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """Progress bars in a terminal, and a line now and then in a batch job's log."""
    console = Console(stderr=True)
    if not console.is_terminal or not hosts.is_writer():
        yield _ProgressLines() if hosts.is_writer() else silent
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    times = bars.MofNCompleteColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True)
    with bars.Progress(*columns, *times, console=console, redirect_stdout=False) as display:
        tasks: dict[str, bars.TaskID] = {}

        def update(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = display.add_task(task, total=total)
            display.update(tasks[task], completed=done, total=total)

        yield update


class _ProgressLines:
    def __init__(self) -> None:
        self._task, self._time = "", 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task or done == total or now > self._time + _SECONDS_BETWEEN_LINES:
            self._task, self._time = task, now
            print(f"{task}: {done:,}/{total:,}", file=sys.stderr, flush=True)


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[object] | None], text_columns: int = 1
) -> None:
    """Prints a table, with numbers to the right. A row of `None` is a rule. No cell is markup."""
    shown = Table(
        box=box.SIMPLE_HEAD if header else None,
        show_header=bool(header),
        pad_edge=False,
        show_edge=False,
    )
    for index, title in enumerate(header or ()):
        shown.add_column(
            Text(title), justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        if row is None:
            shown.add_section()
        else:
            shown.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    # Cutting digits off to fit would be worse than a long line.
    if header or not console.is_terminal:
        console.width = 200
    with console.capture() as drawn:
        console.print(shown)
    # Padding to the widest cell would wrap every line of a narrow log.
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
