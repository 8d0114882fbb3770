"""Finds a pretrained model's files, on the Hugging Face hub or in a folder. This loads no JAX.

Only JSON, safetensors and the chat template are fetched or read: no pickle, and no Python.
"""

import contextlib
import functools
import glob
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fedjax_unlearn._internal import imports
from fedjax_unlearn._internal.errors import InputError

PREFIX = "hf:"
FIRST_READING = 1
READING = 2
"""The version of the rules by which a model's files are read. A run keeps its first version.

Version 2 has the rules of `transformers`. Version 1 takes every `model*.safetensors` for weights,
drops the stored head of a tied model, and tokenises a prompt apart from its text.
"""

_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ANY_WEIGHTS = "model*.safetensors"
# A folder's revision has this prefix, unless it was pinned under version 1 of the rules.
_DIGEST_PREFIX = "sha256:"


class Pretrained(NamedTuple):
    """A model at one revision. Each file is fetched from the hub when it is first needed.

    Attributes:
        name: The model's name on the hub, or the absolute path of its folder.
        revision: The hub's commit. For a folder, the SHA-256 of the files that are read.
        reading: The version of the rules by which the files are read; see `READING`.
    """

    name: str
    revision: str
    reading: int = READING

    def config(self) -> dict[str, Any]:
        """The content of `config.json`."""
        self._require_unchanged()
        return self._json(self._find(_CONFIG)[0])

    def tokenizer_file(self) -> Path:
        """The path of `tokenizer.json`."""
        self._require_unchanged()
        return self._find(_TOKENIZER)[0]

    def chat_settings(self) -> dict[str, Any]:
        """The tokenizer's settings, with any `chat_template`. A folder's revision omits these."""
        settings: dict[str, Any] = {}
        for path in self._present(_TOKENIZER_CONFIG):
            settings |= self._json(path)
        # Only tokenizers that were saved in the older layout go by this file.
        for path in [] if "added_tokens_decoder" in settings else self._present(_SPECIAL_TOKENS):
            settings |= self._json(path)
        for path in self._present(_TEMPLATE):
            settings["chat_template"] = path.read_text("utf-8-sig", "replace")
        return settings

    def weight_files(self) -> dict[Path, set[str] | None]:
        """The files of weights. Each has the names of its tensors, or `None` without an index."""
        self._require_unchanged()
        return self._weights()[1]

    def _weights(self) -> tuple[list[Path], dict[Path, set[str] | None]]:
        """A list with the index of the shards, if there is one, and the `weight_files`."""
        if self.reading == FIRST_READING:
            return [], dict.fromkeys(self._find(_ANY_WEIGHTS))
        named = self._json(self._find(_CONFIG)[0]).get("transformers_weights")
        choices = [self._pattern(named, _CONFIG)] if named else [_WEIGHTS, _INDEX]
        first = self._find(*choices)[0]
        if first.suffix != ".json":
            return [], {first: None}
        places = self._json(first).get("weight_map")
        if not places or not isinstance(places, dict):
            raise InputError(f"The {first.name} of {self.name} is damaged: it has no weight_map.")
        shards: dict[str, set[str]] = {}
        for tensor, name in places.items():
            shards.setdefault(self._pattern(name, first.name), set()).add(tensor)
        return [first], {self._find(pattern)[0]: shards[pattern] for pattern in sorted(shards)}

    def _pattern(self, name: Any, named_by: str) -> str:
        """A glob for the file of weights that `named_by` names. Unsafe names are refused."""
        path = PurePosixPath(str(name))
        is_safe = path.name.endswith((".safetensors", ".safetensors.index.json"))
        if not is_safe or path.is_absolute() or ".." in path.parts:
            raise InputError(
                f"The {named_by} of {self.name} names {name!r}. Only safetensors within the "
                "model's folder are read."
            )
        return glob.escape(str(path))

    def _present(self, *patterns: str) -> list[Path]:
        """The files that match, in the order of the patterns."""
        folder = Path(self.name)
        if not folder.is_absolute():
            folder = _snapshot(self.name, self.revision, patterns)
        return _matches(folder, patterns)

    def _find(self, *patterns: str) -> list[Path]:
        """As `_present`, but raises if there are none."""
        found = self._present(*patterns)
        if not found:
            wanted = " or ".join(patterns).replace("*", "")
            why = " Pickled weights are never loaded." * (_WEIGHTS in wanted)
            raise InputError(f"The model {self.name} has no {wanted}.{why}")
        return found

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"The {path.name} of {self.name} is damaged ({error}).") from error

    def _require_unchanged(self) -> None:
        if Path(self.name).is_absolute() and self._digest() != self.revision:
            raise InputError(
                f"The model in {self.name} has changed since the run began. Restore it."
            )

    def _digest(self) -> str:
        files = [*self._find(_CONFIG), *self._find(_TOKENIZER)]
        index, weights = self._weights()
        digests = (
            _file_digest(path, path.stat().st_size, path.stat().st_mtime_ns)
            for path in (*files, *index, *weights)
        )
        prefix = "" if self.reading == FIRST_READING else _DIGEST_PREFIX
        return prefix + hashlib.sha256(b"".join(digests)).hexdigest()


def pin(name: str, revision: str | None = None) -> Pretrained:
    """Fixes a model's revision, so that later reads get the same files.

    Of a model on the hub, only `config.json` is fetched, so that the model can be refused before
    its weights are downloaded.

    Args:
        name: The model's name on the hub, or the absolute path of its folder.
        revision: A branch, tag or commit of the hub, or a folder's stored digest. The default is
            the model as it is now.
    """
    if not Path(name).is_absolute():
        return Pretrained(name, _snapshot(name, revision, (_CONFIG,)).name)
    if not revision:
        return Pretrained(name, Pretrained(name, "")._digest())
    reading = READING if revision.startswith(_DIGEST_PREFIX) else FIRST_READING
    return Pretrained(name, revision, reading)


@functools.cache
def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """The cache's folder for this revision, with whichever of these files the model has."""
    hub = imports.optional("huggingface_hub", "text", "A pretrained model")
    errors = imports.optional("huggingface_hub.errors", "text", "A pretrained model")
    # The client warns if nothing matches, and every model has a configuration.
    download = functools.partial(
        hub.snapshot_download, name, revision=revision, allow_patterns=[*patterns, _CONFIG]
    )
    # A pinned model that is in the cache needs no network, and no progress bar.
    with contextlib.suppress(OSError, ValueError):
        if revision:
            cached = Path(download(local_files_only=True))
            if _matches(cached, patterns):
                return cached
    token = 'set HF_TOKEN to an access token, or run "hf auth login"'
    try:
        return Path(download())
    except Exception as error:  # The hub's client lets errors of its HTTP library through.
        if any(isinstance(one, errors.GatedRepoError) for one in (error, error.__cause__)):
            raise InputError(
                f"'{name}' is gated. Accept its terms on its page of the Hugging Face hub, and "
                f"{token}."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"'{name}' is no folder, and could not be fetched from the Hugging Face hub ({cause}). "
            f"Check the name, or give --model=hf:FOLDER. For a private model, {token}."
        ) from error


def _matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for one in patterns for path in sorted(folder.glob(one)) if path.is_file()]


@functools.lru_cache(maxsize=64)
def _file_digest(path: Path, *version: int) -> bytes:
    """A file's SHA-256. `version` is its size and time, so that a changed file is read again."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
