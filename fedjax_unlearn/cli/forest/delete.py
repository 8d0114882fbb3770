"""Deletes rows from a forest, which becomes the one that was never fitted to them."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import options
from fedjax_unlearn.cli.forest import shared
from fedjax_unlearn.runs.config import as_named


def define_flags(values: flags.FlagValues) -> None:
    shared.define_forest(values)
    options.define(values, "rows", tuple, (), "The ids of the rows, with commas between them.")
    options.define(values, "clients", tuple, (), "The clients, all of whose rows are deleted.")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    if bool(values.rows) == bool(values.clients):
        raise InputError("Say what to delete with either --rows or --clients.")
    with shared.changing(values) as forest:
        before = len(forest.row_ids_)
        if values.rows:
            forest.delete(as_named(values.rows, {str(one) for one in forest.row_ids_}))
        else:
            forest.delete_clients(as_named(values.clients, shared.tabular().clients_of(forest)))
    return shared.summary(values, forest) | {"deleted": before - len(forest.row_ids_)}


def show(result: dict[str, Any]) -> None:
    before = result["rows"] + result["deleted"]
    print(f"Deleted {result['deleted']:,} of {before:,} rows from {result['forest']}.")
