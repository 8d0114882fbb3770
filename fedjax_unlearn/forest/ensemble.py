"""Owns the trees' arrays: sizes them, grows them, and runs the kernels over them in threads."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.forest.kernels import layout, predicting, updating
from fedjax_unlearn.forest.kernels.layout import RowArrays, Rules, Scratch, Trees
from fedjax_unlearn.forest.settings import Settings

# A smaller node is scanned afresh on each update: that is quick, and most nodes are small.
MIN_CACHED_ROWS = 32
# For wide tables and many classes, a node must have a row for this many bytes of its cache.
_CACHE_BYTES_PER_ROW = 48
_SLACK = 1.3
# Under this many pairs of a row and a tree, starting threads costs more than it saves.
_WORTH_THREADS = 1000
_PREDICTION_CELLS = 2**20


class Ensemble:
    """Trees over one layout of rows: fixed classes, and a fixed kind for each feature."""

    def __init__(self, settings: Settings, kinds: np.ndarray, num_classes: int) -> None:
        self._settings, self._kinds, self._num_classes = settings, kinds, num_classes
        num_features = settings.features_per_node(len(kinds))
        num_runs = min(num_features, int((kinds != layout.BIT).sum()))
        width = num_features + num_runs * (settings.max_thresholds + 1)
        block_bytes = width * (8 + 4 * (layout.COUNTS + num_classes))
        self._rules = Rules(
            key=np.uint64(hashing.hash_of("forest", settings.random_state)),
            row_fraction=settings.row_fraction,
            max_depth=settings.max_depth or 2**31,
            random_depth=settings.random_depth,
            max_features=num_features,
            max_thresholds=settings.max_thresholds,
            entropy=settings.criterion == "entropy",
            min_cached_rows=max(MIN_CACHED_ROWS, block_bytes // _CACHE_BYTES_PER_ROW),
        )
        num_trees = settings.n_estimators
        self._indices = np.arange(num_trees)
        self.trees = Trees(
            nodes=np.zeros((num_trees, 1), layout.NODE),
            counts=np.zeros((num_trees, 1, num_classes), np.int32),
            members=np.zeros((num_trees, 1), np.uint32),
            thresholds=np.zeros((num_trees, 1, width)),
            stats=np.zeros((num_trees, 1, width, layout.COUNTS + num_classes), np.int32),
            usage=np.zeros(num_trees, layout.USAGE),
        )

    def fit(self, rows: RowArrays, num_threads: int) -> None:
        """Grows every tree, after one trial tree has shown how much room a tree needs.

        Args:
            rows: The training rows.
            num_threads: How many threads may share the work.
        """
        slots = _slots_of(rows)
        share = self._largest_share(len(slots))
        alone = dataclasses.replace(self._settings, n_estimators=1)
        trial = Ensemble(alone, self._kinds, self._num_classes)
        trial._reserve(share, 4 * share // self._rules.min_cached_rows, share)
        trial._update(rows, trial._indices, slots, 1, 1)
        used = trial.trees.usage[0]
        self._reserve(used["nodes"], used["blocks"], share)
        self._update(rows, self._indices, slots, 1, num_threads)

    def add(self, rows: RowArrays, slots: np.ndarray, num_threads: int) -> None:
        """Adds rows to the trees.

        Args:
            rows: All the training rows, the new ones included.
            slots: Where the new rows are.
            num_threads: How many threads may share the work.
        """
        num_rows = int(np.count_nonzero(rows.alive))
        growth, usage = num_rows / (num_rows - len(slots)), self.trees.usage
        nodes, blocks = (int(usage[name].max() * growth) for name in ("nodes", "blocks"))
        self._reserve(nodes, blocks, self._largest_share(num_rows))
        self._update(rows, self._indices, slots, 1, num_threads)

    def delete(self, rows: RowArrays, slots: np.ndarray, num_threads: int) -> None:
        """Deletes rows from the trees.

        Args:
            rows: The training rows. The deleted ones are no longer `alive`, but keep their values.
            slots: Where the deleted rows are.
            num_threads: How many threads may share the work.
        """
        self._update(rows, self._indices, slots, -1, num_threads)

    def votes(self, inputs: np.ndarray, num_threads: int) -> np.ndarray:
        """`[n, classes]`, the sum over trees of each class's share in a row's leaf.

        Args:
            inputs: `[n, features]` floats, with NaN for a missing value.
            num_threads: How many threads may share the work.
        """
        votes = np.zeros((len(inputs), self._num_classes))

        step = max(256, min(_PREDICTION_CELLS // inputs.shape[1], -(-len(inputs) // num_threads)))

        def vote(starts: np.ndarray) -> None:
            for part in (slice(start, start + step) for start in starts):
                columns = np.array(inputs[part].T, np.float64, order="C")
                size = columns.shape[1]
                scratch = np.empty((2, size), np.uint32), np.empty((size + 1, 3), np.int64)
                predicting.add_votes(self.trees, self._kinds, columns, *scratch, votes[part])

        _spread(vote, np.arange(0, len(inputs), step), num_threads)
        return votes

    def node_order(self, index: int) -> np.ndarray:
        """Lists the indices of one tree's nodes, level by level.

        Args:
            index: The tree's position in the forest.
        """
        queue = np.empty(self.trees.nodes.shape[1], np.int32)
        return queue[: updating.list_nodes(self.trees.nodes[index], queue)]

    def splits(self) -> list[np.ndarray]:
        """Each tree's nodes as `SPLIT` records, level by level."""
        result = []
        for index in range(len(self._indices)):
            nodes = self.trees.nodes[index][self.node_order(index)]
            splits = np.zeros(len(nodes), updating.SPLIT)
            splits["feature"] = np.where(nodes["child"] > 0, nodes["feature"], -1)
            splits["missing"], splits["value"] = nodes["missing"], nodes["value"]
            result.append(splits)
        return result

    def restore(self, rows: RowArrays, splits: Sequence[np.ndarray], num_threads: int) -> None:
        """Rebuilds trees that are still empty from their saved splits.

        Args:
            rows: The training rows.
            splits: As the method `splits` gives them.
            num_threads: How many threads may share the work.
        """
        slots = _slots_of(rows)
        self._reserve(max(map(len, splits)), 0, self._largest_share(len(slots)))

        def restore_some(indices: np.ndarray) -> None:
            given = rows, self.trees, self._rules, self._scratch(rows)
            for index in indices:
                if not updating.restore(*given, index, slots, splits[index]):
                    raise InputError(f"tree {index} does not fit the rows")

        _spread(restore_some, self._indices, num_threads)
        large = self.trees.counts.sum(axis=2) >= self._rules.min_cached_rows
        self._reserve(0, int((large & (self.trees.nodes["child"] > 0)).sum(axis=1).max()), 0)

    def _update(
        self, rows: RowArrays, indices: np.ndarray, slots: np.ndarray, sign: int, num_threads: int
    ) -> None:
        def update_some(some: np.ndarray) -> None:
            updating.update(rows, self.trees, self._rules, self._scratch(rows), some, slots, sign)

        work = len(slots) * len(indices) * self._rules.row_fraction
        _spread(update_some, indices, num_threads if work >= _WORTH_THREADS else 1)
        if np.count_nonzero(self.trees.usage["overflowed"]):
            # A tree is a function of its rows, so one that ran out of room can simply start again.
            failed = np.flatnonzero(self.trees.usage["overflowed"])
            used = self.trees.usage[failed]
            everything = _slots_of(rows)
            nodes, blocks = (int(used[name].max()) + 8 for name in ("nodes", "blocks"))
            self._reserve(nodes, blocks, int(self.trees.counts[failed, 0].sum(axis=1).max()))
            for array in self.trees:
                array[failed] = 0
            self._update(rows, failed, everything, 1, num_threads)

    def _largest_share(self, num_rows: int) -> int:
        """More rows than any tree will have, but for odds of about one in 10^15."""
        mean = num_rows * self._rules.row_fraction
        return min(num_rows, int(mean + 8 * math.sqrt(mean)) + 32)

    def _reserve(self, nodes: int, blocks: int, members: int) -> None:
        """Makes sure that each tree has room for so many of each."""
        # Members need a margin, or every rebuild would have to compact them.
        sizes = nodes, nodes, members + members // 8, blocks, blocks
        arrays = list(self.trees)
        for at, (size, old) in enumerate(zip(sizes, self.trees, strict=False)):
            if size >= old.shape[1]:
                arrays[at] = np.zeros((len(old), int(size * _SLACK) + 8, *old.shape[2:]), old.dtype)
                arrays[at][:, : old.shape[1]] = old
        self.trees = Trees(*arrays)

    def _scratch(self, rows: RowArrays) -> Scratch:
        size = len(rows.alive) + 1
        batch, members, spare = np.empty((3, size), np.uint32)
        return Scratch(
            batch=batch,
            members=members,
            spare=spare,
            column=np.empty(size),
            hashes=np.empty(size, np.int32),
            words=np.empty((rows.bits.shape[1], size), np.uint64),
            order=np.empty(len(self._kinds), np.int32),
            offsets=np.empty(self._num_classes, np.int64),
            queue=np.empty(self.trees.nodes.shape[1] + 1, np.int32),
            stack=np.empty((min(size, self._rules.max_depth) + 3, 3), np.int64),
        )


def _slots_of(rows: RowArrays) -> np.ndarray:
    return np.flatnonzero(rows.alive).astype(np.uint32)


def _spread(work_fn: Callable[[np.ndarray], Any], items: np.ndarray, num_threads: int) -> None:
    """Gives each thread a part of the items."""
    if num_threads == 1 or len(items) <= 1:
        work_fn(items)
        return
    parts = np.array_split(items, min(num_threads, len(items)))
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(work_fn, parts))
