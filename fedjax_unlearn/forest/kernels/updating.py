"""The kernels that change trees: deleting or adding a batch of rows, and restoring saved splits.

Fitting is adding every row to empty trees. A batch goes down each tree once. A node updates its
cached counts and picks its best split again. Only if the split changes is the subtree rebuilt, and
then the batch goes no further.
"""

from typing import Any

import numpy as np

from fedjax_unlearn.forest.kernels import candidates, draws, growing
from fedjax_unlearn.forest.kernels.layout import (
    BIT,
    CATEGORY,
    COUNTS,
    FEATURE,
    MISSING,
    NUMBER,
    TALLY,
    RowArrays,
    Rules,
    Scratch,
    Trees,
    copy,
    entry,
    inlined,
    inner,
    total,
    tree_at,
    value_of,
)

# Counting a row into a block costs about as much as scanning this many rows afresh.
_SCAN_ADVANTAGE = 4
# A leaf has feature -1.
SPLIT = np.dtype([("feature", "<i4"), ("missing", "<i4"), ("value", "<f8")])


@entry
def update(
    rows: RowArrays,
    trees: Trees,
    rules: Rules,
    scratch: Scratch,
    indices: np.ndarray,
    slots: np.ndarray,
    sign: int,
) -> None:
    """Adds rows to some trees, or deletes rows from them.

    A tree that runs out of room is marked `overflowed`, and must be emptied and fitted again.

    Args:
        rows: The training rows, whose `alive` must already say what holds afterwards.
        trees: The forest.
        rules: The forest's settings.
        scratch: This thread's working memory.
        indices: The trees to update.
        slots: The rows that come or go.
        sign: 1 to add, and -1 to delete.
    """
    stack = scratch.stack
    for index in indices:
        size = growing.share_of(rows, rules, index, slots, scratch.batch)
        if size == 0:
            continue
        tree = tree_at(trees, index)
        tree.nodes[0].key = draws.root_key(rules, index)
        stack[0, 0], stack[0, 1], stack[0, 2] = 0, 0, size
        pending = 1
        while pending and not tree.usage[0].overflowed:
            pending -= 1
            at, start, stop = stack[pending, 0], stack[pending, 1], stack[pending, 2]
            node, batch = tree.nodes[at], scratch.batch[start:stop]
            for one in range(len(batch)):
                tree.counts[at, rows.labels[batch[one]]] += sign
            if sign < 0 and not node.child:
                _remove_members(rows, tree.members, node, batch)
            elif not _keeps_split(rows, tree, rules, scratch, at, batch, sign):
                growing.regrow(rows, tree, rules, scratch, at)
            else:
                middle = start + growing.partition(rows, node, batch, scratch.spare)
                pending = growing.push_children(stack, pending, node.child, start, middle, stop)
        growing.wipe_block(tree, 0, tree.thresholds.shape[1])


@inlined
def _remove_members(rows: RowArrays, members: np.ndarray, leaf: Any, batch: np.ndarray) -> None:
    """Takes deleted rows out of a leaf, which fewer rows can never make a split."""
    own = members[leaf.start : leaf.stop]
    if len(batch) == 1:
        position = 0
        for at in range(len(own)):
            position += at if own[at] == batch[0] else 0
        own[position] = own[-1]
    else:
        kept = 0
        for at in range(len(own)):
            own[kept] = own[at]
            kept += rows.alive[own[at]]
    own[len(own) - len(batch) :] = 0
    leaf.stop -= len(batch)


@inlined
def _keeps_split(
    rows: RowArrays,
    tree: Trees,
    rules: Rules,
    scratch: Scratch,
    at: int,
    batch: np.ndarray,
    sign: int,
) -> bool:
    """Updates a node. If its split must change, this leaves its rows in `scratch.members`."""
    node, size = tree.nodes[at], total(tree.counts[at])
    splits = node.child != 0 and growing.may_split(tree, rules, at)
    cached = (
        splits
        and node.block != 0
        and _SCAN_ADVANTAGE * len(batch) <= size
        and not (sign > 0 and _brings_candidates(rows, tree, rules, scratch.order, at, batch))
        and _recount(rows, tree, at, batch, sign)
    )
    if not cached:
        _gather(rows, tree, scratch, at, batch[: len(batch) if sign > 0 else 0])
        if not splits:
            return False
        growing.add_block(tree, rules, at)
        candidates.scan(rows, tree, rules, scratch, at, scratch.members[:size])
        growing.find_above(rows, node, scratch.members[:size])
    feature, value, missing = candidates.best_split(rows.kinds, tree, rules, at)
    if feature == node.feature and value == node.value and missing == node.missing:
        return True
    if cached:
        _gather(rows, tree, scratch, at, batch[: len(batch) if sign > 0 else 0])
    return False


@inner
def _gather(rows: RowArrays, tree: Trees, scratch: Scratch, at: int, added: np.ndarray) -> None:
    """Puts a node's rows in `scratch.members`, though its leaves are not yet updated."""
    copy(added, scratch.spare)
    size = len(added)
    for index in range(growing.walk(tree.nodes, at, scratch.queue)):
        leaf = tree.nodes[scratch.queue[index]]
        if not leaf.child:
            own = tree.members[leaf.start : leaf.stop]
            for one in range(len(own)):
                if rows.alive[own[one]]:
                    scratch.spare[size] = own[one]
                    size += 1
    growing.sort_by_class(rows, scratch, tree.counts[at], size)


