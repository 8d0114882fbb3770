"""Keyed randomness on the host: every draw is a hash of the seed and of what it is for.

Nothing here has a stream to advance, so taking a client away changes no other client's draws.
Stored runs depend on these functions: they are part of the run format.
"""

import hashlib
import json
from collections.abc import Iterable

import numpy as np


def hash_of(*parts: object) -> int:
    """A 64-bit hash of the parts as text, so `7` and `"7"` are the same client."""
    text = json.dumps([str(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(words: np.ndarray) -> np.ndarray:
    """Scrambles an array of `uint64`, one to one (the finalizer of SplitMix64)."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def random_words(size: int, *key: object) -> np.ndarray:
    """`[size]` distinct `uint64`. A longer draw with the same key starts with the same words."""
    counter = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return mix(counter + np.uint64(hash_of(*key)))


def permutation(size: int, *key: object) -> np.ndarray:
    """A shuffle of `range(size)` that depends on the key alone."""
    return np.argsort(random_words(size, *key))


def lowest(ids: Iterable[str], count: int, *key: object) -> list[str]:
    """Samples the `count` ids with the lowest hashes; dropping one id swaps only its own slot."""
    return sorted(ids, key=lambda name: hash_of(*key, name))[:count]


def masked(name: str) -> str:
    """What stands for a name that may no longer be stored, and must still be recognised."""
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()[:16]}"
