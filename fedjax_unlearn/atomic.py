"""Writes a user's file in one step, so that a failure leaves the older one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole."""
    path = path.resolve()  # Replacing a link would leave the old content in the file behind it.
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with staged.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, staged)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
