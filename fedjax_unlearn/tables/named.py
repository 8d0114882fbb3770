"""The tables that have a name: Adult (Becker and Kohavi) and Iris (Fisher), from the UCI files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from fedjax_unlearn.tables.reading import read_table
from fedjax_unlearn.tables.table import Table

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"


class Split(NamedTuple):
    """A data set's training rows, its test rows if it has any, and the column to predict."""

    train: Table
    test: Table | None
    label_column: str


class Source(NamedTuple):
    """How to read a named table from a folder, and where its files come from, with their MD5s."""

    read_fn: Callable[[Path], Split]
    base_url: str
    checksums: Mapping[str, str]


def read_adult(folder: Path) -> Split:
    """Reads `adult.data` and, where the folder or zip has it, `adult.test`."""
    train = read_table(folder, member="adult.data")
    if folder.is_dir() and not (folder / "adult.test").exists():
        return Split(train, None, "income")
    test = read_table(folder, member="adult.test")
    # The test file's labels end in a full stop, and the training file's do not.
    return Split(train, test.rewrite("income", lambda label: label.removesuffix(".")), "income")


def read_iris(folder: Path) -> Split:
    """Reads `iris.data`."""
    return Split(read_table(folder, member="iris.data"), None, "species")


SOURCES = {
    "adult": Source(
        read_adult,
        _UCI + "adult/",
        {
            "adult.data": "5d7c39d7b8804f071cdd1f2a7c460872",
            "adult.test": "35238206dfdf7f1fe215bbb874adecdc",
        },
    ),
    "iris": Source(read_iris, _UCI + "iris/", {"iris.data": "42615765a885ddf54427f12c34a0a070"}),
}
