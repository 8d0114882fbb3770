"""Fetches results from the devices a block of rounds at a time, so that the devices stay busy.

JAX returns from a call before the devices have finished it. The host waits only when it reads a
result. So it dispatches a whole block of rounds, and only then reads the block before.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import placement

MOST_ROUNDS = 64
"""The most rounds in a block."""
# A block's results take at most so many bytes on a CPU, and this share of an accelerator's memory.
_CPU_BYTES, _SHARE_OF_MEMORY = 2**25, 1 / 16
# A block is this many times as long as the one before, so that the first rounds are seen early.
_GROWTH = 4

_Context = TypeVar("_Context")


def block_bytes() -> int:
    """The most bytes that the results of one block may take."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _CPU_BYTES
    return int(_SHARE_OF_MEMORY * placement.memory_of(device))


def fetch(arrays: PyTree) -> PyTree:
    """Waits for the devices, once, and copies arrays to the host.

    Args:
        arrays: A pytree.
    """
    return jax.device_get(arrays)


class Backlog(Generic[_Context]):
    """Results that the host has not yet read, in order.

    A block's length follows from sizes and never from the clock, so all hosts dispatch alike.

    Args:
        most: The most results in a block. With 1, each result is read at once.
        first: The results in the first block; `most` by default.

    Examples:
        >>> backlog = Backlog(most=2)
        >>> [[name for _, name in backlog.put(jax.numpy.ones(1), name)] for name in "abcde"]
        [[], [], [], ['a', 'b'], []]
        >>> [name for _, name in backlog.drain()]
        ['c', 'd', 'e']
    """

    def __init__(self, most: int = MOST_ROUNDS, first: int | None = None) -> None:
        self._most = most
        self._length = min(first or most, most)
        self._bytes = 0
        self._full: list[tuple[PyTree, _Context]] = []
        self._open: list[tuple[PyTree, _Context]] = []

    def put(
        self, arrays: PyTree, context: _Context, held: int = 0
    ) -> list[tuple[PyTree, _Context]]:
        """Adds a result, and returns any results that are now due, with their arrays on the host.

        Args:
            arrays: A pytree, which the devices may still be computing.
            context: What the caller needs beside the arrays.
            held: The bytes that the context holds.
        """
        self._open.append((arrays, context))
        self._bytes += held + sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(arrays))
        if self._most == 1:
            return self.drain()
        if len(self._open) < self._length and self._bytes < block_bytes():
            return []
        due, self._full, self._open = self._full, self._open, []
        self._length, self._bytes = min(_GROWTH * self._length, self._most), 0
        return _on_host(due)

    def drain(self) -> list[tuple[PyTree, _Context]]:
        """Returns all the results that are left."""
        due, self._full, self._open, self._bytes = self._full + self._open, [], [], 0
        return _on_host(due)

    def through(self, results: Iterable[tuple[Any, ...]]) -> Iterator[tuple[PyTree, _Context]]:
        """Yields all of some results, and computes up to two blocks ahead of the caller.

        Args:
            results: The arguments of `put` for each result.
        """
        for result in results:
            yield from self.put(*result)
        yield from self.drain()


def _on_host(results: list[tuple[PyTree, _Context]]) -> list[tuple[PyTree, _Context]]:
    arrays = [own for own, _ in results]
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)):
        arrays = fetch(arrays)
    return list(zip(arrays, (context for _, context in results), strict=True))
