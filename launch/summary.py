"""Means and spreads of records, and their layout as text, CSV or LaTeX."""

import csv
import io
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from launch.measures import Record

_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {char: f"${char}$" for char in "<>|"}
    # At the start of a row, these would be read as part of the line break before it.
    | {char: f"{{{char}}}" for char in "[*"}
)


class Cell(NamedTuple):
    """One measure over the points of a row that have it. A spread needs two."""

    mean: float | None
    spread: float | None
    size: int


class Row(NamedTuple):
    """The points that agree on `labels`."""

    labels: tuple[str, ...]
    size: int
    cells: list[Cell]


class Summary(NamedTuple):
    """A table; `spread` is `std` or `sem`."""

    labels: list[str]
    metrics: list[str]
    spread: str
    rows: list[Row]


def summarise(
    records: Sequence[Record], over: Collection[str], metrics: Sequence[str], spread: str
) -> Summary:
    """Averages over the labels in `over`. The standard deviation is the sample's, with n - 1."""
    labels = list(dict.fromkeys(key for one in records for key in one.labels if key not in over))
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record.labels.get(key, "") for key in labels), []).append(record)

    def cell(group: Sequence[Record], metric: str) -> Cell:
        values = [value for one in group if (value := one.measures.get(metric)) is not None]
        scale = math.sqrt(len(values)) if spread == "sem" else 1.0
        return Cell(
            statistics.fmean(values) if values else None,
            statistics.stdev(values) / scale if len(values) > 1 else None,
            len(values),
        )

    rows = [
        Row(key, len(group), [cell(group, metric) for metric in metrics])
        for key, group in groups.items()
    ]
    return Summary(labels, list(metrics), spread, rows)


def as_text(summary: Summary, digits: int) -> str:
    """Aligned columns, with labels to the left and numbers to the right."""
    lines = _lines(summary, digits, str, " ± ", "{}")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    sides = "<" * len(summary.labels) + ">" * (1 + len(summary.metrics))
    specs = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, specs)) for line in lines)


def as_csv(summary: Summary, digits: int) -> str:
    """Three columns for each metric, with all their digits."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    parts = ("mean", summary.spread, "n")
    names = [f"{metric}_{part}" for metric in summary.metrics for part in parts]
    writer.writerow([*summary.labels, "n", *names])
    for row in summary.rows:
        writer.writerow([*row.labels, row.size, *(part for cell in row.cells for part in cell)])
    return stream.getvalue().removesuffix("\n")


def as_latex(summary: Summary, digits: int) -> str:
    """A `tabular` with the rules of booktabs."""
    lines = _lines(summary, digits, lambda text: text.translate(_LATEX), r" \pm ", "${}$")
    head, *rows = (" & ".join(line) + r" \\" for line in lines)
    columns = "l" * len(summary.labels) + "r" * (1 + len(summary.metrics))
    top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}"])


FORMATS = {"text": as_text, "csv": as_csv, "latex": as_latex}


def _lines(
    summary: Summary, digits: int, escape_fn: Callable[[str], str], plus_minus: str, maths: str
) -> list[list[str]]:
    """The header and the rows. A cell that rests on fewer points than its row says so."""

    def show(cell: Cell, size: int) -> str:
        numbers = [f"{one:.{digits}f}" for one in (cell.mean, cell.spread) if one is not None]
        fewer = f" (n={cell.size})" if cell.size < size else ""
        return maths.format(plus_minus.join(numbers)) + fewer if numbers else "-"

    return [[*map(escape_fn, [*summary.labels, "n", *summary.metrics])]] + [
        [*map(escape_fn, row.labels), str(row.size), *(show(one, row.size) for one in row.cells)]
        for row in summary.rows
    ]
