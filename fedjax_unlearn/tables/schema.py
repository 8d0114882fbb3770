"""What is fitted to a table's columns: their types, scales and categories."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import advice, headers
from fedjax_unlearn.tables.features import Feature, fit_feature
from fedjax_unlearn.tables.table import TextTable

MAX_ENCODED_CELLS = 2**32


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
        """Types these columns by the rows of `table`. `TextTable.take` gives some rows only.

        Args:
            table: The rows that may be trained on.
            names: The feature columns.
            category_columns: Columns that are categories even if they look like numbers.
            typed_by: These rows with the held-out ones, which have a say in the types alone.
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
        """
        self.require_room(table)
        inputs, start = np.zeros((len(table), self.width), np.float32), 0
        for column in self.columns:
            if column.width:
                column.encode(table, inputs[:, start : (start := start + column.width)])
        return inputs

    def require_room(self, table: TextTable, copies: int = 1) -> None:
        """Refuses a table whose inputs would be too many."""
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
        """Says what was read, in a few lines."""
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
        """What a user should hear about the rows that this was fitted to."""
        found = (advice.about_column(table, column) for column in self.columns)
        return [*advice.about_rows(table), *filter(None, found)]

    def strangers(self, table: TextTable) -> list[str]:
        """A warning for each column in which a later table has categories that were never seen."""
        found = []
        for column in (one for one in self.columns if one.categories):
            positions, gaps = column.positions(table)
            if (unseen := (positions < 0) & ~gaps).any():
                values = name_some(np.unique(table.text(column.name)[unseen]), 3)
                found.append(
                    f"Column '{column.name}' has {values}, which the model has not seen, in "
                    f"{unseen.sum():,} of {len(table):,} rows. It goes by the other columns there."
                )
        return found

    def changes_from(self, earlier: "Schema") -> list[str]:
        """The columns that are read in another way than under an earlier fit, in words."""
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
        """Undoes `to_json`."""
        columns = (Feature(**column) for column in stored)
        return cls(
            tuple(
                one if one.categories is None else one._replace(categories=tuple(one.categories))
                for one in columns
            )
        )
