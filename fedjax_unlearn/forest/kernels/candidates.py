"""Draws a node's candidate splits, counts their rows, and picks the best.

A node takes the first `max_features` features of its shuffle that vary among its rows. Each gives
a run of candidates:

- A category: the `max_thresholds` values with the lowest hashes.
- A number: `MISSING`, if any row lacks it; the `max_thresholds` values with the lowest hashes,
  other than the highest; and the highest, which splits the rows that have a value from the rest.
- A bit: 0, which is all that the rule for numbers would make use of.

A node's rows are always sorted by class, so every count is a sum over a contiguous range.
"""

import math
from typing import Any

import numpy as np

from fedjax_unlearn.forest.kernels import draws
from fedjax_unlearn.forest.kernels.layout import (
    BIT,
    COUNTS,
    FEATURE,
    LEFT,
    MISSING,
    NUMBER,
    RIGHT,
    TALLY,
    UNSEEN,
    RowArrays,
    Rules,
    Scratch,
    Trees,
    inlined,
    inner,
)

_NO_BITS = np.int64(2**63 - 1)


@inlined
def quota(rules: Rules, node: Any) -> tuple[int, int]:
    """How many features a node draws, and how many thresholds of each."""
    if node.depth < rules.random_depth:
        return 1, 1
    return rules.max_features, rules.max_thresholds


@inner
def scan(
    rows: RowArrays, tree: Trees, rules: Rules, scratch: Scratch, at: int, members: np.ndarray
) -> None:
    """Draws a node's candidate splits, and counts the rows of each into the node's block.

    Args:
        rows: The training rows.
        tree: One tree, from `tree_at`.
        rules: The forest's settings.
        scratch: This thread's working memory.
        at: The node's index in the tree.
        members: The slots of the node's rows, sorted by class.
    """
    node, counts, size = tree.nodes[at], tree.counts[at], len(members)
    thresholds, stats = tree.thresholds[node.block], tree.stats[node.block]
    for word in range(len(scratch.words)):
        _gather_word(rows.bits, word, members, scratch.words[word])
    column, hashes = scratch.column[:size], scratch.hashes[:size]
    num_features, num_thresholds = quota(rules, node)
    used = 0
    for draw in range(len(rows.kinds)):
        feature = draws.next_feature(scratch.order, node.key, draw)
        kind, place, first = rows.kinds[feature], rows.places[feature], used
        if kind == BIT:
            shift = np.uint64(place & 63)
            if not (scratch.words[place >> 6, size] >> shift) & np.uint64(1):
                continue
            thresholds[used] = 0.0
            _count_zeros(scratch.words[place >> 6], shift, counts, stats[used])
            used += 1
        else:
            if not _gather_column(rows.values, place, members, column):
                continue
            key = draws.threshold_key(node.key, feature)
            used += _sample(column, hashes, kind == NUMBER, key, num_thresholds, thresholds[used:])
            for one in range(first, used):
                _count(column, kind == NUMBER, thresholds[one], counts, stats[one])
        for one in range(first, used):
            stats[one, FEATURE] = feature
        num_features -= 1
        if num_features == 0:
            break
    for one in range(used, node.num_candidates):
        thresholds[one] = 0.0
        stats[one, :] = 0
    node.num_candidates = used


@inner
def best_split(kinds: np.ndarray, tree: Trees, rules: Rules, at: int) -> tuple[int, float, int]:
    """Picks the best of a node's candidates.

    Of equal scores the first wins. A random node takes the first candidate that splits at all.

    Args:
        kinds: `[features]`, the kind of each feature.
        tree: One tree, from `tree_at`.
        rules: The forest's settings.
        at: A node whose block is up to date.

    Returns:
        The feature, the threshold and the side for missing values. The feature is -1 if no
        candidate splits the rows.
    """
    node, counts = tree.nodes[at], tree.counts[at]
    thresholds, stats = tree.thresholds[node.block], tree.stats[node.block]
    best, best_side, best_score = -1, UNSEEN, -np.inf
    gaps = -1
    for one in range(node.num_candidates):
        if gaps >= 0 and stats[gaps, FEATURE] != stats[one, FEATURE]:
            gaps = -1
        if thresholds[one] == MISSING and kinds[stats[one, FEATURE]] == NUMBER:
            gaps = one
            continue
        for gaps_left in range(1 + (gaps >= 0)):
            score = _score(stats[one], stats[gaps], gaps_left, counts, rules.entropy)
            if score > best_score:
                best, best_side = one, UNSEEN if gaps < 0 else LEFT if gaps_left else RIGHT
                best_score = np.inf if node.depth < rules.random_depth else score
    if best < 0:
        return -1, 0.0, UNSEEN
    return stats[best, FEATURE], thresholds[best], best_side


