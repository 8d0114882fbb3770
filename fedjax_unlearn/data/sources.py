"""From the value of `--dataset` to a `Dataset`: the named sets, and users' own files."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.imports import is_a
from fedjax_unlearn.data import arrays, downloads, images, leaf, ratings, tabular, text
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.data.tabular import Columns
from fedjax_unlearn.tables import TextTable, folders, named, read_table
from fedjax_unlearn.tables.table import FIRST_READING, READING


class Source(NamedTuple):
    """How to read a named data set, and where its files come from, with the MD5 of each."""

    read_fn: Callable[[Any], Dataset | named.TrainTest]
    base_url: str
    checksums: Mapping[str, str]


def _idx_files(*md5s: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    return dict(zip(names, md5s, strict=True))


_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_MNIST_FILES = _idx_files(
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
_QMNIST = "https://raw.githubusercontent.com/facebookresearch/qmnist/master/"
_GROUPLENS = "https://files.grouplens.org/datasets/movielens/"

SOURCES = {
    "digits": Source(lambda folder: images.read_digits(), "", {}),
    "mnist": Source(images.read_mnist, _MNIST, _MNIST_FILES),
    "mnist-writers": Source(
        images.read_mnist_writers,
        "",
        {_MNIST + name: md5 for name, md5 in _MNIST_FILES.items()}
        | {
            f"{_QMNIST}qmnist-train-labels-idx2-int.gz": "0058f8dd561b90ffdd0f734c6a30e5e4",
            f"{_QMNIST}qmnist-test-labels-idx2-int.gz": "5b5b05890a5e13444e108efe57b788aa",
        },
    ),
    "fashion-mnist": Source(
        images.read_mnist,
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": Source(
        images.read_cifar10,
        "https://www.cs.toronto.edu/~kriz/",
        {images.CIFAR_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "movielens-1m": Source(
        ratings.read_movielens, _GROUPLENS, {"ml-1m.zip": "c4d9eecfca2ab87c1945afe126590906"}
    ),
    "movielens-100k": Source(
        ratings.read_movielens, _GROUPLENS, {"ml-100k.zip": "0e33842e24a9c977be4e0107933c0723"}
    ),
    "shakespeare": Source(
        text.read_shakespeare,
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",
        {"input.txt": "6fb458f1232090904fb40fe944165e91"},
    ),
    **{name: Source(*source) for name, source in named.SOURCES.items()},
}
NAMES = tuple(SOURCES)


def load(
    dataset: Any,
    data_dir: str | None = None,
    columns: Columns | None = None,
    as_ratings: bool = False,
    reading: int = READING,
) -> Dataset:
    """Reads a file, or a named data set: from `data_dir` as it is, or else from the cache.

    Args:
        dataset: A name or a path; or a DataFrame, or arrays as `arrays.from_mapping` takes them.
        data_dir: The folder of a named data set.
        columns: What a table's columns mean.
        as_ratings: Whether a table is one of ratings, whatever its columns are called.
        reading: The rules to read by.
    """
    # These have neither equal rows nor small clients, and so keep their published splits.
    if isinstance(dataset, str) and dataset in SOURCES.keys() - {*named.SOURCES, "shakespeare"}:
        reading = FIRST_READING
    found = _load(dataset, data_dir, columns or Columns(), as_ratings, reading)
    return dataclasses.replace(found, reading=reading)


def load_inputs(path: Path, reading: int = READING) -> np.ndarray | TextTable:
    """What to predict for: the `x` of an `.npz` file or of LEAF's JSON, or tables."""
    if path.suffix.lower() == ".npz":
        return arrays.read_npz_inputs(path)
    if path.is_file() and reading > FIRST_READING and leaf.files_of(path)[0]:
        return leaf.read_leaf(path).train.inputs
    return folders.read_folder(path) if path.is_dir() else read_table(path, reading=reading)


def _load(
    dataset: Any, data_dir: str | None, columns: Columns, as_ratings: bool, reading: int
) -> Dataset:
    found: Any
    if is_a(dataset, "pandas", "DataFrame"):
        found = tabular.as_table(dataset, reading)
    elif isinstance(dataset, Mapping):
        found, dataset = arrays.from_mapping(dataset, reading), "a mapping of arrays"
    elif isinstance(dataset, str | Path):
        dataset = str(dataset)
        if dataset in NAMES:
            found = _read_named(dataset, data_dir)
        elif ratings.ratings_file(Path(dataset)) and _means_ratings(columns, as_ratings):
            return ratings.read_movielens(Path(dataset), columns, reading)
        else:
            found = _read_file(Path(dataset), reading)
    else:
        raise InputError(
            f"The data set is a {type(dataset).__name__}. Give a path, a DataFrame, "
            "{id: (x, y)}, or arrays under the keys x, y and client."
        )
    if isinstance(found, named.TrainTest):
        label = columns.label_column or found.label_column
        train, test = (one and dataclasses.replace(one, reading=reading) for one in found[:2])
        return tabular.from_table(train, columns._replace(label_column=label), test)  # type: ignore[arg-type]
    if isinstance(found, TextTable):
        if columns.text_column:
            return text.from_table(found, columns)
        if columns.prompt_column:
            raise InputError("--prompt_column needs --text_column, for what follows the prompt.")
        if as_ratings or ratings.holds_ratings(found, columns):
            return ratings.from_table(found, columns)
        return tabular.from_table(found, columns)
    if given := [flag for flag, value in columns._asdict().items() if value]:
        raise InputError(f"--{given[0]} is for a table, and {dataset} is none. Leave it out.")
    return found


def _means_ratings(columns: Columns, as_ratings: bool) -> bool:
    """A label without an item is for a plain table, whatever its file is called."""
    return as_ratings or bool(columns.item_column) or not columns.label_column


def _read_named(name: str, data_dir: str | None) -> Dataset | named.TrainTest:
    source = SOURCES[name]
    folder = (
        Path(data_dir) if data_dir else downloads.fetch(name, source.base_url, source.checksums)
    )
    if folder is None:
        return source.read_fn(None)
    if not folder.exists():
        raise InputError(f"There is no folder {data_dir}. Point --data_dir at the data set.")
    archives = [folder / file for file in source.checksums if file.endswith(".zip")]
    return source.read_fn(next(filter(Path.is_file, archives), folder))


def _read_file(path: Path, reading: int) -> Dataset | TextTable:
    if not path.exists():
        raise InputError(
            f"There is no file {path}. Give --dataset the path of your data, or one of: "
            f"{', '.join(NAMES)}."
        )
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path, reading)
    if path.is_dir() and folders.tables_in(path) and not leaf.files_of(path / "train")[0]:
        return folders.read_folder(path)
    if path.is_dir() and (paths := folders.files_in(path, {".npz"})):
        return arrays.read_npz_folder(paths, folders.client_ids(paths))
    if reading > FIRST_READING and leaf.files_of(path)[0]:
        return leaf.read_leaf(path)
    return folders.read_folder(path) if path.is_dir() else read_table(path, reading=reading)
