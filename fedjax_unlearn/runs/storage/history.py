"""History on disk: `.npz` chunks of rounds, of which only a few are in memory at a time."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal import files, hosts, trees
from fedjax_unlearn.federated import History, ServerState
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.history import Draft, PastRequest, size_of
from fedjax_unlearn.federated.records import ClientUpdates, RoundRecord
from fedjax_unlearn.federated.shares import Shares
from fedjax_unlearn.runs.storage import compact
from fedjax_unlearn.runs.storage.manifest import Chunk, Manifest
from fedjax_unlearn.runs.storage.shares import ShareFiles
from fedjax_unlearn.runs.storage.store import Store

# A removal rewrites each chunk in which a leaver trained, so small ones save it work.
_CHUNK_BYTES = 2 << 20
_CHUNKS_AHEAD = 4
_CHUNK_ROUNDS = 256
# These have one entry per client, or per touched row, and so differ in length between rounds.
_RAGGED = ("cohort", "sizes", "weights", "norms", "keep", "updates/")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StoredHistory(History):
    """A history whose parts are chunks in a store.

    Attributes:
        store: The run's folder.
        initial_fn: Gives the state before round 0. Stored tables are grown to its size.
        share_files: Reads and writes the shares.
    """

    store: Store
    initial_fn: Callable[[], ServerState]
    share_files: ShareFiles
    _last_read: dict[Chunk, list[RoundRecord]] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, store: Store, manifest: Manifest, initial_fn: Callable[[], ServerState]
    ) -> "StoredHistory":
        """Opens the history that a manifest names.

        Args:
            store: The run's folder.
            manifest: The run as it is stored.
            initial_fn: Gives the state before round 0.
        """
        requests = [
            PastRequest(*(one[key] for key in PastRequest._fields)) for one in manifest.ledger
        ]
        here = hosts.arithmetic(hosts.describe_machine())
        span = manifest.history_start, manifest.round
        kind, is_compact = manifest.config.train.history, manifest.config.train.compress_history
        share_files = ShareFiles(store)
        return cls(
            kind,
            *span,
            tuple(requests),
            manifest.history,
            is_compact=is_compact,
            is_foreign=any(hosts.arithmetic(one) != here for one in manifest.machines),
            keep_shares=manifest.config.train.keep_shares,
            shares=share_files.opened(manifest),
            share_files=share_files,
            store=store,
            initial_fn=initial_fn,
        )

    def named_in(self, manifest: Manifest) -> Manifest:
        """Gives a manifest that names this history in place of its own, and writes new shares.

        Args:
            manifest: The run as it is stored.
        """
        manifest = self.share_files.named_in(manifest, self.shares)
        return manifest.replace(history=self._parts, history_start=self.start, round=self.stop)

    def read(self, rounds: Container[int]) -> Iterator[RoundRecord]:
        """Yields stored rounds. The next chunks are read and checked while the caller works.

        Args:
            rounds: The rounds that are wanted.
        """
        coming: collections.deque[Any] = collections.deque()

        def oldest() -> Iterator[RoundRecord]:
            chunk, content = coming.popleft()
            return (one for one in self.rounds_of(chunk, content.result()) if one.round in rounds)

        with concurrent.futures.ThreadPoolExecutor(1) as reader:
            for chunk in self._parts:
                if any(round in rounds for round in range(chunk.start, chunk.stop)):
                    coming.append((chunk, reader.submit(_content, self.store, chunk)))
                    # One round of a large model may fill the memory.
                    is_small = self.store.size_of(chunk.file) < 8 * _CHUNK_BYTES
                    if len(coming) > _CHUNKS_AHEAD * is_small:
                        yield from oldest()
            while coming:
                yield from oldest()

    def rounds_of(self, chunk: Chunk, content: bytes | None = None) -> list[RoundRecord]:
        """Reads a chunk. The last one read is kept, since a removal goes on to rewrite it.

        Args:
            chunk: The manifest's entry for the chunk.
            content: The file's bytes, if they have been read ahead.
        """
        if chunk not in self._last_read:
            content = _content(self.store, chunk) if content is None else content
            self._last_read.clear()
            self._last_read[chunk] = _records(content, jax.device_get(self.initial_fn()))
        return self._last_read[chunk]

    @property
    def nbytes(self) -> int:
        """The size of its files."""
        return sum(self.store.size_of(chunk.file) for chunk in self._parts)

    @property
    def shares_nbytes(self) -> int:
        """The size of the shares' files."""
        return self.share_files.size_of(self.shares or Shares())

    def draft(self) -> "Draft[StoredHistory]":
        """Starts the next history. Its files count only once a committed manifest names them."""
        return _StoredDraft(self)


