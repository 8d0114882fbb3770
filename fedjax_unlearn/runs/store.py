"""A run's folder: one writer at a time, and steps that happen wholly or not at all.

No file is ever changed in place. A step writes new files under new names, and then replaces the
manifest in one rename. Whatever the manifest does not name is deleted by the next writer.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from fedjax_unlearn.errors import InputError
from fedjax_unlearn.runs import manifest as manifests
from fedjax_unlearn.runs.manifest import File, Manifest

METRICS = "metrics.jsonl"
_FOLDERS = ("checkpoints", "history", "guards", "references", "partition", "metrics", "staging")
_LOCK = "run.lock"
# Marks a folder as ours until the first manifest is there, so a killed start can be repeated.
_STARTING = "run.starting"


class Store:
    """Reads and writes the files of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def holds_run(self) -> bool:
        """Whether there is a run here. It is an error if something else is."""
        if (self.folder / manifests.NAME).exists():
            return True
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. Give --workdir a folder.")
        names = {path.name for path in self.folder.glob("*")} - {_LOCK}
        if names and _STARTING not in names:
            raise InputError(
                f"{self.folder} is not a run, and is not empty. Give --workdir an empty folder."
            )
        return False

    def manifest(self) -> Manifest:
        """The run as it is now."""
        return manifests.read_manifest(self.folder)

    @contextlib.contextmanager
    def writing(self, *, starting: bool = False) -> Iterator[None]:
        """Holds the run's lock, and leaves no file behind that the manifest does not name."""
        if starting:
            self.folder.mkdir(parents=True, exist_ok=True)
        else:
            self.manifest()
        # The operating system holds this lock, so it ends with the process.
        lock = filelock.FileLock(self.folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {self.folder}, which is locked. Wait for it to end."
            ) from None
        try:
            if starting:
                if self.holds_run():
                    raise InputError(f"{self.folder} already holds a run.")
                (self.folder / _STARTING).touch()
            self.tidy()
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self.tidy()
            raise
        finally:
            lock.release()

    def new_path(self, folder: str, label: str, suffix: str = "") -> Path:
        """A path that no manifest has named."""
        assert folder in _FOLDERS
        (self.folder / folder).mkdir(exist_ok=True)
        return self.folder / folder / f"{label}-{secrets.token_hex(4)}{suffix}"

    def seal(self, path: Path) -> File:
        """Flushes a new file or folder to the disk, and returns the name for the manifest."""
        for one in (*path.rglob("*"), path, path.parent):
            _sync(one)
        return File(path.relative_to(self.folder).as_posix(), _digest(path))

    def checked(self, file: File, remedy: str = "Restore it from a copy.") -> Path:
        """The path of a file of the run, once its content is known to be as written."""
        path = self.folder / file.path
        if not path.exists():
            raise InputError(f"{path} is missing. {remedy}")
        if _digest(path) != file.sha256:
            raise InputError(f"{path} is damaged: its checksum has changed. {remedy}")
        return path

    def is_sound(self, file: File) -> bool:
        """Whether a file of the run is there, and as written."""
        return _digest(self.folder / file.path) == file.sha256

    def size_of(self, file: File) -> int:
        """The bytes of a file or folder of the run."""
        return sum(path.stat().st_size for path in _files_in(self.folder / file.path))

    def commit(self, manifest: Manifest) -> None:
        """Makes a step count, and deletes the files that it outdated."""
        self._replace(manifests.NAME, manifest.to_json().encode())
        self.tidy(manifest)

    def tidy(self, manifest: Manifest | None = None) -> None:
        """Deletes what the manifest does not name, and brings `metrics.jsonl` up to date."""
        if manifest is None and (self.folder / manifests.NAME).exists():
            manifest = self.manifest()
        kept = {self.folder / file.path for file in manifest.files()} if manifest else set()
        for path in [path for name in _FOLDERS for path in (self.folder / name).glob("*")]:
            if path not in kept:
                delete(path)
        if manifest is None:
            return
        delete(self.folder / _STARTING)
        view = self.folder / METRICS
        if manifest.metrics is None:
            delete(view)
        elif (source := self.folder / manifest.metrics.path).exists() and (
            not view.exists() or _digest(view) != manifest.metrics.sha256
        ):
            self._replace(METRICS, source.read_bytes())

    def _replace(self, name: str, content: bytes) -> None:
        staged = self.new_path("staging", name)
        staged.write_bytes(content)
        _sync(staged)
        staged.replace(self.folder / name)
        _sync(self.folder)


def delete(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _files_in(path: Path) -> list[Path]:
    return [one for one in (path, *sorted(path.rglob("*"))) if one.is_file()]


def _digest(path: Path) -> str:
    """The SHA-256 of a file, or of a folder's files in the order of their paths."""
    digest = hashlib.sha256()
    for one in _files_in(path):
        with one.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
