"""Settings that the command makes for its own process, and that a library must not make.

They cover the CPU devices, deterministic GPU sums, the garbage collector, SIGTERM, and JAX's
persistent cache of compiled programs, whose damaged entries are repaired here.
"""

import atexit
import contextlib
import gc
import glob
import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import files, hosts
from fedjax_unlearn._internal.progress import Interrupted

# Every device holds a copy of the data, so more devices cost much memory and save little time.
_MAX_CPU_DEVICES = 16
# XLA aborts when one CPU device waits 40 s for another, which a large client can bring about.
_PATIENCE = "--xla_cpu_collective_call_{}_timeout_seconds=86400"

_CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
# JAX stores a cache entry as two files: the program, and the time at which it was last used.
_PROGRAM = "-cache"
_LAST_USE = "-atime"
_UNREADABLE = r"Error reading persistent compilation cache entry for '(.+?)': "


def use_all_cores() -> None:
    """Makes each core a JAX device, unless the user has set a number. Call before JAX loads."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if "xla_force_host_platform_device_count" not in xla_flags:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores, _MAX_CPU_DEVICES)))
    if "xla_cpu_collective" not in xla_flags:
        patience = [_PATIENCE.format(kind) for kind in ("warn_stuck", "terminate")]
        os.environ["XLA_FLAGS"] = " ".join([*patience, xla_flags]).strip()


def ask_for_determinism() -> None:
    """Makes GPU sums repeatable, as exact retraining needs, unless the user has set that flag."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if hosts.DETERMINISTIC_GPU not in xla_flags:
        os.environ["XLA_FLAGS"] = f"{hosts.DETERMINISTIC_GPU}=true {xla_flags}".strip()


def _collect_less() -> None:
    """Makes garbage collection rare, and skips it at exit: each pass visits every loaded module."""
    gc.set_threshold(20_000, 10, 100)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def configured() -> Iterator[None]:
    """Sets the process up for a command, for the duration of the block.

    JAX uses all cores and caches compiled programs, `package.module:factory` is also looked for in
    the current folder, and SIGTERM acts as Ctrl-C does.
    """
    use_all_cores()
    if "jax" not in sys.modules:
        ask_for_determinism()
        _collect_less()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A title may hold letters that a locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "" not in sys.path:
        sys.path.append("")
    with _program_cache(), _sigterm_as_interrupt():
        yield


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual or signal.SIG_DFL)


def _interrupt(number: int, frame: Any) -> None:
    raise Interrupted(number, "The run is as its last whole step left it.")


@contextlib.contextmanager
def _program_cache() -> Iterator[None]:
    """Points JAX at the command's cache of compiled programs, unless the user has named one."""
    # Earlier releases cached programs directly in `compiled`, with statistics of the data in them.
    _delete_entries(files.cache_folder("compiled"), "*")
    folder = files.cache_folder("compiled") / "2"
    if _CACHE_VARIABLE not in os.environ and "jax" not in sys.modules:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(1 << 30))
    if os.environ.get(_CACHE_VARIABLE) != str(folder):
        yield
        return
    _add_missing_times(folder)
    with _replacing_unreadable(folder):
        yield


@contextlib.contextmanager
def _replacing_unreadable(folder: Path) -> Iterator[None]:
    """Deletes a cache entry that JAX warns is unreadable, so that JAX stores the entry anew.

    JAX never overwrites an entry. Its warning names the function and not the entry, so that
    function's entries for other shapes are deleted too.
    """
    usual_fn = warnings.showwarning

    def show(message: Warning | str, *args: Any, **keywords: Any) -> None:
        unreadable = re.match(_UNREADABLE, str(message))
        if not (unreadable and _delete_entries(folder, f"{glob.escape(unreadable[1])}-*")):
            usual_fn(message, *args, **keywords)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual_fn


def _add_missing_times(folder: Path) -> None:
    """Completes the entries that a kill left without a time of use; these block all new entries."""
    with contextlib.suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        keys = {name.removesuffix(_PROGRAM) for name in names if name.endswith(_PROGRAM)}
        for name in {key + _LAST_USE for key in keys} - names:
            (folder / name).touch()


def _delete_entries(folder: Path, keys: str) -> bool:
    """Deletes the entries whose keys match a glob, and says whether that worked."""
    try:
        for suffix in (_PROGRAM, _LAST_USE):
            for path in folder.glob(keys + suffix):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
