"""A table as a data set. Its cells stay text until an encoder is fitted to the retained rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_unlearn.data.dataset import Cells, Dataset, Examples, group_rows
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.tables import Table, headers
from fedjax_unlearn.tables.cells import Collector

# Whole numbers with more values than this are quantities, unless `--task` says otherwise.
MAX_NUMBERED_CLASSES = 30


class Columns(NamedTuple):
    """What the columns of a table mean. Each field is the flag of the same name."""

    label_column: str | None = None
    client_column: str | None = None
    item_column: str | None = None
    user_columns: tuple[str, ...] | None = None
    ignore_columns: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()
    task: str | None = None


def from_table(table: Table, columns: Columns, test: Table | None = None) -> Dataset:
    """The label column as labels, the client column as owners, and the rest as features."""
    if columns.label_column is None:
        raise InputError(
            f"Say which column of {table.source} to predict with --label_column, and which holds "
            f"the clients' ids with --client_column. It has {name_some(table.names, 30)}."
        )
    label = table.find(columns.label_column, "label_column")
    client = columns.client_column and table.find(columns.client_column, "client_column")
    if label == client:
        raise InputError(f"'{label}' cannot be both the --label_column and the --client_column.")
    ignored = [table.find(name, "ignore_columns") for name in columns.ignore_columns]
    names = tuple(table.names_without(label, client, *ignored))
    task = columns.task or _guess_task(table, label)

    def examples(rows: Table) -> Examples:
        return Examples(Cells(rows, names, columns.category_columns), _labels(rows, label, task))

    owners = None
    if client:
        ids, codes = table.ids(client)
        owners = group_rows(codes, ids)
    held_out = None if test is None else examples(test)
    return Dataset(examples(table), owners, held_out, settled={"task": task})


def as_table(frame: pd.DataFrame) -> Table:
    """A DataFrame's cells as text, so that it is read as its CSV file would be."""
    if frame.empty:
        raise InputError("The DataFrame is empty.")
    names = headers.name_columns("The DataFrame", [str(name) for name in frame.columns])
    columns = {}
    for name, (_, column) in zip(names, frame.items(), strict=True):
        (collector := Collector()).extend(column.astype("string").fillna("").tolist())
        columns[name] = collector.finish()
    return Table("the DataFrame", np.arange(len(frame)), ("in memory",), columns, "", "row")


def _guess_task(table: Table, label: str) -> str:
    labels = table.labels(label)
    if labels.dtype.kind == "i" and len(np.unique(labels)) > MAX_NUMBERED_CLASSES:
        return "regression"
    return "regression" if labels.dtype.kind == "f" else "classification"


def _labels(table: Table, label: str, task: str) -> np.ndarray:
    """Floats for regression. Classes are text, in which `1.0` and `1` are both `1`."""
    labels = table.labels(label)
    if task == "regression":
        return table.numbers(label, "Regression needs numbers; or use --task=classification.")
    return labels.astype(str)
