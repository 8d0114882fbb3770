"""One fitted column: how its type and scale are found, and how it becomes a model's inputs."""

import math
import re
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import headers, people, spelling
from fedjax_unlearn.tables.table import FIRST_READING, SECOND_READING, TextTable

MAX_CATEGORIES = 10_000
# A column has heavy tails if a value lies this many typical deviations from its median. A normal
# sample of a billion reaches 9.
_HEAVY = 15
_NESTED = re.compile(r"\[.*\]|\{.*\}")
_MEASURE = re.compile(r"[+-]?\d+([.,]\d+)* ?[^\d\s]{1,6}")
# So few different values may well be categories, such as the intervals `[10, 20]`, or `5+`.
_FEW_VALUES = 20
_DAYS_IN_A_YEAR = 365.2425


class Feature(NamedTuple):
    """One fitted column.

    Attributes:
        name: Its name in lower case, without stray spaces.
        categories: Its values in sorted order, or `None` for numbers and dates.
        has_gaps: Whether a value was missing.
        mean: The mean of its numbers.
        scale: Their standard deviation, or 1 if they are all the same.
        median: See `spread`.
        spread: For heavy tails, numbers are first `asinh((x - median) / spread)`. Otherwise 0.
        calendar: `date`, `time` for dates with a time of day, or empty.
        convention: How cells such as `1,250` or `01/02/2024` were read, if there were any.
    """

    name: str
    categories: tuple[str, ...] | None
    has_gaps: bool
    mean: float = 0.0
    scale: float = 1.0
    median: float = 0.0
    spread: float = 0.0
    calendar: str = ""
    convention: str = ""

    @property
    def width(self) -> int:
        """How many inputs it gives a model."""
        own = {"": 1, "date": 10, "time": 12}[self.calendar]
        return (own if self.categories is None else len(self.categories)) + self.has_gaps

    @property
    def kind(self) -> str:
        """What it holds, in words."""
        if self.categories is not None:
            return "categories" if self.categories else "empty"
        return "dates" if self.calendar else "numbers"

    def values(self, table: TextTable) -> np.ndarray:
        """Returns `[rows]` numbers or days, with NaN for a missing value.

        Args:
            table: Any table that has the column.
        """
        if self.calendar:
            return table.days(self.name, self.convention)
        return table.numbers(self.name, convention=self.convention)

    def positions(self, table: TextTable) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[rows]` positions among the categories or -1, and which cells are missing.

        Args:
            table: Any table that has the column.
        """
        values, codes = table.categories(self.name)
        known = {value: at for at, value in enumerate(self.categories or ())}
        unseen = set(values) - known.keys()
        if unseen and table.reading > FIRST_READING:
            known |= _respelt(unseen, known)
        if unseen and table.reading > SECOND_READING:
            known |= _recased(set(values) - known.keys(), self.categories or ())
        return np.array([*(known.get(value, -1) for value in values), -1])[codes], codes < 0

    def encode(self, table: TextTable, inputs: np.ndarray) -> None:
        """Writes the column's inputs for a model.

        Args:
            table: Any table that has the column.
            inputs: `[rows, width]` zeros, which are filled in place.
        """
        if self.categories is not None:
            positions, gaps = self.positions(table)
            inputs[positions >= 0, positions[positions >= 0]] = 1
        else:
            values = self.values(table)
            gaps = np.isnan(values)
            numbers = _compressed(values, self.median, self.spread)
            scaled = np.where(gaps, 0, numbers / self.scale - self.mean / self.scale)
            inputs[:, 0] = scaled.clip(*np.finfo(np.float32).max * np.array([-1, 1]))
            if self.calendar:
                cycles = _cycles(values[~gaps])[:, : self.width - self.has_gaps - 1]
                inputs[~gaps, 1 : 1 + cycles.shape[1]] = cycles
        if self.has_gaps:
            inputs[:, -1] = gaps


def fit_feature(table: TextTable, name: str, is_category: bool, typed_by: TextTable) -> Feature:
    """Finds a column's type, and its scale or its categories.

    Args:
        table: The rows that may be trained on.
        name: The column.
        is_category: Whether it holds categories even if they look like numbers.
        typed_by: The rows that decide its type: those of `table`, and perhaps held-out ones.
    """
    key = headers.key(name)
    is_first = table.reading == FIRST_READING
    vocabulary, cells = table.cells(name)
    if not is_first and vocabulary.missing[cells].all():
        return Feature(key, (), False)  # A model can learn nothing of it, whatever comes later.
    is_guessed = table.reading > SECOND_READING and not is_category
    if is_guessed and people.identifies(table, name):
        return Feature(key, (), False)  # Its values would be stored and exported with the model.
    order = None if is_category or is_first else typed_by.date_order(name)
    if order is not None:
        days = table.lenient().days(name, order)
        found = days[~np.isnan(days)]
        calendar = "time" if (found % 1).any() else "date"
        return Feature(key, None, len(found) < len(days), *moments(found), 0, 0, calendar, order)
    if is_category or typed_by.share_of_numbers(name) < 1:
        values, codes = table.categories(name)
        if len(values) > MAX_CATEGORIES:
            raise InputError(
                f"{table.source}: column '{name}' has {len(values):,} different values, and the "
                f"limit for categories is {MAX_CATEGORIES:,}. If it is a name, an id or free "
                "text, leave it out with --ignore_columns."
            )
        if is_guessed and table.is_strict and len(values) > _FEW_VALUES:
            _require_categories(table.source, name, values)
        return Feature(key, tuple(values), bool((codes < 0).any()))
    convention = typed_by.convention(name)
    numbers = table.numbers(name, convention=convention)
    found = numbers[~np.isnan(numbers)]
    tails = (0.0, 0.0) if is_first else _tails(found)
    scaling = moments(_compressed(found, *tails))
    return Feature(key, None, len(found) < len(numbers), *scaling, *tails, "", convention)


def _require_categories(source: str, name: str, values: list[str]) -> None:
    """Refuses many values that are lists, or that are numbers with something after them."""
    measures = [one for one in values if _MEASURE.fullmatch(one) and not spelling.is_code(one)]
    odd = [one for one in measures if not spelling.is_number(one)]
    if all(map(_NESTED.fullmatch, values)):
        cause = f"lists or records, such as {values[0][:40]!r}. Give each of their parts a column"
    elif odd and len(odd) + sum(map(spelling.is_number, values)) >= 0.9 * len(values):
        cause = f"numbers with a unit or a sign after them, such as {odd[0]!r}. Write plain numbers"
    else:
        return
    raise InputError(
        f"{source}: column '{name}' holds {cause}, or leave it out with --ignore_columns. "
        "--category_columns takes each whole cell as a category."
    )


def moments(values: np.ndarray) -> tuple[float, float]:
    """Returns the mean and the standard deviation, which is 1 if all values are equal.

    Args:
        values: `[n]` finite numbers. Their order changes no bit of the result.
    """
    first = float(values[0]) if len(values) else 0.0
    if (values == first).all():
        return first, 1.0
    # Exact sums do not depend on the order, and in this unit none overflows.
    unit = math.ldexp(0.5, math.frexp(np.abs(values).max())[1])
    centre = math.fsum((values / unit).tolist()) / len(values)
    spread = math.sqrt(math.fsum(((values / unit - centre) ** 2).tolist()) / len(values))
    return centre * unit, spread * unit or 1.0


def _tails(values: np.ndarray) -> tuple[float, float]:
    """A `Feature`'s `median` and `spread`. Most values may be the median, as zeros often are."""
    if not len(values):
        return 0.0, 0.0
    median = float(np.quantile(values, 0.5, method="lower"))
    deviations = np.abs(values[values != median] / 2 - median / 2)
    typical = float(np.quantile(deviations, 0.5, method="lower")) if len(deviations) else 0.0
    return (median, 4 * typical) if typical and deviations.max() / _HEAVY > typical else (0.0, 0.0)


def _compressed(values: np.ndarray, median: float, spread: float) -> np.ndarray:
    if not spread:
        return values
    with np.errstate(over="ignore"):
        return np.arcsinh((values / spread - median / spread).clip(-1e300, 1e300))


def _cycles(days: np.ndarray) -> np.ndarray:
    """`[n, 11]`: the weekday one-hot, and then the times of year and of day, each on a circle."""
    year, day = 2 * np.pi * days / _DAYS_IN_A_YEAR, 2 * np.pi * (days % 1)
    weekday = np.floor(days)[:, None] % 7 == np.arange(7)
    return np.column_stack([weekday, np.sin(year), np.cos(year), np.sin(day), np.cos(day)])


def _respelt(unseen: set[str], known: dict[str, int]) -> dict[str, int]:
    """Matches unseen categories to known ones that a spreadsheet has rewritten, as `1.50`."""
    by_number: dict[float, list[int]] = {}
    parsed = {one: spelling.to_number(one, ".") for one in unseen}
    numbers = {one: x for one, x in parsed.items() if not math.isnan(x)}
    for category, at in known.items() if numbers else ():
        by_number.setdefault(spelling.to_number(category, "."), []).append(at)
    return {one: by_number[x][0] for one, x in numbers.items() if len(by_number.get(x, [])) == 1}


def _recased(unseen: set[str], categories: tuple[str, ...]) -> dict[str, int]:
    """Matches each unseen category to the only known one that it resembles, as `WEB` or `1`."""

    def key(category: str) -> str:
        return spelling.folded({"0": "False", "1": "True"}.get(category, category))

    alike: dict[str, list[int]] = {}
    for at, category in enumerate(categories):
        alike.setdefault(key(category), []).append(at)
    # One letter may be a code in which case matters.
    words = (one for one in unseen if len(key(one)) > 1)
    return {one: alike[key(one)][0] for one in words if len(alike.get(key(one), ())) == 1}
