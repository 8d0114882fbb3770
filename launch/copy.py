"""Copies a run to a bucket, or back into a new folder.

The manifest is sent last, so the bucket always holds a whole run, even while the run trains.
Only new files are sent. What the run has since deleted or purged is deleted from the bucket.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.store import FOLDERS, STARTING, Store, files_in
from launch import options


def define_flags(values: flags.FlagValues) -> None:
    text = "The run: a folder, or an address such as gs://BUCKET/run."
    flags.DEFINE_string("source", "", text, flag_values=values)
    text = "An address if --source is a folder, and otherwise a new or empty folder."
    flags.DEFINE_string("destination", "", text, flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    source = values.source
    destination = values.destination
    if not (source and destination) or ("://" in source) == ("://" in destination):
        raise InputError("Give --source and --destination: one a folder, and one an address.")
    if "://" in source:
        manifest = _download(_Bucket(source), Store(Path(destination).expanduser()))
    else:
        manifest = _upload(Store(Path(source).expanduser()), _Bucket(destination))
    options.note(f"{destination} holds the run at round {manifest.round:,}.")
    return 0


class _Bucket:
    """The objects under one address, by their paths from there."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            import fsspec

            self.fs: Any
            self.fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"Cannot reach {url} ({error}). It needs fsspec, and gcsfs for gs://."
            ) from None
        self.root = root.rstrip("/") + "/"
        self.names = {path.removeprefix(self.root) for path in self.fs.find(self.root)} - {""}

    def manifest(self) -> Manifest:
        with tempfile.TemporaryDirectory() as folder:
            self.fs.get_file(self.root + manifests.NAME, f"{folder}/{manifests.NAME}")
            try:
                return Store(Path(folder)).manifest()
            except InputError as error:
                raise InputError(str(error).replace(folder, self.url)) from None

    def put(self, name: str, path: Path) -> None:
        self.fs.makedirs((self.root + name).rpartition("/")[0], exist_ok=True)
        self.fs.put_file(str(path), self.root + name)


def _upload(store: Store, bucket: _Bucket) -> Manifest:
    with store.reading():
        manifest = store.manifest()
        sent = set()
        if manifests.NAME in bucket.names:
            stored = bucket.manifest()
            _require_earlier(stored, manifest, bucket.url)
            sent = set(stored.files())
        elif bucket.names and STARTING not in bucket.names:
            raise InputError(f"{bucket.url} is not a run, and is not empty. Name another address.")
        else:
            bucket.fs.makedirs(bucket.root, exist_ok=True)
            bucket.fs.pipe_file(bucket.root + STARTING, b"")
        kept = set()
        for file in _whole_files(store, manifest):
            for path in files_in(store.folder / file.path if file in sent else store.checked(file)):
                name = path.relative_to(store.folder).as_posix()
                kept.add(name)
                if file not in sent or name not in bucket.names:
                    bucket.put(name, path)
    bucket.fs.pipe_file(bucket.root + manifests.NAME, manifest.to_json().encode())
    for name in {*bucket.names, STARTING} - kept:
        is_ours = name == STARTING or name.partition("/")[0] in FOLDERS
        if is_ours and bucket.fs.isfile(bucket.root + name):
            bucket.fs.rm_file(bucket.root + name)
    return manifest


def _download(bucket: _Bucket, store: Store) -> Manifest:
    if manifests.NAME not in bucket.names:
        raise InputError(f"{bucket.url} is not a run: it has no {manifests.NAME}.")
    manifest = bucket.manifest()
    wanted = [Path(file.path) for file in manifest.files()]
    store.holds_run()
    with store.writing(starting=True):
        for name in map(Path, bucket.names):
            is_inside = name.parts[0] in FOLDERS and ".." not in name.parts
            if is_inside and any(map(name.is_relative_to, wanted)):
                (store.folder / name).parent.mkdir(parents=True, exist_ok=True)
                bucket.fs.get_file(bucket.root + name.as_posix(), str(store.folder / name))
        for file in _whole_files(store, manifest):
            store.checked(file, f"Repeat the copy, once nothing is writing to {bucket.url}.")
        store.commit(manifest)
    return manifest


def _whole_files(store: Store, manifest: Manifest) -> list[manifests.File]:
    """The files to copy and check. A damaged log of metrics is skipped: a run works without it."""
    return [file for file in manifest.files() if file != manifest.metrics or store.is_sound(file)]


def _require_earlier(stored: Manifest, new: Manifest, url: str) -> None:
    """Refuses to replace another run, or to bring back rounds and clients from the past."""
    try:
        stored.config.changed(new.config.options())
    except InputError:
        raise InputError(f"{url} holds a run with other settings. Name another address.") from None
    is_behind = new.round < stored.round or len(new.ledger) < len(stored.ledger)
    if is_behind or not set(stored.forgotten) <= set(new.forgotten):
        raise InputError(f"{url} has rounds or requests that this run lacks. Copy it from there.")
    pairs = list(zip(stored.ledger, new.ledger, strict=False))
    if any(old["time"] != entry["time"] for old, entry in pairs):
        raise InputError(f"{url} has other requests than this run. Copy it from there.")
    # A retraining starts the history again, but that takes a further request.
    has_more = len(new.ledger) == len(stored.ledger) and new.history_start < stored.history_start
    if has_more or any(old["purged"] and not entry["purged"] for old, entry in pairs):
        raise InputError(
            f"{url} has been purged, and this run would bring back what went. Purge this run "
            "first, or copy it from there."
        )
