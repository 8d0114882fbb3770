"""A recorder's folder: files of arrays that never change, and a manifest that names them.

A step writes new files, and then the manifest as `NEXT`. From then on a kill loses nothing. Once
the files have reached the disk, `NEXT` becomes `MANIFEST`, and the files that it no longer names
are deleted. A power cut before that loses only this step. This module loads no JAX.
"""

import concurrent.futures
import contextlib
import json
import re
import secrets
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.locks import HEARTBEAT, Lock

FORMAT = 1
MANIFEST, NEXT, ARRAYS, REPLIES = "recorder.json", "recorder.next.json", "arrays", "replies"
_LOCK = "recorder.lock"
_OUR_NAME = re.compile(r"[a-z]+-[0-9a-f]{16}\.bin")
# A round that writes more than this reaches the disk in the background.
_MANY_BYTES = 2**25
_THREADS, _LOCK_SECONDS = 2, 10.0

Manifest = dict[str, Any]
File = dict[str, Any]
"""The `file` that holds some rows of equal length, its `bytes`, and each row's CRC in `crcs`."""


class Folder:
    """Reads and writes one recorder's files.

    Args:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settling: threading.Thread | None = None

    def exists(self) -> bool:
        """Whether anything has been recorded."""
        return any((self.path / name).exists() for name in (NEXT, MANIFEST))

    def manifest(self) -> Manifest:
        """The newest manifest, which is empty before the first round."""
        return self._read(NEXT) or self._read(MANIFEST)

    @contextlib.contextmanager
    def writing(self, may_defer: bool = False) -> Iterator[Manifest]:
        """Holds the lock for one step, and gives the manifest to start from.

        Args:
            may_defer: Whether large files may reach the disk after the block has ended.
        """
        self.wait()
        if not self.exists() and self.foreign():
            raise InputError(
                f"{self.path} holds {name_some(path.name for path in self.foreign())}, and no "
                "recording. Name a new or empty folder."
            )
        (self.path / ARRAYS).mkdir(parents=True, exist_ok=True)
        lock = Lock(self.path / _LOCK)
        if not lock.acquire(_LOCK_SECONDS):
            raise InputError(f"Another process is writing to {self.path}. Wait for it to end.")

        def finish() -> None:
            try:
                self._settle()
            finally:
                lock.release()

        try:
            self._recover()
            yield self.manifest()
        finally:
            if may_defer and sum(file["bytes"] for file in self._unsettled()) > _MANY_BYTES:
                self._settling = threading.Thread(target=finish)
                self._settling.start()
            else:
                finish()

    def wait(self) -> None:
        """Returns once the last step has reached the disk."""
        if self._settling:
            self._settling.join()
            self._settling = None

    def commit(self, manifest: Manifest) -> None:
        """Makes a step count. Call it inside `writing`.

        Args:
            manifest: The recording after the step.
        """
        with files.replacing(self.path / NEXT) as stream:
            stream.write(json.dumps(manifest | {"format": FORMAT}, allow_nan=False).encode())

    def write(self, kind: str, count: int, row_fn: Callable[[int], np.ndarray]) -> File:
        """Writes a new file, and holds only a few of its rows in memory at a time.

        Args:
            kind: The start of the file's name.
            count: The number of rows.
            row_fn: Gives a row by its number. All rows have the same size.
        """
        name = f"{kind}-{secrets.token_hex(8)}.bin"
        path = self.path / ARRAYS / name
        path.touch()

        def write_row(index: int) -> int:
            row = np.ascontiguousarray(row_fn(index)).reshape(-1).view(np.uint8)
            with path.open("r+b") as stream:
                stream.seek(index * len(row))
                stream.write(row.data)
            return zlib.crc32(row.data)

        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            crcs = list(pool.map(write_row, range(count)))
        return {"file": name, "bytes": path.stat().st_size, "crcs": crcs}

    def read(self, file: File, dtype: Any, index: int = 0) -> np.ndarray:
        """Reads one row, and refuses if it is not as written.

        Args:
            file: The manifest's entry for the file.
            dtype: The type of the row's numbers.
            index: The row's number.
        """
        path, size = self.path / ARRAYS / file["file"], file["bytes"] // len(file["crcs"])
        with contextlib.suppress(FileNotFoundError):
            row = np.fromfile(path, np.uint8, size, offset=index * size)
            if len(row) == size and zlib.crc32(row.data) == file["crcs"][index]:
                return row.view(dtype)
        raise InputError(f"{path} is missing or damaged. Restore it from a copy of the folder.")

    def leftovers(self, manifest: Manifest) -> list[Path]:
        """Lists our files that a manifest does not name, with any replies kept for a request.

        Args:
            manifest: The recording as it is stored.
        """
        return sorted([*self._unnamed(manifest), *self.path.glob(f"{REPLIES}/*")])

    def foreign(self) -> list[Path]:
        """Lists what somebody else has put in the folder."""
        ours = {MANIFEST, NEXT, ARRAYS, REPLIES, _LOCK, Path(_LOCK).with_suffix(HEARTBEAT).name}
        ours |= {path.name for path in files.staged_copies(self.path / NEXT)}
        found = [path for path in self.path.glob("*") if path.name not in ours]
        found += [one for one in self.path.glob(f"{ARRAYS}/*") if not _OUR_NAME.fullmatch(one.name)]
        return sorted(found)

    def drop_replies(self) -> None:
        """Deletes the replies that were kept so that a request could resume."""
        if (self.path / REPLIES).exists():
            shutil.rmtree(self.path / REPLIES)

    def _read(self, name: str) -> Manifest:
        try:
            manifest = json.loads((self.path / name).read_bytes())
            version = manifest["format"]
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / name} is damaged. Restore it from a copy.") from error
        if version != FORMAT:
            raise InputError(f"{self.path} is in format {version}. Upgrade fedjax_unlearn.")
        return manifest

    def _unsettled(self) -> list[File]:
        settled = {file["file"] for file in files_in(self._read(MANIFEST))}
        return [file for file in files_in(self._read(NEXT)) if file["file"] not in settled]

    def _unnamed(self, manifest: Manifest) -> list[Path]:
        named = {file["file"] for file in files_in(manifest)}
        found = self.path.glob(f"{ARRAYS}/*")
        return [one for one in found if _OUR_NAME.fullmatch(one.name) and one.name not in named]

    def _recover(self) -> None:
        """Keeps a step that was cut short on its way to the disk, if all of it has arrived."""
        if not (self.path / NEXT).exists():
            return
        try:
            for file in self._unsettled():
                for index in range(len(file["crcs"])):
                    self.read(file, np.uint8, index)
        except InputError:
            (self.path / NEXT).unlink()
        self._settle()

    def _settle(self) -> None:
        if (self.path / NEXT).exists():
            new = [self.path / ARRAYS / file["file"] for file in self._unsettled()]
            for path in (*new, self.path / ARRAYS):
                files.sync(path)
            (self.path / NEXT).replace(self.path / MANIFEST)
            files.sync(self.path)
        if self.exists():  # Without a manifest, the files may be all that is left of a recording.
            for path in self._unnamed(self.manifest()):
                path.unlink()


def files_in(node: Any) -> Iterator[File]:
    """Yields the entries of the files that a manifest, or a part of one, names.

    Args:
        node: A part of a manifest.
    """
    if isinstance(node, dict) and "crcs" in node:
        yield node
    elif isinstance(node, dict | list):
        parts = (v for k, v in node.items() if k != "notes") if isinstance(node, dict) else node
        for part in parts:
            if isinstance(part, dict | list):
                yield from files_in(part)
