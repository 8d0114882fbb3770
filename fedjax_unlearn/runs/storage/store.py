"""A run's folder: one writer at a time, and steps that happen wholly or not at all.

No file is ever changed in place. A step writes new files under new names, and then replaces the
manifest in one rename. The next writer deletes those that the manifest does not name, unless
a reader, which may have an older manifest, is at work.
"""

import contextlib
import fcntl
import hashlib
import json
import operator
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import files, hosts, locks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage import migrations
from fedjax_unlearn.runs.storage.manifest import File, Manifest

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
FOLDERS = (
    "checkpoints",
    "history",
    "shares",
    "guards",
    "references",
    "partition",
    "metrics",
    "staging",
)
# Written beside a run for people to look at, from models that the leavers helped to train.
REPORTS = ("stages.png", "report.html", "report.json", "report.csv", "report.tex")
# The names that `_new_path` gives.
_OUR_NAME = re.compile(r"(\d+|start|selftest|rows|lines|run|metrics)-[0-9a-f]{8}(\.\w+)?")
_LOCK = "run.lock"
_HEARTBEAT = f"run{locks.HEARTBEAT}"
# Twice as long as NFS, by default, remembers what a folder held.
_LAG_SECONDS = 120.0
_RESTORE = "Restore it from a copy."
# Marks a folder as ours until the first manifest is there, so a killed start can be repeated.
STARTING = "run.starting"
# What file browsers leave in any folder that they show.
_LITTER = (".DS_Store", "._", "Thumbs.db", "desktop.ini", ".directory")


