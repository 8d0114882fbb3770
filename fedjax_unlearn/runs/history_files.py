"""History on disk: `.npz` chunks of rounds, of which only a few are in memory at a time."""

import collections
import concurrent.futures
import functools
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from fedjax_unlearn import npz, trees
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.runs import checkpoints
from fedjax_unlearn.runs.manifest import Chunk
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.unlearning.records import ClientUpdates, RoundRecord

# A removal rewrites each chunk in which a leaver trained, so small ones save it work.
_CHUNK_BYTES = 2 << 20
_CHUNKS_AHEAD = 4
_CHUNK_ROUNDS = 256
# These have one entry per client, or per touched row, and so differ in length between rounds.
_RAGGED = ("cohort", "sizes", "weights", "norms", "keep", "updates/")


class HistoryWriter:
    """Gathers rounds, and writes a chunk whenever it has enough."""

    def __init__(self, store: Store, chunks: Iterable[Chunk] = ()) -> None:
        self._store, self._chunks = store, list(chunks)
        self._records: list[RoundRecord] = []
        self._num_bytes = 0

    def append(self, record: RoundRecord) -> None:
        """Adds the next round."""
        self._records.append(record)
        self._num_bytes += sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(record))
        if self._num_bytes >= _CHUNK_BYTES or len(self._records) >= _CHUNK_ROUNDS:
            self.flush()

    def flush(self) -> tuple[Chunk, ...]:
        """Writes what is left, and returns all the chunks."""
        if self._records:
            self._chunks.append(write_chunk(self._store, self._records))
            self._records, self._num_bytes = [], 0
        return tuple(self._chunks)


def write_chunk(store: Store, records: Sequence[RoundRecord]) -> Chunk:
    """Writes consecutive rounds as one file."""
    # NumPy's files have no bfloat16.
    rounds = [
        trees.flatten(one._replace(params=trees.widen(one.params), stats=trees.widen(one.stats)))
        for one in records
    ]
    arrays = {}
    for name in rounds[0]:
        values = [one[name] for one in rounds]
        if name.startswith(_RAGGED):
            arrays[name] = np.concatenate(values)
            arrays[f"ends/{name}"] = np.cumsum([len(value) for value in values])
        else:
            arrays[name] = np.stack(values)
    if "keep" in arrays:
        arrays["keep"] = np.packbits(arrays["keep"])
    start, stop = records[0].round, records[-1].round + 1
    file = store.write(
        "history", f"{start:06}.npz", lambda path: np.savez(path, allow_pickle=False, **arrays)
    )
    return Chunk(file, start, stop)


def read_chunks(
    store: Store, chunks: Iterable[Chunk], initial: ServerState
) -> Iterator[list[RoundRecord]]:
    """Reads each chunk's rounds, with tables grown to the size that they have in `initial`.

    The next few chunks are read and checked while the caller works on one.
    """
    initial = jax.device_get(initial)
    coming: collections.deque[concurrent.futures.Future[bytes]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        for chunk in chunks:
            coming.append(reader.submit(_content, store, chunk))
            # One round of a large model may fill the memory.
            if len(coming) > (_CHUNKS_AHEAD if store.size_of(chunk.file) < 8 * _CHUNK_BYTES else 0):
                yield _records(coming.popleft().result(), initial)
        while coming:
            yield _records(coming.popleft().result(), initial)


def bytes_per_round(state: ServerState, cohort_size: int, history: str) -> int:
    """About how much disk one round takes. For `full`, touched rows of tables are fewer."""
    params, stats = (
        4 * sum(x.size for x in jax.tree.leaves(t)) for t in (state.params, state.stats)
    )
    per_client = 20 + (params if history == "full" else 0)
    return 0 if history == "none" else 2 * params + stats + cohort_size * per_client


def _content(store: Store, chunk: Chunk) -> bytes:
    remedy = (
        f"It holds the history of rounds {chunk.start + 1} to {chunk.stop}. Restore it from a "
        "copy, or use --method=retrain, which needs none."
    )
    return store.read(chunk.file, remedy)


def _records(content: bytes, initial: ServerState) -> list[RoundRecord]:
    arrays = {}
    with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
        assert archive.zip is not None
        for name in archive.files:
            found = npz.view(content, archive.zip.getinfo(f"{name}.npy"))
            arrays[name] = archive[name] if found is None else found
    if "keep" in arrays:
        arrays["keep"] = np.unpackbits(arrays["keep"], count=arrays["ends/keep"][-1]).astype(bool)
    columns = {
        name: np.split(array, arrays[f"ends/{name}"][:-1]) if name.startswith(_RAGGED) else array
        for name, array in arrays.items()
        if not name.startswith("ends/")
    }
    return [
        _record({name: np.asarray(column[index]) for name, column in columns.items()}, initial)
        for index in range(len(arrays["round"]))
    ]


def _record(leaves: Mapping[str, np.ndarray], initial: ServerState) -> RoundRecord:
    under = functools.partial(trees.under, leaves)
    shapes = {path: leaf.shape for path, leaf in trees.flatten(initial.params).items()}
    params = checkpoints.fill(initial.params, leaves, "params")
    sums = under("totals/updates")
    totals = Totals(
        trees.map_named(lambda path, leaf: trees.grow(sums[path], leaf.shape), params),
        leaves["totals/weight"],
        {path: trees.grow(x, shapes[path]) for path, x in under("totals/row_counts").items()},
    )
    updates = None
    if values := under("updates/values"):
        rows = under("updates/rows")
        for path in values.keys() - rows.keys():
            values[path] = trees.grow(values[path], (len(values[path]), *shapes[path]))
        updates = ClientUpdates(values, rows)
    stats = checkpoints.fill(initial.stats, leaves, "stats")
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
    )
