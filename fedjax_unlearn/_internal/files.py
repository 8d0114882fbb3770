"""Paths, the cache's folder, atomic writes, and `.npz` files that are read without a copy.

A file or folder is replaced in one step, so a failure leaves the older version whole. New content
is staged under a hidden name that ends in `.partial`. A writer that is killed leaves its staged
copy behind, and the next writer of the same path deletes that copy.

Staged copies are locked with `fcntl.flock` and not with `filelock`, which needs a lock file of its
own. Such a file would be left in the user's folder. Importing this module loads no NumPy.
"""

import contextlib
import fcntl
import functools
import glob
import io
import math
import os
import re
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import platformdirs

from fedjax_unlearn._internal.errors import InputError

CACHE_VARIABLE = "FEDJAX_UNLEARN_CACHE"
_NPY_MAGIC = b"\x93NUMPY\x01\x00"
# One slash is enough: pathlib has already made `gs://b` the relative path `gs:/b`.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)

# While a folder's files are replaced, this subfolder holds their old content, their new content,
# and a link to whichever of the two is current.
_SWITCH = ".switch.partial"
_OLD = "old"
_NEW = "new"
_CURRENT = "current"


def local_path(path: str | os.PathLike[str], flag: str) -> Path:
    """Returns a path as a `Path`, and refuses a URL such as `gs://bucket/run`.

    Args:
        path: What the user gave.
        flag: The name of the flag or keyword that took the path, for the error.
    """
    url = _URL.match(os.fspath(path))
    if url:
        remedy = (
            'Work in a folder, and move the run to or from a bucket with "python -m launch copy".'
            if flag == "workdir"
            else "Name a path on this machine, or on a file system that it has mounted."
        )
        raise InputError(f"--{flag} cannot be a {url[1]}:// address. {remedy}")
    return Path(path)


def cache_folder(name: str) -> Path:
    """A folder of the cache that keeps downloads and compiled programs. It may not exist yet.

    Args:
        name: The folder's name within the cache.
    """
    return (
        Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("fedjax_unlearn")) / name
    )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a staged file for writing, which replaces `path` when the block ends without an error.

    Args:
        path: The file to write. Its folder is made if needed, and its permissions are kept.
    """
    path = path.resolve()  # Replacing a link would leave the old content in the file behind it.
    staged = _staging_name(path)
    try:
        with _creating(staged, like=path) as stream:
            _lock(stream.fileno())
            yield stream
            _flush(stream)
            staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes several files into a folder, all in the same instant, and keeps the other files.

    A new folder is staged beside its place and renamed. In a folder that exists, each name first
    becomes a symbolic link to its old content, by way of one shared link. Renaming the shared link
    switches every name to its new content, and the names then become plain files again. The folder
    itself is never moved, so it may be a mount point or a process's working directory.

    On a file system without symbolic links, the files are replaced one after another, once all
    are written.

    Args:
        folder: The folder, which need not exist.
        files: The content of each file, by its name.
    """
    folder = folder.resolve()
    if folder.exists():
        _delete_abandoned(folder)
        with _holding(folder):
            _settle(folder)
            try:
                _switch(folder, files)
            finally:
                _settle(folder)
        return
    staged = _staging_name(folder)
    staged.mkdir()
    try:
        with _holding(staged):
            _write_all(staged, files, like=folder)
            staged.replace(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def staged_copies(path: Path) -> list[Path]:
    """Lists the staged copies of a path, whether their writers are still at work or were killed.

    Args:
        path: The file or folder that the copies are to replace.
    """
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"))


def _switch(folder: Path, files: Mapping[str, bytes]) -> None:
    """Leaves each name as a link to its new content."""
    switch = folder / _SWITCH
    for name in files:
        _delete_abandoned(folder / name)
    for side in (_OLD, _NEW):
        (switch / side).mkdir(parents=True)
    _write_all(switch / _NEW, files, like=folder)
    try:
        (switch / _CURRENT).symlink_to(_OLD)
    except OSError:
        for name in files:
            (switch / _NEW / name).replace(folder / name)
        return

    def point(link: Path, target: Path) -> None:
        (switch / "link").symlink_to(target)
        (switch / "link").replace(link)

    for name in files:
        if (folder / name).exists():
            _duplicate(folder / name, switch / _OLD / name)
        point(folder / name, Path(_SWITCH, _CURRENT, name))
    point(switch / _CURRENT, Path(_NEW))


def _settle(folder: Path) -> None:
    """Ends a switch at any stage, by replacing each link with the file that the link leads to."""
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == Path(_SWITCH, _CURRENT, path.name):
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    if (folder / _SWITCH).exists():
        shutil.rmtree(folder / _SWITCH)


def _duplicate(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copy2(source, target)


def _write_all(folder: Path, files: Mapping[str, bytes], like: Path) -> None:
    for name, content in files.items():
        with _creating(folder / name, like / name) as stream:
            stream.write(content)
            _flush(stream)


@contextlib.contextmanager
def _creating(path: Path, like: Path) -> Iterator[IO[bytes]]:
    """Opens a new file, with the permissions of the file that it is to replace."""
    with path.open("xb") as stream:
        if like.exists():
            shutil.copymode(like, path)
        yield stream


def _flush(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _staging_name(path: Path) -> Path:
    """An unused name beside `path`. Also makes the folder, and deletes abandoned copies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned(path)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _delete_abandoned(path: Path) -> None:
    """Deletes the staged copies of `path` that no living writer has locked."""
    for staged in staged_copies(path):
        spared = (BlockingIOError, FileNotFoundError, PermissionError)
        with contextlib.suppress(*spared), _holding(staged, fcntl.LOCK_SH | fcntl.LOCK_NB):
            if staged.is_dir():
                shutil.rmtree(staged)
            else:
                staged.unlink()


@contextlib.contextmanager
def _holding(path: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _lock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> None:
    """Locks an open file or folder until it is closed, if its file system has locks."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:
        return


def npz_view(content: Any, member: zipfile.ZipInfo) -> Any:
    """One array of an `.npz` file, as a view of the file's buffer. The CRC is not checked.

    `numpy.load` cannot map the members of an archive into memory, and would copy the array.

    Args:
        content: The whole file, as `bytes` or an `mmap`.
        member: The array's entry in the archive.

    Returns:
        The array, or `None` if the member is compressed or is not a plain array.
    """
    import numpy as np

    # A member's own header has 30 bytes, ending in the lengths of the two fields that follow it.
    start = member.header_offset + 30
    start += sum(struct.unpack_from("<HH", content, start - 4))
    if member.compress_type != zipfile.ZIP_STORED or content[start : start + 8] != _NPY_MAGIC:
        return None
    length = 10 + struct.unpack_from("<H", content, start + 8)[0]
    shape, is_fortran, dtype = _parse_header(content[start + 8 : start + length])
    if dtype.hasobject or length + dtype.itemsize * math.prod(shape) != member.file_size:
        return None
    return np.ndarray(shape, dtype, content, start + length, order="F" if is_fortran else "C")


def npz_arrays(content: bytes) -> dict[str, Any]:
    """The arrays of an `.npz` file whose hash has been checked, as views where they can be.

    Args:
        content: The whole file.
    """
    import numpy as np

    with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
        assert archive.zip is not None
        views = {x: npz_view(content, archive.zip.getinfo(f"{x}.npy")) for x in archive.files}
        return {name: archive[name] if view is None else view for name, view in views.items()}


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, Any]:
    import numpy as np

    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def sync(path: Path) -> None:
    """Returns once a file, or a folder's list of names, has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
