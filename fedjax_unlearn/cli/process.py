"""What the command sets up for its own process, and a library must not."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.progress import Interrupted
from fedjax_unlearn.cli import program_cache

# Every device holds a copy of the data, so more than this costs more memory than it saves time.
_MAX_CPU_DEVICES = 16
# XLA aborts when one CPU device waits 40 s for another, which one large client can bring about.
_PATIENCE = "--xla_cpu_collective_call_{}_timeout_seconds=86400"


def use_all_cores() -> None:
    """Makes each core a JAX device, unless the user has set a number. Call it before JAX loads."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if "xla_force_host_platform_device_count" not in xla_flags:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores, _MAX_CPU_DEVICES)))
    if "xla_cpu_collective" not in xla_flags:
        patience = [_PATIENCE.format(kind) for kind in ("warn_stuck", "terminate")]
        os.environ["XLA_FLAGS"] = " ".join([*patience, xla_flags]).strip()


def ask_for_determinism() -> None:
    """Has GPUs give the same bits each time, which exactness needs, unless the user has said."""
    if hosts.DETERMINISTIC_GPU not in (xla_flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{hosts.DETERMINISTIC_GPU}=true {xla_flags}".strip()


def collect_less() -> None:
    """Spares a command the collector's passes over all that its libraries hold, also as it ends."""
    gc.set_threshold(20_000, 10, 100)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def configured() -> Iterator[None]:
    """Uses all cores, finds factories in the current folder, and treats SIGTERM as Ctrl-C."""
    use_all_cores()
    if "jax" not in sys.modules:
        ask_for_determinism()
        collect_less()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A title may hold letters that a locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "" not in sys.path:
        sys.path.append("")
    with program_cache.in_use(), _sigterm_as_interrupt():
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
