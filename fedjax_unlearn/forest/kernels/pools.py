"""Hands out and takes back a tree's nodes, blocks and members. What is freed is wiped."""

import numpy as np

from fedjax_unlearn.forest.kernels import draws
from fedjax_unlearn.forest.kernels.compiling import inlined, inner
from fedjax_unlearn.forest.kernels.layout import Rules, Scratch, Trees, copy, total


@inlined
def walk(nodes: np.ndarray, at: int, queue: np.ndarray) -> int:
    """Lists the subtree of node `at` in `queue`, level by level, and returns its size."""
    queue[0], done, size = at, 0, 1
    while done < size:
        child = nodes[queue[done]].child
        done += 1
        if child:
            queue[size], queue[size + 1] = child, child + 1
            size += 2
    return size


@inlined
def add_children(tree: Trees, at: int) -> bool:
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
def prune(tree: Trees, at: int, queue: np.ndarray) -> None:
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
def store_members(tree: Trees, scratch: Scratch, at: int, members: np.ndarray) -> bool:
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
