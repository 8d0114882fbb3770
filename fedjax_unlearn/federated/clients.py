"""Ragged clients as flat arrays with offsets, from which batches are gathered on the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.trees import PyTree

_COUNT_BLOCK = 256


class Shards(NamedTuple):
    """Inputs whose rows are split evenly over the devices, each of which reads only its own."""

    inputs: PyTree


class Clients(NamedTuple):
    """Every client's examples, packed into flat arrays. Client `i` has the `i`-th id in text order.

    Both axes end in padding: clients of size 0 and rows that belong to nobody.

    Attributes:
        inputs: `[rows, ...]` leaves.
        labels: `[rows]`.
        offsets: `[clients]`, each client's first row.
        sizes: `[clients]`, each client's number of examples.
        hashes: `[clients, 2]`, the 64-bit hash of each id as two `uint32`.
        keep: `[rows]`, whether each example may be trained on. `None` stands for all of them.

    Examples:
        >>> clients = pack_clients({"a": (np.zeros(1), np.zeros(1)), "b": (np.ones(2), np.ones(2))})
        >>> inputs, labels = clients.read(clients.rows_of(np.array([1])))
        >>> labels.tolist()
        [1.0, 1.0]
    """

    inputs: PyTree
    labels: Any
    offsets: Any
    sizes: Any
    hashes: Any
    keep: Any = None

    def take(self, rows: jax.Array) -> tuple[PyTree, jax.Array]:
        """Gathers inputs and labels on the device.

        Args:
            rows: `[n]` rows of the flat arrays.
        """
        labels = self.labels.at[rows].get(mode="clip")
        if isinstance(self.inputs, Shards):
            return jax.tree.map(lambda x: x[rows % len(x)], self.inputs.inputs), labels
        return jax.tree.map(lambda x: x.at[rows].get(mode="clip"), self.inputs), labels

    def read(self, rows: np.ndarray) -> tuple[PyTree, np.ndarray]:
        """Gathers inputs and labels on the host, where they may be on disk.

        Args:
            rows: `[n]` rows of the flat arrays.
        """
        return jax.tree.map(lambda x: x[rows], (self.inputs, self.labels))

    def rows_of(self, cohort: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
        """The rows of some clients, one client after another, on the host.

        Args:
            cohort: `[n]` indices of clients.
            sizes: `[n]`, how many of each client's first rows to give. By default, all.
        """
        offsets = np.asarray(self.offsets)[cohort]
        sizes = np.asarray(self.sizes)[cohort] if sizes is None else sizes
        return np.repeat(offsets - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())

    def in_memory(self) -> "Clients":
        """The same clients, with any memory-mapped inputs read into padded arrays."""
        rows = np.arange(len(self.labels)).clip(max=max(int(self.sizes.sum()) - 1, 0))
        return self._replace(inputs=jax.tree.map(lambda x: x[rows], self.inputs))

    def num_kept(self, chunk: jax.Array) -> jax.Array:
        """`[width]`, how many examples each client may train on.

        Args:
            chunk: `[width]` indices of clients. An index of -1 counts 0.
        """
        sizes = jnp.where(chunk < 0, 0, self.sizes[chunk])
        if self.keep is None:
            return sizes

        def add_block(index: jax.Array, counts: jax.Array) -> jax.Array:
            positions = index * _COUNT_BLOCK + jnp.arange(_COUNT_BLOCK)[None]
            bits = self.keep.at[self.offsets[chunk][:, None] + positions].get(mode="clip")
            return counts + jnp.sum(bits & (positions < sizes[:, None]), 1, counts.dtype)

        num_blocks = -(-sizes.max() // _COUNT_BLOCK)
        return jax.lax.fori_loop(0, num_blocks, add_block, jnp.zeros_like(sizes))


def pack_clients(examples: Mapping[Any, tuple[PyTree, Any]]) -> Clients:
    """Packs clients into host arrays. For a bare `fed_avg` round, `jax.device_put` them once.

    The result depends on the ids as text and on the examples, not on the mapping's order.

    Args:
        examples: `{id: (inputs, labels)}`, with `[n, ...]` leaves.

    Examples:
        >>> clients = pack_clients({"b": (np.ones((3, 2)), np.ones(3)),
        ...                         "a": (np.ones((1, 2)), np.ones(1))})
        >>> clients.sizes[:2].tolist(), clients.offsets[:2].tolist()
        ([1, 3], [0, 1])
    """
    if not examples:
        raise ValueError("There are no clients to pack.")
    ids = sorted(examples, key=str)
    if len(set(map(str, ids))) < len(ids):
        raise ValueError("Two clients' ids are the same as text, such as 7 and '7'.")
    for name in ids:
        lengths = {len(leaf) for leaf in jax.tree.leaves(examples[name])}
        if len(lengths) != 1:
            raise ValueError(f"Client '{name}' has arrays of lengths {sorted(lengths)}.")

    sizes = np.array([len(examples[name][1]) for name in ids], np.int32)
    inputs, labels = jax.tree.map(lambda *parts: _join(parts), *(examples[name] for name in ids))
    return lay_out(ids, sizes, inputs, labels[: sizes.sum()])


def lay_out(ids: Sequence[Any], sizes: np.ndarray, inputs: PyTree, labels: np.ndarray) -> Clients:
    """Packs examples that are already concatenated, client by client.

    Args:
        ids: The clients' ids, in text order.
        sizes: `[clients]`, their numbers of examples.
        inputs: `[rows, ...]` leaves. They are neither copied nor padded.
        labels: `[rows]`.
    """
    hashes = np.array([hashing.hash_of(name) for name in ids], "<u8").view("<u4").reshape(-1, 2)
    sizes = sizes.astype(np.int32)
    offsets = np.cumsum(sizes, dtype=np.int32) - sizes
    return Clients(inputs, *(_join([array]) for array in (labels, offsets, sizes, hashes)))


def padded_size(size: int) -> int:
    """Rounds a length up, so that a few clients more or fewer seldom mean another compile.

    Args:
        size: The length.

    Examples:
        >>> [padded_size(n) for n in (3, 100, 60_000)]
        [4, 128, 61440]
    """
    power = 1 << max(size - 1, 0).bit_length()
    step = power if power <= 4096 else power // 16
    return max(-(-size // step), 1) * step


def _join(parts: Sequence[Any]) -> np.ndarray:
    """Concatenates arrays and pads the result with zeros."""
    size = sum(len(part) for part in parts)
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{part.dtype for part in parts}))
    joined = np.zeros((padded_size(size), *parts[0].shape[1:]), dtype)
    np.concatenate(parts, out=joined[:size])
    return joined
