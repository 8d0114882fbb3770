"""Shares on disk: one `.npz` file for each span, which is read when it is needed."""

import functools
import weakref

import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import files
from fedjax_unlearn.federated.shares import ByClient, Share, Shares, Span
from fedjax_unlearn.runs.storage.manifest import Chunk, Manifest
from fedjax_unlearn.runs.storage.store import Store


class ShareFiles:
    """Reads and writes a run's shares. A span that has not changed is not written again.

    Args:
        store: The run's folder.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored = weakref.WeakKeyDictionary[Span, Chunk]()
        self._read_fn = functools.lru_cache(maxsize=2)(self._read)

    def opened(self, manifest: Manifest) -> Shares | None:
        """The shares that a manifest names.

        Args:
            manifest: The run as it is stored.
        """
        spans = tuple(map(self._span, manifest.shares))
        return Shares(spans, frozenset(manifest.lacking_shares)) if spans else None

    def computed(self, shares: Shares) -> Shares:
        """Writes the spans that a removal has converted, one at a time.

        Args:
            shares: The shares of a new history.
        """
        spans = (
            self._span(self._write(span))
            if callable(span.content) and span not in self._stored
            else span
            for span in shares.spans
        )
        return Shares(tuple(spans), shares.lacking)

    def named_in(self, manifest: Manifest, shares: Shares | None) -> Manifest:
        """Writes any new spans, and gives a manifest that names these shares in place of its own.

        Args:
            manifest: The run as it is stored.
            shares: The shares, or `None` to have none.
        """
        shares = shares or Shares()
        for span in shares.spans:
            if span not in self._stored:
                self._stored[span] = self._write(span)
        chunks = tuple(self._stored[span] for span in shares.spans)
        return manifest.replace(shares=chunks, lacking_shares=sorted(shares.lacking))

    def size_of(self, shares: Shares) -> int:
        """The bytes that some shares take. Those on the disk are not read.

        Args:
            shares: The shares.
        """
        return sum(
            self._store.size_of(self._stored[span].file) if span in self._stored else span.nbytes
            for span in shares.spans
        )

    def _span(self, chunk: Chunk) -> Span:
        span = Span(chunk.start, chunk.stop, functools.partial(self._read_fn, chunk))
        self._stored[span] = chunk
        return span

    def _write(self, span: Span) -> Chunk:
        shares = span.shares
        means = np.array([own.mean for own in shares.values()])
        arrays = {
            "cohort": np.array(list(shares), np.uint64),
            "weights": np.array([own.weight for own in shares.values()]),
            # NumPy's files have no bfloat16.
            "means": means.view(np.uint16) if means.dtype == jnp.bfloat16 else means,
        }
        name = f"{span.start:06}.npz"
        file = self._store.write("shares", name, lambda path: np.savez(path, **arrays))  # type: ignore[arg-type]
        return Chunk(file, span.start, span.stop)

    def _read(self, chunk: Chunk) -> ByClient:
        remedy = (
            f"It holds the shares of rounds {chunk.start + 1} to {chunk.stop}. Restore it from a "
            "copy, or delete the shares by training another round with --nokeep_shares. "
            "--method=retrain needs none."
        )
        arrays = files.npz_arrays(self._store.read(chunk.file, remedy))
        cohort, weights, means = (arrays[name] for name in ("cohort", "weights", "means"))
        means = means.view(jnp.bfloat16) if means.dtype == np.uint16 else means
        rows = zip(cohort.tolist(), weights.tolist(), means, strict=True)
        return {client: Share(weight, mean) for client, weight, mean in rows}
