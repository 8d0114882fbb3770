"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from fedjax_unlearn._internal import imports

numba = imports.optional("numba", "forest", "A forest")

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime nothing counts references, which costs more than a small node's work.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]


def _compile(function: Function, **options: Any) -> Function:
    return cast(Function, numba.njit(function, **_OPTIONS, **options))


def inner(function: Function) -> Function:
    """Compiles a function that only kernels call."""
    return _compile(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """Compiles a short function into each kernel that calls it."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True)


def entry(function: Function) -> Function:
    """Compiles a function that Python calls. It releases the GIL, and is cached on disk."""
    # Numba sees a change only in the function's own file, but names its cache by this.
    function.__qualname__ += f"_{_VERSION}"
    try:
        return _compile(function, nogil=True, cache=True)
    except RuntimeError:  # No folder for the cache is writable.
        return _compile(function, nogil=True)
