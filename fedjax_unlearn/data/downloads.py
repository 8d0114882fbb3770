"""Downloads, checked against their checksums and cached."""

from collections.abc import Mapping
from pathlib import Path

import pooch

from fedjax_unlearn import cache
from fedjax_unlearn.errors import InputError


def fetch(name: str, base_url: str, checksums: Mapping[str, str]) -> Path | None:
    """Makes sure that the cache has a sound copy of each file, and returns their folder, if any.

    Args:
        name: The folder's name in the cache.
        base_url: The address that the files share.
        checksums: The rest of each file's address, and its MD5.
    """
    if not checksums:
        return None
    folder = cache.folder(name)
    for file, md5 in checksums.items():
        try:
            pooch.retrieve(base_url + file, f"md5:{md5}", fname=Path(file).name, path=folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "MD5 hash" in str(error) else type(error).__name__
            raise InputError(
                f"Could not download {base_url + file} ({cause}). Put that file in {folder}, "
                "or pass --data_dir with a folder that holds the data set."
            ) from error
    return folder
