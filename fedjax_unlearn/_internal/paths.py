"""Refuses URLs where a path is needed."""

import os
import re
from pathlib import Path

from fedjax_unlearn._internal.errors import InputError

# One slash is enough: pathlib has already made `gs://b` the relative path `gs:/b`.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)


def local(path: str | os.PathLike[str], flag: str) -> Path:
    """The path that `--flag` names, unless it is a URL."""
    if url := _URL.match(os.fspath(path)):
        remedy = (
            'Work in a folder, and move the run to or from a bucket with "python -m launch copy".'
            if flag == "workdir"
            else "Name a path on this machine, or on a file system that it has mounted."
        )
        raise InputError(f"--{flag} cannot be a {url[1]}:// address. {remedy}")
    return Path(path)