@inlined
def _score(
    stats: np.ndarray, gap_stats: np.ndarray, gaps_left: int, counts: np.ndarray, entropy: bool
) -> float:
    """Minus the children's impurity, up to a constant. A class without rows changes no bit."""
    num_left = num_right = 0
    left_sum = right_sum = 0.0
    for label in range(len(counts)):
        left = stats[COUNTS + label] + gaps_left * gap_stats[COUNTS + label]
        right = counts[label] - left
        num_left += left
        num_right += right
        left_sum += _x_log_x(left) if entropy else float(left * left)
        right_sum += _x_log_x(right) if entropy else float(right * right)
    if num_left == 0 or num_right == 0:
        return -np.inf
    if entropy:
        return (left_sum - _x_log_x(num_left)) + (right_sum - _x_log_x(num_right))
    return left_sum / num_left + right_sum / num_right


@inlined
def _x_log_x(count: int) -> float:
    return count * math.log(count) if count > 1 else 0.0


@inlined
def _gather_word(bits: np.ndarray, word: int, members: np.ndarray, words: np.ndarray) -> None:
    """Copies one word of each row, and appends the bits in which they differ."""
    first, varying = bits[members[0], word], np.uint64(0)
    for at in range(len(members)):
        words[at] = bits[members[at], word]
        varying |= words[at] ^ first
    words[len(members)] = varying


@inlined
def _gather_column(values: np.ndarray, place: int, members: np.ndarray, column: np.ndarray) -> bool:
    """Copies one value of each row, and says whether they differ."""
    first, varies = values[members[0], place], False
    for at in range(len(members)):
        column[at] = values[members[at], place]
        varies |= column[at] != first
    return varies


@inlined
def _count_zeros(
    words: np.ndarray, shift: np.uint64, counts: np.ndarray, stats: np.ndarray
) -> None:
    start = tally = 0
    for label in range(len(counts)):
        part, ones = words[start : start + counts[label]], np.uint64(0)
        for at in range(len(part)):
            ones += (part[at] >> shift) & np.uint64(1)
        stats[COUNTS + label] = len(part) - np.int64(ones)
        tally += stats[COUNTS + label]
        start += len(part)
    stats[TALLY] = tally


@inlined
def _count(
    column: np.ndarray, ordered: bool, threshold: float, counts: np.ndarray, stats: np.ndarray
) -> None:
    start = tally = 0
    for label in range(len(counts)):
        part, below, equal = column[start : start + counts[label]], 0, 0
        for at in range(len(part)):
            below += part[at] < threshold
            equal += part[at] == threshold
        stats[COUNTS + label] = equal + (below if ordered and threshold != MISSING else 0)
        tally += equal
        start += len(part)
    stats[TALLY] = tally


@inlined
def _sample(
    column: np.ndarray,
    hashes: np.ndarray,
    ordered: bool,
    key: np.uint64,
    num_thresholds: int,
    thresholds: np.ndarray,
) -> int:
    """Writes one feature's run of candidates, and returns its length.

    A pass without branches for each threshold is faster than one pass that keeps a heap.
    """
    used, highest = 0, MISSING
    if ordered:
        highest, num_missing = -np.inf, 0
        for at in range(len(column)):
            cell = column[at] if column[at] != MISSING else -np.inf
            highest = cell if cell > highest else highest
            num_missing += column[at] == MISSING
        if num_missing:
            thresholds[0], used = MISSING, 1
    for at in range(len(column)):
        rank = draws.value_hash(key, column[at])
        hashes[at] = np.int32(draws.NO_HASH) if ordered & (column[at] >= highest) else rank
    floor = np.uint32(0)
    for _ in range(num_thresholds):
        step = np.uint32(2**32 - 1)
        for at in range(len(hashes)):  # Hashes under the floor wrap around, and so lose.
            step = min(step, np.uint32(hashes[at] - floor))
        if floor + step >= draws.NO_HASH:
            break
        lowest = np.int32(floor + step)
        # Of values whose hashes collide, the one whose bits are lowest stands for all.
        bits = _NO_BITS
        for at in range(len(hashes)):
            own = np.float64(column[at]).view(np.int64)
            bits = min(bits, own if hashes[at] == lowest else _NO_BITS)
        thresholds[used], floor = np.int64(bits).view(np.float64), np.uint32(lowest + 1)
        used += 1
    if ordered:
        thresholds[used] = highest
        used += 1
    return used
