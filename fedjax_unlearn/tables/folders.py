"""A folder of tables with the same columns, as one table for each split."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import files, headers, layout
from fedjax_unlearn.tables.layout import Entry
from fedjax_unlearn.tables.reading import NoRowsError, read_table
from fedjax_unlearn.tables.spelling import Collector
from fedjax_unlearn.tables.table import READING, SECOND_READING, TextTable

FORMATS = (files.ALL_TABLE_ENDINGS, {".json"}, {".txt"})
"""The endings of tables. The later ones count only in a folder that has no other table."""


def tables_in(folder: Path, reading: int = READING) -> list[Entry]:
    """Lists the files of a folder that are tables.

    Args:
        folder: The folder of data.
        reading: The version of the rules to read by.
    """
    if reading <= SECOND_READING:
        found = layout.flat_entries(folder, files.TABLE_ENDINGS)
        return found or layout.flat_entries(folder, {".txt"})
    return layout.entries(folder, format_of(folder, FORMATS))


def format_of(folder: Path, formats: Sequence[Collection[str]]) -> Collection[str]:
    """Gives the endings of a folder's data: of tables at its top, or else of most of its files.

    Args:
        folder: The folder of data.
        formats: The endings of each format that may be meant.
    """
    if layout.files_in(folder, files.ALL_TABLE_ENDINGS):
        return files.ALL_TABLE_ENDINGS
    return layout.commonest(folder, formats)


def read_splits(folder: Path, reading: int = READING) -> dict[str, TextTable]:
    """Reads a folder's `train` table and, if its names mark any, its `test` and `validation`.

    Args:
        folder: The folder of data.
        reading: The version of the rules to read by.
    """
    found = tables_in(folder, reading)
    # A file is in use if it is read, and a subfolder if a file in it is.
    used = {one.path.relative_to(folder).parts[0] for one in found}
    others = [one.name for one in sorted(folder.glob("[!._]*")) if one.name not in used]
    groups = layout.by_use(folder, found)
    return {use: _read(folder, own, reading, others) for use, own in groups.items()}


def read_inputs(path: Path, reading: int) -> TextTable:
    """Reads the rows to predict for, with those whose cells are all empty.

    Args:
        path: A table, or a folder of tables.
        reading: The version of the rules to read by.
    """
    if not path.is_dir():
        return read_table(path, reading=reading, every_row=True)
    found = tables_in(path, reading)
    if len({one.use for one in found}) > 1:
        raise InputError(f"{path} holds several splits of the data. Name one of them as --input.")
    return _read(path, found, reading, [], every_row=True)


def partition_column(table: TextTable) -> str | None:
    """Names the column by which a table is partitioned into subfolders, if there is just one.

    Args:
        table: The table as it was read.
    """
    keys = list(table.entries[0].partition) if table.entries else []
    return table.find(keys[0]) if len(keys) == 1 else None


def clients_of(table: TextTable) -> tuple[list[str], np.ndarray] | None:
    """Gives the ids that a folder's names give, and `[rows]` positions among them, or `None`.

    Args:
        table: The table as it was read.
    """
    column = partition_column(table)
    if column:
        return table.ids(column)
    owners = layout.client_ids(table.entries) if table.entries else None
    if owners is None:
        return None
    index = {name: at for at, name in enumerate(dict.fromkeys(owners))}
    return list(index), np.array([index[name] for name in owners])[table.origins]


def _read(
    folder: Path, found: Sequence[Entry], reading: int, others: list[str], every_row: bool = False
) -> TextTable:
    """Joins the rows of some tables, which must have the same columns in any order."""
    reading = max(reading, SECOND_READING)  # The first reading had no folders.
    tables = {}
    for entry in found:
        try:
            table = read_table(entry.path, reading=reading, every_row=every_row).lenient()
        except NoRowsError:
            others = [*others, entry.path.name]
        else:
            tables[entry] = table.with_constants(entry.partition)
    if not tables:
        raise InputError(
            f"{folder} holds no table with rows. Give it one file for each client, or name a file."
        )
    parts = list(tables.values())
    first = parts[0]
    for table in parts[1:]:
        odd = set(map(headers.key, table.names)) ^ set(map(headers.key, first.names))
        if odd:
            raise InputError(
                f"{table.source} and {first.source} differ in the column {name_some(sorted(odd))}. "
                "The tables of a folder need the same columns; move any other table out of it."
            )
    notes = [f"{len(parts):,} files", *dict.fromkeys(x for one in parts for x in one.notes)][:8]
    if others:
        notes.append(f"{name_some(others, 3)} passed over")
    return TextTable(
        str(folder),
        np.concatenate([table.lines for table in parts]),
        tuple(notes),
        {name: _joined(parts, name).finish() for name in first.names},
        # Every decimal mark is a point by now.
        ",",
        reading=reading,
        entries=tuple(tables),
        origins=np.repeat(np.arange(len(parts)), [len(table) for table in parts]),
    )


def _joined(tables: Sequence[TextTable], name: str) -> Collector:
    """One column of all the tables. Each file has a decimal mark of its own."""
    collector = Collector()
    for table in tables:
        cells = table.text(name)
        if table.decimal_mark(name) == ",":
            numbers = table.parse(name)[0]
            found = np.flatnonzero(~np.isnan(numbers) & _has_marks(cells))
            if len(found):
                cells[found] = [np.format_float_positional(x, trim="-") for x in numbers[found]]
        collector.extend(cells.tolist())
    return collector


def _has_marks(cells: np.ndarray) -> np.ndarray:
    return np.array(["," in cell or "." in cell for cell in cells])
