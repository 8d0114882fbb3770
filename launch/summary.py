"""Means and spreads of records, and their layout as text, CSV or LaTeX."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from launch.measures import Record

_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {char: f"${char}$" for char in "<>|"}
    # At the start of a row, these would be read as part of the line break before it.
    | {char: f"{{{char}}}" for char in "[*"}
)


class Summary(NamedTuple):
    """One row for each group of points that agree on their labels.

    Attributes:
        labels: Those labels, and last `n`, the number of points.
        statistics: By metric, the `mean`, the `std` or `sem`, and the `n` points that have it.
    """

    labels: pd.DataFrame
    statistics: pd.DataFrame


def summarise(
    records: Sequence[Record], over: Sequence[str], metrics: Sequence[str], spread: str
) -> Summary:
    """Averages over the labels in `over`. The standard deviation is the sample's, with n - 1."""
    labels = pd.DataFrame([one.labels for one in records]).drop(columns=over, errors="ignore")
    labels = labels.fillna("")
    measures = pd.DataFrame([one.measures for one in records], dtype=float)[metrics]
    # The constant key makes one group where no label is left.
    keys = [pd.Series(0, labels.index), *labels.to_numpy().T]
    groups = measures.groupby(keys, sort=False)
    statistics = groups.agg(["mean", spread, ("n", "count")])
    heads = [labels.groupby(keys, sort=False).first(), groups.size().rename("n")]
    return Summary(pd.concat(heads, axis=1), statistics)


def as_text(summary: Summary, digits: int) -> str:
    """Aligned columns, with labels to the left and numbers to the right."""
    table = _cells(summary, digits, " ± ", "{}")
    lines = [list(table.columns), *table.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    specs = [f"{side}{width}" for side, width in zip(_sides(summary, "<>"), widths, strict=True)]
    return "\n".join("  ".join(map(format, line, specs)) for line in lines)


def as_csv(summary: Summary, digits: int) -> str:
    """Three columns for each metric, with all their digits."""
    statistics = summary.statistics.set_axis(summary.statistics.columns.map("_".join), axis=1)
    table = pd.concat([summary.labels, statistics], axis=1)
    return table.to_csv(index=False, lineterminator="\n").removesuffix("\n")


def as_latex(summary: Summary, digits: int) -> str:
    """A `tabular` with the rules of booktabs."""
    escaped = summary._replace(labels=summary.labels.map(_escape_text))
    table = _cells(escaped, digits, r" \pm ", "${}$").rename(columns=_escape_text)
    return table.to_latex(index=False, column_format=_sides(summary, "lr")).removesuffix("\n")


def _escape_text(cell: object) -> object:
    return cell.translate(_LATEX) if isinstance(cell, str) else cell


def _sides(summary: Summary, marks: str) -> str:
    """The first mark for each label's column, and the second for each column of numbers."""
    num_metrics = len(summary.statistics.columns.unique(0))
    return marks[0] * (summary.labels.shape[1] - 1) + marks[1] * (1 + num_metrics)


def _cells(summary: Summary, digits: int, plus_minus: str, maths: str) -> pd.DataFrame:
    """The table as text. A cell that rests on fewer points than its row says so."""

    def show(mean: float, spread: float, count: int, size: int) -> str:
        numbers = [f"{one:.{digits}f}" for one in (mean, spread) if pd.notna(one)]
        fewer = f" (n={count})" if count < size else ""
        return maths.format(plus_minus.join(numbers)) + fewer if numbers else "-"

    labels, statistics = summary
    cells = {
        metric: [*map(show, *statistics[metric].to_dict("list").values(), labels.iloc[:, -1])]
        for metric in statistics.columns.unique(0)
    }
    return pd.concat([labels.astype(str), pd.DataFrame(cells, labels.index)], axis=1)
