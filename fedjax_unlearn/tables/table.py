"""A table of text cells that remembers where each row stood in its file."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.tables import headers
from fedjax_unlearn.tables.cells import Collector, Vocabulary

# A column may hold this many different numbers and still be a list of categories.
_FEW_NUMBERS = 20
# Spellings of a missing value that are also common names of classes.
_CLASS_NAMES = {"none", "-", "--"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows of text. Every method finds a column by name, whatever its letter case or spacing.

    Attributes:
        source: The file, as messages name it.
        lines: `[rows]`, the line of the file on which each row starts, counting from 1.
        notes: How the file was read: its format, and any lines that were not rows.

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

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return headers.key(name) in self._spellings

    def __repr__(self) -> str:
        return f"<Table of {self.source}: {len(self):,} rows of {name_some(self.names)}>"

    @property
    def names(self) -> tuple[str, ...]:
        """The columns, in the file's order and spelling."""
        return tuple(self._columns)

    def find(self, name: str, flag: str | None = None) -> str:
        """The file's spelling of a column. The error for a wrong name mentions `--flag`."""
        if name in self:
            return self._spellings[headers.key(name)]
        raise InputError(
            f"{self.source} has no column '{name}'{f' (--{flag})' if flag else ''}. "
            f"Its columns are {name_some(self.names, 30)}."
        )

    def names_without(self, *names: str | None) -> list[str]:
        """The columns other than these, each of which must exist. `None` is passed over."""
        left_out = {self.find(name) for name in names if name is not None}
        return [name for name in self.names if name not in left_out]

    def place(self, row: int) -> str:
        """Where a row stands, for a message."""
        return f"{self.source}, {self._line_word} {self.lines[row]}"

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Table":
        """The table of these rows alone."""
        columns = {name: (texts, codes[rows]) for name, (texts, codes) in self._columns.items()}
        return dataclasses.replace(self, lines=self.lines[rows], _columns=columns)

    def rewrite(self, name: str, rewrite_fn: Callable[[str], str]) -> "Table":
        """The table with a function applied to each cell of one column."""
        collector = Collector()
        collector.extend([rewrite_fn(cell) for cell in self.text(name)])
        columns = {**self._columns, self.find(name): collector.finish()}
        return dataclasses.replace(self, _columns=columns)

    def text(self, name: str) -> np.ndarray:
        """`[rows]` of `str`: a column as it is written, without stray spaces."""
        vocabulary, codes = self._columns[self.find(name)]
        return vocabulary.texts[codes]

    def ids(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's distinct ids in sorted order, and `[rows]` positions among them.

        Ids stay text: `007` is not `7`, and `NA` is an id. Only an empty cell is an error.
        """
        vocabulary, codes = self._columns[self.find(name)]
        self._refuse((vocabulary.texts == "")[codes], name, "is no id. Fill it in.")
        return _sorted(vocabulary.texts, codes, np.ones(len(vocabulary.texts), bool))

    def categories(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's distinct values in sorted order, and `[rows]` positions; -1 is missing."""
        vocabulary, codes = self._columns[self.find(name)]
        return _sorted(vocabulary.texts, codes, ~vocabulary.missing)

    def numbers(self, name: str, remedy: str = "Correct it, or leave it empty.") -> np.ndarray:
        """`[rows]` float64, with NaN for a missing value. Any other text is an error."""
        numbers, is_text = self.parse(name)
        self._refuse(is_text, name, f"is not a number. {remedy}")
        return numbers

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """`[rows]` numbers, and which cells are neither a number nor missing."""
        vocabulary, codes = self._columns[self.find(name)]
        numbers = vocabulary.numbers(self._decimal_mark(name))
        return numbers[codes], (np.isnan(numbers) & ~vocabulary.missing)[codes]

    def share_of_numbers(self, name: str) -> float:
        """The share of a column's filled cells that are numbers, or 1 if none is filled.

        Where numbers prevail so clearly that the other cells must be typos, this raises.
        """
        numbers, is_text = self.parse(name)
        found = numbers[~np.isnan(numbers)]
        num_texts = int(is_text.sum())
        if 0 < num_texts < len(found) and (
            num_texts <= max(2, len(found) // 10) or len(np.unique(found)) > _FEW_NUMBERS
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
        """
        vocabulary, codes = self._columns[self.find(name)]
        absent = vocabulary.missing.copy()
        absent[absent] = [text.lower() not in _CLASS_NAMES for text in vocabulary.texts[absent]]
        self._refuse(absent[codes], name, "is no label. Fill it in, or delete the row.")
        if as_text or vocabulary.missing[codes].all() or self.share_of_numbers(name) < 1:
            return self.text(name)
        numbers = self.numbers(name)
        self._refuse(np.isnan(numbers), name, "is no label. Fill it in, or delete the row.")
        whole = (numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)
        return numbers.astype(np.int64) if whole.all() else numbers

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {headers.key(name): name for name in self._columns}

    @functools.cached_property
    def _has_commas(self) -> bool:
        return any(vocabulary.has_commas for vocabulary, _ in self._columns.values())

    @functools.cached_property
    def _lean(self) -> int:
        return sum(vocabulary.lean() for vocabulary, _ in self._columns.values())

    def _refuse(self, wrong: np.ndarray, name: str, why: str) -> None:
        """Points at the first of these rows, if there is one."""
        if wrong.any():
            row, others = int(wrong.argmax()), int(wrong.sum()) - 1
            cell = self.text(name)[row]
            shown = repr(cell[:60]) if cell else "an empty cell"
            more = f" ({others:,} more like it)" if others else ""
            raise InputError(f"{self.place(row)}, column '{self.find(name)}'{more}: {shown} {why}")

    def _decimal_mark(self, name: str) -> str:
        """Reads `1,234` as the column's other cells suggest, or else the file's other columns."""
        vocabulary, codes = self._columns[self.find(name)]
        if not self._has_commas:
            return "."
        lean = vocabulary.lean(np.bincount(codes, minlength=len(vocabulary.texts)))
        unclear = np.abs(vocabulary.numbers(".") - vocabulary.numbers(",")) > 0
        if not lean and unclear[codes].any():
            lean = vocabulary.lean() or self._lean
            if not lean and vocabulary.has_commas and self._delimiter == ";":
                return ","
            if not lean and vocabulary.has_commas:
                why = "has a decimal comma or a thousands separator, and nothing shows which."
                self._refuse(unclear[codes], name, f"{why} Save the numbers with neither.")
        return "," if lean > 0 else "."


def _sorted(texts: np.ndarray, codes: np.ndarray, kept: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Renumbers the kept values that these rows use, in sorted order. The others become -1."""
    used = np.flatnonzero(kept & (np.bincount(codes, minlength=len(texts)) > 0))
    used = used[np.argsort(texts[used])]
    positions = np.full(len(texts), -1, np.int32)
    positions[used] = np.arange(len(used))
    return texts[used].tolist(), positions[codes]
