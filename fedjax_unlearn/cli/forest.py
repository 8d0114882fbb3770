"""The actions of the `forest` command: `fit`, `delete`, `add`, `predict` and `verify`.

Numba is imported only once an action runs, so `--help` works without the `forest` extra.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.dispatch import Group
from fedjax_unlearn.cli.options import Flag
from fedjax_unlearn.runs.config import as_named

if TYPE_CHECKING:
    from fedjax_unlearn.tables import TextTable

log = logging.getLogger(__name__)

_FOREST = (
    Flag("forest", str, None, "The forest's file."),
    Flag("n_jobs", int, -1, "The number of threads; -1 means one for each core."),
)
_ROLES = (
    Flag("label_column", str, None, "The column to predict."),
    Flag("id_column", str, None, "The column of row ids. Without it, fit numbers the rows from 0."),
    Flag("client_column", str, None, "The column that says which client each row belongs to."),
)
_HYPERPARAMETERS = (
    Flag("n_estimators", int, 50, "The number of trees."),
    Flag("max_depth", int, 20, "The greatest depth of a tree."),
    Flag("max_thresholds", int, 5, "How many thresholds or categories a node tries per feature."),
    Flag("random_depth", int, 0, "How many top levels split at random, and so are seldom rebuilt."),
    Flag("row_fraction", float, 1.0, "The share of the trees that each row goes to."),
    Flag("criterion", str, "gini", "The measure of a split's quality: gini or entropy."),
)


def _table_flags(purpose: str) -> list[Flag]:
    """The flags of an action that reads a table."""
    from fedjax_unlearn.tables import named

    choices = f"a file, a folder with a file for each client, or {' or '.join(named.SOURCES)}"
    return [
        *_FOREST,
        Flag("dataset", str, None, f"{purpose}: {choices}."),
        Flag("data_dir", str, None, "A named data set's folder. Without it, the set is fetched."),
        *_ROLES,
    ]


def _fit_flags(args: list[str]) -> list[Flag]:
    return [
        *_table_flags("The table to learn from"),
        Flag("ignore_columns", tuple, (), "Columns that are not features."),
        Flag("category_columns", tuple, (), "Columns to read as categories, even if numeric."),
        Flag(
            "test_fraction",
            float,
            0.2,
            "If the data has no test set, a second forest is fitted without this share of the "
            "rows, and scored on them.",
        ),
        *_HYPERPARAMETERS,
        Flag("seed", int, 0, "The seed of every random choice."),
        Flag("overwrite", bool, False, "Replace the forest's file if it exists."),
    ]


def _show_fit(result: Result) -> None:
    print(f"Fitted {result['forest']} to {result['rows']:,} rows.")
    if result["accuracy"] is not None:
        print(f"Held-out accuracy: {result['accuracy']:.3f} on {result['held_out_rows']:,} rows.")
        print(f"Always predicting the commonest class: {result['trivial_accuracy']:.3f}.")


@command(_fit_flags, _show_fit)
def fit(values: flags.FlagValues) -> Result:
    """Fits a forest to every row of a table, saves it, and reports held-out accuracy."""
    path = options.path(values, "forest")
    from fedjax_unlearn.forest import DareForestClassifier, tabular

    if not 0 <= values.test_fraction < 1:
        raise InputError(
            f"--test_fraction is {values.test_fraction}; it must be from 0 to under 1."
        )
    # Fitting again would bring back the deleted rows, and lose the added rows.
    if path.exists() and not values.overwrite:
        raise InputError(
            f"{path} exists. Name another --forest, or pass --overwrite to replace it."
        )
    settings = {flag.name: getattr(values, flag.name) for flag in _HYPERPARAMETERS}
    forest = DareForestClassifier(**settings, random_state=values.seed, n_jobs=values.n_jobs)
    table, test, roles = _read_dataset(values)
    examples = tabular.fit_table(
        forest, table, roles, values.ignore_columns, values.category_columns
    )
    if test is None or roles["label_column"] not in test:
        scores = tabular.held_out_scores(forest, examples, values.test_fraction)
    else:
        held_out = tabular.examples_for(forest, test, {"label_column": roles["label_column"]})
        scores = tabular.scores(forest, held_out)
    with _lock(path):
        forest.save(path)
    return _summary(values, forest) | scores


def _show_deletion(result: Result) -> None:
    num_before = result["rows"] + result["deleted"]
    print(f"Deleted {result['deleted']:,} of {num_before:,} rows from {result['forest']}.")


@command(
    [
        *_FOREST,
        Flag("rows", tuple, (), "The ids of the rows to delete, with commas between them."),
        Flag("clients", tuple, (), "The clients whose rows are all deleted."),
    ],
    _show_deletion,
)
def delete(values: flags.FlagValues) -> Result:
    """Deletes rows, or all rows of some clients, from a forest.

    The result is exactly the forest that fitting without those rows would give.
    """
    if bool(values.rows) == bool(values.clients):
        raise InputError("Say what to delete with either --rows or --clients.")
    from fedjax_unlearn.forest import tabular

    with _changing(values) as forest:
        num_before = len(forest.row_ids_)
        if values.rows:
            forest.delete(as_named(values.rows, set(map(str, forest.row_ids_))))
        else:
            forest.delete_clients(as_named(values.clients, tabular.clients_of(forest)))
    return _summary(values, forest) | {"deleted": num_before - len(forest.row_ids_)}


def _show_addition(result: Result) -> None:
    print(
        f"Added {result['added']:,} to the rows of {result['forest']}: {result['rows']:,} in all."
    )


@command(lambda args: _table_flags("The table of new rows"), _show_addition)
def add(values: flags.FlagValues) -> Result:
    """Adds the rows of a table to a forest.

    The label, id and client columns default to the columns that "forest fit" was given.
    """
    from fedjax_unlearn.forest import tabular

    with _changing(values) as forest:
        table, _, roles = _read_dataset(values, forest)
        if "id_column" not in roles:
            raise InputError(
                "--id_column is required: new rows need ids that the forest does not have. It "
                f"has {len(forest.row_ids_):,} rows, and their last id is {forest.row_ids_[-1]}."
            )
        forest.add(*tabular.examples_for(forest, table, roles))
    return _summary(values, forest) | {"added": len(table)}


def _show_predictions(result: Result) -> None:
    print(f"Wrote {result['shape'][0]:,} predictions to {result['output']}.")
    print(f"Classes, in order: {', '.join(result['classes'])}")


@command(
    [
        *_FOREST,
        Flag(
            "input", str, None, "A table, matched by its columns' names, or an .npy or .npz file."
        ),
        Flag("output", str, None, "The .npy or .csv file to write."),
    ],
    _show_predictions,
)
def predict(values: flags.FlagValues) -> Result:
    """Writes class probabilities [n, classes], in the order of the input."""
    from fedjax_unlearn._internal import outputs
    from fedjax_unlearn.data import arrays
    from fedjax_unlearn.forest import tabular
    from fedjax_unlearn.tables import folders

    source = options.path(values, "input")
    output = options.required(values, "output")
    output = outputs.apart_from(output, source, options.path(values, "forest"))
    outputs.require_suffix(output, ".npy", ".csv")
    forest = _load(values)
    if source.suffix.lower() in (".npz", ".npy"):
        x = arrays.read_npz_inputs(source)
        if hasattr(forest, "feature_names_in_") or x.shape[1:] != (forest.n_features_in_,):
            raise InputError(
                f"x in {source} has shape {x.shape}, and the forest takes {forest.n_features_in_} "
                "columns. If it was fitted to a table, give it a table, with the same names."
            )
    else:
        x = tabular.features_for(forest, folders.read_inputs(source, tabular.reading_of(forest)))
    probabilities = forest.predict_proba(x)
    outputs.write_predictions(output, probabilities, forest.classes_.tolist())
    return _summary(values, forest) | {"output": values.output, "shape": probabilities.shape}


def _show_verification(result: Result) -> None:
    console.table(None, [("Saved", result["hash"]), ("Refitted", result["refit_hash"])])
    print(f"The hashes agree: this is the forest of exactly these {result['rows']:,} rows.")


@command(
    lambda args: _table_flags("A table to take the rows from, in place of the forest's own copy"),
    _show_verification,
)
def verify(values: flags.FlagValues) -> Result:
    """Refits a forest from scratch to its present rows, and compares the two hashes."""
    from fedjax_unlearn.forest import tabular

    forest = _load(values)
    if values.dataset is None:
        fresh = forest.refit()
    else:
        table, _, roles = _read_dataset(values, forest)
        fresh = tabular.refit_to(forest, tabular.examples_for(forest, table, roles))
    saved = forest.fingerprint()
    refitted = fresh.fingerprint()
    if saved != refitted:
        raise InputError(
            f"The hashes differ: {values.forest} has {saved}, and a fresh fit has {refitted}. "
            "The file or the data has been changed. Fit the forest again to the rows that remain."
        )
    return _summary(values, forest) | {"hash": saved, "refit_hash": refitted, "identical": True}


ACTIONS = Group(
    "Fits and changes random forests from which rows can be deleted exactly.",
    {"fit": fit, "delete": delete, "add": add, "predict": predict, "verify": verify},
)


def _load(values: flags.FlagValues) -> Any:
    from fedjax_unlearn.forest import DareForestClassifier

    return DareForestClassifier.load(options.path(values, "forest"), values.n_jobs)


def _lock(path: Path) -> filelock.BaseFileLock:
    """The lock that a command holds while it changes a forest. A race could undo a deletion."""
    path = path.resolve()
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


@contextlib.contextmanager
def _changing(values: flags.FlagValues) -> Iterator[Any]:
    """Yields the saved forest, and saves the forest again unless the block raises."""
    path = options.path(values, "forest")
    if not path.is_file():
        raise InputError(f"There is no saved forest at {path}. Make one with 'forest fit'.")
    with _lock(path):
        forest = _load(values)
        yield forest
        forest.save(path)


def _read_dataset(
    values: flags.FlagValues, forest: Any = None
) -> tuple["TextTable", "TextTable | None", dict[str, str]]:
    """The rows, any test rows, and each role's column. A fitted forest gives the default roles."""
    from fedjax_unlearn.data import sources
    from fedjax_unlearn.forest import tabular
    from fedjax_unlearn.tables import folders, named, read_table
    from fedjax_unlearn.tables.table import READING

    dataset = options.required(values, "dataset")
    roles = {} if forest is None else tabular.roles_of(forest)
    reading = READING if forest is None else tabular.reading_of(forest)
    test = None
    if dataset in named.SOURCES:
        source = named.SOURCES[dataset]
        if values.data_dir is None:
            folder = sources.fetch(dataset, source.base_url, source.checksums)
        else:
            folder = Path(values.data_dir).expanduser()
        table, test, label_column = source.read_fn(folder)
        roles.setdefault("label_column", label_column)
    else:
        path = Path(dataset).expanduser()
        if path.is_dir():
            splits = folders.read_splits(path, reading)
            table, test = splits["train"], splits.get("test")
        else:
            table = read_table(path, reading=reading)
        if values.data_dir is not None:
            log.warning("--data_dir has no effect unless --dataset is a named data set.")
    roles |= {flag.name: str(values[flag.name].value) for flag in _ROLES if values[flag.name].value}
    if "label_column" not in roles:
        if "label" not in table:
            raise InputError(f"--label_column is required: one of {', '.join(table.names[:30])}.")
        roles["label_column"] = "label"
    return table, test, roles


def _summary(values: flags.FlagValues, forest: Any) -> Result:
    """The keys that every action's result has."""
    classes = [str(label) for label in forest.classes_]
    return {"forest": values.forest, "rows": len(forest.row_ids_), "classes": classes}
