"""A table of text cells that remembers where each row stood in its file."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import headers, spelling
from fedjax_unlearn.tables.layout import Entry
from fedjax_unlearn.tables.spelling import Collector, Vocabulary

FIRST_READING, SECOND_READING, READING = 1, 2, 3
"""Versions of the rules for reading data. A stored run or forest keeps its first version."""

# A column is one of dates if this share of its filled cells are.
_MOSTLY_DATES = 0.9
# A column may hold this many different numbers and still be a list of categories.
_FEW_NUMBERS = 20
# Spellings of a missing value that are also common names of classes.
_CLASS_NAMES = {"none", "-", "--"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextTable:
    """Rows of text. Every method finds a column by name, whatever its letter case or spacing.

    Attributes:
        source: The file, as messages name it.
        lines: `[rows]`, the line of the file on which each row starts, counting from 1.
        notes: How the file was read: its format, and any lines that were not rows.
        reading: The version of the rules by which it is read.
        entries: For a folder, the files that it was joined from.
        origins: For a folder, `[rows]`, the position of each row's file in `entries`.
        is_strict: Whether a cell that cannot be read is an error.

    Examples:
        >>> from fedjax_unlearn.tables.named import read_iris
        >>> table = read_iris(None).train
        >>> table = table.take([0, 50, 51])
        >>> table.numbers("Sepal_Length").tolist(), table.place(1)
        ([5.1, 7.0, 6.4], 'iris, line 51')
        >>> values, codes = table.categories("species")
        >>> values, codes.tolist()
        (['Iris-setosa', 'Iris-versicolor'], [0, 1, 1])
    """

    source: str
    lines: np.ndarray
    notes: tuple[str, ...]
    _columns: Mapping[str, tuple[Vocabulary, np.ndarray]]
    _delimiter: str = ""
    _line_word: str = "line"
    _: dataclasses.KW_ONLY
    reading: int = READING
    entries: tuple[Entry, ...] = ()
    origins: np.ndarray | None = None
    is_strict: bool = True

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return headers.key(name) in self._spellings

    def __repr__(self) -> str:
        return f"<TextTable of {self.source}: {len(self):,} rows of {name_some(self.names)}>"

    @property
    def names(self) -> tuple[str, ...]:
        """The columns, in the file's order and spelling."""
        return tuple(self._columns)

    @property
    def delimiter(self) -> str:
        """What stood between the cells, or nothing for a sheet."""
        return self._delimiter

    def find(self, name: str, flag: str | None = None) -> str:
        """Returns the file's spelling of a column's name, or raises `InputError`.

        Args:
            name: In any letter case or spacing.
            flag: The option that gave the name, for the error to mention.
        """
        if name in self:
            return self._spellings[headers.key(name)]
        raise InputError(
            f"{self.source} has no column '{name}'{f' (--{flag})' if flag else ''}. "
            f"Its columns are {name_some(self.names, 30)}."
        )

    def names_without(self, *names: str | None) -> list[str]:
        """Lists the names of the other columns.

        Args:
            *names: The columns to leave out, each of which must exist. `None` is passed over.
        """
        left_out = {self.find(name) for name in names if name is not None}
        return [name for name in self.names if name not in left_out]

    def place(self, row: int) -> str:
        """Names a row's file and line, for a message.

        Args:
            row: Its position in this table.
        """
        source = self.source if self.origins is None else self.entries[self.origins[row]].path
        return f"{source}, {self.line(row)}"

    def line(self, row: int) -> str:
        """Names a row's line, for a message.

        Args:
            row: Its position in this table.
        """
        return f"{self._line_word} {self.lines[row]}"

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "TextTable":
        """Returns a table of some rows, which reads as a file that never held the others.

        Args:
            rows: Positions, a mask or a slice.
        """
        columns = {name: (texts, codes[rows]) for name, (texts, codes) in self._columns.items()}
        origins = None if self.origins is None else self.origins[rows]
        return dataclasses.replace(self, lines=self.lines[rows], _columns=columns, origins=origins)

    def noting(self, *notes: str) -> "TextTable":
        """Returns the table with more notes on how it was read.

        Args:
            *notes: Short phrases.
        """
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def lenient(self) -> "TextTable":
        """The table in which a cell that cannot be read is missing, and is no error."""
        return dataclasses.replace(self, is_strict=False)

    def cells(self, name: str) -> tuple[Vocabulary, np.ndarray]:
        """Returns the distinct cells of the whole file, and `[rows]` positions among them.

        Args:
            name: The column.
        """
        vocabulary, codes = self._columns[self.find(name)]
        return vocabulary.tidy if self.reading > SECOND_READING else vocabulary, codes

    def rewrite(self, name: str, rewrite_fn: Callable[[str], str]) -> "TextTable":
        """Returns the table with one column's cells changed.

        Args:
            name: The column.
            rewrite_fn: Takes a cell's text, and gives its new text.
        """
        collector = Collector()
        collector.extend([rewrite_fn(cell) for cell in self.text(name)])
        columns = {**self._columns, self.find(name): collector.finish()}
        return dataclasses.replace(self, _columns=columns)

    def with_constants(self, cells: Mapping[str, str]) -> "TextTable":
        """Returns the table with more columns, each of which has the same cell in every row.

        Args:
            cells: By the column's name. A column that the table has stays as it is.
        """
        codes = np.zeros(len(self), np.int32)
        new = {name: (Vocabulary([one]), codes) for name, one in cells.items() if name not in self}
        return dataclasses.replace(self, _columns={**self._columns, **new})

    def text(self, name: str) -> np.ndarray:
        """`[rows]` of `str`: a column as it is written, without stray spaces.

        Args:
            name: The column.
        """
        vocabulary, codes = self._columns[self.find(name)]
        return vocabulary.texts[codes]

    def ids(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's distinct ids in sorted order, and `[rows]` positions among them.

        Ids stay text: `007` is not `7`, and `NA` is an id. But `7.0` is `7`.

        Args:
            name: The column.
        """
        vocabulary, codes = self.cells(name)
        self._refuse((vocabulary.texts == "")[codes], name, "is no id. Fill it in.")
        everything = np.ones(len(vocabulary.texts), bool)
        if self.reading <= SECOND_READING:
            return _sorted(vocabulary.texts, codes, everything)
        ids, positions = _sorted(vocabulary.texts, codes, everything, spelling.plain_id)
        is_rounded = np.array([bool(spelling.SCIENTIFIC.fullmatch(one)) for one in ids], bool)
        why = "is an id that may have lost its last digits. Save the column as text."
        self._refuse(is_rounded[positions], name, why)
        return ids, positions

    def categories(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's distinct values in sorted order, and `[rows]` positions; -1 is missing.

        Args:
            name: The column.
        """
        vocabulary, codes = self.cells(name)
        spell_fn = spelling.plain_category if self.reading > SECOND_READING else str
        return _sorted(vocabulary.texts, codes, ~vocabulary.missing, spell_fn)

    def numbers(
        self,
        name: str,
        remedy: str = "Correct it, or leave it empty.",
        convention: str | None = None,
    ) -> np.ndarray:
        """`[rows]` float64, with NaN for a missing value. Any other text is an error.

        Args:
            name: The column.
            remedy: What the error tells the user to do.
            convention: What `convention` gave for the table that a schema was fitted to.
        """
        numbers, is_text = self.parse(name, convention)
        self._refuse(is_text, name, f"is not a number. {remedy}")
        return numbers

    def parse(self, name: str, convention: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """`[rows]` numbers, and which cells are neither a number nor missing.

        Args:
            name: The column.
            convention: What `convention` gave for the table that a schema was fitted to.
        """
        vocabulary, codes = self.cells(name)
        numbers = vocabulary.numbers(self.decimal_mark(name, convention))
        return numbers[codes], (np.isnan(numbers) & ~vocabulary.missing)[codes]

    def days(self, name: str, order: str = "") -> np.ndarray:
        """`[rows]` float64 days since 1970, with NaN for a cell that is no date.

        Args:
            name: The column.
            order: One of `spelling.DATE_ORDERS`. It applies unless the cells show their own.
        """
        vocabulary, codes = self.cells(name)
        order = self._order_shown(name, codes) or order or self._order_shown(name, slice(None))
        if not order:
            why = "may have the day or the month first. Write dates as 2024-12-31."
            self._refuse((np.abs(np.subtract(*vocabulary.days)) > 0)[codes], name, why)
        days = vocabulary.days[int(order == spelling.DATE_ORDERS[1])][codes]
        if self.reading > SECOND_READING:
            days = np.fmin(days, vocabulary.serial_days[codes])
        if np.isnan(days).all():
            self._refuse(~vocabulary.missing[codes], name, "is not a date. Write it as 2024-12-31.")
        return days

    def date_order(self, name: str) -> str | None:
        """Whether the day or the month comes first in a column of dates.

        Args:
            name: The column.

        Returns:
            One of `spelling.DATE_ORDERS`, or an empty string if the order does not matter. `None`
            if the column holds no dates, or nothing shows their order.
        """
        if not self._holds_dates(name) or self.has_unclear_dates(name):
            return None
        return self._order_shown(name, self.cells(name)[1])

    def has_unclear_dates(self, name: str) -> bool:
        """Whether a column holds dates such as `01/02/2024`, and none that shows their order.

        Args:
            name: The column.
        """
        vocabulary, codes = self.cells(name)
        if not self._holds_dates(name) or self._order_shown(name, codes):
            return False
        return bool((np.abs(np.subtract(*vocabulary.days)) > 0)[codes].any())

    def convention(self, name: str) -> str:
        """The decimal mark and the delimiter, if a cell such as `1,250` depends on them.

        Args:
            name: The column.
        """
        vocabulary, codes = self.cells(name)
        if self.reading == FIRST_READING or not self._has_commas:
            return ""
        return (
            self.decimal_mark(name) + self._delimiter if vocabulary.ambiguous[codes].any() else ""
        )

    def decimal_mark(self, name: str, convention: str | None = None) -> str:
        """Decides whether a column's decimal mark is "." or ",".

        A cell such as `1,234` is read as the column's other cells suggest; failing that, by the
        `convention`, if this file has the same delimiter; and failing that, as the other columns
        suggest.

        Args:
            name: The column.
            convention: What `convention` gave for the table that a schema was fitted to.
        """
        vocabulary, codes = self.cells(name)
        is_first = self.reading == FIRST_READING
        follows = convention and convention[1:] == self._delimiter
        if not self._has_commas and not follows:
            return "."
        counts = np.bincount(codes, minlength=len(vocabulary.texts))
        comma_votes = vocabulary.comma_votes(counts)
        if comma_votes:
            return "," if comma_votes > 0 else "."
        ambiguous = vocabulary.ambiguous[codes]
        if not ambiguous.any():
            return "."
        if convention and follows:
            return convention[0]
        comma_votes = 0 if is_first else self._comma_votes
        # Other rows of the file may be a leaver's, so they have no say in what is fitted.
        if not comma_votes and (is_first or convention is not None):
            comma_votes = vocabulary.comma_votes() or sum(
                one.comma_votes() for one, _ in self._columns.values()
            )
        if not comma_votes and (vocabulary.commas & (is_first | (counts > 0))).any():
            if self._delimiter == ";":
                return ","
            why = "has a decimal comma or a thousands separator, and nothing shows which."
            self._refuse(ambiguous, name, f"{why} Save the numbers with neither.")
        return "," if comma_votes > 0 else "."

    def share_of_numbers(self, name: str) -> float:
        """The share of a column's filled cells that are numbers, or 1 if none is filled.

        Where numbers prevail so clearly that the other cells must be typos, this raises. Several
        codes such as `V57` are no typos.

        Args:
            name: The column.
        """
        numbers, is_text = self.parse(name)
        found = numbers[~np.isnan(numbers)]
        num_texts = int(is_text.sum())
        if (
            0 < num_texts < len(found)
            and (num_texts <= max(2, len(found) // 10) or len(np.unique(found)) > _FEW_NUMBERS)
            and not _are_codes(self.text(name)[is_text])
        ):
            self.numbers(
                name,
                f"{len(found):,} cells of the column are. Correct it, or empty it if the value is "
                "missing. A column that does not hold quantities belongs in --category_columns "
                "or --ignore_columns.",
            )
        return len(found) / (len(found) + num_texts) if num_texts else 1.0

    def labels(self, name: str, as_text: bool = False) -> np.ndarray:
        """`[rows]` labels: int64 if all are whole numbers, float64 if numbers, or else `str`.

        A missing label is an error, and so is a typo among numbers.

        Args:
            name: The column.
            as_text: Whether to keep numbers as text.
        """
        vocabulary, codes = self.cells(name)
        absent = vocabulary.missing.copy()
        absent[absent] = [text.lower() not in _CLASS_NAMES for text in vocabulary.texts[absent]]
        self._refuse(absent[codes], name, "is no label. Fill it in, or delete the row.")
        if as_text or vocabulary.missing[codes].all() or self.share_of_numbers(name) < 1:
            return vocabulary.texts[codes]
        numbers = self.numbers(name)
        self._refuse(np.isnan(numbers), name, "is no label. Fill it in, or delete the row.")
        whole = (numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)
        return numbers.astype(np.int64) if whole.all() else numbers

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {headers.key(name): name for name in self._columns}

    @functools.cached_property
    def _has_commas(self) -> bool:
        columns = [one for one in self._columns.values() if one[0].has_commas]
        if self.reading == FIRST_READING:
            return bool(columns)
        return any(vocabulary.commas[codes].any() for vocabulary, codes in columns)

    @functools.cached_property
    def _comma_votes(self) -> int:
        return sum(
            vocabulary.comma_votes(np.bincount(codes, minlength=len(vocabulary.texts)) > 0)
            for vocabulary, codes in self._columns.values()
        )

    def _holds_dates(self, name: str) -> bool:
        vocabulary, codes = self.cells(name)
        count = np.sum(~np.isnan(vocabulary.days).all(0)[codes])
        if count and self.reading > SECOND_READING:
            count += np.sum(~np.isnan(vocabulary.serial_days[codes]))
        return bool(count > 0 and count >= _MOSTLY_DATES * np.sum(~vocabulary.missing[codes]))

    def _order_shown(self, name: str, codes: np.ndarray | slice) -> str:
        """The order under which more of these cells are dates, or empty."""
        day_first, month_first = np.sum(~np.isnan(self.cells(name)[0].days[:, codes]), 1)
        return (
            "" if day_first == month_first else spelling.DATE_ORDERS[int(month_first > day_first)]
        )

    def _refuse(self, wrong: np.ndarray, name: str, why: str) -> None:
        """Points at the first of these rows, if there is one."""
        if self.is_strict and wrong.any():
            row, others = int(wrong.argmax()), int(wrong.sum()) - 1
            cell = self.text(name)[row]
            shown = repr(cell[:60]) if cell else "an empty cell"
            more = f" ({others:,} more like it)" if others else ""
            raise InputError(f"{self.place(row)}, column '{self.find(name)}'{more}: {shown} {why}")


def _are_codes(cells: np.ndarray) -> bool:
    """One such cell, or two alike, could be a slip of the finger."""
    distinct = set(cells.tolist())
    return (len(cells) > 2 or len(distinct) > 1) and all(map(spelling.is_code, distinct))


def _sorted(
    texts: np.ndarray, codes: np.ndarray, kept: np.ndarray, spell_fn: Callable[[str], str] = str
) -> tuple[list[str], np.ndarray]:
    """Renumbers the kept values that these rows use, in sorted order. The others become -1."""
    used = np.flatnonzero(kept & (np.bincount(codes, minlength=len(texts)) > 0))
    spelt = list(map(spell_fn, texts[used]))
    index = {value: at for at, value in enumerate(sorted(set(spelt)))}
    positions = np.full(len(texts), -1, np.int32)
    positions[used] = [index[value] for value in spelt]
    return list(index), positions[codes]