class Store:
    """Reads and writes the files of one run.

    Args:
        folder: The run's folder.
        private: Whether only this process uses the folder, and not all the processes of a job.
    """

    def __init__(self, folder: Path, private: bool = False) -> None:
        self.folder = files.local_path(folder, "workdir")
        self._private = private
        self._lock: locks.Lock | None = None
        self._once: Callable[[Callable[[], Any]], Any] = (
            operator.call if private else hosts.by_writer
        )

    def holds_run(self) -> bool:
        """Whether the folder holds a run. A folder with other files is refused."""
        return self._in_step(self._holds_run)

    def _holds_run(self) -> bool:
        if (self.folder / manifests.NAME).exists():
            return True
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. Give --workdir a folder.")
        names = {path.name for path in self.folder.glob("*") if not _is_litter(path)}
        if names - {_LOCK, _HEARTBEAT} and STARTING not in names:
            raise InputError(
                f"{self.folder} is not a run, and is not empty. Give --workdir an empty folder."
            )
        return False

    def manifest(self) -> Manifest:
        """The run as it is now."""
        return read_manifest(self.folder)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Keeps a writer from deleting files meanwhile. It writes nothing, and holds nobody up."""
        with self._folder_lock(fcntl.LOCK_SH):
            yield

    @contextlib.contextmanager
    def writing(self, *, starting: bool = False) -> Iterator[None]:
        """Holds the run's lock, and leaves no file behind that the manifest does not name.

        Args:
            starting: Whether the folder is to hold a new run.
        """
        lock = locks.Lock(self.folder / _LOCK)
        outer = self._lock
        try:
            self._in_step(lambda: self._begin(lock, starting))
            yield
        except BaseException:
            if lock.is_ours and (self.folder / manifests.NAME).exists():
                with contextlib.suppress(OSError, InputError):
                    self._tidy()
            raise
        finally:
            self._lock = outer
            lock.release()

    def write(self, folder: str, name: str, write_fn: Callable[[Path], object]) -> File:
        """Writes a new file or folder, flushes it, and returns its entry for the manifest.

        Args:
            folder: One of `FOLDERS`.
            name: The start of the new name, with any suffix.
            write_fn: Writes to the path that it is given.
        """

        def seal() -> File:
            path = self._new_path(folder, name)
            write_fn(path)
            for one in (*path.rglob("*"), path, path.parent):
                files.sync(one)
            return File(path.relative_to(self.folder).as_posix(), _digest(path))

        return File(*self._once(seal))

    def checked(self, file: File, remedy: str = _RESTORE) -> Path:
        """Gives the path of a file, once its content is known to be as written.

        Args:
            file: The manifest's entry for the file.
            remedy: What the error advises otherwise.
        """
        path = self._visible(file)
        _require_sound(path, _digest(path) if path.exists() else None, file, remedy)
        return path

    def read(self, file: File, remedy: str = _RESTORE) -> bytes:
        """Reads a file, and refuses if its content is not as written.

        Args:
            file: The manifest's entry for the file.
            remedy: What the error advises.
        """
        path = self._visible(file)
        content = path.read_bytes() if path.is_file() else b""
        digest = hashlib.sha256(content).hexdigest() if path.is_file() else None
        _require_sound(path, digest, file, remedy)
        return content

    def leftovers(self, manifest: Manifest | None) -> list[Path]:
        """Lists the files of a step that was killed or is under way, which no manifest names.

        Args:
            manifest: The run as it is stored, or `None` before its first commit.
        """
        kept = {self.folder / file.path for file in manifest.files()} if manifest else set()
        found = [path for path in self._in_folders() if _OUR_NAME.fullmatch(path.name)]
        found += [self.folder / METRICS] if manifest and self._view_is_stale(manifest) else []
        found += self._partial_reports()
        return sorted(path for path in found if path not in kept and not _is_litter(path))

    def foreign(self) -> list[Path]:
        """Lists the files that somebody else has put in the folder. No command deletes them."""
        ours = {manifests.NAME, _LOCK, _HEARTBEAT, STARTING, METRICS, TENSORBOARD}
        ours |= {*FOLDERS, *REPORTS, *(path.name for path in self._partial_reports())}
        found = [path for path in self.folder.glob("*") if path.name not in ours]
        found += [path for path in self._in_folders() if not _OUR_NAME.fullmatch(path.name)]
        return sorted(file for path in found for file in files_in(path))

    def reserves(self, path: Path) -> bool:
        """Whether a new file would replace one of the run's files, or lie among them.

        Args:
            path: The new file.
        """
        folder = self.folder.resolve()
        path = path.resolve()
        ours = {manifests.NAME, METRICS, TENSORBOARD, *FOLDERS, *REPORTS}
        return folder in path.parents and path.relative_to(folder).parts[0] in ours

    def sweep(self) -> None:
        """Deletes the leftovers now, once any reader has finished. Only the writer may."""
        self._once(lambda: self._tidy(waits=True))

    def discard(self) -> None:
        """Deletes a run that has done nothing yet, so that another can start in its folder."""

        def clear() -> None:
            manifest = self.manifest()
            if not manifest.round and not manifest.ledger:
                (self.folder / STARTING).touch()
                for name in (manifests.NAME, *FOLDERS, STARTING):
                    delete(self.folder / name)

        with self.writing():
            self._in_step(clear)

    def is_sound(self, file: File) -> bool:
        """Whether a file of the run is there, and as written.

        Args:
            file: The manifest's entry for the file.
        """
        return _digest(self.folder / file.path) == file.sha256

    def size_of(self, file: File) -> int:
        """Counts the bytes of a file or folder of the run.

        Args:
            file: The manifest's entry for the file.
        """
        size = 0
        with contextlib.suppress(FileNotFoundError):  # A writer may be moving a leftover.
            for path in files_in(self.folder / file.path):
                size += path.stat().st_size
        return size

    def commit(self, manifest: Manifest) -> None:
        """Makes a step count, and deletes the files that it outdated.

        Args:
            manifest: The run after the step.
        """

        def replace() -> None:
            self._replace(manifests.NAME, manifest.to_json().encode())
            self._tidy(manifest)

        self._in_step(replace)

    @property
    def _may_lag(self) -> bool:
        """Whether another process writes for this one, perhaps on another host."""
        return not self._private and not hosts.is_writer()

    def _in_step(self, fn: Callable[[], Any]) -> Any:
        """Has the writer call `fn`, and waits until this host sees the manifest that it left."""
        if self._private or not hosts.are_several():
            return fn()
        path = self.folder / manifests.NAME
        result, digest = hosts.by_writer(lambda: (fn(), _digest(path)))
        if self._may_lag and not _comes_true(lambda: _digest(path) == digest, self.folder):
            raise InputError(
                f"This host does not see the {path} that process 0 sees. Give --workdir a folder "
                "that all hosts share, and that no other job is writing to."
            )
        return result

    def _visible(self, file: File) -> Path:
        """The path of a file, which may take a while to show on another host than the writer's."""
        path = self.folder / file.path
        if self._may_lag:
            _comes_true(path.exists, path.parent)
        return path

    def _in_folders(self) -> list[Path]:
        return [path for name in FOLDERS for path in (self.folder / name).glob("*")]

    def _partial_reports(self) -> list[Path]:
        return [*self.folder.glob(".report.*.partial"), *self.folder.glob(".stages.*.partial")]

    def _require_lock(self) -> None:
        if self._lock:
            self._lock.require_ours()

    def _begin(self, lock: locks.Lock, starting: bool) -> None:
        if starting:
            self.folder.mkdir(parents=True, exist_ok=True)
        else:
            self.manifest()
        if not lock.acquire():
            raise InputError(
                f"Another process is writing to {self.folder}, which is locked. Wait for it to end."
            )
        self._lock = lock
        if starting:
            if self._holds_run():
                raise InputError(f"{self.folder} already holds a run.")
            (self.folder / STARTING).touch()
        self._tidy()

    def _new_path(self, folder: str, name: str) -> Path:
        """A path that no manifest has named."""
        assert folder in FOLDERS
        (self.folder / folder).mkdir(exist_ok=True)
        stem, dot, suffix = name.partition(".")
        return self.folder / folder / f"{stem}-{secrets.token_hex(4)}{dot}{suffix}"

    def _tidy(self, manifest: Manifest | None = None, waits: bool = False) -> None:
        """Deletes what the manifest does not name, and brings `metrics.jsonl` up to date."""
        self._require_lock()
        if manifest is None and (self.folder / manifests.NAME).exists():
            manifest = self.manifest()
        if manifest:
            delete(self.folder / STARTING)
            file = manifest.metrics
            if file and not self.is_sound(file._replace(path=METRICS)) and self.is_sound(file):
                self._replace(METRICS, self.read(file))
        leftovers = self.leftovers(manifest)
        if leftovers:
            with self._folder_lock(fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB)) as is_free:
                for path in leftovers if is_free else ():
                    delete(path)

    def _view_is_stale(self, manifest: Manifest) -> bool:
        return (self.folder / METRICS).exists() and not (
            manifest.metrics and self.is_sound(manifest.metrics._replace(path=METRICS))
        )

    @contextlib.contextmanager
    def _folder_lock(self, operation: int) -> Iterator[bool]:
        """Yields false if it is taken. A file system that cannot lock a folder has it free."""
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self.folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, operation)
                is_free = True
            except OSError as error:
                is_free = not isinstance(error, BlockingIOError)
            yield is_free

    def _replace(self, name: str, content: bytes) -> None:
        staged = self._new_path("staging", name)
        staged.write_bytes(content)
        files.sync(staged)
        self._require_lock()
        staged.replace(self.folder / name)
        files.sync(self.folder)


