"""Averages the class shares of the leaves that rows reach."""

import numpy as np

from fedjax_unlearn.forest.kernels.compiling import entry
from fedjax_unlearn.forest.kernels.layout import (
    CATEGORY,
    LEFT,
    MISSING,
    UNSEEN,
    Trees,
    total,
)


@entry
def add_votes(
    trees: Trees, kinds: np.ndarray, inputs: np.ndarray, paths: np.ndarray, votes: np.ndarray
) -> None:
    """Adds each tree's class shares to `votes`, in the order of the trees.

    Args:
        trees: Those without rows do not vote.
        kinds: The kind of each feature.
        inputs: `[n, features]` float64, with NaN for a missing value.
        paths: `[3, n]` uint32, scratch.
        votes: `[n, classes]` float64.
    """
    active, reached, leaves = paths[0], paths[1], paths[2]
    for index in range(len(trees.nodes)):
        nodes, counts = trees.nodes[index], trees.counts[index]
        if total(counts[0]) == 0:
            continue
        for row in range(len(inputs)):
            active[row], reached[row], leaves[row] = row, 0, 0
        size = len(inputs) if nodes[0].child else 0
        # All rows take one step at a time, so the processor overlaps their loads.
        while size:
            kept = np.uint64(0)
            for at in range(size):
                row, node = active[at], nodes[reached[at]]
                feature = np.uint32(node.feature)
                cell = inputs[row, feature]
                if kinds[feature] == CATEGORY:
                    left = node.value == (MISSING if np.isnan(cell) else cell)
                elif not np.isnan(cell):
                    left = cell - node.value <= node.above - cell
                elif node.missing == UNSEEN:
                    left = total(counts[node.child]) >= total(counts[node.child + 1])
                else:
                    left = node.missing == LEFT
                child = np.uint32(node.child + 1 - left)
                active[kept], reached[kept], leaves[row] = row, child, child
                kept += np.uint64(nodes[child].child != 0)
            size = np.int64(kept)
        for row in range(len(inputs)):
            own = counts[leaves[row]]
            num_rows = total(own)
            for label in range(len(own)):
                votes[row, label] += own[label] / num_rows