@inner
def _recount(rows: RowArrays, tree: Trees, at: int, batch: np.ndarray, sign: int) -> bool:
    """Counts a batch into a node's cache. Returns false if only a new scan can make it right."""
    node, size = tree.nodes[at], total(tree.counts[at])
    thresholds, stats = tree.thresholds[node.block], tree.stats[node.block]
    for one in range(node.num_candidates):
        feature, threshold = stats[one, FEATURE], thresholds[one]
        ordered = (rows.kinds[feature] != CATEGORY) & (threshold != MISSING)
        for row in range(len(batch)):
            cell = value_of(rows, batch[row], feature)
            left = (cell == threshold) | (ordered & (cell < threshold))
            stats[one, COUNTS + rows.labels[batch[row]]] += sign * left
            stats[one, TALLY] += sign * (cell == threshold)
        if stats[one, TALLY] == 0 or stats[one, TALLY] == size:
            return False
    if rows.kinds[node.feature] != NUMBER:
        return True
    for row in range(len(batch)):
        cell = value_of(rows, batch[row], node.feature)
        if node.value < cell < node.above:
            return False
        node.num_above += sign * (cell == node.above)
    return node.num_above > 0


@inner
def _brings_candidates(
    rows: RowArrays, tree: Trees, rules: Rules, order: np.ndarray, at: int, batch: np.ndarray
) -> bool:
    """Whether new rows may change which features or thresholds a node draws."""
    node = leaf = tree.nodes[at]
    while leaf.child:
        leaf = tree.nodes[leaf.child]
    thresholds, stats = tree.thresholds[node.block], tree.stats[node.block]
    num_features, num_thresholds = candidates.quota(rules, node)
    stop = 0
    for draw in range(len(order)):
        feature, start = draws.next_feature(order, node.key, draw), stop
        while stop < node.num_candidates and stats[stop, FEATURE] == feature:
            stop += 1
        kind, key = rows.kinds[feature], draws.threshold_key(node.key, feature)
        for row in range(len(batch)):
            cell = value_of(rows, batch[row], feature)
            if start == stop:  # It was passed over because all the node's rows agree.
                if cell != value_of(rows, tree.members[leaf.start], feature):
                    return True
            elif kind != BIT and _displaces(
                cell, thresholds[start:stop], kind, key, num_thresholds
            ):
                return True
        num_features -= start < stop
        if num_features == 0:
            break
    return False


@inlined
def _displaces(
    cell: float, run: np.ndarray, kind: int, key: np.uint64, num_thresholds: int
) -> bool:
    """Whether a new value would enter a feature's run of candidates."""
    for at in range(len(run)):
        if run[at] == cell:
            return False
    start, stop = 0, len(run)
    if kind == NUMBER:
        if cell > run[-1]:
            return True
        start, stop = int(run[0] == MISSING), stop - 1
    if stop - start < num_thresholds:
        return True
    return bool(draws.value_hash(key, cell) <= draws.value_hash(key, run[stop - 1]))


@entry
def list_nodes(nodes: np.ndarray, queue: np.ndarray) -> int:
    """Lists one tree's nodes level by level, and returns how many they are.

    Args:
        nodes: The tree's `NODE` records.
        queue: Receives their indices.
    """
    return growing.walk(nodes, 0, queue)


@entry
def restore(
    rows: RowArrays,
    trees: Trees,
    rules: Rules,
    scratch: Scratch,
    index: int,
    slots: np.ndarray,
    splits: np.ndarray,
) -> bool:
    """Rebuilds an empty tree from its saved splits. Returns whether the rows fit those splits.

    Candidates are not cached until an update first needs them.

    Args:
        rows: The training rows.
        trees: The forest.
        rules: The forest's settings.
        scratch: This thread's working memory.
        index: The tree to rebuild.
        slots: All the rows that are alive.
        splits: The tree's nodes as `SPLIT` records, level by level.
    """
    tree = tree_at(trees, index)
    root = tree.nodes[0]
    size = growing.share_of(rows, rules, index, slots, scratch.spare)
    if size > len(tree.members):
        return False
    for at in range(size):
        tree.counts[0, rows.labels[scratch.spare[at]]] += 1
    growing.sort_by_class(rows, scratch, tree.counts[0], size)
    for at in range(size):
        tree.members[at] = scratch.members[at]
    root.key, root.stop, tree.usage[0].members = draws.root_key(rules, index), size, size
    for at in range(len(splits)):
        node, given = tree.nodes[at], splits[at]
        if at > tree.usage[0].nodes or (at > 0 and node.start == node.stop):
            return False
        if given.feature >= 0:
            node.feature, node.missing, node.value = given.feature, given.missing, given.value
            if not (
                growing.may_split(tree, rules, at) and growing.split(rows, tree, scratch.spare, at)
            ):
                return False
    return tree.usage[0].nodes + 1 == len(splits)
