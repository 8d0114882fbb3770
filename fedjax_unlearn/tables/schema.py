"""What is fitted to a table's columns: their types, scales and categories."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.tables import headers, spelling
from fedjax_unlearn.tables.table import Table

MAX_CATEGORIES = 10_000
MAX_ENCODED_CELLS = 2**32
# In fewer rows than this, values that all differ are no sign of anything.
_ENOUGH_ROWS = 20
_SUMS = {"total", "totals", "grand total", "sum"}
_ID_WORDS = re.compile(r"(^|[^a-z])(id|uuid|guid|(first|last|sur|user)?name|e-?mail|phone|ssn)$")


class Feature(NamedTuple):
    """One fitted column.

    Attributes:
        name: Its name in lower case, without stray spaces.
        categories: Its values in sorted order, or `None` for numbers.
        has_gaps: Whether a value was missing.
        mean: The mean of its numbers.
        scale: Their standard deviation, or 1 if they are all the same.
    """

    name: str
    categories: tuple[str, ...] | None
    has_gaps: bool
    mean: float = 0.0
    scale: float = 1.0

    @property
    def width(self) -> int:
        """How many inputs it gives a model."""
        return (1 if self.categories is None else len(self.categories)) + self.has_gaps


@dataclasses.dataclass(frozen=True)
class Schema:
    """Column types, scales and categories: a function of the rows it was fitted to, in any order.

    Attributes:
        columns: In order of name, so that their order in a file does not change a model.

    Examples:
        >>> from fedjax_unlearn.tables.named import read_iris
        >>> table = read_iris(None).train
        >>> schema = Schema.fit(table, ["petal_width", "species"])
        >>> schema.encode(table).shape  # One number, and three categories.
        (150, 4)
        >>> Schema.from_json(schema.to_json()) == schema, schema.warnings(table)
        (True, [])
    """

    columns: tuple[Feature, ...]

    @classmethod
    def fit(
        cls, table: Table, names: Iterable[str], category_columns: Collection[str] = ()
    ) -> "Schema":
        """Types these columns by the rows of `table`. Use `Table.take` to fit to some rows only.

        Args:
            table: The rows that may be trained on.
            names: The feature columns.
            category_columns: Columns that are categories even if they look like numbers.
        """
        forced = {table.find(name, "category_columns") for name in category_columns}
        found = sorted({table.find(name) for name in names}, key=headers.key)
        columns = tuple(_fit_column(table, name, name in forced) for name in found)
        if not columns:
            raise InputError(f"{table.source} has no column left to learn from.")
        return cls(columns)

    @property
    def width(self) -> int:
        """The number of columns of `encode`."""
        return sum(column.width for column in self.columns)

    def encode(self, table: Table) -> np.ndarray:
        """`[rows, width]` float32 inputs for a model, from any table that has the fitted columns.

        Numbers are standardised and categories are one-hot. A missing value or an unseen category
        is zeros. A column that had gaps when it was fitted has one more input, which marks them.
        """
        if len(table) * self.width > MAX_ENCODED_CELLS:
            widest = max(self.columns, key=lambda column: column.width)
            raise InputError(
                f"{table.source} would give {len(table):,} rows of {self.width:,} inputs, and the "
                f"limit is {MAX_ENCODED_CELLS:,} values. The widest column is '{widest.name}': "
                "name it in --ignore_columns, or keep fewer rows."
            )
        inputs = np.zeros((len(table), self.width), np.float32)
        start = 0
        for column in self.columns:
            if column.categories is None:
                numbers = table.numbers(column.name)
                gaps = np.isnan(numbers)
                scaled = np.where(gaps, 0, numbers / column.scale - column.mean / column.scale)
                inputs[:, start] = scaled.clip(*np.finfo(np.float32).max * np.array([-1, 1]))
            else:
                values, codes = table.categories(column.name)
                known = {value: at for at, value in enumerate(column.categories)}
                positions = np.array([*(known.get(value, -1) for value in values), -1])[codes]
                gaps, seen = codes < 0, np.flatnonzero(positions >= 0)
                inputs[seen, start + positions[seen]] = 1
            start += column.width
            if column.has_gaps:
                inputs[:, start - 1] = gaps
        return inputs

    def describe(self, table: Table, num_clients: int | None = None) -> str:
        """Says what was read, in a few lines."""
        numbers = [one.name for one in self.columns if one.categories is None]
        categories = [
            f"{one.name} ({len(one.categories)})" for one in self.columns if one.categories
        ]
        gaps = [one.name for one in self.columns if one.has_gaps]
        clients = "" if num_clients is None else f" of {num_clients:,} clients"
        lines = [
            f"Read {len(table):,} rows{clients} from {table.source} ({'; '.join(table.notes)})."
        ]
        for title, names in (("Numbers", numbers), ("Categories", categories), ("With gaps", gaps)):
            if names:
                more = f" and {len(names) - 40:,} more" if len(names) > 40 else ""
                lines.append(f"  {title}: {', '.join(names[:40])}{more}")
        return "\n".join(lines)

    def warnings(self, table: Table) -> list[str]:
        """What a user should hear about the rows that this was fitted to."""
        found, last = [], table.take([int(table.lines.argmax())])
        if last.text(last.names[0])[0].lower().rstrip(":") in _SUMS:
            found.append(f"{last.place(0)} looks like a row of totals. If it is, delete it.")
        for column in self.columns:
            name = table.find(column.name)
            if _identifies(table, column):
                found.append(
                    f"Column '{name}' looks like a name or an id, which a model can only memorise. "
                    f"Leave it out with --ignore_columns={name!r}."
                )
            elif column.categories and (mixed := _mixed(column.categories)):
                found.append(
                    f"Column '{name}' holds numbers and also {name_some(mixed, 3)}, so all its "
                    "values are read as categories."
                )
            elif column.categories and (alike := _alike(column.categories)):
                found.append(
                    f"Column '{name}' has {name_some(alike, 3)}, which differ only in letter case "
                    "and are read as different categories."
                )
        return found

    def to_json(self) -> list[dict[str, Any]]:
        """The schema as plain data."""
        return [column._asdict() for column in self.columns]

    @classmethod
    def from_json(cls, stored: Iterable[Mapping[str, Any]]) -> "Schema":
        """Undoes `to_json`."""
        columns = (Feature(**column) for column in stored)
        return cls(
            tuple(
                one if one.categories is None else one._replace(categories=tuple(one.categories))
                for one in columns
            )
        )


def _fit_column(table: Table, name: str, is_category: bool) -> Feature:
    if is_category or table.share_of_numbers(name) < 1:
        values, codes = table.categories(name)
        if len(values) > MAX_CATEGORIES:
            raise InputError(
                f"{table.source}: column '{name}' has {len(values):,} different values, and the "
                f"limit for categories is {MAX_CATEGORIES:,}. If it is a name, an id or free "
                "text, leave it out with --ignore_columns."
            )
        return Feature(headers.key(name), tuple(values), bool((codes < 0).any()))
    numbers = table.numbers(name)
    found = numbers[~np.isnan(numbers)]
    mean, scale = (float(found[0]) if len(found) else 0.0), 1.0
    if (found != mean).any():
        # Exact sums do not depend on the order of the rows, and in this unit none overflows.
        unit = math.ldexp(0.5, math.frexp(np.abs(found).max())[1])
        centre = math.fsum((found / unit).tolist()) / len(found)
        spread = math.sqrt(math.fsum(((found / unit - centre) ** 2).tolist()) / len(found))
        mean, scale = centre * unit, spread * unit or 1.0
    return Feature(headers.key(name), None, len(found) < len(numbers), mean, scale)


def _identifies(table: Table, column: Feature) -> bool:
    """Whether a column is named like an id, is nearly all different text, or counts the rows."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.find(column.name)).lower()
    if _ID_WORDS.search(words):
        return True
    if len(table) < _ENOUGH_ROWS:
        return False
    if column.categories is not None:
        return 2 * len(column.categories) > len(table)
    numbers = np.sort(table.numbers(column.name))
    steps = np.diff(numbers)
    return bool((numbers % 1 == 0).all() and steps.min() == 1 and steps.mean() < 2)


def _mixed(categories: Sequence[str]) -> list[str]:
    """The text values among categories of which at least half are numbers."""
    texts = [one for one in categories if not spelling.is_number(one)]
    return texts if 2 * len(texts) <= len(categories) else []


def _alike(categories: Sequence[str]) -> list[str]:
    """The spellings of one category that is written in several letter cases, if there is one."""
    spellings: dict[str, list[str]] = {}
    for one in categories:
        spellings.setdefault(one.casefold(), []).append(one)
    return next((own for own in spellings.values() if len(own) > 1), [])
