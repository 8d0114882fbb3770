"""Bounds the compiled programs that a long-lived process holds.

JAX keeps a program for every shape that it has met. On a CPU each holds up to hundreds of memory
maps, and XLA crashes once a process has used up Linux's 65,530. Padding keeps the shapes of the
data few, but a model that loses a category or an embedding row has new shapes at every request.

So the count of maps is kept within a band. JAX can drop its programs only all together, the user's
own included. A program that is needed again is compiled again, with the same results.
"""

import gc
import threading
from pathlib import Path
from typing import Any

import jax

# An eighth of Linux's default limit. The programs of one model take a few thousand at most.
_MOST_NEW_MAPS = 8_000
_COMPILED = "/jax/core/compile/backend_compile_duration"


def count_maps() -> int:
    """The memory maps of this process, or 0 on a system that does not list them."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


class _Keeper:
    """Decides when this process's programs are dropped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_compiled = False
        self._maps_at_rest: int | None = None

    def make_room(self) -> None:
        """Drops all programs if they hold too many memory maps. Call it before running one."""
        with self._lock:
            if self._maps_at_rest is None:
                self._maps_at_rest = count_maps()
                jax.monitoring.register_event_duration_secs_listener(self._note)
            if not self._has_compiled:  # Counting takes milliseconds.
                return
            self._has_compiled = False
            if count_maps() > self._maps_at_rest + _MOST_NEW_MAPS:
                jax.clear_caches()
                gc.collect()  # Traced functions are in cycles, which keep their programs mapped.
                self._maps_at_rest = count_maps()

    def _note(self, event: str, duration_secs: float, **_: Any) -> None:
        self._has_compiled |= event == _COMPILED


make_room = _Keeper().make_room
