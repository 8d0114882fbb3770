"""The tables that have a name: Adult (Becker and Kohavi) and Iris (Fisher), from the UCI files."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_unlearn.tables.reading import read_table
from fedjax_unlearn.tables.table import TextTable

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"


class TrainTest(NamedTuple):
    """A data set's training rows, its test rows if it has any, and the column to predict."""

    train: TextTable
    test: TextTable | None
    label_column: str


class NamedTable(NamedTuple):
    """How to read a named table from a folder, and where its files come from, with their MD5s.

    A table without files is embedded, and can be read with `None` for a folder.
    """

    read_fn: Callable[[Any], TrainTest]
    base_url: str
    checksums: Mapping[str, str]


def read_adult(folder: str | os.PathLike[str]) -> TrainTest:
    """Reads the Adult census data, with its test rows if they are there.

    Args:
        folder: A folder or a zip that holds `adult.data` and `adult.test`. A folder may lack the
            second.
    """
    folder = Path(folder).expanduser()
    train = read_table(folder, member="adult.data")
    if folder.is_dir() and not (folder / "adult.test").exists():
        return TrainTest(train, None, "income")
    test = read_table(folder, member="adult.test")
    # The test file's labels end in a full stop, and the training file's do not.
    return TrainTest(train, test.rewrite("income", lambda label: label.removesuffix(".")), "income")


def read_iris(folder: str | os.PathLike[str] | None) -> TrainTest:
    """Reads Fisher's Iris data.

    Args:
        folder: Holds `iris.data`. With `None`, the copy that ships with scikit-learn is read.
    """
    if folder is not None:
        return TrainTest(read_table(folder, member="iris.data"), None, "species")
    from sklearn.datasets import load_iris  # Slow to import, and most runs do not need it.

    iris = load_iris()
    lines = [
        f"{','.join(map(str, x))},Iris-{iris.target_names[y]}\n"
        for x, y in zip(iris.data, iris.target, strict=True)
    ]
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "iris.data").write_text("".join(lines))
        split = read_iris(name)
    return split._replace(train=dataclasses.replace(split.train, source="iris"))


SOURCES = {
    "adult": NamedTable(
        read_adult,
        _UCI + "adult/",
        {
            "adult.data": "5d7c39d7b8804f071cdd1f2a7c460872",
            "adult.test": "35238206dfdf7f1fe215bbb874adecdc",
        },
    ),
    "iris": NamedTable(read_iris, "", {}),
}
