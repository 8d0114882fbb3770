"""Turns trees into their splits, level by level, and back. The rows supply all the rest."""

import numpy as np

from fedjax_unlearn.forest.kernels import draws, growing, pools
from fedjax_unlearn.forest.kernels.compiling import entry
from fedjax_unlearn.forest.kernels.layout import RowArrays, Rules, Scratch, Trees, tree_at

# A leaf has feature -1.
SPLIT = np.dtype([("feature", "<i4"), ("missing", "<i4"), ("value", "<f8")])


@entry
def list_nodes(nodes: np.ndarray, queue: np.ndarray) -> int:
    """Lists one tree's nodes in `queue`, level by level, and returns how many they are."""
    return pools.walk(nodes, 0, queue)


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
    """Sends the rows down the given splits of an empty tree. Returns whether they fit together.

    Candidates are not cached until an update first needs them.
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
