"""What the actions share: their flags, the forest's file, and the data set."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import options
from fedjax_unlearn.data import sources
from fedjax_unlearn.tables import TextTable, folders, named, read_table
from fedjax_unlearn.tables.table import READING

log = logging.getLogger(__name__)

_ROLES = {
    "label_column": "The column to predict.",
    "id_column": "The column of row ids. A forest fitted without one numbers its rows from 0.",
    "client_column": "The column that says whose each row is.",
}


def tabular() -> ModuleType:
    """`forest.tabular`, which loads Numba, so that `--help` works without it."""
    return importlib.import_module("fedjax_unlearn.forest.tabular")


def define_forest(values: flags.FlagValues) -> None:
    """Defines `--forest` and `--n_jobs`."""
    options.define(values, "forest", str, None, "The forest's file.")
    options.define(values, "n_jobs", int, -1, "The number of threads; -1 is one for each core.")


def define_dataset(values: flags.FlagValues, purpose: str) -> None:
    """Defines the flags that name a table and the roles of its columns."""
    text = f"{purpose}: a file, a folder with one for each client, or {' or '.join(named.SOURCES)}."
    options.define(values, "dataset", str, None, text)
    options.define(values, "data_dir", str, None, "A named data set's folder; else it is fetched.")
    for name, text in _ROLES.items():
        options.define(values, name, str, None, text)


def forest_path(values: flags.FlagValues) -> Path:
    """The value of `--forest`."""
    return Path(options.required(values, "forest")).expanduser()


def load(values: flags.FlagValues) -> Any:
    """The saved forest."""
    return tabular().DareForestClassifier.load(forest_path(values), values.n_jobs)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Waits for other commands that change this forest: a race could undo a deletion."""
    path = path.resolve()
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        yield


@contextlib.contextmanager
def changing(values: flags.FlagValues) -> Iterator[Any]:
    """Yields the saved forest, and saves it again unless the block raises."""
    if not (path := forest_path(values)).is_file():
        raise InputError(f"There is no saved forest at {path}. Make one with 'forest fit'.")
    with sole_writer(path):
        forest = load(values)
        yield forest
        forest.save(path)


def read_dataset(
    values: flags.FlagValues, forest: Any = None
) -> tuple[TextTable, TextTable | None, dict[str, str]]:
    """The rows, any test rows, and the column for each role, by default a fitted forest's."""
    dataset, roles, test, reading = options.required(values, "dataset"), {}, None, READING
    if forest is not None:
        roles, reading = tabular().roles_of(forest), tabular().reading_of(forest)
    if source := named.SOURCES.get(dataset):
        if values.data_dir is None:
            folder = sources.fetch(dataset, source.base_url, source.checksums)
        else:
            folder = Path(values.data_dir).expanduser()
        table, test, label_column = source.read_fn(folder)
        roles.setdefault("label_column", label_column)
    else:
        path = Path(dataset).expanduser()
        table = folders.read_folder(path) if path.is_dir() else read_table(path, reading=reading)
        if values.data_dir is not None:
            log.warning("--data_dir has no effect unless --dataset is a named data set.")
    roles |= {name: str(values[name].value) for name in _ROLES if values[name].value}
    if "label_column" not in roles:
        if "label" not in table:
            raise InputError(f"--label_column is required: one of {', '.join(table.names[:30])}.")
        roles["label_column"] = "label"
    return table, test, roles


def summary(values: flags.FlagValues, forest: Any) -> dict[str, Any]:
    """The keys that every action's result has."""
    classes = [str(label) for label in forest.classes_]
    return {"forest": values.forest, "rows": len(forest.row_ids_), "classes": classes}
