"""Finds a pretrained model's files, on the Hugging Face hub or in a folder. It loads no JAX.

Only JSON and safetensors are fetched or read: no pickle, and no code.
"""

import functools
import hashlib
import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_unlearn.errors import InputError

PREFIX = "hf:"
_WEIGHTS = "model*.safetensors"
_FILES = ("config.json", "tokenizer.json", _WEIGHTS)


class Pretrained(NamedTuple):
    """A model at one revision.

    Attributes:
        name: Its name on the hub, or the absolute path of its folder.
        revision: The hub's commit, or the SHA-256 of a folder's files.
    """

    name: str
    revision: str

    @property
    def folder(self) -> Path:
        """Where its files are. They are fetched if the cache lacks them."""
        if not Path(self.name).is_absolute():
            return _snapshot(self.name, self.revision)
        if _digest(folder := Path(self.name)) != self.revision:
            raise InputError(f"The model in {folder} has changed since the run began. Restore it.")
        return folder

    def config(self) -> dict[str, Any]:
        """The content of `config.json`."""
        try:
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
            raise InputError(f"The config.json of {self.name} is damaged ({error}).") from error

    def weight_files(self) -> list[Path]:
        """One file, or the shards."""
        return sorted(self.folder.glob(_WEIGHTS))


def pin(name: str, revision: str | None = None) -> Pretrained:
    """The model as it is now, or at a branch, tag or commit of the hub."""
    if Path(name).is_absolute():
        return Pretrained(name, revision or _digest(Path(name)))
    return Pretrained(name, _snapshot(name, revision).name)


def library(name: str) -> Any:
    """One of the modules that come with the `text` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError('A pretrained model needs an extra: pip install ".[text]".') from error


@functools.cache
def _snapshot(name: str, revision: str | None) -> Path:
    hub = library("huggingface_hub")
    try:
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(_FILES)))
    except Exception as error:  # It passes on those of its HTTP library, which share no base.
        raise InputError(
            f"'{name}' is no folder, and could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check the name, or give --model=hf:FOLDER."
        ) from error
    _files_in(folder, name)
    return folder


def _files_in(folder: Path, name: str) -> list[Path]:
    found = {pattern: sorted(folder.glob(pattern)) for pattern in _FILES}
    for pattern in (one for one, paths in found.items() if not paths):
        why = " Pickled weights are never loaded." * (pattern == _WEIGHTS)
        raise InputError(f"The model {name} has no {pattern.replace('*', '')}.{why}")
    return [path for paths in found.values() for path in paths]


def _digest(folder: Path) -> str:
    files = _files_in(folder, str(folder))
    digests = (_file_digest(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@functools.lru_cache(maxsize=64)
def _file_digest(path: Path, *version: int) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
