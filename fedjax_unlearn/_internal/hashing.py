"""Keyed randomness on the host: every draw is a hash of the seed and of the draw's purpose.

Nothing here has a stream to advance, so taking a client away changes no other client's draws.
Stored runs depend on these functions: they are part of the run format.
"""

import hashlib
import json
from collections.abc import Iterable

import numpy as np


def hash_of(*parts: object) -> int:
    """A 64-bit hash of some values.

    Args:
        *parts: The values, which are hashed as text, so that `7` and `"7"` are the same client.
    """
    text = json.dumps([str(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(words: np.ndarray) -> np.ndarray:
    """Scrambles words one to one, with the finalizer of SplitMix64.

    Args:
        words: An array of `uint64`, of any shape.
    """
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def random_words(size: int, *key: object) -> np.ndarray:
    """Draws `[size]` distinct `uint64`. A longer draw with the same key starts with these words.

    Args:
        size: The number of words.
        *key: The values that decide the draw, such as a purpose, a seed and a round.
    """
    counter = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return mix(counter + np.uint64(hash_of(*key)))


def permutation(size: int, *key: object) -> np.ndarray:
    """A shuffle of `range(size)` that depends only on the key.

    Args:
        size: The number of items.
        *key: The values that decide the shuffle.
    """
    return np.argsort(random_words(size, *key))


def lowest(ids: Iterable[str], count: int, *key: object) -> list[str]:
    """Samples ids by taking those with the lowest hashes.

    If one id is taken out of `ids`, the sample loses that id at most, and keeps all the others.

    Args:
        ids: The ids to sample from.
        count: The size of the sample.
        *key: The values that decide the sample.
    """
    return sorted(ids, key=lambda name: hash_of(*key, name))[:count]


def masked(name: str) -> str:
    """A digest that stands for a name which may no longer be stored, but must be recognised.

    Args:
        name: The name, such as a forgotten client's id.
    """
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()[:16]}"
