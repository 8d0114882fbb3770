"""Finds the data that `--dataset` names: the named sets with their checksums, and users' files."""

import copy
import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import filesize

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.imports import is_a
from fedjax_unlearn.data import arrays, image_files, images, leaf, ratings, tabular, text
from fedjax_unlearn.data.dataset import Columns, Dataset
from fedjax_unlearn.tables import TextTable, folders, layout, named, read_table
from fedjax_unlearn.tables.table import FIRST_READING, READING, SECOND_READING

log = logging.getLogger(__name__)

_NPZ = {".npz"}
_RETRIES = 2
_SECONDS_BETWEEN_LINES = 10


class _Named(NamedTuple):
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
    "digits": _Named(lambda folder: images.read_digits(), "", {}),
    "mnist": _Named(images.read_mnist, _MNIST, _MNIST_FILES),
    "mnist-writers": _Named(
        images.read_mnist_writers,
        "",
        {_MNIST + name: md5 for name, md5 in _MNIST_FILES.items()}
        | {
            f"{_QMNIST}qmnist-train-labels-idx2-int.gz": "0058f8dd561b90ffdd0f734c6a30e5e4",
            f"{_QMNIST}qmnist-test-labels-idx2-int.gz": "5b5b05890a5e13444e108efe57b788aa",
        },
    ),
    "fashion-mnist": _Named(
        images.read_mnist,
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": _Named(
        images.read_cifar10,
        "https://www.cs.toronto.edu/~kriz/",
        {images.CIFAR_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "movielens-1m": _Named(
        ratings.read_movielens, _GROUPLENS, {"ml-1m.zip": "c4d9eecfca2ab87c1945afe126590906"}
    ),
    "movielens-100k": _Named(
        ratings.read_movielens, _GROUPLENS, {"ml-100k.zip": "0e33842e24a9c977be4e0107933c0723"}
    ),
    "shakespeare": _Named(
        text.read_shakespeare,
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",
        {"input.txt": "6fb458f1232090904fb40fe944165e91"},
    ),
    **{name: _Named(*source) for name, source in named.SOURCES.items()},
}
NAMES = tuple(SOURCES)


class Source:
    """The value of `--dataset`, with the options that bear on reading it.

    Args:
        dataset: A name or a path; or a DataFrame, or arrays as `arrays.from_mapping` takes them.
        data_dir: The folder of a named data set. Without it, the files come from the cache.
        columns: What a table's columns mean.
        model: The value of `--model`, which may tell the kind of data.
        reading: The number of the rules to read by.

    Attributes:
        path: The user's file or folder, unless the data is named or in memory.
    """

    def __init__(
        self,
        dataset: Any,
        data_dir: str | None = None,
        columns: Columns | None = None,
        model: str | None = None,
        reading: int = READING,
    ) -> None:
        self.dataset = dataset
        self.data_dir = data_dir
        self.columns = columns or Columns()
        self.model = model
        is_path = isinstance(dataset, str | os.PathLike) and str(dataset) not in NAMES
        self.path = Path(dataset).expanduser() if is_path else None
        self._held_out: dict[str, TextTable] = {}
        # These have neither equal rows nor small clients, and so keep their published splits.
        keeps_splits = SOURCES.keys() - {*named.SOURCES, "shakespeare"}
        is_published = isinstance(dataset, str) and dataset in keeps_splits
        self.reading = FIRST_READING if is_published else reading

    def __str__(self) -> str:
        return "a mapping of arrays" if isinstance(self.dataset, Mapping) else str(self.dataset)

    @functools.cached_property
    def content(self) -> Any:
        """A `TextTable`, a named table's `TrainTest`, or a `Dataset`. It is read once."""
        if self.path:
            found = _read_file(self.path, self.reading)
            if isinstance(found, dict):
                self._held_out = found
                return found.pop("train")
            return found
        if isinstance(self.dataset, str | Path):
            return _read_named(str(self.dataset), self.data_dir)
        if is_a(self.dataset, "pandas", "DataFrame"):
            return tabular.as_table(self.dataset, self.reading)
        if isinstance(self.dataset, Mapping):
            return arrays.from_mapping(self.dataset, self.reading)
        raise InputError(
            f"The data set is a {type(self.dataset).__name__}. Give a path, a DataFrame, "
            "{id: (x, y)}, or arrays under the keys x, y and client."
        )

    def held_out(self, settled: Mapping[str, Any]) -> Iterator[tuple[str, "Source"]]:
        """Yields a folder's `test` and `validation` tables, each as a source of its own.

        Args:
            settled: The options that the training rows have decided, once `content` was read.
        """
        for use, table in self._held_out.items():
            columns = Columns(*(settled.get(*one) for one in self.columns._asdict().items()))
            target = columns.label_column or columns.text_column
            if target and (target not in table or not any(table.text(target))):
                log.warning(f"The {use} set has nothing in the column '{target}', and is not used.")
                continue
            has_clients = columns.client_column and columns.client_column in table
            part = copy.copy(self)
            part.path = None
            part.content = table
            part.columns = columns._replace(
                client_column=columns.client_column if has_clients else None,
                ignore_columns=(),
                user_columns=(),
                item_columns=(),
            )
            yield use, part


def read_inputs(inputs: Any, reading: int) -> Any:
    """Reads a file or a DataFrame as an array or a `TextTable`, and passes anything else on.

    Args:
        inputs: What a user wants predictions for.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    if is_a(inputs, "pandas", "DataFrame"):
        return _with_warnings(tabular.as_table(inputs, reading, every_row=True))
    if not isinstance(inputs, str | os.PathLike):
        return inputs
    path = Path(inputs).expanduser()
    endings = _format_of(path) if path.is_dir() else {layout.ending(path.name)}
    if path.suffix.lower() in (".npz", ".npy"):
        return arrays.read_npz_inputs(path)
    if set(endings) <= layout.IMAGE_ENDINGS:
        return image_files.read_inputs(path)
    if path.is_file() and reading > FIRST_READING and leaf.is_leaf(path):
        return leaf.read_leaf(path).train.inputs
    return _with_warnings(folders.read_inputs(path, reading))


def _with_warnings(table: TextTable) -> TextTable:
    """Says which lines of a table get no prediction, and which get one from nothing."""
    for note in table.notes:
        if note.startswith(("a row of", "a repeated")):
            log.warning(f"{table.source}: {note}, so it has no prediction.")
    is_empty = np.ones(len(table), bool)
    for name in table.names:
        is_empty &= table.text(name) == ""
    if is_empty.any():
        log.warning(
            f"{is_empty.sum():,} of {len(table):,} rows are empty, and get a prediction too. The "
            f"first is {table.place(int(is_empty.argmax()))}."
        )
    return table


def _read_named(name: str, data_dir: str | None) -> Dataset | named.TrainTest:
    source = SOURCES[name]
    folder = (
        Path(data_dir).expanduser() if data_dir else fetch(name, source.base_url, source.checksums)
    )
    if folder is None:
        return source.read_fn(None)
    if not folder.exists():
        raise InputError(f"There is no folder {data_dir}. Point --data_dir at the data set.")
    archives = [folder / file for file in source.checksums if file.endswith(".zip")]
    return source.read_fn(next(filter(Path.is_file, archives), folder))


def _read_file(path: Path, reading: int) -> Dataset | TextTable | dict[str, TextTable]:
    """Reads arrays, a table, or a folder's table for each use."""
    if not path.exists():
        raise InputError(
            f"There is no file {path}. Give --dataset the path of your data, or one of: "
            f"{', '.join(NAMES)}."
        )
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path, reading)
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} holds one array. Save x, y and client together with numpy.savez.")
    if not path.is_dir():
        is_leaf = reading > FIRST_READING and leaf.is_leaf(path)
        return leaf.read_leaf(path) if is_leaf else read_table(path, reading=reading)
    if (path / "train").is_dir() and leaf.is_leaf(path / "train"):
        return leaf.read_leaf(path, reading)
    if reading > SECOND_READING:
        endings = _format_of(path)
    elif folders.tables_in(path, reading):
        return folders.read_splits(path, reading)
    else:
        endings = _NPZ if layout.files_in(path, _NPZ) else {".json"}
    if endings == _NPZ:
        return arrays.read_npz_folder(path, reading)
    if endings == layout.IMAGE_ENDINGS:
        return arrays.from_splits(path, image_files.read_folder(path))
    if endings == {".json"} and leaf.is_leaf(path):
        return leaf.read_leaf(path, reading)
    return folders.read_splits(path, reading)


