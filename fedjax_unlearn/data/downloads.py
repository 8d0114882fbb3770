"""Downloads, checked against their checksums and cached."""

import functools
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import filesize

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError

log = logging.getLogger(__name__)

_RETRIES = 2
_SECONDS_BETWEEN_LINES = 10


class _Progress:
    """What pooch takes for a progress bar. It logs lines, which suit a batch job too."""

    def __init__(self, name: str) -> None:
        self._name, self.total = name, 0
        self.reset()

    def reset(self) -> None:
        self._done, self._time = 0, time.monotonic()

    def update(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._time + _SECONDS_BETWEEN_LINES:
            self._time = time.monotonic()
            of = f" of {filesize.decimal(self.total)}" if self.total else ""
            done = min(self._done, self.total or self._done)
            log.info(f"Downloading {self._name}: {filesize.decimal(done)}{of}.")

    def close(self) -> None:
        pass


def fetch(name: str, base_url: str, checksums: Mapping[str, str]) -> Path | None:
    """Makes sure that the cache has a sound copy of each file, and returns their folder, if any.

    Args:
        name: The folder's name in the cache.
        base_url: The address that the files share.
        checksums: The rest of each file's address, and its MD5.
    """
    if not checksums:
        return None
    import pooch

    def download(name: str, *args: Any) -> None:
        # Each try has its own progress, which counts from zero.
        pooch.HTTPDownloader(progressbar=_Progress(name), timeout=60)(*args)

    folder = files.cache_folder(name)
    for file, md5 in checksums.items():
        own = Path(file).name
        source = pooch.Pooch(folder, "", {own: f"md5:{md5}"}, {own: base_url + file}, _RETRIES)
        try:
            source.fetch(own, downloader=functools.partial(download, own))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "MD5 hash" in str(error) else type(error).__name__
            raise InputError(
                f"Could not download {base_url + file} ({cause}). Put that file in {folder}, "
                "or pass --data_dir with a folder that holds the data set."
            ) from error
    return folder
