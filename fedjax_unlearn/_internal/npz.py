"""Finds the arrays in a file from `numpy.savez`, so that they can be used without a copy."""

import functools
import io
import math
import struct
import zipfile
from typing import Any

import numpy as np

_MAGIC = np.lib.format.magic(1, 0)


def view(content: Any, member: zipfile.ZipInfo) -> np.ndarray | None:
    """One member of the archive in a buffer, or `None` unless it is stored plainly.

    Its CRC is not checked.
    """
    # A member's own header has 30 bytes, ending in the lengths of the two fields that follow it.
    start = member.header_offset + 30
    start += sum(struct.unpack_from("<HH", content, start - 4))
    if member.compress_type != zipfile.ZIP_STORED or content[start : start + 8] != _MAGIC:
        return None
    length = 10 + struct.unpack_from("<H", content, start + 8)[0]
    shape, is_fortran, dtype = _parse_header(content[start + 8 : start + length])
    if dtype.hasobject or length + dtype.itemsize * math.prod(shape) != member.file_size:
        return None
    return np.ndarray(shape, dtype, content, start + length, order="F" if is_fortran else "C")


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