class _StoredDraft(Draft[StoredHistory]):
    """Gathers rounds, and writes a chunk whenever it has enough. Untouched chunks are shared."""

    def __init__(self, base: StoredHistory) -> None:
        super().__init__(base)
        self._coming = collections.deque(base._parts)
        self._chunks: list[Chunk] = []
        # The end of the stored chunk that is being replaced, or else the bytes gathered.
        self._open_until = self._num_bytes = 0

    def put(self, record: RoundRecord) -> None:
        if 0 < self._open_until <= record.round:
            self._write()
        while self._coming and self._coming[0].start <= record.round:
            chunk = self._coming.popleft()
            if chunk.stop <= record.round:
                self._chunks.append(chunk)
            else:
                self._records = {one.round: one for one in self._base.rounds_of(chunk)}
                self._open_until = chunk.stop
        super().put(record)
        self._num_bytes += size_of(record)
        is_full = self._num_bytes >= _CHUNK_BYTES or len(self._records) >= _CHUNK_ROUNDS
        if is_full and not self._open_until:
            self._write()

    def _kept(self, shares: Shares) -> Shares:
        return self._base.share_files.computed(shares)

    def _flush(self) -> tuple[Chunk, ...]:
        self._write()
        return (*self._chunks, *self._coming)

    def _write(self) -> None:
        # NumPy's files have no bfloat16.
        wide = ("params", "stats", "opt_state")
        rounds = [
            trees.flatten(one._replace(**{key: trees.widen(getattr(one, key)) for key in wide}))
            for _, one in sorted(self._records.items())
        ]
        for _, alike in itertools.groupby(rounds, _layout):
            self._chunks.append(_write_chunk(self._base, list(alike)))
        self._records = {}
        self._open_until = 0
        self._num_bytes = 0


def _layout(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """What the rounds of a file must share. Tables grow as clients join."""
    return {name: name.startswith(_RAGGED) or np.shape(leaf) for name, leaf in leaves.items()}


def _write_chunk(history: StoredHistory, rounds: Sequence[Mapping[str, Any]]) -> Chunk:
    arrays: dict[str, Any] = {}
    for name in rounds[0]:
        values = [one[name] for one in rounds]
        if name.startswith(_RAGGED):
            arrays[name] = np.concatenate(values)
            arrays[f"ends/{name}"] = np.cumsum([len(value) for value in values])
        else:
            arrays[name] = np.stack(values)
    if "keep" in arrays:
        arrays["keep"] = np.packbits(arrays["keep"])
    start = rounds[0]["round"]
    stop = rounds[-1]["round"] + 1
    arrays = compact.pack(arrays) if history.is_compact else arrays
    file = history.store.write("history", f"{start:06}.npz", lambda path: np.savez(path, **arrays))
    return Chunk(file, start, stop)


def bytes_per_round(
    state: ServerState, cohort_size: int, history: str, is_compact: bool = False
) -> int:
    """Estimates the disk that one round takes. A `full` history of sparse tables takes less.

    Args:
        state: The training state.
        cohort_size: The clients in a round.
        history: `replay`, `full` or `none`.
        is_compact: Whether the arrays are rounded.
    """
    params, stats = (
        4 * sum(x.size for x in jax.tree.leaves(t)) for t in (state.params, state.stats)
    )
    per_client = 20 + (params if history == "full" else 0)
    both = round(2 * params * (compact.SHARE if is_compact else 1))
    return 0 if history == "none" else both + stats + cohort_size * per_client


def _content(store: Store, chunk: Chunk) -> bytes:
    remedy = (
        f"It holds the history of rounds {chunk.start + 1} to {chunk.stop}. Restore it from a "
        "copy, or use --method=retrain, which needs none."
    )
    return store.read(chunk.file, remedy)


def _records(content: bytes, initial: ServerState) -> list[RoundRecord]:
    arrays = files.npz_arrays(content)
    if "keep" in arrays:
        arrays["keep"] = np.unpackbits(arrays["keep"], count=arrays["ends/keep"][-1]).astype(bool)
    columns = {
        name: np.split(array, arrays[f"ends/{name}"][:-1]) if name.startswith(_RAGGED) else array
        for name, array in compact.unpack(arrays).items()
        if not name.startswith("ends/")
    }
    return [
        _record({name: np.asarray(column[index]) for name, column in columns.items()}, initial)
        for index in range(len(arrays["round"]))
    ]


def _record(leaves: Mapping[str, np.ndarray], initial: ServerState) -> RoundRecord:
    under = functools.partial(trees.under, leaves)
    shapes = {path: leaf.shape for path, leaf in trees.flatten(initial.params).items()}
    params = trees.fill(initial.params, leaves, "params")
    sums = under("totals/updates")
    totals = Totals(
        trees.map_named(lambda path, leaf: trees.grow(sums[path], leaf.shape), params),
        leaves["totals/weight"],
        {path: trees.grow(x, shapes[path]) for path, x in under("totals/row_counts").items()},
    )
    updates = None
    values = under("updates/values")
    if values:
        rows = under("updates/rows")
        for path in values.keys() - rows.keys():
            values[path] = trees.grow(values[path], (len(values[path]), *shapes[path]))
        updates = ClientUpdates(values, rows)
    stats = trees.fill(initial.stats, leaves, "stats")
    return RoundRecord(
        int(leaves["round"]),
        params,
        stats,
        totals,
        leaves["cohort"],
        leaves["sizes"],
        leaves["weights"],
        leaves["norms"],
        updates,
        leaves.get("keep"),
        float(leaves["work"]) if "work" in leaves else None,
        bool(leaves.get("estimated")),
        under("opt_state") or None,
    )
