"""From the value of `--dataset` to a `Dataset`: the named sets, and files by their ending."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from fedjax_unlearn.data import arrays, downloads, images, ratings
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.errors import InputError


class Source(NamedTuple):
    """How to read a named data set, and where its files come from, with the MD5 of each."""

    read_fn: Callable[[Path], Dataset]
    base_url: str
    checksums: Mapping[str, str]


def _idx_files(*md5s: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    return dict(zip(names, md5s, strict=True))


EMBEDDED: dict[str, Callable[[], Dataset]] = {"digits": images.read_digits}

SOURCES = {
    "mnist": Source(
        images.read_mnist,
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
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
    "movielens-1m": Source(
        ratings.read_movielens_1m,
        "https://files.grouplens.org/datasets/movielens/",
        {"ml-1m.zip": "c4d9eecfca2ab87c1945afe126590906"},
    ),
}


def is_named(dataset: str) -> bool:
    """Whether this is the name of a data set, and not a path."""
    return dataset in EMBEDDED or dataset in SOURCES


def load(dataset: str, data_dir: str | None = None) -> Dataset:
    """Reads a file, or a named data set: from `data_dir` as it is, or else from the cache."""
    if dataset in EMBEDDED:
        return EMBEDDED[dataset]()
    if dataset in SOURCES:
        source = SOURCES[dataset]
        if data_dir is None:
            folder = downloads.fetch(dataset, source.base_url, source.checksums)
        elif not (folder := Path(data_dir)).exists():
            raise InputError(f"There is no folder {data_dir}. Point --data_dir at the data set.")
        archives = [folder / file for file in source.checksums if file.endswith(".zip")]
        return source.read_fn(next(filter(Path.is_file, archives), folder))

    path = Path(dataset)
    if not path.exists():
        raise InputError(
            f"There is no file {path}. Give --dataset the path of your data, or one of: "
            f"{', '.join([*EMBEDDED, *SOURCES])}."
        )
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path} is not an .npz file. Save x, y and client with numpy.savez.")
    return arrays.read_npz(path)
