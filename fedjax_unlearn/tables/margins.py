"""Rows of a spreadsheet that are not data: units under the header, and totals at the foot."""

import re

import numpy as np

from fedjax_unlearn.tables import spelling
from fedjax_unlearn.tables.table import TextTable

SUMS = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE
)
_MOST_SUMS = 3
_ROWS_COMPARED = 200
_UNIT = re.compile(
    r"[(\[].*[)\]]|in \S+|[%$€£¥]|°[CF]?|[kmcµ]?[gmlsW]|[^\d\s/]+/[^\d\s]\S*"
    r"|years?|days?|hours?|min|EUR|USD|GBP|CHF"
)


def trimmed(table: TextTable) -> TextTable:
    """The table without such rows, and with a note on each."""
    start, stop, notes = 0, len(table), []
    while stop > max(1, len(table) - _MOST_SUMS) and _is_sums(table, stop - 1):
        stop -= 1
        notes.append(f"a row of totals on {table.line(stop)} passed over")
    if stop > 2 and _is_units(table.take(slice(min(stop, _ROWS_COMPARED)))):
        start = 1
        notes.append(f"a row of units on {table.line(0)} passed over")
    return table.take(slice(start, stop)).noting(*reversed(notes)) if notes else table


def _is_sums(table: TextTable, row: int) -> bool:
    """Whether a row has such a word, which no row above it has, and otherwise only numbers."""
    own = table.take([row])
    cells = [(name, own.text(name)[0]) for name in table.names]
    (name, first), *rest = [one for one in cells if not spelling.is_missing(one[1])] or cells
    if not SUMS.fullmatch(first) or not rest or first in table.text(name)[:row]:
        return False
    return all(spelling.is_number(cell) or SUMS.fullmatch(cell) for _, cell in rest)


def _is_units(table: TextTable) -> bool:
    """Whether the first row has no number, and words over the columns of numbers."""
    if {table.text(name)[0] for name in table.names} == {"", "-"}:  # No column has a unit.
        return True
    over_numbers, over_text = list[str](), list[str]()
    for name in table.names:
        first, *below = table.text(name).tolist()
        if spelling.is_missing(first):
            continue
        if spelling.is_number(first) or first in below:
            return False
        filled = [cell for cell in below if not spelling.is_missing(cell)]
        is_numbers = filled and np.mean([*map(spelling.is_number, filled)]) > 0.9
        (over_numbers if is_numbers else over_text).append(first)
    if not over_numbers or any(word[0].isdigit() for word in over_numbers):
        return False
    return any(map(_UNIT.fullmatch, over_numbers)) or (len(over_numbers) > 1 and not over_text)
