"""Keeps compiled programs between commands in JAX's persistent cache, and repairs that cache."""

import contextlib
import glob
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import files

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
# JAX stores an entry as two files: the program, and the time at which it was last used.
_PROGRAM, _LAST_USE = "-cache", "-atime"
_UNREADABLE = r"Error reading persistent compilation cache entry for '(.+?)': "


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Has JAX use the command's cache, unless the user has set JAX's cache up."""
    # Entries directly in `compiled` are from releases whose programs held statistics of the data.
    _delete(files.cache_folder("compiled"), "*")
    folder = files.cache_folder("compiled") / "2"
    if _VARIABLE not in os.environ and "jax" not in sys.modules:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.environ[_VARIABLE] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(1 << 30))
    if os.environ.get(_VARIABLE) != str(folder):
        yield
        return
    _add_missing_times(folder)
    with _replacing_unreadable(folder):
        yield


@contextlib.contextmanager
def _replacing_unreadable(folder: Path) -> Iterator[None]:
    """Deletes an entry when JAX warns that it cannot read it. JAX then compiles and stores it.

    JAX never overwrites an entry. Its warning names the function and not the entry, so that
    function's entries for other shapes go too.
    """
    usual_fn = warnings.showwarning

    def show(message: Warning | str, *args: Any, **keywords: Any) -> None:
        unreadable = re.match(_UNREADABLE, str(message))
        if not (unreadable and _delete(folder, f"{glob.escape(unreadable[1])}-*")):
            usual_fn(message, *args, **keywords)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual_fn


def _add_missing_times(folder: Path) -> None:
    """While one entry lacks its time of use, as after a kill, JAX can store no other entry."""
    with contextlib.suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        keys = {name.removesuffix(_PROGRAM) for name in names if name.endswith(_PROGRAM)}
        for name in {key + _LAST_USE for key in keys} - names:
            (folder / name).touch()


def _delete(folder: Path, keys: str) -> bool:
    """Deletes the entries whose keys match a glob, and says whether that worked."""
    try:
        for suffix in (_PROGRAM, _LAST_USE):
            for path in folder.glob(keys + suffix):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
