"""Grows a subtree from its rows, and manages a tree's memory. Whatever is freed is wiped."""

from typing import Any

import numpy as np

from fedjax_unlearn.forest.kernels import candidates, draws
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
    inlined,
    inner,
    total,
)


@inlined
def walk(nodes: np.ndarray, at: int, queue: np.ndarray) -> int:
    """Lists a subtree's nodes level by level, and returns how many they are.

    Args:
        nodes: One tree's `NODE` records.
        at: The root of the subtree.
        queue: Receives the nodes' indices.
    """
    queue[0], done, size = at, 0, 1
    while done < size:
        child = nodes[queue[done]].child
        done += 1
        if child:
            queue[size], queue[size + 1] = child, child + 1
            size += 2
    return size


@inlined
def _add_children(tree: Trees, at: int) -> bool:
    """Gives a node two empty leaves, unless the tree has no room."""
    usage, node = tree.usage[0], tree.nodes[at]
    if usage.free_pair:
        node.child = usage.free_pair
        usage.free_pair = tree.nodes[node.child].start
    elif usage.nodes + 3 <= len(tree.nodes):
        node.child = usage.nodes + 1
        usage.nodes += 2
    else:
        usage.overflowed = 1
        return False
    for side in range(2):
        child = tree.nodes[node.child + side]
        child.key, child.depth = draws.child_key(node.key, side), node.depth + 1
    return True


@inlined
def add_block(tree: Trees, rules: Rules, at: int) -> None:
    """Gives a node a block of its own, if it lacks one and is large enough to deserve one."""
    usage, node = tree.usage[0], tree.nodes[at]
    if node.block or total(tree.counts[at]) < rules.min_cached_rows:
        return
    if usage.free_block:
        node.block = usage.free_block
        usage.free_block = tree.stats[node.block, 0, 0]
    elif usage.blocks + 2 <= len(tree.stats):
        usage.blocks += 1
        node.block = usage.blocks
    else:
        usage.overflowed = 1


@inlined
def wipe_block(tree: Trees, block: int, num_candidates: int) -> None:
    """Zeroes the first candidates of a block."""
    tree.thresholds[block, :num_candidates] = 0.0
    tree.stats[block, :num_candidates] = 0


@inner
def _prune(tree: Trees, at: int, queue: np.ndarray) -> None:
    """Makes node `at` a leaf without members. It keeps its key, depth and counts."""
    usage = tree.usage[0]
    # Children come first, because a free pair's `start` links it to the next.
    for index in range(walk(tree.nodes, at, queue) - 1, -1, -1):
        node = tree.nodes[queue[index]]
        if node.child:
            tree.nodes[node.child].start, usage.free_pair = usage.free_pair, node.child
        else:
            tree.members[node.start : node.stop] = 0
        if node.block:
            wipe_block(tree, node.block, node.num_candidates)
            tree.stats[node.block, 0, 0], usage.free_block = usage.free_block, node.block
        node.value = node.above = 0.0
        node.feature = node.child = node.missing = node.num_above = 0
        node.block = node.num_candidates = node.start = node.stop = 0
        if index:
            node.key, node.depth = 0, 0
            tree.counts[queue[index], :] = 0


@inner
def _store_members(tree: Trees, scratch: Scratch, at: int, members: np.ndarray) -> bool:
    """Stores the members of an empty leaf, unless the tree has no room."""
    usage = tree.usage[0]
    if usage.members + len(members) > len(tree.members):
        used = 0
        for index in range(walk(tree.nodes, 0, scratch.queue)):
            leaf = tree.nodes[scratch.queue[index]]
            if not leaf.child:
                copy(tree.members[leaf.start : leaf.stop], scratch.spare[used:])
                leaf.start, leaf.stop = used, used + leaf.stop - leaf.start
                used = leaf.stop
        copy(scratch.spare[:used], tree.members)
        tree.members[used:] = 0
        usage.members = used
    if usage.members + len(members) > len(tree.members):
        usage.overflowed = 1
        return False
    node = tree.nodes[at]
    node.start, node.stop = usage.members, usage.members + len(members)
    copy(members, tree.members[node.start :])
    usage.members = node.stop
    return True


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
    """Picks the rows that belong to one tree, and returns how many they are.

    Args:
        rows: The training rows.
        rules: The forest's settings.
        index: The tree's position in the forest.
        slots: The rows to pick from.
        share: Receives the slots that were picked.
    """
    size = 0
    for at in range(len(slots)):
        if rules.row_fraction == 1 or draws.is_member(rules, index, rows.keys[slots[at]]):
            share[size] = slots[at]
            size += 1
    return size


