"""A table as a data set. Its cells stay text until an encoder is fitted to the retained rows."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.data import labels
from fedjax_unlearn.data.dataset import Cells, Dataset, Examples, group_rows
from fedjax_unlearn.tables import TextTable, folders, headers, margins
from fedjax_unlearn.tables.cells import Collector
from fedjax_unlearn.tables.table import FIRST_READING, READING


class Columns(NamedTuple):
    """What the columns of a table mean. Each field is the flag of the same name."""

    label_column: str | None = None
    client_column: str | None = None
    item_column: str | None = None
    user_columns: tuple[str, ...] | None = None
    ignore_columns: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()
    task: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None


def from_table(table: TextTable, columns: Columns, test: TextTable | None = None) -> Dataset:
    """The label column as labels, the client column as owners, and the rest as features.

    In a folder of tables with no client column, each file is a client.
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
    ignored = [table.find(name, "ignore_columns") for name in columns.ignore_columns]
    names = tuple(table.names_without(label, client, *ignored))
    is_first = table.reading == FIRST_READING
    task = columns.task or labels.guess_task(table.lenient(), label)

    def examples(rows: TextTable) -> Examples:
        cells = Cells(rows, names, columns.category_columns, None if is_first else label)
        return Examples(cells, (_labels_as_first_read if is_first else _labels)(rows, label, task))

    held_out = None if test is None else examples(test)
    return Dataset(examples(table), owners_of(table, client), held_out, settled={"task": task})


def owners_of(table: TextTable, client: str | None) -> dict[str, np.ndarray] | None:
    """Each client's rows: by that column or, in a folder of tables, by file."""
    if client:
        ids, codes = table.ids(client)
        return group_rows(codes, ids)
    if table.origins is not None:
        return group_rows(table.origins, folders.client_ids(table.files))
    return None


def as_table(frame: Any, reading: int = READING) -> TextTable:
    """A DataFrame's cells as text, so that it is read as its CSV file would be."""
    if frame.empty:
        raise InputError("The DataFrame is empty.")
    names = headers.name_columns("The DataFrame", [str(name) for name in frame.columns])
    columns = {}
    for name, (_, column) in zip(names, frame.items(), strict=True):
        (collector := Collector()).extend(column.astype("string").fillna("").tolist())
        columns[name] = collector.finish()
    lines = np.arange(len(frame))
    table = TextTable("the DataFrame", lines, ("in memory",), columns, "", "row", reading=reading)
    return table if reading == FIRST_READING else margins.trimmed(table)


def _labels(table: TextTable, label: str, task: str) -> np.ndarray:
    """Only a missing label is refused here. The others are judged when an encoder is fitted."""
    table.labels(label, as_text=True)
    return (labels.values if task == "regression" else labels.class_names)(table.lenient(), label)


def _labels_as_first_read(table: TextTable, label: str, task: str) -> np.ndarray:
    found = table.labels(label)
    return labels.values(table, label) if task == "regression" else found.astype(str)
