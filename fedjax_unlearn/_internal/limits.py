"""Refuses work that cannot fit in memory, before any memory is taken. This loads no NumPy."""

import contextlib
import os
import resource
from pathlib import Path

from rich import filesize

from fedjax_unlearn._internal.errors import InputError

# Real data compresses by a far smaller factor than this.
MAX_EXPANSION = 100
# Content under this size does no harm, however well it was compressed.
EXPANSION_FROM_BYTES = 2**30

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory() -> int:
    """The bytes that this process may use: the lowest limit of machine, container and process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Raises `InputError` if something needs more memory than this process may use.

    Args:
        num_bytes: The memory that would be needed.
        what: What needs the memory, as the subject of the error's sentence.
        remedy: A sentence on how to need less.
    """
    limit = memory()
    if num_bytes > limit:
        raise InputError(
            f"{what} would need about {filesize.decimal(int(num_bytes))} of memory, and the limit "
            f"here is {filesize.decimal(limit)}. {remedy}"
        )


def require_modest_expansion(source: object, packed: int, unpacked: int) -> None:
    """Raises `InputError` for a small compressed file that unpacks to gigabytes.

    Args:
        source: The file's name, for the error.
        packed: The file's size in bytes.
        unpacked: The size of its content in bytes, or a lower bound on that size.
    """
    if unpacked > max(EXPANSION_FROM_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{source} has {filesize.decimal(packed)}, and unpacks to {filesize.decimal(unpacked)} "
            f"or more. The limit is {EXPANSION_FROM_BYTES:,} bytes or {MAX_EXPANSION} times the "
            "file's size. If it is sound, save it without compression."
        )
