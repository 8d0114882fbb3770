"""Fits a forest to every row of a table, saves it, and reports its held-out accuracy."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import options
from fedjax_unlearn.cli.forest import shared

_SETTINGS = {
    "n_estimators": (50, "The number of trees."),
    "max_depth": (20, "The greatest depth of a tree."),
    "max_thresholds": (5, "How many thresholds, or categories, a node tries for each feature."),
    "random_depth": (0, "How many top levels split at random. They seldom need rebuilding."),
    "row_fraction": (1.0, "The share of the trees that each row goes to."),
    "criterion": ("gini", "gini or entropy."),
}


def define_flags(values: flags.FlagValues) -> None:
    shared.define_forest(values)
    shared.define_dataset(values, "The table to learn from")
    options.define(values, "ignore_columns", tuple, (), "Columns that are not features.")
    text = "Columns that are categories even if they look like numbers."
    options.define(values, "category_columns", tuple, (), text)
    text = "Without a test set, accuracy is that of a second forest on this share of the rows."
    options.define(values, "test_fraction", float, 0.2, text)
    for name, (default, text) in _SETTINGS.items():
        options.define(values, name, type(default), default, text)
    options.define(values, "seed", int, 0, "The seed of every random choice.")
    options.define(values, "overwrite", bool, False, "Replace the file if there is one.")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    path, tabular = shared.forest_path(values), shared.tabular()
    if not 0 <= values.test_fraction < 1:
        raise InputError(
            f"--test_fraction is {values.test_fraction}; it must be from 0 to under 1."
        )
    # Fitting again would bring back the rows that were deleted, and lose those that were added.
    if path.exists() and not values.overwrite:
        raise InputError(
            f"{path} exists. Name another --forest, or pass --overwrite to replace it."
        )
    settings = {name: values[name].value for name in _SETTINGS}
    forest = tabular.DareForestClassifier(
        **settings, random_state=values.seed, n_jobs=values.n_jobs
    )
    table, test, roles = shared.read_dataset(values)
    columns = values.ignore_columns, values.category_columns
    examples = tabular.fit_table(forest, table, roles, *columns)
    if test is None:
        scores = tabular.held_out_scores(forest, examples, values.test_fraction)
    else:
        held_out = tabular.examples_for(forest, test, {"label_column": roles["label_column"]})
        scores = tabular.scores(forest, held_out)
    with shared.sole_writer(path):
        forest.save(path)
    return shared.summary(values, forest) | scores


def show(result: dict[str, Any]) -> None:
    print(f"Fitted {result['forest']} to {result['rows']:,} rows.")
    if result["accuracy"] is not None:
        print(f"Held-out accuracy: {result['accuracy']:.3f} on {result['held_out_rows']:,} rows.")
        print(f"Always predicting the commonest class: {result['trivial_accuracy']:.3f}.")