def _format_of(folder: Path) -> Collection[str]:
    tables, *others = folders.FORMATS
    return folders.format_of(folder, [tables, _NPZ, layout.IMAGE_ENDINGS, *others])


def fetch(name: str, base_url: str, checksums: Mapping[str, str]) -> Path | None:
    """Makes sure that the cache has a sound copy of each file, and returns their folder, if any.

    Args:
        name: The folder's name in the cache.
        base_url: The address that the files share.
        checksums: The rest of each file's address, and its MD5.
    """
    if not checksums:
        return None
    import pooch

    def download(name: str, *args: Any) -> None:
        # Each try has its own progress, which counts from zero.
        pooch.HTTPDownloader(progressbar=_Progress(name), timeout=60)(*args)

    folder = files.cache_folder(name)
    for file, md5 in checksums.items():
        own = Path(file).name
        source = pooch.Pooch(folder, "", {own: f"md5:{md5}"}, {own: base_url + file}, _RETRIES)
        try:
            source.fetch(own, downloader=functools.partial(download, own))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "MD5 hash" in str(error) else type(error).__name__
            raise InputError(
                f"Could not download {base_url + file} ({cause}). Put that file in {folder}, "
                "or pass --data_dir with a folder that holds the data set."
            ) from error
    return folder


class _Progress:
    """Stands in for pooch's progress bar, which needs tqdm. Logged lines suit a batch job too."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.total = 0
        self.reset()

    def reset(self) -> None:
        self._done = 0
        self._time = time.monotonic()

    def update(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._time + _SECONDS_BETWEEN_LINES:
            self._time = time.monotonic()
            of = f" of {filesize.decimal(self.total)}" if self.total else ""
            done = min(self._done, self.total or self._done)
            log.info(f"Downloading {self._name}: {filesize.decimal(done)}{of}.")

    def close(self) -> None:
        pass
