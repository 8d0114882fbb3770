"""Averages the class shares of the leaves that rows reach."""

import numpy as np

from fedjax_unlearn.forest.kernels.growing import push_children, separate
from fedjax_unlearn.forest.kernels.layout import (
    CATEGORY,
    LEFT,
    MISSING,
    UNSEEN,
    Trees,
    entry,
    inlined,
    total,
)


@entry
def add_votes(
    trees: Trees,
    kinds: np.ndarray,
    columns: np.ndarray,
    lists: np.ndarray,
    stack: np.ndarray,
    votes: np.ndarray,
) -> None:
    """Adds each tree's class shares to `votes`, in the order of the trees.

    All rows go down a tree together. That reads each node once, and branches on no row's value.

    Args:
        trees: Those without rows do not vote.
        kinds: The kind of each feature.
        columns: `[features, n]` float64, with NaN for a missing value.
        lists: `[2, n]` uint32, scratch.
        stack: `[n + 1, 3]` int64, scratch.
        votes: `[n, classes]` float64.
    """
    order, spare = lists[0], lists[1]
    for index in range(len(trees.nodes)):
        nodes, counts = trees.nodes[index], trees.counts[index]
        for row in range(len(votes)):
            order[row] = row
        stack[0, 0], stack[0, 1], stack[0, 2] = 0, 0, len(votes)
        pending = int(total(counts[0]) > 0)
        while pending:
            pending -= 1
            at, start, stop = stack[pending, 0], stack[pending, 1], stack[pending, 2]
            node, members = nodes[at], order[start:stop]
            if not node.child:
                _vote(counts[at], members, votes)
                continue
            column, value, above = columns[node.feature], node.value, node.above
            ordered, gaps_left = kinds[node.feature] != CATEGORY, node.missing == LEFT
            if not ordered:
                gaps_left = value == MISSING
            elif node.missing == UNSEEN:
                gaps_left = total(counts[node.child]) >= total(counts[node.child + 1])
            for one in range(len(members)):
                cell = column[members[one]]
                left = cell - value <= above - cell if ordered else cell == value
                spare[one] = left | (gaps_left & np.isnan(cell))
            middle = start + separate(members, spare)
            pending = push_children(stack, pending, node.child, start, middle, stop)


@inlined
def _vote(counts: np.ndarray, members: np.ndarray, votes: np.ndarray) -> None:
    size = total(counts)
    for label in range(len(counts)):
        if counts[label]:
            share = counts[label] / size
            for one in range(len(members)):
                votes[members[one], label] += share
