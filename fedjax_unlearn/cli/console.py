"""Tables on standard output; progress, notes and errors on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import printable
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn.audit import columns

MetricsRow = tuple[Sequence[str], Mapping[str, Any]]
"""The labels at the start of a row, and the metrics of the row's model."""

_SECONDS_BETWEEN_LINES = 30


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` anew for each record, since progress bars redirect that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage(), but="\n"), file=sys.stderr)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows the package's notes and warnings."""
    logger = logging.getLogger("fedjax_unlearn")
    handler = _Stderr()
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if hosts.is_writer() else logging.ERROR)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def escaped(result: Any) -> Any:
    """A copy of a result in which control characters, which could command a terminal, are escaped.

    Args:
        result: Text, or dictionaries and lists of text. Other values are kept as they are.
    """
    if isinstance(result, dict):
        return {escaped(key): escaped(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [escaped(item) for item in result]
    return printable(result) if isinstance(result, str) else result


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """Yields a `Progress` that draws bars in a terminal, and writes occasional lines to a log."""
    console = Console(stderr=True)
    if not console.is_terminal or not hosts.is_writer():
        yield _ProgressLines() if hosts.is_writer() else silent
        return
    heads = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    times = bars.MofNCompleteColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True)
    with bars.Progress(*heads, *times, console=console, redirect_stdout=False) as display:
        tasks: dict[str, bars.TaskID] = {}

        def update(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = display.add_task(task, total=total)
            display.update(tasks[task], completed=done, total=total)

        yield update


class _ProgressLines:
    def __init__(self) -> None:
        self._task = ""
        self._time = 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task or done == total or now > self._time + _SECONDS_BETWEEN_LINES:
            self._task = task
            self._time = now
            print(f"{task}: {done:,}/{total:,}", file=sys.stderr, flush=True)


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[object] | None], text_columns: int = 1
) -> None:
    """Prints a table. Cells are plain text, and never read as markup.

    Args:
        header: The columns' titles, or `None` for a table without a header.
        rows: The cells of each row. `None` draws a rule.
        text_columns: How many of the first columns are aligned left. The rest hold numbers.
    """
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


def metrics_table(rows: Sequence[MetricsRow | None], *details: columns.Column) -> None:
    """Prints a row for each model, and under the table the score of a trivial predictor.

    Args:
        rows: The labels and the metrics of each model. `None` draws a rule. Metrics that have a
            `std` are shown with their spread.
        *details: Columns to show after the main columns, if any model has their measure.
    """
    filled = [row for row in rows if row is not None]
    shown = columns.main_columns((metrics for _, metrics in filled), *details)
    num_labels = len(filled[0][0])
    cells = [row and [*row[0], *(_cell(column, row[1]) for column in shown)] for row in rows]
    table([""] * num_labels + [column.title for column in shown], cells, text_columns=num_labels)
    accuracy = filled[-1][1].get("trivial_accuracy")
    if accuracy is not None:
        print(f"Always predicting the commonest class has a held-out accuracy of {accuracy:.1%}.")
    rmse = filled[-1][1].get("trivial_rmse")
    if rmse is not None:
        print(f"Always predicting the mean has a held-out RMSE of {rmse:.3f}.")


def _cell(column: columns.Column, metrics: Mapping[str, Any]) -> str:
    spread = column.show(metrics.get("std", {})).lstrip("+")
    return column.show(metrics) + (spread and f" ± {spread}")
