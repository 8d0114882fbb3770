"""Bounds the compiled programs that a long-lived process holds.

JAX keeps a program for every shape that it has met. On a CPU each holds up to hundreds of memory
maps, and XLA crashes once a process has used up Linux's 65,530. Padding keeps the shapes of the
data few, but a model that loses a category or an embedding row has new shapes at every request.

JAX can drop its programs only all together. Any that is needed again is compiled again, with the
same results.
"""

import collections
import gc
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal.trees import PyTree

# A quarter of Linux's default limit. The programs of one model take a few thousand at most.
_MOST_NEW_MAPS = 16_000
_MODELS_REMEMBERED = 256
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
        self._models: collections.deque[Any] = collections.deque(maxlen=_MODELS_REMEMBERED)
        self._has_compiled = False
        self._maps_at_rest: int | None = None

    def make_room(self, params: PyTree) -> None:
        """Call it before running a program on these parameters.

        It drops all programs if the parameters are those of the last new model with some entries
        fewer, since that model's programs are then of no more use; or if the process has gained
        too many memory maps in any other way.
        """
        with self._lock:
            if self._maps_at_rest is None:
                self._maps_at_rest = count_maps()
                jax.monitoring.register_event_duration_secs_listener(self._note)
            if self._has_shrunk(params) or self._is_crowded(self._maps_at_rest):
                jax.clear_caches()
                gc.collect()  # Traced functions are in cycles, which keep their programs mapped.
                self._maps_at_rest = count_maps()

    def _note(self, event: str, duration_secs: float, **_: Any) -> None:
        self._has_compiled |= event == _COMPILED

    def _is_crowded(self, maps_at_rest: int) -> bool:
        """Counting takes milliseconds, so it is done only after a compilation."""
        has_compiled = self._has_compiled
        self._has_compiled = False
        return has_compiled and count_maps() > maps_at_rest + _MOST_NEW_MAPS

    def _has_shrunk(self, params: PyTree) -> bool:
        """A model that was met before never counts, so a process can serve several in turn."""
        leaves, structure = jax.tree.flatten(params)
        shapes = [np.shape(leaf) for leaf in leaves]
        if (structure, shapes) in self._models:
            return False
        last = next((own for like, own in self._models if like == structure), None)
        self._models.appendleft((structure, shapes))
        return last is not None and all(
            len(new) == len(old) and np.less_equal(new, old).all()
            for new, old in zip(shapes, last, strict=True)
        )


make_room = _Keeper().make_room
