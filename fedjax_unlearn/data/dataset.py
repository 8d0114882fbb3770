"""A data set as it was read: examples, whose they are, and side tables. Nothing is fitted yet."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.tables import Table


class Cells(NamedTuple):
    """The inputs of a table: its feature columns, and those that are categories in any case."""

    table: Table
    names: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()


class Rows:
    """Some rows of an array, which are read only when they are indexed."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self._array, self._rows = array, rows
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return np.asarray(self._array[self._rows[index]])


class Examples(NamedTuple):
    """Inputs, as an array, a dictionary of arrays or `Cells`, and labels. Each is `[n, ...]`."""

    inputs: Any
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """The examples at these positions."""
        if isinstance(self.inputs, Cells):
            return Examples(
                self.inputs._replace(table=self.inputs.table.take(rows)), self.labels[rows]
            )
        if isinstance(self.inputs, dict):
            return Examples({k: v[rows] for k, v in self.inputs.items()}, self.labels[rows])
        return Examples(self.inputs[rows], self.labels[rows])


class Item(NamedTuple):
    """What is known of an item apart from its ratings."""

    title: str = ""
    genres: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """The side tables of a ratings data set, whose inputs are positions in `users` and `items`.

    Attributes:
        users: For each user's id, its categorical features by name.
        items: For each item's id, its title and genres.
    """

    users: Mapping[str, Mapping[str, str]]
    items: Mapping[str, Item]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a reader returns.

    Attributes:
        train: Labels that are floats mean regression, and others mean classes.
        owners: Each client's rows of `train`, if the data has its own ids.
        test: Held-out examples that belong to no client.
        validation: The server's examples.
        catalogue: The side tables, for ratings.
        settled: Options that were not given, as the data has decided them. A run stores these,
            so that erasing rows cannot change them.
    """

    train: Examples
    owners: Mapping[str, np.ndarray] | None = None
    test: Examples | None = None
    validation: Examples | None = None
    catalogue: Catalogue | None = None
    settled: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        """`[n]` 64-bit hashes of what each training row holds, wherever it stands in the file."""
        inputs, labels = self.train
        hashes = _hash_values(labels)
        if isinstance(inputs, Cells):
            for name in inputs.names:
                hashes = hashes + _hash_column(inputs.table, name)
            return hashing.mix(hashes)
        if self.catalogue is None:
            return hashing.mix(hashes + _hash_rows(inputs))
        for field, table in (("user", self.catalogue.users), ("item", self.catalogue.items)):
            entries = np.array([hashing.hash_of(*entry) for entry in table.items()], np.uint64)
            hashes = hashing.mix(hashes + entries[inputs[field]])
        return hashes


def group_rows(codes: np.ndarray, ids: list[str]) -> dict[str, np.ndarray]:
    """For each id that has rows, those rows in file order. `codes` are positions in `ids`."""
    ends = np.cumsum(np.bincount(codes, minlength=len(ids)))
    groups = np.split(np.argsort(codes, kind="stable"), ends[:-1])
    return {name: rows for name, rows in zip(ids, groups, strict=True) if len(rows)}


def _hash_values(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "iuf":
        return hashing.mix(values.astype(np.float64).view(np.uint64))
    texts, codes = np.unique(values, return_inverse=True)
    return np.array([hashing.hash_of(text) for text in texts], np.uint64)[codes]


def _hash_column(table: Table, name: str) -> np.ndarray:
    """Numbers count by their float32 value, so a table that is saved again keeps its hashes."""
    numbers, words = table.parse(name)
    with np.errstate(over="ignore"):
        hashes = _hash_values(np.where(np.isnan(numbers), np.nan, numbers).astype(np.float32) + 0)
    hashes[words] = _hash_values(table.text(name)[words].astype(str))
    return hashing.mix(hashes ^ np.uint64(hashing.hash_of(" ".join(name.lower().split()))))


def _hash_rows(inputs: np.ndarray) -> np.ndarray:
    """A random linear hash of each row's float32 bits, taken in blocks that stay in cache."""
    bits = np.ascontiguousarray(inputs, np.float32).reshape(len(inputs), -1).view(np.uint32)
    factors = hashing.random_words(bits.shape[1], "row", inputs.shape[1:]) | np.uint64(1)
    step = max(1, 2**16 // bits.shape[1])
    blocks = (bits[at : at + step].astype(np.uint64) @ factors for at in range(0, len(bits), step))
    return np.concatenate(list(blocks))
