"""Every random choice of a forest, each a hash of the seed and of what is chosen.

Saved forests depend on these functions: they are part of the format.
"""

import numpy as np

from fedjax_unlearn.forest.kernels.layout import Rules, inlined

# Above every `value_hash`.
NO_HASH = 2**31 - 1
_CHILD, _FEATURE, _THRESHOLD, _TREE, _SHARE = range(1, 6)


@inlined
def _mix(bits: np.uint64) -> np.uint64:
    """`hashing.mix`, for 64 bits."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def _fold(key: np.uint64, purpose: int, index: int) -> np.uint64:
    return _mix(key + np.uint64(8 * index + purpose) * np.uint64(0x9E3779B97F4A7C15))


@inlined
def root_key(rules: Rules, tree: int) -> np.uint64:
    """The key of a tree's root."""
    return _fold(rules.key, _TREE, tree)


@inlined
def child_key(key: np.uint64, side: int) -> np.uint64:
    """The key of a node's left (0) or right (1) child."""
    return _fold(key, _CHILD, side)


@inlined
def is_member(rules: Rules, tree: int, row_key: np.uint64) -> bool:
    """Whether a tree has this row among its share."""
    bits = _mix(_fold(rules.key, _SHARE, tree) ^ row_key)
    return float(bits >> np.uint64(11)) < rules.row_fraction * 2.0**53


@inlined
def next_feature(order: np.ndarray, key: np.uint64, draw: int) -> int:
    """Takes one step of a node's Fisher-Yates shuffle of the features, and returns the feature.

    Args:
        order: `[features]`, the state of the shuffle.
        key: The node's key.
        draw: The number of the step. It must count up from 0.
    """
    if draw == 0:
        for at in range(len(order)):
            order[at] = at
    bits = _fold(key, _FEATURE, draw) >> np.uint64(32)
    pick = np.uint64(draw) + ((bits * np.uint64(len(order) - draw)) >> np.uint64(32))
    feature = order[pick]
    order[pick] = order[draw]
    return feature


@inlined
def threshold_key(key: np.uint64, feature: int) -> np.uint64:
    """The key under which a node ranks one feature's values."""
    return _fold(key, _THRESHOLD, feature)


@inlined
def value_hash(key: np.uint64, value: float) -> np.int32:
    """A value's rank, in 30 bits: vector units multiply and compare 32-bit words fastest."""
    bits = np.float64(value).view(np.uint64) ^ key
    mixed = np.uint32(np.uint32(bits >> np.uint64(32)) * np.uint32(0x85EBCA6B))
    mixed = np.uint32(mixed ^ (mixed >> np.uint32(15)) ^ np.uint32(bits))
    mixed = np.uint32(mixed * np.uint32(0x7FEB352D))
    mixed = np.uint32(mixed ^ (mixed >> np.uint32(15)))
    mixed = np.uint32(mixed * np.uint32(0x846CA68B))
    return np.int32(mixed >> np.uint32(2))
