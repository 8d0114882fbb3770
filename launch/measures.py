"""Reads what a finished point measured, whichever command it ran."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from launch.sweep import Point


class Record(NamedTuple):
    """The measures of one model. A measure that is null or not finite is `None`."""

    labels: dict[str, str]
    measures: dict[str, float | None]


def read_records(point: Point) -> list[Record]:
    """One record for each row of a study, and otherwise one for the point."""
    result, labels = point.result(), point.spec.values
    if isinstance(result.get("results"), list):
        return [
            Record(labels | _study_labels(row, labels), dict(_numbers(_measured(row))))
            for row in result["results"]
        ]
    if point.spec.command[0] == "train":
        result = result.get("metrics", result)
    return [Record(labels, dict(_numbers(result)))]


def _measured(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's metrics and, straight after a removal, the method's cost."""
    return {**row["metrics"], "cost": row.get("cost") or {}}


def _study_labels(row: Mapping[str, Any], axes: Mapping[str, str]) -> dict[str, str]:
    """A row's labels. One that is also an axis gets the prefix `row_`, as the values may differ."""
    keys = ("stage", "method", "guard")
    return {f"row_{key}" if key in axes else key: str(row[key]) for key in keys}


def _numbers(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """The numeric leaves, named by their paths with dots."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        elif value is None:
            yield prefix + key, None
        elif isinstance(value, int | float):
            yield prefix + key, float(value) if math.isfinite(value) else None
