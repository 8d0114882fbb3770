"""The training rows that a forest keeps, so that it can rebuild a subtree."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.forest.kernels.layout import BIT, CATEGORY, MISSING, NUMBER, RowArrays

Id: TypeAlias = int | str

_BLOCK_CELLS = 2**17


class Batch(NamedTuple):
    """Checked rows.

    Attributes:
        inputs: `[n, features]` floats. A category is a hash of its value, and NaN is missing.
        is_category: `[features]`.
        labels: `[n]`.
        ids: One for each row.
        clients: One for each row, or `None` if the rows belong to no clients.
    """

    inputs: np.ndarray
    is_category: np.ndarray
    labels: np.ndarray
    ids: list[Id]
    clients: list[Id] | None


def kinds_of(inputs: np.ndarray, is_category: np.ndarray) -> np.ndarray:
    """Returns the narrowest kind that holds each feature: `BIT`, `NUMBER` or `CATEGORY`.

    Args:
        inputs: `[n, features]` floats.
        is_category: `[features]`.
    """
    is_bit = np.ones(inputs.shape[1], bool)
    for block in _blocks(inputs):
        is_bit &= ((inputs[block] == 0) | (inputs[block] == 1)).all(axis=0)
    return np.where(is_category, CATEGORY, np.where(is_bit, BIT, NUMBER)).astype(np.int32)


class TrainingSet:
    """Rows in slots, for fixed classes and kinds. A slot that is free holds zeros.

    Attributes:
        rows: The arrays that kernels read.
        classes: The sorted labels.
        slots: The slot of each id.
        clients: The client of each id, if rows have clients.
        class_counts: `[classes]`, the rows of each.
        num_text_ids: How many of the ids are text.
    """

    def __init__(self, kinds: np.ndarray, classes: np.ndarray) -> None:
        self._is_bit = kinds == BIT
        num_bits = int(self._is_bit.sum())
        places = np.where(self._is_bit, self._is_bit.cumsum(), (~self._is_bit).cumsum()) - 1
        self.rows = RowArrays(
            bits=np.zeros((0, -(-num_bits // 64)), np.uint64),
            values=np.zeros((0, len(kinds) - num_bits)),
            labels=np.zeros(0, np.int32),
            keys=np.zeros(0, np.uint64),
            alive=np.zeros(0, bool),
            kinds=kinds,
            places=places.astype(np.uint32),
        )
        self.classes = classes
        self.slots: dict[Id, int] = {}
        self.clients: dict[Id, Id] = {}
        self.class_counts = np.zeros(len(classes), np.int64)
        self.num_text_ids = 0
        self._num_values = np.zeros(len(kinds) - num_bits, np.int64)

    def insert(self, batch: Batch) -> np.ndarray:
        """Stores rows, and returns their slots.

        Args:
            batch: Rows with new ids, which fit the classes and the kinds.
        """
        needed = len(self.slots) + len(batch.ids)
        if needed > len(self.rows.alive):
            self._grow(max(needed, len(self.rows.alive) * 5 // 4))
        rows = self.rows
        slots = np.flatnonzero(~rows.alive)[: len(batch.ids)].astype(np.uint32)
        for block in _blocks(batch.inputs):
            inputs = batch.inputs[block]
            packed = np.packbits((inputs != 0)[:, self._is_bit], axis=1, bitorder="little")
            rows.bits.view(np.uint8)[slots[block], : packed.shape[1]] = packed
            values = inputs[:, ~self._is_bit] + 0.0  # Minus zero is zero.
            rows.values[slots[block]] = np.where(np.isnan(values), MISSING, values)
        rows.labels[slots] = np.searchsorted(self.classes, batch.labels)
        rows.keys[slots] = _keys(batch.ids)
        rows.alive[slots] = True
        self.slots.update(zip(batch.ids, slots.tolist(), strict=True))
        self.clients.update(zip(batch.ids, batch.clients or (), strict=False))
        self.num_text_ids += sum(isinstance(one, str) for one in batch.ids)
        self._count(slots, 1)
        return slots

    def release(self, ids: Sequence[Id]) -> np.ndarray:
        """Marks rows as deleted, and returns their slots. Their values stay until `wipe`.

        Args:
            ids: Distinct ids of stored rows.
        """
        slots = np.array([self.slots.pop(one) for one in ids], np.uint32)
        for one in ids if self.clients else ():
            del self.clients[one]
        self.rows.alive[slots] = False
        self.num_text_ids -= sum(isinstance(one, str) for one in ids)
        self._count(slots, -1)
        return slots

    def wipe(self, slots: np.ndarray) -> None:
        """Zeroes the values of deleted rows.

        Args:
            slots: The result of `release`.
        """
        for array in (self.rows.bits, self.rows.values, self.rows.labels, self.rows.keys):
            array[slots] = 0

    def sorted_ids(self) -> list[Id]:
        """Whole numbers in order, then text in order."""
        return sorted(self.slots, key=lambda one: (isinstance(one, str), one))

    def contents(self) -> Batch:
        """All rows in order of id, in a form that shows nothing of their slots or their past."""
        ids, rows = self.sorted_ids(), self.rows
        slots = np.array([self.slots[one] for one in ids])
        inputs = np.empty((len(ids), len(rows.kinds)))
        for block in _blocks(inputs):
            bits = np.unpackbits(rows.bits[slots[block]].view(np.uint8), axis=1, bitorder="little")
            inputs[block, self._is_bit] = bits[:, : self._is_bit.sum()]
            values = rows.values[slots[block]]
            inputs[block, ~self._is_bit] = np.where(values == MISSING, np.nan, values)
        clients = [self.clients[one] for one in ids] if self.clients else None
        return Batch(inputs, self.is_category(), self.classes[rows.labels[slots]], ids, clients)

    def is_typed(self) -> np.ndarray:
        """`[features]`, whether any row has a value for each."""
        is_typed = self._is_bit.copy()
        is_typed[~self._is_bit] = self._num_values > 0
        return is_typed

    def is_category(self) -> np.ndarray:
        """`[features]`. A feature with no values is of no type, and counts as false."""
        return (self.rows.kinds == CATEGORY) & self.is_typed()

    def _count(self, slots: np.ndarray, sign: int) -> None:
        np.add.at(self.class_counts, self.rows.labels.take(slots), sign)
        present = self.rows.values.take(slots, axis=0) != MISSING
        self._num_values += sign * np.add.reduce(present, axis=0)

    def _grow(self, size: int) -> None:
        grown = {}
        for name in ("bits", "values", "labels", "keys", "alive"):
            old = getattr(self.rows, name)
            grown[name] = np.zeros((size, *old.shape[1:]), old.dtype)
            grown[name][: len(old)] = old
        self.rows = self.rows._replace(**grown)


def _blocks(inputs: np.ndarray) -> list[slice]:
    """Ranges of rows whose temporary copies stay in cache."""
    step = max(1, _BLOCK_CELLS // inputs.shape[1])
    return [slice(start, start + step) for start in range(0, len(inputs), step)]


def _keys(ids: Sequence[Id]) -> np.ndarray:
    hashes = [hashing.hash_of(one) if isinstance(one, str) else one % 2**64 for one in ids]
    return hashing.mix(np.array(hashes, np.uint64))