def read_manifest(folder: Path) -> Manifest:
    """Reads a run's manifest, or says why the folder is no run that this version can open.

    Args:
        folder: The run's folder.
    """
    path = folder / manifests.NAME
    if not path.is_file():
        raise InputError(f'{folder} is not a run: it has no {path.name}. Start one with "train".')
    try:
        stored = json.loads(path.read_bytes())
        version = stored.pop("format")
        if version > manifests.FORMAT:
            raise InputError(
                f"{folder} is in run format {version}, and this version of fedjax_unlearn reads "
                f"format {manifests.FORMAT} and older. Upgrade to a newer version."
            )
        # A writer deletes every file that the manifest does not name, so it must be sound.
        if stored.pop("checksum") != manifests.checksum(stored):
            raise ValueError("its checksum has changed")
        return migrations.upgraded(stored, folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def delete(path: Path) -> None:
    """Deletes a file or a folder.

    Args:
        path: It need not exist.
    """
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _comes_true(condition: Callable[[], bool], folder: Path) -> bool:
    """Waits for a change that another host has made in a folder, and says whether it showed."""
    deadline = time.monotonic() + _LAG_SECONDS
    while True:
        with contextlib.suppress(OSError):  # Such as a stale handle of a file that was replaced.
            if condition():
                return True
        if time.monotonic() > deadline:
            return False
        with contextlib.suppress(OSError):  # Opening a folder makes NFS check what it has cached.
            os.close(os.open(folder, os.O_RDONLY))
        time.sleep(0.1)


def _require_sound(path: Path, digest: str | None, file: File, remedy: str) -> None:
    if digest is None:
        raise InputError(f"{path} is missing. {remedy}")
    if digest != file.sha256:
        raise InputError(f"{path} is damaged: its checksum has changed. {remedy}")


def _is_litter(path: Path) -> bool:
    return path.name.startswith(_LITTER)


def files_in(path: Path) -> list[Path]:
    """Lists files, apart from those that file browsers leave.

    Args:
        path: A file, or a folder to search.
    """
    return [
        one for one in (path, *sorted(path.rglob("*"))) if one.is_file() and not _is_litter(one)
    ]


def _digest(path: Path) -> str:
    """The SHA-256 of a file, or of a folder's files in the order of their paths."""
    digest = hashlib.sha256()
    for one in files_in(path):
        with one.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
