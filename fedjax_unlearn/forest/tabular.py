"""Joins tables to forests: which column is what, and how its text becomes a value."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.forest import migrations
from fedjax_unlearn.forest.estimator import DareForestClassifier
from fedjax_unlearn.tables import Schema, TextTable, folders, headers, labels

_LOG = logging.getLogger(__name__)


class LabelledRows(NamedTuple):
    """The arguments of the estimator's `fit` and `add`."""

    x: Any
    y: np.ndarray
    row_ids: np.ndarray
    clients: np.ndarray | None

    def take(self, rows: np.ndarray) -> "LabelledRows":
        """Returns some of the examples.

        Args:
            rows: An `[n]` mask.
        """
        clients = None if self.clients is None else self.clients[rows]
        return LabelledRows(self.x[rows], self.y[rows], self.row_ids[rows], clients)


def fit_table(
    forest: DareForestClassifier,
    table: TextTable,
    roles: Mapping[str, str],
    ignore_columns: Sequence[str] = (),
    category_columns: Collection[str] = (),
) -> LabelledRows:
    """Types a table's columns, fits the forest to all its rows, and returns those.

    Args:
        forest: Fitted in place. It remembers the roles, for later tables.
        table: Without an id column, its rows are numbered from 0.
        roles: The `label_column` and, if there are any, the `id_column` and `client_column`.
        ignore_columns: Columns that are not features.
        category_columns: Columns that are categories even if they look like numbers.
    """
    ignored = [table.find(name, "ignore_columns") for name in ignore_columns]
    found = {role: table.find(name, role) for role, name in roles.items()}
    partition = folders.partition_column(table)
    if partition and partition not in found.values():
        found.setdefault("client_column", partition)
    schema = Schema.fit(table, table.names_without(*found.values(), *ignored), category_columns)
    # An empty column may be filled later. One that has cells and no width identifies people.
    used = [one for one in schema.columns if one.width or not table.categories(one.name)[0]]
    dates = {column.name: column.convention for column in schema.columns if column.calendar}
    x = _frame(table, {one.name: one.categories is not None for one in used}, dates)
    as_text = found["label_column"] in map(table.find, category_columns)
    examples = _examples(table, x, found, as_text)
    if not as_text:
        remedy = "To take each label as it is written, name the column in --category_columns."
        where = f"{table.source}: column '{found['label_column']}'"
        labels.require_classes(np.unique(examples.y).tolist(), where, remedy)
    num_clients = None if examples.clients is None else len(set(examples.clients))
    _LOG.info(schema.describe(table, num_clients))
    for warning in schema.warnings(table):
        _LOG.warning(warning)
    forest.fit(*examples)
    forest._roles = {role: headers.key(name) for role, name in found.items()}
    forest._layout = {"reading": table.reading, "dates": dates}
    return examples


def reading_of(forest: DareForestClassifier) -> int:
    """Returns the version of the rules by which tables must be read for a forest.

    Args:
        forest: A fitted forest.
    """
    return migrations.table_layout(forest._layout, forest._roles)["reading"]


def clients_of(forest: DareForestClassifier) -> set[str]:
    """Returns the ids of the clients that have rows in a forest.

    Args:
        forest: A fitted forest.
    """
    return {str(client) for client in forest._fitted.store.clients.values()}


def roles_of(forest: DareForestClassifier) -> dict[str, str]:
    """Returns the `roles` that `fit_table` was given.

    Args:
        forest: A fitted forest.
    """
    return dict(forest._roles)


def features_for(forest: DareForestClassifier, table: TextTable, others: Sequence[str] = ()) -> Any:
    """Returns a table's features as a DataFrame that a forest takes, matched by name.

    Args:
        forest: A fitted forest.
        table: Has the forest's columns, and perhaps more.
        others: The columns that are not features. They matter only to a forest that was fitted to
            an array, which has no names and takes all the other columns in order.
    """
    named = hasattr(forest, "feature_names_in_")
    store = forest._fitted.store
    names = list(forest.feature_names_in_) if named else table.names_without(*others)
    if len(names) != forest.n_features_in_:
        raise InputError(
            f"{table.source} has {len(names)} feature columns. The forest was fitted to an array "
            f"of {forest.n_features_in_}, without names."
        )
    _LOG.info(f"Read {len(table):,} rows from {table.source} ({'; '.join(table.notes)}).")
    is_category = store.is_category()
    dates = migrations.table_layout(forest._layout, forest._roles)["dates"]
    for at in np.flatnonzero(~store.is_typed()):
        is_category[at] = names[at] not in dates and table.share_of_numbers(names[at]) < 1
    frame = _frame(table, dict(zip(names, is_category, strict=True)), dates)
    return frame if named else frame.set_axis(range(len(names)), axis=1)


