"""How clients' examples reach the devices: all at once, or one cohort at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import placement
from fedjax_unlearn.federated.clients import Clients, Shards, padded_size
from fedjax_unlearn.federated.schedule import NOBODY

# A CPU's devices share one memory, and each holds a copy.
_MOST_RESIDENT_ON_CPU = 1 << 30
# Padding of up to so many bytes is cheaper than compiling the round for more sizes.
_MOST_PADDING = 1 << 24


class Shipment(NamedTuple):
    """One cohort's examples on the devices, as `Clients` in which a client's index is its slot.

    Attributes:
        cohort: `[slots]`, the index of each slot's client among all clients, or -1.
        clients: On the devices. Each device holds the inputs of the clients that it will train.
        rows: For each row of `clients`, its row among all examples, or -1.
    """

    cohort: np.ndarray
    clients: Clients
    rows: np.ndarray

    def spread(self, values: jax.Array, num_rows: int) -> np.ndarray:
        """Scatters values for the cohort's rows into an array for all rows, with zeros elsewhere.

        Args:
            values: One value for each row of `clients`.
            num_rows: The length of the result.
        """
        spread = np.zeros(num_rows, values.dtype)
        used = self.rows >= 0
        spread[self.rows[used]] = np.asarray(values)[used]
        return spread


class Feed:
    """Sends packed clients from the host to the devices. Streaming does not change any sum.

    Args:
        clients: A leaf of their inputs needs only `shape`, `dtype` and indexing by an array, so it
            may be a memory map.
        mesh: The devices.
        stream: Whether to send one cohort at a time. By default, if the mesh spans several hosts
            or the data would crowd a device.
    """

    def __init__(self, clients: Clients, mesh: Mesh, stream: bool | None = None) -> None:
        self.clients = clients
        self.mesh = mesh
        self._capacity = 0
        self._last: tuple[Any, Shipment] | None = None
        self._stream = _should_stream(clients, mesh) if stream is None else stream

    @functools.cached_property
    def resident(self) -> Clients | None:
        """All the clients on every device, or `None` if they are streamed."""
        return None if self._stream else placement.replicate(_rounded_up(self.clients), self.mesh)

    def deal(self, cohort: np.ndarray, width: int) -> np.ndarray:
        """`[devices, chunks, width]` slot numbers, as the compiled round will deal them.

        Args:
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
            width: Clients in a chunk.
        """
        sizes = np.where(cohort == NOBODY, 0, self.clients.sizes[cohort])
        return placement.deal(sizes, width, self.mesh.size)

    def send(self, cohort: np.ndarray, slots: np.ndarray, coarse: bool = False) -> Shipment:
        """Sends a cohort to the devices. A host reads only the rows of its own devices.

        Each new size of the buffers compiles the round again, so they only grow, with room to
        spare. The same cohort as last time is not sent again.

        Args:
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
            slots: From `deal`.
            coarse: Whether to pad to one of a few fixed sizes instead, so that other federations'
                cohorts share the compiled program.
        """
        order = cohort.tolist(), slots.tolist(), coarse
        if self._last is not None and self._last[0] == order:
            return self._last[1]
        source = self.clients
        sizes = np.where(cohort == NOBODY, 0, source.sizes[cohort])
        shares = [own[own != NOBODY] for own in slots.reshape(len(slots), -1)]
        needed = max(int(sizes[own].sum()) for own in shares)
        if needed >= self._capacity and not coarse:
            everyone = np.count_nonzero(sizes) == np.count_nonzero(source.sizes)
            self._capacity = padded_size(needed + 1 if everyone else 1 + needed * 5 // 4)
        capacity = _coarse_size(needed + 1, source) if coarse else self._capacity
        rows = np.full(len(shares) * capacity, -1)
        offsets = np.zeros_like(sizes)
        for device, own in enumerate(shares):
            start = device * capacity
            offsets[own] = start + np.cumsum(sizes[own]) - sizes[own]
            rows[start : start + sizes[own].sum()] = source.rows_of(cohort[own])

        def shard(leaf: Any) -> jax.Array:
            def read(index: Any) -> np.ndarray:
                own = rows[index[0]]
                block = np.zeros((len(own), *leaf.shape[1:]), leaf.dtype)
                block[: np.sum(own >= 0)] = leaf[own[own >= 0]]
                return block

            split = NamedSharding(self.mesh, PartitionSpec(placement.AXIS))
            return jax.make_array_from_callback((len(rows), *leaf.shape[1:]), split, read)

        inputs = jax.tree.map(shard, source.inputs)
        layout = Clients(None, source.labels[rows.clip(0)], offsets, sizes, source.hashes[cohort])
        clients = placement.replicate(layout, self.mesh)._replace(inputs=Shards(inputs))
        self._last = order, Shipment(cohort, clients, rows)
        return self._last[1]


def _row_bytes(clients: Clients) -> int:
    leaves = jax.tree.leaves(clients.inputs)
    return sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves)


def _rounded_up(clients: Clients) -> Clients:
    """The clients in memory, with their rows padded to a power of two if that takes little room."""
    clients, num_rows = clients.in_memory(), len(clients.labels)
    power = 1 << (num_rows - 1).bit_length()
    if (power - num_rows) * _row_bytes(clients) > _MOST_PADDING:
        return clients
    by_row = clients.inputs, clients.labels, clients.keep
    inputs, labels, keep = jax.tree.map(lambda leaf: trees.grow(leaf, [power]), by_row)
    return clients._replace(inputs=inputs, labels=labels, keep=keep)


def _coarse_size(needed: int, clients: Clients) -> int:
    """A power of four. Rows to spare are cheaper than a compile, up to a few megabytes."""
    spare = min(1024, 2**20 // max(_row_bytes(clients), 1))
    return 4 ** math.ceil((max(needed, spare) - 1).bit_length() / 2)


def _should_stream(clients: Clients, mesh: Mesh) -> bool:
    size = int(clients.sizes.sum()) * _row_bytes(clients)
    device = mesh.local_devices[0]
    if mesh.is_multi_process:
        return True
    if device.platform == "cpu":
        return size * mesh.size > _MOST_RESIDENT_ON_CPU
    return size > placement.memory_of(device) / 4
