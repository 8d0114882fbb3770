"""The compact form of a history's arrays: whole numbers, with a scale for each block of values.

A round's model takes 12 bits a value, and its sum 8. The sum can be coarser, since a removal only
takes differences of it, in which its error all but cancels. It is the sum's signed square root that
is rounded (companding): an adaptive server optimizer magnifies small values, so they need the finer
steps. Small leaves stay as they are.
"""

import math
from collections.abc import Mapping

import numpy as np

_BITS = {"params": 12, "totals/updates": 8}
_BLOCK = 256
_SMALLEST = 1024
_PREFIX = "compact/"
SHARE = (sum(_BITS.values()) + 2 * 32 / _BLOCK) / 64
"""Of the size that the model and the sum have in float32."""


def pack(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rounds the large arrays of a chunk.

    Args:
        arrays: By name, each `[rounds, ...]`.
    """
    packed = {}
    for name, array in arrays.items():
        bits = next((n for key, n in _BITS.items() if f"{name}/".startswith(f"{key}/")), None)
        if bits is None or array[0].size < _SMALLEST:
            packed[name] = array
        else:
            packed |= {f"{_PREFIX}{part}/{name}": x for part, x in _round(array, bits).items()}
    return packed


def unpack(packed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes `pack`, but for the rounding.

    Args:
        packed: A chunk's arrays. Arrays that were not rounded pass through.
    """
    arrays = {name: one for name, one in packed.items() if not name.startswith(_PREFIX)}
    for key in (key for key in packed if key.startswith(f"{_PREFIX}shape/")):
        name = key.removeprefix(f"{_PREFIX}shape/")
        shape = packed[key].tolist()
        codes = packed[f"{_PREFIX}high/{name}"].astype(np.int16)
        scale = packed[f"{_PREFIX}scale/{name}"]
        low = packed.get(f"{_PREFIX}low/{name}")
        if low is None:
            values = codes * np.abs(codes) * scale**2
        else:
            values = (codes << 4 | np.concatenate([low & 15, low >> 4], -1)) * scale
        arrays[name] = values.reshape(shape[0], -1)[:, : math.prod(shape[1:])].reshape(shape)
    return arrays


def _round(array: np.ndarray, bits: int) -> dict[str, np.ndarray]:
    rows = array.reshape(len(array), -1)
    if bits == 8:
        rows = np.sign(rows) * np.sqrt(np.abs(rows))
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _BLOCK))).reshape(len(rows), -1, _BLOCK)
    scale = np.abs(blocks).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = np.rint(blocks / np.where(scale > 0, scale, 1)).astype(np.int16)
    parts = {"shape": np.array(array.shape), "scale": scale}
    if bits == 8:
        return parts | {"high": codes.astype(np.int8)}
    first, second = np.split((codes & 15).astype(np.uint8), 2, -1)
    return parts | {"high": (codes >> 4).astype(np.int8), "low": first | second << 4}
