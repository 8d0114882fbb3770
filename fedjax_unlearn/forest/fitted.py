"""A fitted forest: rows and trees, kept in step. Its callers have checked their input."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_unlearn.forest.ensemble import Ensemble
from fedjax_unlearn.forest.kernels.layout import BIT, NUMBER
from fedjax_unlearn.forest.settings import Settings
from fedjax_unlearn.forest.store import Batch, Id, TrainingSet, kinds_of


class Snapshot(NamedTuple):
    """All that defines a forest, and nothing of how it came about.

    Attributes:
        settings: How its trees are grown.
        rows: In order of id.
        splits: Each tree's nodes, level by level.
    """

    settings: Settings
    rows: Batch
    splits: list[np.ndarray]


class Fitted:
    """Rows and their trees, which are grown afresh unless their `splits` are given.

    Attributes:
        settings: How the trees are grown.
        store: The rows.
        ensemble: The trees.
    """

    def __init__(
        self,
        settings: Settings,
        rows: Batch,
        splits: Sequence[np.ndarray] | None = None,
        num_threads: int = 1,
    ) -> None:
        self.settings = settings
        self._lock = threading.RLock()
        self._is_mid_update = False
        kinds = kinds_of(rows.inputs, rows.is_category)
        self._lay_out(rows, kinds, classes_of(rows.labels), splits, num_threads)

    def __reduce__(self) -> tuple[type, tuple]:
        return Fitted, tuple(self.snapshot())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads out: kernels release the GIL, and check no bounds."""
        with self._lock:
            if self._is_mid_update:
                raise RuntimeError(
                    "An interrupted update left this forest unusable. Load or fit it again."
                )
            yield

    def snapshot(self) -> Snapshot:
        """The forest as plain data."""
        with self.locked():
            return Snapshot(self.settings, self.store.contents(), self.ensemble.splits())

    def add(self, batch: Batch, num_threads: int) -> None:
        """Adds rows. Call it while `locked`.

        Args:
            batch: Rows whose ids are new.
            num_threads: How many threads may share the work.
        """
        store = self.store
        kinds = kinds_of(batch.inputs, batch.is_category)
        kinds[(kinds == BIT) & (store.rows.kinds != BIT)] = NUMBER
        classes = classes_of(np.concatenate([store.classes, batch.labels]))
        if len(classes) > len(store.classes) or (kinds != store.rows.kinds).any():
            self._lay_out(store.contents(), kinds, classes, self.ensemble.splits(), num_threads)
        self._is_mid_update = True
        slots = self.store.insert(batch)
        self.ensemble.add(self.store.rows, slots, num_threads)
        self._is_mid_update = False

    def delete(self, ids: Sequence[Id], num_threads: int) -> None:
        """Deletes rows, and any class that only they had. Call it while `locked`.

        Args:
            ids: Distinct ids of some, but not all, of the rows.
            num_threads: How many threads may share the work.
        """
        store = self.store
        self._is_mid_update = True
        slots = store.release(ids)
        self.ensemble.delete(store.rows, slots, num_threads)
        store.wipe(slots)
        if np.count_nonzero(store.class_counts) < len(store.classes):
            rows, splits = store.contents(), self.ensemble.splits()
            self._lay_out(rows, store.rows.kinds, classes_of(rows.labels), splits, num_threads)
        self._is_mid_update = False

    def probabilities(self, inputs: np.ndarray, num_threads: int) -> np.ndarray:
        """Predicts `[n, classes]` probabilities. Call it while `locked`.

        Args:
            inputs: `[n, features]` floats, with NaN for a missing value.
            num_threads: How many threads may share the work.
        """
        num_voters = np.count_nonzero(self.ensemble.trees.counts[:, 0].any(axis=1))
        if num_voters == 0:  # A small `row_fraction` left every tree without rows.
            return np.tile(self.store.class_counts / len(self.store.slots), (len(inputs), 1))
        return self.ensemble.votes(inputs, num_threads) / num_voters

    def _lay_out(
        self,
        rows: Batch,
        kinds: np.ndarray,
        classes: np.ndarray,
        splits: Sequence[np.ndarray] | None,
        num_threads: int,
    ) -> None:
        """Makes new arrays, whose shapes depend on the kinds and the classes."""
        store = TrainingSet(kinds, classes)
        ensemble = Ensemble(self.settings, kinds, len(classes))
        store.insert(rows)
        if splits is None:
            ensemble.fit(store.rows, num_threads)
        else:
            ensemble.restore(store.rows, splits, num_threads)
        self.store, self.ensemble = store, ensemble


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Returns the sorted classes, in a dtype whose width does not betray a deleted label.

    Args:
        labels: `[n]`.
    """
    classes = np.unique(labels)
    return np.array(classes.tolist()) if classes.dtype.kind in "US" else classes
