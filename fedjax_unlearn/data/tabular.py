"""Reads a table as a data set, with its labels and the hashes of its rows.

The cells stay text until an encoder is fitted to the retained rows.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedjax_unlearn._internal import hashing, limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples, group_rows, hash_values
from fedjax_unlearn.tables import TextTable, folders, headers, labels, layout, spelling
from fedjax_unlearn.tables.reading import only_data
from fedjax_unlearn.tables.spelling import Collector, Vocabulary
from fedjax_unlearn.tables.table import FIRST_READING, READING, SECOND_READING

# Whole numbers with more values than this are quantities, unless `--task` says otherwise.
MAX_NUMBERED_CLASSES = 30
# Labels that use this share of the whole numbers up to their largest may be numbered classes.
_NUMBERED = 0.9
_CLASS_COLUMNS = re.compile(r"(^|[^a-z])(class|category|id|code)$")
_SPLIT_COLUMNS = {"split", "set", "subset", "partition", "usage", "data_split", "dataset"}
_PLAIN = re.compile(r"[+-]?[0-9][0-9.,]*")
_SpellFn: TypeAlias = Callable[[str], str]


class Cells(NamedTuple):
    """The inputs of a table.

    Attributes:
        table: The cells, as text.
        names: The feature columns.
        category_columns: The columns that are categories even if they look like numbers.
        label: The column from which an encoder reads the labels, for the task it was fitted to.
    """

    table: TextTable
    names: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()
    label: str | None = None

    def take_rows(self, rows: np.ndarray | slice) -> "Cells":
        """Picks some rows.

        Args:
            rows: Positions, a mask or a slice.
        """
        return self._replace(table=self.table.take(rows))


class TableDataset(Dataset):
    """A data set whose inputs are `Cells`."""

    kind = "table"

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        cells, first_labels = self.train
        if self.reading == FIRST_READING:
            return _sum_of_columns(cells, _hash_column_as_first_read, hash_values(first_labels))
        return _sum_of_columns(cells, _hash_column)

    @functools.cached_property
    def draw_hashes(self) -> np.ndarray:
        if self.reading == FIRST_READING:
            return self.row_hashes
        return _sum_of_columns(self.train.inputs, _hash_column_loosely)

    def class_names(self, examples: Examples) -> np.ndarray:
        cells = examples.inputs
        if cells.label is None:
            return super().class_names(examples)
        return class_names(cells.table.lenient(), cells.label)


def from_table(table: TextTable, columns: Columns, test: TextTable | None = None) -> Dataset:
    """Takes the label column as labels, the client column as owners, and the rest as features.

    In a folder of tables with no client column, each file or subfolder is a client.

    Args:
        table: The table as it was read.
        columns: What the table's columns mean.
        test: The data set's own test rows, if it has any.
    """
    if columns.label_column is None:
        raise InputError(
            f"Say which column of {table.source} to predict with --label_column or --text_column, "
            "and which holds the clients' ids with --client_column. "
            f"It has {name_some(table.names, 30)}."
        )
    label = table.find(columns.label_column, "label_column")
    client = columns.client_column and table.find(columns.client_column, "client_column")
    if label == client:
        raise InputError(f"'{label}' cannot be both the --label_column and the --client_column.")
    partition = folders.partition_column(table)
    client = client or (partition if partition != label else None)
    ignored = [table.find(name, "ignore_columns") for name in columns.ignore_columns]
    names = tuple(table.names_without(label, client, *ignored))
    is_first = table.reading == FIRST_READING
    task = columns.task or guess_task(table.lenient(), label)

    def examples(rows: TextTable) -> Examples:
        cells = Cells(rows, names, columns.category_columns, None if is_first else label)
        return Examples(cells, (_labels_as_first_read if is_first else _labels)(rows, label, task))

    held_out = None if test is None else examples(test)
    owners = None if partition and not client else owners_of(table, client)
    return TableDataset(examples(table), owners, held_out, settled={"task": task})


def owners_of(table: TextTable, client: str | None) -> dict[str, np.ndarray] | None:
    """Gives each client's rows, or `None` if the table does not say whose they are.

    Args:
        table: The table as it was read.
        client: The column of ids. Without it, the names in a folder of tables give the clients.
    """
    found = table.ids(client) if client else folders.clients_of(table)
    return None if found is None else group_rows(found[1], found[0])


def as_table(frame: Any, reading: int = READING, every_row: bool = False) -> TextTable:
    """Converts a DataFrame's cells to text, so that it is read as its CSV file would be.

    Args:
        frame: A pandas DataFrame.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
        every_row: Whether final rows stay, even if they look like totals.
    """
    if frame.empty:
        raise InputError("The DataFrame is empty.")
    names = headers.name_columns("The DataFrame", [str(name) for name in frame.columns])
    columns = {}
    for name, (_, column) in zip(names, frame.items(), strict=True):
        collector = Collector()
        collector.extend(column.astype("string").fillna("").tolist())
        columns[name] = collector.finish()
    lines = np.arange(len(frame))
    table = TextTable("the DataFrame", lines, ("in memory",), columns, "", "row", reading=reading)
    return only_data(table, every_row)


def _labels(table: TextTable, label: str, task: str) -> np.ndarray:
    """Only a missing label is refused here. The others are judged when an encoder is fitted."""
    table.labels(label, as_text=True)
    return (label_values if task == "regression" else class_names)(table.lenient(), label)


def _labels_as_first_read(table: TextTable, label: str, task: str) -> np.ndarray:
    found = table.labels(label)
    return label_values(table, label) if task == "regression" else found.astype(str)


def guess_task(table: TextTable, name: str) -> str:
    """Says `regression` for fractions, or for many whole numbers that are not codes like `0150`.

    Args:
        table: The table as it was read.
        name: The label column.
    """
    numbers = table.parse(name)[0]
    if np.isnan(numbers).any():
        return "classification"
    if (numbers % 1).any():
        return "regression"
    if len(np.unique(numbers)) <= MAX_NUMBERED_CLASSES:
        return "classification"
    has_codes = any(map(spelling.is_padded, table.categories(name)[0]))
    return "classification" if has_codes else "regression"


def require_plain_meaning(cells: Cells, task: str | None, held_out: Sequence[TextTable]) -> None:
    """Refuses a new run's table if its labels or its rows may mean something else.

    Args:
        cells: The clients' rows.
        task: The value of `--task`, if it was given.
        held_out: The data's own test and validation rows.
    """
    table, label = cells.table, str(cells.label)
    as_written = {table.find(name) for name in cells.category_columns}
    for name in set(cells.names) - as_written:
        if headers.key(name) in _SPLIT_COLUMNS:
            marks = [layout.use_of(value) for value in table.categories(name)[0]]
            if len(set(marks)) > 1 and all(use and not rest for use, rest in marks):
                raise InputError(
                    f"{table.source}: column '{name}' marks some rows as held out. Save those as "
                    "test.csv beside train.csv, and give their folder as --dataset. To train on "
                    "all rows, name the column in --ignore_columns."
                )
    if label in as_written or task == "regression":
        return
    where = f"{table.source}: column '{label}'"
    if (task or guess_task(table, label)) == "classification":
        names = {x for one in (table, *held_out) for x in np.unique(class_names(one, label))}
        remedy = "To take each label as it is written, name the column in --category_columns."
        labels.require_classes(sorted(names), where, remedy)
        return
    cells_used = set(table.categories(label)[0])
    pairs = [one.split(",") for one in cells_used if "," in one]
    # Half stars may be written `3,5`, and are no pairs.
    if (
        table.delimiter != ";"
        and {x[-1] for x in pairs} - {"5"}
        and all(map(cells_used.issuperset, pairs))
    ):
        raise InputError(
            f"{where} has cells such as {','.join(min(pairs))!r}, which may be lists of labels. "
            "Keep one label for each row or, if they are numbers, give --task=regression."
        )
    distinct = np.unique(label_values(table, label))
    labels.require_values(distinct, where, "If it is a value, give --task=regression.")
    is_counted = distinct[0] in (0, 1) and len(distinct) >= _NUMBERED * (distinct[-1] + 1)
    is_named = _CLASS_COLUMNS.search(headers.key(label))
    if not (distinct % 1).any() and (is_counted or is_named):
        raise InputError(
            f"{where} has {len(distinct):,} whole numbers from {distinct[0]:g} to "
            f"{distinct[-1]:g}, which may be classes or a quantity. Give --task=classification or "
            "--task=regression."
        )


def label_values(table: TextTable, name: str, convention: str | None = None) -> np.ndarray:
    """Reads labels as `[rows]` float64.

    Args:
        table: The table as it was read.
        name: The label column.
        convention: How numbers such as `1,250` were read when the encoder was fitted.
    """
    return table.numbers(
        name, "Regression needs numbers; or use --task=classification.", convention
    )


def class_names(table: TextTable, name: str, convention: str | None = None) -> np.ndarray:
    """Reads labels as `[rows]` of text, in which `1.0` and `1` are both `1`, and `01` is not.

    Args:
        table: The table as it was read.
        name: The label column.
        convention: As for `label_values`.
    """
    vocabulary, codes = table.cells(name)
    used, positions = np.unique(codes, return_inverse=True)
    numbers = vocabulary.numbers(table.decimal_mark(name, convention))[used].tolist()
    names = [_class_name(*cell) for cell in zip(vocabulary.texts[used], numbers, strict=True)]
    longest = max(map(len, names), default=0)
    what = f"{table.source}: column '{name}', which has a label of {longest:,} characters,"
    limits.require_memory(16 * longest * len(table), what, "Shorten it.")
    return np.array(names, str)[positions]


def _class_name(text: str, number: float) -> str:
    if not abs(number) < 2**53 or spelling.is_padded(text) or not _PLAIN.fullmatch(text):
        return text
    return str(int(number) if number.is_integer() else number)


# The hashes of rows. They are part of the run format, so none of them may change.


def _sum_of_columns(
    cells: Cells, hash_fn: Callable[[TextTable, str, _SpellFn], np.ndarray], start: Any = 0
) -> np.ndarray:
    """A label counts as it is written, since that is the name of its class."""
    spell_fn = spelling.plain_category if cells.table.reading > SECOND_READING else str
    columns = [(name, spell_fn) for name in cells.names] + [(cells.label, str)]
    return hashing.mix(sum((hash_fn(cells.table, name, fn) for name, fn in columns if name), start))


def _hash_column_as_first_read(table: TextTable, name: str, spell_fn: _SpellFn) -> np.ndarray:
    """Numbers count by their float32 value, under the decimal mark of the whole file."""
    numbers, is_text = table.parse(name)
    vocabulary, codes = table.cells(name)
    with np.errstate(over="ignore"):
        hashes = hash_values(np.where(np.isnan(numbers), np.nan, numbers).astype(np.float32) + 0)
    used, positions = np.unique(codes[is_text], return_inverse=True)
    hashes[is_text] = _hash_texts(vocabulary.texts[used], spell_fn)[positions]
    return _named(hashes, name)


def _hash_column(table: TextTable, name: str, spell_fn: _SpellFn) -> np.ndarray:
    """Each cell counts by itself, so that no other row, which may be erased, bears on its hash.

    Numbers count by value, so a table that is saved again keeps its hashes. `0150` is text.
    """
    vocabulary, codes = table.cells(name)
    numbers = _numbers(vocabulary, commas_group=table.delimiter == ",")
    numbers[[spelling.is_padded(text) for text in vocabulary.texts]] = np.nan
    return _named(_hash_cells(vocabulary, numbers, spell_fn)[codes], name)


def _hash_column_loosely(table: TextTable, name: str, spell_fn: _SpellFn) -> np.ndarray:
    """Hashes that ignore how a cell is written: `1,250`, `1.250` and `1250` share a hash.

    So do a date's spellings. They serve for random draws, where equal hashes do no harm.
    """
    vocabulary, codes = table.cells(name)
    numbers = _numbers(vocabulary, commas_group=True)
    early, late = vocabulary.days
    with np.errstate(all="ignore"):
        thousands = np.nan_to_num(np.log10(np.abs(numbers)) // 3).clip(0, 5)
    numbers = numbers / 1000**thousands
    days = np.fmin(early, late)
    is_date = ~np.isnan(days)
    if is_date.any():
        numbers[is_date] = _either_order(days[is_date])
    return _named(_hash_cells(vocabulary, numbers, spell_fn)[codes], name)


def _either_order(days: np.ndarray) -> np.ndarray:
    """A number for each date that is the same with its day and its month swapped."""
    dates = np.floor(days).astype(np.int64).astype("M8[D]")
    months = dates.astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    day = (dates - months).astype(np.int64)
    date = 1024 * year + 32 * np.minimum(day, month) + np.maximum(day, month)
    return 1440.0 * date + np.floor(1440 * (days % 1) + 1e-3)


def _numbers(vocabulary: Vocabulary, commas_group: bool) -> np.ndarray:
    """Each cell's value, under whichever decimal mark fits. A lone point is a decimal mark."""
    point = vocabulary.numbers(".")
    if not vocabulary.has_commas and not (np.isnan(point) & ~vocabulary.missing).any():
        return point.copy()
    comma = vocabulary.numbers(",")
    prefers_comma = vocabulary.commas & ~np.isnan(comma) & (not commas_group)
    return np.where(np.isnan(point) | prefers_comma, comma, point)


def _hash_cells(vocabulary: Vocabulary, numbers: np.ndarray, spell_fn: _SpellFn) -> np.ndarray:
    """Fractions count by their float32 value, which is all that some formats keep."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.where(numbers % 1 == 0, numbers, numbers.astype(np.float32))
    hashes = hash_values(np.where(np.isnan(rounded), np.nan, rounded + 0))
    is_text = np.isnan(numbers) & ~vocabulary.missing
    hashes[is_text] = _hash_texts(vocabulary.texts[is_text], spell_fn)
    return hashes


def _hash_texts(texts: np.ndarray, spell_fn: _SpellFn) -> np.ndarray:
    return np.array([hashing.hash_of(spell_fn(text)) for text in texts], np.uint64)


def _named(hashes: np.ndarray, name: str) -> np.ndarray:
    return hashing.mix(hashes ^ np.uint64(hashing.hash_of(" ".join(name.lower().split()))))