def examples_for(
    forest: DareForestClassifier, table: TextTable, roles: Mapping[str, str]
) -> LabelledRows:
    """Returns a table's rows, typed as a forest's are.

    Args:
        forest: A fitted forest.
        table: Has the forest's columns, and those that `roles` names.
        roles: As for `fit_table`.
    """
    found = {role: table.find(name, role) for role, name in roles.items()}
    x = features_for(forest, table, list(found.values()))
    return _examples(table, x, found, as_text=forest.classes_.dtype.kind == "U")


def held_out_scores(
    forest: DareForestClassifier, examples: LabelledRows, test_fraction: float
) -> dict[str, Any]:
    """Estimates a forest's `scores`, by fitting a second forest to all but some of the rows.

    Args:
        forest: Gives the settings, and is not changed.
        examples: All the rows.
        test_fraction: The share to hold out, chosen by a hash of their ids.
    """
    count = min(round(test_fraction * len(examples.y)), len(examples.y) - 1)
    if count == 0:
        return {"accuracy": None, "trivial_accuracy": None, "held_out_rows": 0}
    ids = [str(one) for one in examples.row_ids]
    chosen = set(hashing.lowest(ids, count, forest.random_state, "held out"))
    held_out = np.array([one in chosen for one in ids])
    return scores(clone(forest).fit(*examples.take(~held_out)), examples.take(held_out))


def scores(forest: DareForestClassifier, held_out: LabelledRows) -> dict[str, Any]:
    """The accuracy, that of always predicting the commonest class, and the number of rows.

    Args:
        forest: A fitted forest.
        held_out: Rows that it was not fitted to.
    """
    counts = np.unique(held_out.y, return_counts=True)[1]
    return {
        "accuracy": float(forest.score(held_out.x, held_out.y)),
        "trivial_accuracy": float(counts.max() / counts.sum()),
        "held_out_rows": len(held_out.y),
    }


def refit_to(forest: DareForestClassifier, examples: LabelledRows) -> DareForestClassifier:
    """Fits a new forest from scratch, to another copy of a forest's rows.

    Args:
        forest: Gives the settings, and the ids of the rows to fit to.
        examples: Must hold all those rows, and may hold more.
    """
    wanted = {str(one) for one in forest.row_ids_}
    ids = [str(one) for one in examples.row_ids]
    absent = sorted(wanted.difference(ids))
    if absent:
        raise InputError(
            f"The data set lacks rows that the forest has: ids {name_some(absent)}. Give one that "
            "holds them all, or leave --dataset out to refit to the forest's own copy."
        )
    fresh = clone(forest).fit(*examples.take(np.array([one in wanted for one in ids])))
    fresh._roles, fresh._layout = forest._roles, forest._layout
    return fresh


def _frame(
    table: TextTable, is_category: Mapping[str, bool], dates: Mapping[str, str]
) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name in is_category:
        if is_category[name]:
            values, codes = table.categories(name)
            columns[name] = pd.Categorical.from_codes(codes, values)
        else:
            columns[name] = table.days(name, dates[name]) if name in dates else table.numbers(name)
    return pd.DataFrame(columns)


def _examples(table: TextTable, x: Any, roles: Mapping[str, str], as_text: bool) -> LabelledRows:
    y = table.labels(roles["label_column"], as_text)
    if y.dtype.kind == "f":
        row = int((y != np.round(y)).argmax())
        raise InputError(
            f"{table.place(row)}: the label {y[row]} is a quantity, and a forest predicts classes. "
            "If it is a class, name its column in --category_columns."
        )
    row_ids, clients = np.arange(len(table)), None
    if "id_column" in roles:
        row_ids = _ids(table, roles["id_column"])
        repeated = pd.Index(row_ids).duplicated()
        if repeated.any():
            row = int(repeated.argmax())
            raise InputError(
                f"{table.place(row)}: the id '{row_ids[row]}' is repeated. Give each row its own; "
                "for a column that says whose a row is, use --client_column."
            )
    if "client_column" in roles:
        clients = _ids(table, roles["client_column"])
    elif not folders.partition_column(table):
        owners = folders.clients_of(table)
        clients = None if owners is None else np.array(owners[0], object)[owners[1]]
    return LabelledRows(x, y, row_ids, clients)


def _ids(table: TextTable, name: str) -> np.ndarray:
    ids, codes = table.ids(name)
    return np.array(ids, object)[codes]
