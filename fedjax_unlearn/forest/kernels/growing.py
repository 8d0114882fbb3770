"""Grows a subtree from its rows."""

from typing import Any

import numpy as np

from fedjax_unlearn.forest.kernels import candidates, draws, pools
from fedjax_unlearn.forest.kernels.compiling import inlined, inner
from fedjax_unlearn.forest.kernels.layout import (
    BIT,
    CATEGORY,
    LEFT,
    MISSING,
    NUMBER,
    RowArrays,
    Rules,
    Scratch,
    Trees,
    copy,
    total,
)


@inlined
def may_split(tree: Trees, rules: Rules, at: int) -> bool:
    """Whether a node is above the greatest depth and has rows of several classes."""
    counts, num_classes = tree.counts[at], 0
    for label in range(len(counts)):
        num_classes += counts[label] > 0
    return num_classes > 1 and tree.nodes[at].depth < rules.max_depth


@inner
def share_of(
    rows: RowArrays, rules: Rules, index: int, slots: np.ndarray, share: np.ndarray
) -> int:
    """Lists those of `slots` that belong to tree `index`, and returns how many they are."""
    size = 0
    for at in range(len(slots)):
        if rules.row_fraction == 1 or draws.is_member(rules, index, rows.keys[slots[at]]):
            share[size] = slots[at]
            size += 1
    return size


@inner
def sort_by_class(rows: RowArrays, scratch: Scratch, counts: np.ndarray, size: int) -> None:
    """Moves the first rows of `scratch.spare`, which have these counts, to `scratch.members`."""
    start = 0
    for label in range(len(counts)):
        scratch.offsets[label] = start
        start += counts[label]
    for at in range(size):
        slot = scratch.spare[at]
        label = rows.labels[slot]
        scratch.members[scratch.offsets[label]] = slot
        scratch.offsets[label] += 1


@inner
def partition(rows: RowArrays, node: Any, members: np.ndarray, spare: np.ndarray) -> int:
    """Puts the rows that go left first, and returns their number. Each side keeps its order."""
    kind, place = rows.kinds[node.feature], rows.places[node.feature]
    value, gaps_left = node.value, node.missing == LEFT
    # Deciding first keeps slow loads from waiting on stores whose place is not yet known.
    for at in range(len(members)):
        slot = members[at]
        if kind == BIT:
            left = (rows.bits[slot, place >> 6] >> np.uint64(place & 63)) & np.uint64(1) == 0
        elif kind == CATEGORY:
            left = rows.values[slot, place] == value
        else:
            cell = rows.values[slot, place]
            left = (cell <= value) | (gaps_left & (cell == MISSING))
        spare[at] = left
    return separate(members, spare)


@inlined
def separate(members: np.ndarray, spare: np.ndarray) -> int:
    """Puts first the members that `spare` marks with 1, in order, and returns how many they are."""
    num_left = num_right = np.uint64(0)
    for at in range(len(members)):
        slot, step = members[at], np.uint64(spare[at])
        # Writing to both sides costs less than a branch that cannot be predicted.
        members[num_left] = spare[num_right] = slot
        num_left += step
        num_right += np.uint64(1) - step
    copy(spare[:num_right], members[num_left:])
    return int(np.int64(num_left))


@inlined
def push_children(
    stack: np.ndarray, pending: int, child: int, start: int, middle: int, stop: int
) -> int:
    """Stacks each child that has a range of rows, and returns the new height of the stack."""
    if middle < stop:
        stack[pending, 0], stack[pending, 1], stack[pending, 2] = child + 1, middle, stop
        pending += 1
    if start < middle:
        stack[pending, 0], stack[pending, 1], stack[pending, 2] = child, start, middle
        pending += 1
    return pending


@inner
def find_above(rows: RowArrays, node: Any, members: np.ndarray) -> None:
    """Notes the lowest number above a node's threshold, and how many of these rows have it."""
    kind, place = rows.kinds[node.feature], rows.places[node.feature]
    above, num_above = 1.0 if kind == BIT else MISSING, 0
    if kind == NUMBER:
        for at in range(len(members)):
            cell = rows.values[members[at], place]
            if cell <= above and cell > node.value:
                above, num_above = cell, 1 + (num_above if cell == above else 0)
    node.above, node.num_above = above, num_above


@inner
def split(rows: RowArrays, tree: Trees, spare: np.ndarray, at: int) -> bool:
    """Hands a leaf's rows to two new children, by the split that it holds, if there is room."""
    node = tree.nodes[at]
    if not pools.add_children(tree, at):
        return False
    members = tree.members[node.start : node.stop]
    num_left = partition(rows, node, members, spare)
    find_above(rows, node, members[num_left:])
    left, right = tree.nodes[node.child], tree.nodes[node.child + 1]
    left.start, right.stop = node.start, node.stop
    left.stop = right.start = node.start + num_left
    start = 0
    for label in range(tree.counts.shape[1]):
        # The left side is still sorted by class, so bisection finds where each class ends.
        low, high = start, min(num_left, start + tree.counts[at, label])
        while low < high:
            middle = (low + high) >> 1
            if rows.labels[members[middle]] > label:
                high = middle
            else:
                low = middle + 1
        tree.counts[node.child, label] = low - start
        tree.counts[node.child + 1, label] = tree.counts[at, label] - (low - start)
        start = low
    return True


@inner
def regrow(rows: RowArrays, tree: Trees, rules: Rules, scratch: Scratch, root: int) -> None:
    """Replaces a subtree with the one that the rows in `scratch.members` give."""
    size = total(tree.counts[root])
    tree.usage[0].rebuilt_rows += size
    pools.prune(tree, root, scratch.queue)
    if not pools.store_members(tree, scratch, root, scratch.members[:size]):
        return
    scratch.queue[0], pending = root, 1
    while pending and not tree.usage[0].overflowed:
        pending -= 1
        at = int(np.int64(scratch.queue[pending]))
        if not may_split(tree, rules, at):
            continue
        node = tree.nodes[at]
        pools.add_block(tree, rules, at)
        candidates.scan(rows, tree, rules, scratch, at, tree.members[node.start : node.stop])
        feature, node.value, node.missing = candidates.best_split(rows.kinds, tree, rules, at)
        node.feature = max(feature, 0)
        if feature >= 0 and split(rows, tree, scratch.spare, at):
            scratch.queue[pending], scratch.queue[pending + 1] = node.child + 1, node.child
            pending += 2
