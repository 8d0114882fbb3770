"""The flat arrays that hold a forest, and the decorators that compile kernels over them.

An array of zeros is a forest of empty trees.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fedjax_unlearn._internal import imports

numba = imports.optional("numba", "forest", "A forest")

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime nothing counts references, which costs more than a small node's work.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]

# Kinds of feature. A `BIT` is a `NUMBER` that holds only 0 and 1: it is faster, and splits alike.
BIT, NUMBER, CATEGORY = 0, 1, 2
# Where a split sends a missing number. `UNSEEN` means that none of its rows has one.
UNSEEN, LEFT, RIGHT = 0, 1, 2
# A missing value, as stored. Inputs hold no infinities, and unlike NaN this equals itself.
MISSING = np.inf
# The columns of `Trees.stats`: a candidate's feature, the rows that have its very value, and from
# `COUNTS` on, the rows of each class that it sends left.
FEATURE, TALLY, COUNTS = 0, 1, 2
NODE = np.dtype(
    [
        ("value", "f8"),  # Numbers up to this go left, or the category that equals it.
        ("above", "f8"),  # The lowest number that goes right. Predictions cut halfway.
        ("feature", "i4"),
        ("child", "i4"),  # The left child, with the right one after it; 0 in a leaf.
        ("missing", "i4"),
        ("num_above", "i4"),  # The rows that have the value `above`.
        ("key", "u8"),  # A hash of the seed, the tree and the path to here.
        ("depth", "i4"),
        ("block", "i4"),  # Where its candidates are cached; 0 if they are not.
        ("num_candidates", "i4"),
        ("start", "i4"),  # A leaf's rows are `members[start:stop]`.
        ("stop", "i4"),
    ],
    align=True,
)
# For each array of a tree, how much has ever been used, and the head of a list of freed parts.
USAGE = np.dtype(
    [(name, "i8") for name in ("nodes", "blocks", "members", "free_pair", "free_block")]
    + [("rebuilt_rows", "i8"), ("overflowed", "i8")]
)


def _compile(function: Function, **options: Any) -> Function:
    return cast(Function, numba.njit(function, **_OPTIONS, **options))


def inner(function: Function) -> Function:
    """A decorator that compiles a function which only kernels call.

    Args:
        function: Written in the subset of Python that Numba compiles, with no allocation.
    """
    return _compile(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """A decorator that compiles a short function into each kernel that calls it.

    Args:
        function: As for `inner`.
    """
    return _compile(function, no_cpython_wrapper=True, forceinline=True)


def entry(function: Function) -> Function:
    """A decorator for a kernel that Python calls. It releases the GIL, and is cached on disk.

    Args:
        function: As for `inner`.
    """
    # Numba sees a change only in the function's own file, but names its cache by this.
    function.__qualname__ += f"_{_VERSION}"
    try:
        return _compile(function, nogil=True, cache=True)
    except RuntimeError:  # No folder for the cache is writable.
        return _compile(function, nogil=True)


class RowArrays(NamedTuple):
    """The training rows, each in a slot.

    Attributes:
        bits: `[slots, words]` uint64, the `BIT` features.
        values: `[slots, others]` float64, the other features. A category is a hash of its value.
        labels: `[slots]` int32, positions among the sorted classes.
        keys: `[slots]` uint64, hashes of the rows' ids.
        alive: `[slots]`, whether a slot holds a row.
        kinds: `[features]` int32.
        places: `[features]` uint32, each feature's bit in `bits` or column in `values`.
    """

    bits: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    keys: np.ndarray
    alive: np.ndarray
    kinds: np.ndarray
    places: np.ndarray


class Trees(NamedTuple):
    """All trees, with a leading axis `[trees]` that `tree_at` takes away.

    Attributes:
        nodes: `[nodes]` of `NODE`. The root is first.
        counts: `[nodes, classes]` int32, the rows of each class in each node.
        members: `[members]` uint32, the slots of each leaf's rows.
        thresholds: `[blocks, candidates]` float64. Block 0 is scratch, for nodes without their own.
        stats: `[blocks, candidates, COUNTS + classes]` int32.
        usage: One record of `USAGE`.
    """

    nodes: np.ndarray
    counts: np.ndarray
    members: np.ndarray
    thresholds: np.ndarray
    stats: np.ndarray
    usage: np.ndarray


class Rules(NamedTuple):
    """The settings, as kernels take them. Only `min_cached_rows` has no effect on the trees."""

    key: np.uint64
    row_fraction: float
    max_depth: int
    random_depth: int
    max_features: int
    max_thresholds: int
    entropy: bool
    min_cached_rows: int


class Scratch(NamedTuple):
    """Working memory for one thread. It lasts for one call, so it keeps no deleted value.

    Attributes:
        batch: `[rows]` uint32, the rows that come or go.
        members: `[rows]` uint32, the rows of one node.
        spare: `[rows]` uint32, for reordering.
        column: `[rows]` float64, one feature of a node's rows.
        hashes: `[rows]` int32, a hash of each of those values.
        words: `[words, rows + 1]` uint64, a node's `BIT` features, and last which of them vary.
        order: `[features]` int32, a shuffle of the features.
        offsets: `[classes]` int64, for sorting by class.
        queue: `[nodes]` int32, nodes to visit.
        stack: `[depth, 3]` int64, nodes to update, each with its range of `batch`.
    """

    batch: np.ndarray
    members: np.ndarray
    spare: np.ndarray
    column: np.ndarray
    hashes: np.ndarray
    words: np.ndarray
    order: np.ndarray
    offsets: np.ndarray
    queue: np.ndarray
    stack: np.ndarray


@inlined
def tree_at(trees: Trees, index: int) -> Trees:
    """A view of one tree."""
    return Trees(
        trees.nodes[index],
        trees.counts[index],
        trees.members[index],
        trees.thresholds[index],
        trees.stats[index],
        trees.usage[index : index + 1],  # Numba cannot return a record in a tuple.
    )


@inlined
def value_of(rows: RowArrays, slot: int, feature: int) -> float:
    """One cell of the training rows."""
    place = rows.places[feature]
    if rows.kinds[feature] == BIT:
        return float((rows.bits[slot, place >> 6] >> np.uint64(place & 63)) & np.uint64(1))
    return rows.values[slot, place]


@inlined
def total(counts: np.ndarray) -> int:
    """The sum of a few counts."""
    result = 0
    for at in range(len(counts)):
        result += counts[at]
    return result


@inlined
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Fills the start of `target`. Assigning to a slice would allocate."""
    for at in range(len(source)):
        target[at] = source[at]
