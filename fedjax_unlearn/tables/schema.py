"""What is fitted to a table's columns (types, scales and categories), and warnings about them."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import headers, people, spelling
from fedjax_unlearn.tables.features import Feature, fit_feature
from fedjax_unlearn.tables.reading import SUMS
from fedjax_unlearn.tables.table import TextTable

MAX_ENCODED_CELLS = 2**32
# In fewer rows than this, values that all differ are no sign of anything.
_ENOUGH_ROWS = 20
# A column that is named like an id and has no more values than this is a list of kinds.
_FEW_CODES = 50
_KEYS = re.compile(r"(^|[^a-z])(id|uuid|guid|key|nbr|nr|no|number|code)\.?$")
_DATED = re.compile(r"(^|[^a-z])(date|datum|dob|born|birthday)([^a-z]|$)|ed[ _](at|on)$")
# A spreadsheet's numbers for the days from 1927 to 2039, and for those from 1995 to 2034.
_ANY_DAYS, _RECENT_DAYS = (10_000, 51_136), (34_700, 49_310)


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
        cls,
        table: TextTable,
        names: Iterable[str],
        category_columns: Collection[str] = (),
        typed_by: TextTable | None = None,
    ) -> "Schema":
        """Fits the columns to a table's rows. Use `TextTable.take` to fit to some rows only.

        Args:
            table: The rows that may be trained on.
            names: The feature columns.
            category_columns: Columns that are categories even if they look like numbers.
            typed_by: The same rows and the held-out ones, which decide the types and nothing else.
        """
        forced = {table.find(name, "category_columns") for name in category_columns}
        found = sorted({table.find(name) for name in names}, key=headers.key)
        typed_by = typed_by or table
        columns = tuple(fit_feature(table, name, name in forced, typed_by) for name in found)
        if not any(column.width for column in columns):
            raise InputError(f"{table.source} has no column left to learn from.")
        return cls(columns)

    @property
    def width(self) -> int:
        """The number of columns of `encode`."""
        return sum(column.width for column in self.columns)

    def encode(self, table: TextTable) -> np.ndarray:
        """`[rows, width]` float32 inputs for a model, from any table that has the fitted columns.

        Numbers are standardised and categories are one-hot. A date gives its place in time, its
        weekday and its season. A missing value or an unseen category is zeros. A column that had
        gaps when it was fitted has one more input, which marks them.

        Args:
            table: Its other columns are ignored.
        """
        self.require_room(table)
        inputs = np.zeros((len(table), self.width), np.float32)
        start = 0
        for column in self.columns:
            if column.width:
                column.encode(table, inputs[:, start : start + column.width])
                start += column.width
        return inputs

    def require_room(self, table: TextTable, copies: int = 1) -> None:
        """Refuses a table whose encoded inputs would not fit in memory.

        Args:
            table: The rows to encode.
            copies: How many copies of the inputs the caller will hold.
        """
        widest = max(self.columns, key=lambda column: column.width)
        size = f"{len(table):,} rows of {self.width:,} inputs"
        remedy = f"The widest column is '{widest.name}': name it in --ignore_columns."
        if len(table) * self.width > MAX_ENCODED_CELLS:
            raise InputError(
                f"{table.source} would give {size}, and the limit is {MAX_ENCODED_CELLS:,} values. "
                + remedy
            )
        limits.require_memory(
            4 * copies * len(table) * self.width, f"{table.source}: {size}", remedy
        )

    def describe(self, table: TextTable, num_clients: int | None = None) -> str:
        """Says what was read, in a few lines.

        Args:
            table: The rows that the schema was fitted to.
            num_clients: How many clients they belong to, if that should be said.
        """
        numbers = [one for one in self.columns if one.categories is None and not one.calendar]
        kinds = {
            "Numbers": [one.name for one in numbers],
            "With heavy tails, compressed": [one.name for one in numbers if one.spread],
            "Dates": [one.name for one in self.columns if one.calendar],
            "Categories": [
                f"{one.name} ({len(one.categories)})" for one in self.columns if one.categories
            ],
            "With gaps": [one.name for one in self.columns if one.has_gaps],
        }
        clients = "" if num_clients is None else f" of {num_clients:,} clients"
        lines = [
            f"Read {len(table):,} rows{clients} from {table.source} ({'; '.join(table.notes)})."
        ]
        for title, names in kinds.items():
            if names:
                more = f" and {len(names) - 40:,} more" if len(names) > 40 else ""
                lines.append(f"  {title}: {', '.join(names[:40])}{more}")
        return "\n".join(lines)

    def warnings(self, table: TextTable) -> list[str]:
        """Lists what looks wrong in the data, such as an id among the features. No model changes.

        Args:
            table: The rows that the schema was fitted to.
        """
        found = (_about_column(table, column) for column in self.columns)
        return [*_about_rows(table), *filter(None, found)]

    def strangers(self, table: TextTable) -> list[str]:
        """Lists a warning for each column that has categories which the schema has not seen.

        Args:
            table: A later table, such as one to predict for.
        """
        found = []
        for column in (one for one in self.columns if one.categories):
            positions, gaps = column.positions(table)
            unseen = (positions < 0) & ~gaps
            if unseen.any():
                values = name_some(np.unique(table.text(column.name)[unseen]), 3)
                found.append(
                    f"Column '{column.name}' has {values}, which the model has not seen, in "
                    f"{unseen.sum():,} of {len(table):,} rows. It goes by the other columns there."
                )
        return found

    def changes_from(self, earlier: "Schema") -> list[str]:
        """Says which columns are now read in another way.

        Args:
            earlier: An earlier fit of the same columns.
        """
        found = []
        for old, new in zip(earlier.columns, self.columns, strict=True):
            if old.kind != new.kind:
                found.append(f"column '{new.name}' is read as {new.kind}, and no longer {old.kind}")
            elif old.convention and new.convention and old.convention[0] != new.convention[0]:
                how = new.convention if new.calendar else f"decimal mark {new.convention[0]!r}"
                found.append(f"column '{new.name}' is read with the {how}")
        return found

    def to_json(self) -> list[dict[str, Any]]:
        """The schema as plain data."""
        return [column._asdict() for column in self.columns]

    @classmethod
    def from_json(cls, stored: Iterable[Mapping[str, Any]]) -> "Schema":
        """Rebuilds a schema.

        Args:
            stored: The result of `to_json`.
        """
        columns = (Feature(**column) for column in stored)
        return cls(
            tuple(
                one if one.categories is None else one._replace(categories=tuple(one.categories))
                for one in columns
            )
        )


def _about_rows(table: TextTable) -> list[str]:
    """A warning if a row that was kept looks like a sum of others."""
    values, codes = table.categories(table.names[0])
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    for at, value in enumerate(values):
        if SUMS.fullmatch(value) and (counts[at] == 1 or "total" in value.lower()):
            place = table.place(int((codes == at).argmax()))
            return [f"{place} looks like a row of totals. If it is, delete it."]
    return []


def _about_column(table: TextTable, column: Feature) -> str | None:
    """The one warning that a column most deserves, for the rows that it was fitted to."""
    name = table.find(column.name)
    words = people.words_of(name)
    if column.calendar:
        odd = np.isnan(column.values(table.lenient())) & (table.categories(name)[1] >= 0)
        if odd.any():
            return (
                f"{table.place(int(odd.argmax()))}: column '{name}' holds dates and also "
                f"{name_some(np.unique(table.text(name)[odd]), 3)}, which count as missing."
            )
        return None
    if column.categories is None:
        return _about_numbers(table, name, words, column.values(table))
    if not column.categories and people.identifies(table, name):
        return (
            f"Column '{name}' identifies people, so the model neither uses nor stores it. "
            f"--ignore_columns={name!r} says the same, and --category_columns takes it in."
        )
    if not column.categories:
        return f"Column '{name}' is empty, so the model does not use it."
    if table.has_unclear_dates(name):
        return (
            f"Column '{name}' has dates such as {column.categories[0]!r}, and nothing shows "
            "whether the day or the month comes first. They are read as categories. "
            "Write them as 2024-12-31."
        )
    count = len(column.categories)
    is_named = _KEYS.search(words) or people.DETAILS.search(words)
    mostly_differ = 2 * count > len(table) and (is_named or len(table) >= _ENOUGH_ROWS)
    if mostly_differ or (count > _FEW_CODES and people.DETAILS.search(words)):
        return _is_an_id(name)
    mixed = _mixed(column.categories)
    if mixed:
        return (
            f"Column '{name}' holds numbers and also {name_some(mixed, 3)}, so all its values are "
            "read as categories."
        )
    alike = spelling.alike(column.categories)
    if alike:
        return (
            f"Column '{name}' has {name_some(alike, 3)}, which differ only in letter case, width "
            "or a full stop, and are read as different categories."
        )
    return None


def _about_numbers(table: TextTable, name: str, words: str, numbers: np.ndarray) -> str | None:
    numbers = numbers[~np.isnan(numbers)]
    distinct = np.unique(numbers)
    first, last = _ANY_DAYS if _DATED.search(words) else _RECENT_DAYS
    if len(distinct) >= _ENOUGH_ROWS and first <= distinct[0] and distinct[-1] <= last:
        return (
            f"Column '{name}' is read as quantities, and may hold dates that a spreadsheet has "
            "left as numbers. If so, write them as 2024-12-31, for their weekday and season."
        )
    if len(distinct) < 3 or (distinct % 1).any():
        return None
    is_key = bool(_KEYS.search(words)) and not words.endswith("code")
    if len(distinct) == len(numbers) >= _ENOUGH_ROWS:
        rising = np.mean(np.diff(numbers) > 0)
        if np.diff(distinct).mean() < 2 or not 0.05 <= rising <= 0.95:
            return _is_an_id(name)
    is_long = distinct[0] >= 1000
    if is_key and (len(distinct) == len(numbers) or (len(distinct) > _FEW_CODES and is_long)):
        return _is_an_id(name)
    if people.DETAILS.search(words) and distinct[0] >= 10**5:
        return _is_an_id(name)
    vocabulary, codes = table.cells(name)
    cells = vocabulary.texts[np.unique(codes)]
    is_padded = any(spelling.is_padded(one) and len(one) > 2 for one in cells)
    if is_padded or re.search(r"(^|[^a-z])(id|code|zip|postcode)$", words):
        return (
            f"Column '{name}' is read as quantities. If it holds codes, name it in "
            "--category_columns."
        )
    return None


def _is_an_id(name: str) -> str:
    return (
        f"Column '{name}' looks like a name or an id, which a model can only memorise. "
        f"Leave it out with --ignore_columns={name!r}."
    )


def _mixed(categories: Sequence[str]) -> list[str]:
    """The text values among categories of which at least half are numbers."""
    texts = [one for one in categories if not spelling.is_number(one)]
    return texts if 2 * len(texts) <= len(categories) else []
