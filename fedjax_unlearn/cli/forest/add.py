"""Adds a table's rows to a forest. The columns' roles default to those given to `fit`."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli.forest import shared


def define_flags(values: flags.FlagValues) -> None:
    shared.define_forest(values)
    shared.define_dataset(values, "The table of new rows")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    tabular = shared.tabular()
    with shared.changing(values) as forest:
        table, _, roles = shared.read_dataset(values, forest)
        if "id_column" not in roles:
            raise InputError(
                "--id_column is required: new rows need ids that the forest does not have. It "
                f"has {len(forest.row_ids_):,} rows, and their last id is {forest.row_ids_[-1]}."
            )
        forest.add(*tabular.examples_for(forest, table, roles))
    return shared.summary(values, forest) | {"added": len(table)}


def show(result: dict[str, Any]) -> None:
    print(
        f"Added {result['added']:,} to the rows of {result['forest']}: {result['rows']:,} in all."
    )
