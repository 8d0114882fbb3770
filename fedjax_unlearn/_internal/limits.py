"""Refuses what cannot fit in memory, before any of it is taken. Loads no NumPy."""

import contextlib
import os
import resource
from pathlib import Path

from rich import filesize

from fedjax_unlearn._internal.errors import InputError

# Real data shrinks by far less. Under the size, even a file of zeros does no harm.
MAX_EXPANSION, EXPANSION_FROM_BYTES = 100, 2**30

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory() -> int:
    """The bytes that this process may use: the machine's, its container's or its own limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Refuses `what`, the subject of a sentence, if it needs more memory than there is."""
    if num_bytes > (limit := memory()):
        raise InputError(
            f"{what} would need about {filesize.decimal(int(num_bytes))} of memory, and the limit "
            f"here is {filesize.decimal(limit)}. {remedy}"
        )


def require_modest_expansion(source: object, packed: int, unpacked: int) -> None:
    """Refuses a small file that unpacks to gigabytes."""
    if unpacked > max(EXPANSION_FROM_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{source} has {filesize.decimal(packed)}, and unpacks to {filesize.decimal(unpacked)} "
            f"or more. The limit is {EXPANSION_FROM_BYTES:,} bytes or {MAX_EXPANSION} times the "
            "file's size. If it is sound, save it without compression."
        )