@inner
def sort_by_class(rows: RowArrays, scratch: Scratch, counts: np.ndarray, size: int) -> None:
    """Moves slots from `scratch.spare` to `scratch.members`, sorted by class.

    Args:
        rows: The training rows.
        scratch: This thread's working memory.
        counts: `[classes]`, how many of the slots have each class.
        size: How many slots there are.
    """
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
    """Puts the rows that go left first, and returns their number. Each side keeps its order.

    Args:
        rows: The training rows.
        node: The record that holds the split.
        members: The slots, which are reordered in place.
        spare: Working memory of at least the same length.
    """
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
    """Puts the marked members first, in order, and returns how many they are.

    Args:
        members: Slots, which are reordered in place.
        spare: 1 for each member that goes first, and otherwise 0. It is overwritten.
    """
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
    """Stacks each child that has rows, and returns the new height of the stack.

    Args:
        stack: `[height, 3]`: nodes to visit, each with the start and the stop of its rows.
        pending: The height of the stack.
        child: The left child. The right child follows it.
        start: Where the left child's rows start.
        middle: Where the right child's rows start.
        stop: Where the right child's rows end.
    """
    if middle < stop:
        stack[pending, 0], stack[pending, 1], stack[pending, 2] = child + 1, middle, stop
        pending += 1
    if start < middle:
        stack[pending, 0], stack[pending, 1], stack[pending, 2] = child, start, middle
        pending += 1
    return pending


@inner
def find_above(rows: RowArrays, node: Any, members: np.ndarray) -> None:
    """Notes the lowest value above a node's threshold, and how many rows have that value.

    Args:
        rows: The training rows.
        node: The record whose `above` and `num_above` are set.
        members: The slots of at least the rows that go right.
    """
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
    """Hands a leaf's rows to two new children. Returns false if the tree has no room.

    Args:
        rows: The training rows.
        tree: One tree, from `tree_at`.
        spare: Working memory, as long as the leaf's rows.
        at: The leaf, whose record already holds the split.
    """
    node = tree.nodes[at]
    if not _add_children(tree, at):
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
    """Replaces a subtree with one that is grown afresh.

    Args:
        rows: The training rows.
        tree: One tree, from `tree_at`.
        rules: The forest's settings.
        scratch: Its `members` must hold the subtree's rows, sorted by class.
        root: The root of the subtree, whose counts must be up to date.
    """
    size = total(tree.counts[root])
    tree.usage[0].rebuilt_rows += size
    _prune(tree, root, scratch.queue)
    if not _store_members(tree, scratch, root, scratch.members[:size]):
        return
    scratch.queue[0], pending = root, 1
    while pending and not tree.usage[0].overflowed:
        pending -= 1
        at = int(np.int64(scratch.queue[pending]))
        if not may_split(tree, rules, at):
            continue
        node = tree.nodes[at]
        add_block(tree, rules, at)
        candidates.scan(rows, tree, rules, scratch, at, tree.members[node.start : node.stop])
        feature, node.value, node.missing = candidates.best_split(rows.kinds, tree, rules, at)
        node.feature = max(feature, 0)
        if feature >= 0 and split(rows, tree, scratch.spare, at):
            scratch.queue[pending], scratch.queue[pending + 1] = node.child + 1, node.child
            pending += 2
